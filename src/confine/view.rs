//! The files that a confined command sees: a new root, with only what is listed here.
//!
//! The host's parts are copied first and attached once the old root is gone. So a link that an
//! earlier command left where something is to be mounted can only lead within the new root.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chdir, pivot_root, ttyname};

use super::mounts::{self, DEVICE, NONE, READ_ONLY, Tree, WRITABLE};
use super::spec::{SYSTEM, Spec, TEMPORARY};
use super::{etc, tools};
use crate::git::Survey;

const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];
/// Through these, user 0 changes the host's kernel even without capabilities.
const KERNEL_SETTINGS: [&str; 8] = [
    "acpi",
    "bus",
    "fs",
    "irq",
    "mtrr",
    "scsi",
    "sys",
    "sysrq-trigger",
];

enum Part {
    Host(Tree),
    /// In memory, with these options.
    Empty(&'static str),
}

#[derive(Default)]
struct Plan {
    parts: Vec<(PathBuf, Part)>,
    /// Each leads from a path as the user knows it to where that really is.
    links: Vec<(PathBuf, PathBuf)>,
    /// The folders that are shown at their own paths, and so bring what lies in them.
    shown: Vec<PathBuf>,
}

/// Enters the new root. Returns a second copy of each folder in which `survey` protects paths.
pub fn build(
    spec: &Spec,
    survey: &Survey,
    terminal: Option<&OwnedFd>,
) -> Result<Vec<(PathBuf, Tree)>> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    let mut plan = Plan::of(spec)?;
    if let Some(terminal) = terminal {
        // So that the terminal has a name, though it is not among the command's own.
        let tree = Tree::copy(&ttyname(terminal)?, DEVICE)?;
        plan.parts.push(("/dev/console".into(), Part::Host(tree)));
    }
    let copy = |root: &PathBuf| Ok((root.clone(), Tree::copy(root, WRITABLE)?));
    let writable = survey.roots().iter().map(copy).collect::<io::Result<_>>()?;

    let hosts_etc = Tree::copy(Path::new("/etc"), READ_ONLY)?;

    let mask = umask(Mode::from_bits_truncate(0o022));
    let processes = enter_empty_root().context("cannot make its root folder")?;
    let account = &spec.account;
    etc::show_hosts(hosts_etc).context("cannot show it /etc")?;
    // Its many links take as long as all the mounts.
    let (filled, attached) = std::thread::scope(|scope| {
        let filling = scope.spawn(|| etc::fill(account));
        let attached = plan.attach(spec);
        (
            filling.join().unwrap_or(Err(ErrorKind::Other.into())),
            attached,
        )
    });
    let has_own_home = attached?;
    filled
        .and_then(|()| etc::finish(account))
        .context("cannot make its /etc")?;
    if has_own_home {
        survey.write_identity(&spec.account.home.join(".gitconfig"))?;
    }
    // Last, since its links lead to whatever this process has open.
    fs::create_dir("/proc")?;
    processes.attach(Path::new("/proc"))?;
    if spec.account.uid.is_root() {
        let settings = KERNEL_SETTINGS.map(|name| Path::new("/proc").join(name));
        for path in settings.iter().filter(|path| path.exists()) {
            Tree::copy(path, READ_ONLY)?.attach(path)?;
        }
    }
    umask(mask);
    Ok(writable)
}

/// Makes the root itself read-only.
pub fn seal() -> io::Result<()> {
    mounts::set_attributes(&File::open("/")?, 0, READ_ONLY)
}

/// Returns a `/proc` of the command's processes, which can be made only beside the host's.
fn enter_empty_root() -> io::Result<Tree> {
    let staging = Path::new("/dev");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), staging, Some("proc"), flags, NONE)?;
    let processes = Tree::copy(staging, WRITABLE)?;
    mounts::tmpfs(staging, "mode=755", MsFlags::empty())?;
    chdir(staging)?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    chdir("/")?;
    Ok(processes)
}

