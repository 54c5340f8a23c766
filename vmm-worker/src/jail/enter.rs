//! The steps by which a worker gives up everything but its descriptors.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, symlink};
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};

use super::{Contents, FREED_PATH, Jail, MAX_FREED_BYTES, MAX_STATE_BYTES, STATE_PATH};
use crate::error::{Result, Step};

const NONE: Option<&str> = None;

pub fn enter(jail: Jail) -> Result<()> {
    let id = jail.user;
    jail.cgroup.join()?;
    setns(jail.network.take::<OwnedFd>(), CloneFlags::CLONE_NEWNET)
        .step("enter the sandbox's network namespace")?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS)
        .step("make the worker's namespaces")?;
    unistd::sethostname("postern").step("set the worker's host name")?;
    change_root(&jail.mount_point, jail.contents, id).step("build the worker's root")?;
    limit(jail.max_file_size).step("set the worker's limits")?;
    drop_privileges(id).step(&format!("become the unprivileged user {id}"))
}

fn change_root(root: &Path, contents: Contents, owner: u32) -> io::Result<()> {
    let copied = contents.copied.into_iter();
    let copied: Vec<(_, File)> = copied.map(|(path, slot)| (path, slot.take())).collect();
    let mut size = MAX_STATE_BYTES;
    for (_, file) in &copied {
        size += file.metadata()?.len();
    }

    umask(Mode::from_bits_truncate(0o022));
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount_tmpfs(root, size)?;
    unistd::chdir(root)?;

    for path in &contents.shared {
        share(path)?;
    }
    for (path, mut file) in copied {
        io::copy(&mut file, &mut File::create(inside(&path))?)?;
    }
    // A filesystem of its own, so that the list cannot take the room of the device state.
    let [state, freed] = [STATE_PATH, FREED_PATH].map(|path| inside(Path::new(path)));
    fs::create_dir(freed.with_file_name(""))?;
    mount_tmpfs(&freed.with_file_name(""), MAX_FREED_BYTES)?;
    // The folders stay root's, so the worker can write these files but cannot replace them.
    for path in [state, freed] {
        File::create(path)?;
        chown(path, Some(owner), Some(owner))?;
    }

    unistd::pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(unistd::chdir("/")?)
}

fn mount_tmpfs(folder: &Path, size: u64) -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let options = format!("mode=0755,size={size}");
    mount(Some("jail"), folder, Some("tmpfs"), flags, Some(&*options))
}

/// Where a path of the jail is while the jail's root is the working directory.
fn inside(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn share(path: &Path) -> io::Result<()> {
    let target = inside(path);
    let kind = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        metadata => metadata?.file_type(),
    };
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if kind.is_symlink() {
        return symlink(fs::read_link(path)?, target);
    }
    if kind.is_dir() {
        fs::create_dir_all(target)?;
    } else {
        File::create(target)?;
    }
    mount(Some(path), target, NONE, MsFlags::MS_BIND, NONE)?;
    let restricted = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | restricted;
    Ok(mount(NONE, target, NONE, flags, NONE)?)
}

fn limit(max_file_size: u64) -> nix::Result<()> {
    // SAFETY: no handler is installed. A write past the limit then fails instead of killing.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
    let max_file_size = max_file_size.min(getrlimit(Resource::RLIMIT_FSIZE)?.1);
    setrlimit(Resource::RLIMIT_FSIZE, max_file_size, max_file_size)?;
    // A core file would hold the guest's memory.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)
}

fn drop_privileges(id: u32) -> nix::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    drop_capabilities(|| {
        unistd::setgroups(&[])?;
        unistd::setresgid(group, group, group)?;
        unistd::setresuid(user, user, user)
    })
}

/// Leaves the calling thread none, and no way to gain one. `change_user` still has them.
pub fn drop_capabilities(change_user: impl FnOnce() -> nix::Result<()>) -> nix::Result<()> {
    for capability in 0..libc::c_ulong::from(u64::BITS) {
        // SAFETY: the call takes no pointers.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(Errno::EINVAL) => break,
            dropped => dropped?,
        };
    }
    change_user()?;

    // Changing user leaves the inheritable set, and under some secure bits the others too.
    const VERSION_3_OF_THIS_THREAD: [u32; 2] = [0x2008_0522, 0];
    let (mut header, empty_sets) = (VERSION_3_OF_THIS_THREAD, [0u32; 6]);
    // SAFETY: both arrays have the layout that version 3 of the call expects.
    let cleared =
        unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw const empty_sets) };
    Errno::result(cleared)?;
    prctl::set_no_new_privs()
}
