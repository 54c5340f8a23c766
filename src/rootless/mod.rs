//! An ordinary user's gateway runs as root of a user namespace, which owns its sandboxes' networks.
//!
//! VMs and guarded commands outlive a gateway, and only a process in the same user namespace can
//! serve them again. So each next gateway joins the namespace of whatever is left.

mod subordinate;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Gid, Uid, getegid, geteuid, setgid};

use crate::home::{self, Home};

/// Holds the user's id, once they appear as root. An upgrade in place inherits it.
const OUTER_USER: &str = "POSTERN_ROOTLESS";
/// Each process that keeps the namespace alive, but for a worker, holds a read lock on it.
const HOLDERS: &str = "namespace.lock";
const OWN_NAMESPACE: &str = "/proc/self/ns/user";
const TUN: &str = "/dev/net/tun";

pub fn is_ordinary_user() -> bool {
    !geteuid().is_root() || outer_user().is_some()
}

fn outer_user() -> Option<Uid> {
    Some(Uid::from_raw(home::variable(OUTER_USER)?.parse().ok()?))
}

/// Makes an ordinary user root of a user namespace: that of `home`, if it has one. Call it before
/// any thread exists.
pub fn enter(home: Option<&Home>) -> Result<()> {
    let user = geteuid();
    if !user.is_root() {
        // The account database will answer for root from here on.
        let folder = std::env::home_dir().context("HOME is not set")?;
        match home.and_then(namespace_of) {
            Some(namespace) => setns(namespace, CloneFlags::CLONE_NEWUSER).map_err(explain)?,
            None => create()?,
        }
        // SAFETY: no other thread exists, or the kernel would have refused the namespace.
        unsafe {
            std::env::set_var("HOME", folder);
            std::env::set_var(OUTER_USER, user.to_string());
        }
    }
    match home.filter(|_| is_ordinary_user()) {
        Some(home) => hold(home.path()).context("cannot lock the gateway's user namespace"),
        None => Ok(()),
    }
}

/// Joins the namespace of the gateway with this process id, and lets its successor find it.
pub fn join(gateway: u32, home: &Path) -> Result<()> {
    let namespace = File::open(format!("/proc/{gateway}/ns/user"))?;
    setns(namespace, CloneFlags::CLONE_NEWUSER)?;
    // After `newgrp`, the caller's group is not the one that the namespace maps.
    setgid(Gid::from_raw(0))?;
    nix::sys::prctl::set_dumpable(true)?;
    Ok(hold(home)?)
}

/// Makes a user namespace in which the caller's own ids are these, and no others exist.
pub fn unshare_as(user: Uid, group: Gid) -> Result<()> {
    let (outer_user, outer_group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER).map_err(explain)?;
    map_own_ids(
        [user.as_raw(), outer_user.as_raw()],
        [group.as_raw(), outer_group.as_raw()],
    )
}

/// Why no image can be built here, with the remedy.
pub fn image_obstacle() -> Option<String> {
    let user = outer_user()?;
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    (map.lines().count() < 2).then(|| subordinate::remedy(user))
}

/// Why no VM can run here, with the remedy.
pub fn vm_obstacle() -> Option<String> {
    outer_user()?;
    image_obstacle().or_else(|| {
        let error = File::options().read(true).write(true).open(TUN).err()?;
        Some(format!(
            "VMs need {TUN} ({error}); run `sudo modprobe tun && sudo chmod 666 {TUN}`, or in a \
             container pass it with `--device {TUN}`"
        ))
    })
}

fn create() -> Result<()> {
    let (user, group) = (geteuid(), getegid());
    let mapper = subordinate::Mapper::start(user, group);
    unshare(CloneFlags::CLONE_NEWUSER).map_err(explain)?;
    // `guard` needs no further ids, and `vm_obstacle` tells whoever asks for a VM.
    if mapper.is_some_and(subordinate::Mapper::finish) {
        return Ok(());
    }
    map_own_ids([0, user.as_raw()], [0, group.as_raw()])
}

/// Each pair is the id inside, and the id outside.
fn map_own_ids(user: [u32; 2], group: [u32; 2]) -> Result<()> {
    let map = |[inside, outside]: [u32; 2]| format!("{inside} {outside} 1");
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", map(user)))
        .and_then(|()| fs::write("/proc/self/gid_map", map(group)))
        .map_err(explain)
}

fn explain(error: impl Into<io::Error>) -> anyhow::Error {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    let remedy = remedy(|name, value| setting(name).trim() == value);
    anyhow!("cannot make a user namespace ({}); {remedy}", error.into())
}

fn remedy(is_set: impl Fn(&str, &str) -> bool) -> &'static str {
    if is_set("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor allows that only to a program with a profile. Install Postern's package, or put \
         the binary in /usr/local/bin, copy packaging/apparmor to /etc/apparmor.d/postern and run \
         `sudo apparmor_parser -r /etc/apparmor.d/postern`"
    } else if is_set("kernel/unprivileged_userns_clone", "0") {
        "allow them with `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if is_set("user/max_user_namespaces", "0") {
        "allow them with `sudo sysctl user.max_user_namespaces=10000`"
    } else {
        "a container or a chroot may forbid them; run Postern on the host, or as root"
    }
}

/// For the life of this process. The kernel names a lock's holder, so no stale id is ever read.
fn hold(home: &Path) -> io::Result<()> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    let file = options.open(home.join(HOLDERS))?;
    fcntl(&file, FcntlArg::F_SETLK(&whole_file(libc::F_RDLCK)))?;
    std::mem::forget(file);
    Ok(())
}

fn holder(home: &Home) -> Option<u32> {
    let mut lock = whole_file(libc::F_WRLCK);
    let file = File::open(home.path().join(HOLDERS)).ok()?;
    fcntl(&file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    u32::try_from(lock.l_pid).ok().filter(|pid| *pid > 0)
}

fn whole_file(kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

fn namespace_of(home: &Home) -> Option<File> {
    let runs = fs::read_dir(home.path().join("runs")).into_iter().flatten();
    let workers = runs.filter_map(|run| postern_vmm_worker::worker_pid(&run.ok()?.path()));
    let mut pids = workers.chain(holder(home));
    pids.find_map(|pid| outermost(File::open(format!("/proc/{pid}/ns/user")).ok()?))
}

/// The ancestor that is a child of our own, since a guarded command's lies within the gateway's.
fn outermost(mut namespace: File) -> Option<File> {
    let own = fs::metadata(OWN_NAMESPACE).ok()?.ino();
    loop {
        // SAFETY: the request takes no argument.
        let parent = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) };
        // SAFETY: the kernel has just made this descriptor for us.
        let parent = unsafe { File::from_raw_fd(nix::Error::result(parent).ok()?) };
        if parent.metadata().ok()?.ino() == own {
            return Some(namespace);
        }
        namespace = parent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_that_forbids_user_namespaces_has_its_remedy() {
        for (setting, expected) in [
            ("kernel/apparmor_restrict_unprivileged_userns", "AppArmor"),
            ("kernel/unprivileged_userns_clone", "userns_clone=1"),
            ("user/max_user_namespaces", "max_user_namespaces="),
            ("none", "container"),
        ] {
            assert!(remedy(|name, _| name == setting).contains(expected));
        }
    }
}
