//! A worker's own cgroup, which bounds its memory, CPU time and threads.
//!
//! Under cgroup v2 it is `postern/NAME` at the top of what the gateway may write, since a cgroup
//! that holds the gateway cannot hand controllers down. For root that is the whole hierarchy, and
//! for a user the part that systemd delegates. Under v1 it lies below the gateway's own cgroup.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use crate::Machine;
use crate::error::{Result, Step};

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// Beside `postern`, for the processes that were at the top.
const VACATED: &str = "main";
const MAX_VACATING_ROUNDS: usize = 16;
const CPU_PERIOD_MICROS: u32 = 100_000;
/// Beside guest memory: the worker itself, QEMU's translated code and some page cache.
const MEMORY_OVERHEAD: u64 = 512 << 20;
/// Beside the vCPUs. QEMU's pool for disk requests grows to 64.
const HELPER_THREADS: u32 = 96;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    groups: Vec<Group>,
}

/// The worker's folder in one hierarchy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Group {
    path: PathBuf,
    unified: bool,
    controllers: Vec<String>,
}

/// Whether workers get all of their limits.
pub fn has_cgroups() -> bool {
    Cgroup::find("any").is_ok_and(|cgroup| cgroup.is_complete())
}

impl Cgroup {
    /// Decides the folders without making them, so that they can be recorded first.
    pub fn plan(name: &str) -> Result<Self> {
        let cgroup = Self::find(name)?;
        if !cgroup.is_complete() {
            tracing::warn!("no writable cgroup hierarchy: the worker runs without some limits");
        }
        Ok(cgroup)
    }

    fn find(name: &str) -> Result<Self> {
        let read = |path| fs::read(path).step_on("read", Path::new(path));
        let (mounts, own) = (read("/proc/self/mountinfo")?, read("/proc/self/cgroup")?);
        let text = String::from_utf8_lossy;
        let is_writable = |folder: &Path| access(folder, AccessFlags::W_OK).is_ok();
        Ok(Self::locate(name, &text(&mounts), &text(&own), is_writable))
    }

    fn is_complete(&self) -> bool {
        let controllers = self.groups.iter().flat_map(|group| &group.controllers);
        controllers.count() == CONTROLLERS.len()
    }

    fn locate(name: &str, mounts: &str, own: &str, is_writable: fn(&Path) -> bool) -> Self {
        let mounts: Vec<_> = mounts.lines().filter_map(Mount::parse).collect();
        let mut groups: Vec<Group> = Vec::new();
        for controller in CONTROLLERS {
            let (path, unified) = if let Some(own) = own_v1_path(own, controller) {
                let found = mounts.iter().find_map(|m| m.v1_folder(controller, own));
                let found = found.filter(|own| is_writable(own));
                (found.map(|own| own.join(format!("postern-{name}"))), false)
            } else {
                let found = mounts.iter().find(|mount| mount.kind == "cgroup2");
                let top = found.and_then(|m| m.v2_folders(own).find(|it| is_writable(it)));
                (top.map(|top| top.join("postern").join(name)), true)
            };
            let Some(path) = path else { continue };
            match groups.iter_mut().find(|group| group.path == path) {
                Some(group) => group.controllers.push(controller.into()),
                None => groups.push(Group {
                    path,
                    unified,
                    controllers: vec![controller.into()],
                }),
            }
        }
        Self { groups }
    }

    /// On a busy host, workers get CPU time in proportion to their `base_cpus`.
    pub fn create(&self, machine: Machine, base_cpus: u32) -> Result<()> {
        for group in &self.groups {
            fs::create_dir_all(&group.path).step_on("create the cgroup", &group.path)?;
            for controller in &group.controllers {
                // A container may be given a hierarchy but not its controllers.
                if let Err(error) = group.limit(controller, machine, base_cpus) {
                    tracing::warn!(%error, "the worker runs without a {controller} limit");
                }
            }
        }
        Ok(())
    }

    /// Moves the calling process, which must have one thread.
    pub fn join(&self) -> Result<()> {
        for group in &self.groups {
            // Moving one thread spares v1 a host-wide lock that takes milliseconds.
            let members = if group.unified {
                "cgroup.procs"
            } else {
                "tasks"
            };
            fs::write(group.path.join(members), "0").step_on("join the cgroup", &group.path)?;
        }
        Ok(())
    }

    /// Call once the worker has ended.
    pub fn remove(&self) {
        for group in &self.groups {
            // The kernel may count an ended process's last threads for a moment longer.
            for attempts_left in (0..500).rev() {
                let Err(error) = fs::remove_dir(&group.path) else {
                    break;
                };
                if error.kind() == io::ErrorKind::ResourceBusy && attempts_left > 0 {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                }
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!(%error, path = ?group.path, "cannot remove a cgroup");
                }
                break;
            }
        }
    }
}