impl Plan {
    fn of(spec: &Spec) -> Result<Plan> {
        let mut plan = Plan::default();
        for folder in TEMPORARY {
            plan.parts.push((folder.into(), Part::Empty("mode=1777")));
        }
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            let tree = Tree::copy(&device, DEVICE).with_context(|| cannot_show(&device))?;
            plan.parts.push((device, Part::Host(tree)));
        }
        plan.links
            .extend(DEVICE_LINKS.map(|(link, target)| (link.into(), target.into())));
        let home = plan.place_of(&spec.account.home);
        plan.parts.push((home.clone(), Part::Empty("mode=700")));

        let mut optional = Vec::from_iter(SYSTEM.map(PathBuf::from));
        optional.extend(tools::paths(spec));
        let real = |path: PathBuf| Some((path.canonicalize().ok()?, path));
        let mut optional = Vec::from_iter(optional.into_iter().filter_map(real));
        optional.sort();
        for (real, path) in optional {
            let is_around = |shown: &PathBuf| {
                real.starts_with(shown) && (shown.starts_with(&home) || !real.starts_with(&home))
            };
            if !plan.shown.iter().any(is_around) {
                let tree = Tree::copy(&real, READ_ONLY).with_context(|| cannot_show(&real))?;
                plan.parts.push((real.clone(), Part::Host(tree)));
                plan.shown.push(real.clone());
            }
            plan.links.extend((real != path).then_some((path, real)));
        }

        for share in &spec.shares {
            let step = || cannot_show(&share.source);
            let real = share.source.canonicalize().with_context(step)?;
            let attributes = match share.is_writable {
                _ if real.starts_with("/dev") && !real.starts_with("/dev/shm") => DEVICE,
                true => WRITABLE,
                false => READ_ONLY,
            };
            let tree = Tree::copy(&real, attributes).with_context(step)?;
            let place = plan.place_of(share.target.as_ref().unwrap_or(&share.source));
            plan.parts
                .retain(|(other, part)| *other != place || matches!(part, Part::Host(_)));
            plan.parts.push((place, Part::Host(tree)));
        }
        Ok(plan)
    }

    /// Where to mount what the user knows as `path`.
    fn place_of(&mut self, path: &Path) -> PathBuf {
        let real = path.canonicalize().unwrap_or(path.into());
        if real != path {
            self.links.push((path.into(), real.clone()));
        }
        match real.strip_prefix("/etc") {
            Ok(rest) => Path::new(etc::HOSTS).join(rest).components().collect(),
            Err(_) => real,
        }
    }

    /// Says whether the home is an empty one.
    fn attach(mut self, spec: &Spec) -> Result<bool> {
        let is_home = |(_, part): &(_, Part)| matches!(part, Part::Empty("mode=700"));
        let has_own_home = self.parts.iter().any(is_home);
        self.parts
            .sort_by_key(|(place, _)| place.components().count());
        fs::create_dir_all("/dev/pts")?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
        let options = Some("newinstance,ptmxmode=666,mode=620");
        mount(Some("devpts"), "/dev/pts", Some("devpts"), flags, options)?;
        for (place, part) in self.parts {
            part.attach(&place).with_context(|| cannot_show(&place))?;
        }
        for (link, target) in self.links {
            // It is there already if the folder that holds it is the host's.
            let _ = fs::create_dir_all(link.parent().unwrap_or(&link));
            let _ = symlink(target, link);
        }
        let _ = fs::create_dir_all(&spec.folder);
        Ok(has_own_home)
    }
}

impl Part {
    fn attach(self, place: &Path) -> io::Result<()> {
        match self {
            Part::Empty(options) => {
                fs::create_dir_all(place)?;
                mounts::tmpfs(place, options, MsFlags::empty())
            }
            Part::Host(tree) if tree.is_folder()? => {
                fs::create_dir_all(place)?;
                tree.attach(&place.canonicalize()?)
            }
            Part::Host(tree) => {
                fs::create_dir_all(place.parent().unwrap_or(place))?;
                match File::create_new(place) {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
                    _ => tree.attach(place),
                }
            }
        }
    }
}

fn cannot_show(path: &Path) -> String {
    format!("cannot show it {}", path.display())
}