impl Group {
    fn limit(&self, controller: &str, machine: Machine, base_cpus: u32) -> io::Result<()> {
        // Page tables, the host's and KVM's, take a 256th of the memory that they map.
        let memory = machine.memory_bytes() + machine.memory_bytes() / 128 + MEMORY_OVERHEAD;
        // One more CPU than the guest has, for its devices.
        let quota = (machine.cpus + 1) * CPU_PERIOD_MICROS;
        let (file, value) = match (controller, self.unified) {
            ("memory", true) => ("memory.max", memory.to_string()),
            ("memory", false) => ("memory.limit_in_bytes", memory.to_string()),
            ("cpu", true) => ("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
            ("cpu", false) => ("cpu.cfs_quota_us", quota.to_string()),
            _ => ("pids.max", (machine.cpus + HELPER_THREADS).to_string()),
        };
        let file = self.path.join(file);
        if self.unified && !file.exists() {
            vacate(&self.path.join("../.."))?;
            for above in ["../..", ".."] {
                let control = self.path.join(above).join("cgroup.subtree_control");
                fs::write(control, format!("+{controller}"))?;
            }
        }
        fs::write(file, value)?;
        // The usual two CPUs have each version's default weight.
        let (file, weight) = match (controller, self.unified) {
            ("cpu", true) => ("cpu.weight", 50 * base_cpus),
            ("cpu", false) => ("cpu.shares", 512 * base_cpus),
            _ => return Ok(()),
        };
        fs::write(self.path.join(file), weight.to_string())
    }
}

/// Moves the processes in `top` one level down, as when that is a container's own cgroup. Only the
/// host's root, which has no type, may hold processes and hand controllers down.
fn vacate(top: &Path) -> io::Result<()> {
    if !top.join("cgroup.type").exists() {
        return Ok(());
    }
    let leaf = top.join(VACATED);
    // Each may start another meanwhile.
    for _ in 0..MAX_VACATING_ROUNDS {
        let members = fs::read_to_string(top.join("cgroup.procs"))?;
        if members.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&leaf)?;
        for process in members.lines() {
            // It may have ended.
            let _ = fs::write(leaf.join("cgroup.procs"), process);
        }
    }
    Err(io::Error::other(
        "the cgroup above has processes that cannot be moved",
    ))
}

/// A writable mount, from a line of `mountinfo`.
struct Mount<'a> {
    root: &'a str,
    point: &'a Path,
    kind: &'a str,
    options: &'a str,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (mut mount, mut filesystem) = (mount.split(' '), filesystem.split(' '));
        let parsed = Self {
            root: mount.nth(3)?,
            point: Path::new(mount.next()?),
            kind: filesystem.next()?,
            options: filesystem.nth(1)?,
        };
        lists(mount.next()?, "rw").then_some(parsed)
    }

    /// From the mount point down to the gateway's own cgroup.
    fn v2_folders(&self, own: &str) -> impl Iterator<Item = PathBuf> {
        let cgroup = own.lines().find_map(|line| line.strip_prefix("0::"));
        let below_root = Path::new(cgroup.unwrap_or_default()).strip_prefix(self.root);
        let upwards = below_root.unwrap_or(Path::new("")).ancestors();
        let folders = Vec::from_iter(upwards.map(|folder| self.point.join(folder)));
        folders.into_iter().rev()
    }

    fn v1_folder(&self, controller: &str, cgroup: &str) -> Option<PathBuf> {
        let below_root = Path::new(cgroup).strip_prefix(self.root).ok()?;
        (self.kind == "cgroup" && lists(self.options, controller))
            .then(|| self.point.join(below_root))
    }
}

fn own_v1_path<'a>(own: &'a str, controller: &str) -> Option<&'a str> {
    own.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller).then_some(path)
    })
}

fn lists(list: &str, item: &str) -> bool {
    list.split(',').any(|listed| listed == item)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(mounts: &str, own: &str) -> Vec<PathBuf> {
        let groups = Cgroup::locate("vm", mounts, own, |_| true).groups;
        groups.into_iter().map(|group| group.path).collect()
    }

    #[test]
    fn v2_has_one_folder_outside_the_gateways() {
        let mounts = "35 24 0:30 / /cg rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let own = "0::/system.slice/postern.service";
        assert_eq!(paths(mounts, own), [Path::new("/cg/postern/vm")]);
        assert!(paths(&mounts.replace("rw,nosuid", "ro"), own).is_empty());
    }

    #[test]
    fn a_users_workers_lie_in_the_part_that_is_delegated() {
        let mounts = "35 24 0:30 / /cg rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let is_writable = |folder: &Path| folder.starts_with("/cg/users/user@7.service");
        let locate = |own| Cgroup::locate("vm", mounts, own, is_writable).groups;
        let delegated = locate("0::/users/user@7.service/app.slice/terminal.scope");
        let expected = Path::new("/cg/users/user@7.service/postern/vm");
        assert_eq!(delegated[0].path, expected);
        assert!(locate("0::/users/session-1.scope").is_empty());
    }

    #[test]
    fn v1_controllers_win_over_an_empty_v2_and_stay_below_the_gateway() {
        let mounts = "1 0 0:1 / /cg/unified rw - cgroup2 cgroup2 rw\n\
                      2 0 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                      3 0 0:3 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                      4 0 0:4 /box /cg/memory rw - cgroup cgroup rw,memory\n\
                      5 0 0:5 / /cg/pids rw - cgroup cgroup rw,pids";
        let own = "4:pids:/\n3:memory:/box/app\n2:cpuset:/x\n1:cpu,cpuacct:/app\n0::/";
        let expected = ["/cg/memory/app", "/cg/cpu/app", "/cg/pids"];
        let expected = expected.map(|own| Path::new(own).join("postern-vm"));
        assert_eq!(paths(mounts, own), expected);
    }
}
