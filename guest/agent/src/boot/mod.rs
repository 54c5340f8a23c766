//! From the initramfs to a usable system.
//!
//! Once the disk is mounted, nothing that depends on its content or free space is fatal: a machine
//! must boot so that someone can mend it.

mod network;

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, chroot, symlink};
use std::path::Path;

use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::utsname::uname;

use crate::addresses::GATEWAY_V4;
use crate::console::{Step, log};
use crate::wake::{Kernel, Linux, hosts};
use crate::{devices, files};

const DISK: &str = "/dev/vda";
/// Container images keep folders in `/run`, which a tmpfs would hide.
const IMAGE_MARK: &str = "/etc/postern/image";
const BLOCK_BYTES: u64 = 4096;
/// Until the gateway gives the sandbox its own.
const HOSTNAME: &str = "sandbox";

const NO_DEVICES: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const NO_PROGRAMS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NOEXEC);
const DATA_ONLY: MsFlags = NO_DEVICES.union(NO_PROGRAMS);

/// Type, mount point, flags and options.
const FILESYSTEMS: [(&str, &str, MsFlags, &str); 10] = [
    ("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755"),
    ("proc", "/proc", DATA_ONLY, ""),
    ("sysfs", "/sys", DATA_ONLY, ""),
    ("devpts", "/dev/pts", NO_PROGRAMS, "gid=5,mode=620"),
    ("tmpfs", "/dev/shm", NO_DEVICES, "mode=1777"),
    ("mqueue", "/dev/mqueue", DATA_ONLY, ""),
    ("tmpfs", "/run", NO_DEVICES, "mode=755"),
    ("tmpfs", "/run/lock", DATA_ONLY, "mode=1777"),
    // The agent's own files, which must fit however full `/run` is.
    ("tmpfs", "/run/postern", DATA_ONLY, "mode=755"),
    ("cgroup2", "/sys/fs/cgroup", DATA_ONLY, ""),
];

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
];

pub(crate) fn boot() -> io::Result<()> {
    load_modules()?;
    switch_root()?;
    let keeps_run = Path::new(IMAGE_MARK).exists();
    for (kind, target, flags, options) in FILESYSTEMS {
        if target != "/run" || !keeps_run {
            mount_at(kind, kind, target, flags, options).unwrap_or_else(log);
        }
    }
    fill_disk().step("grow the filesystem").unwrap_or_else(log);
    load_balloon()
        .step("load virtio_balloon")
        .unwrap_or_else(log);
    // Otherwise the CPUs keep up to an eighth of memory in freed pages, which are never reported.
    fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "256")
        .step("bound the CPUs' lists of free pages")
        .unwrap_or_else(log);
    for (target, link) in DEVICE_LINKS {
        symlink(target, link)
            .step(format_args!("create {link}"))
            .unwrap_or_else(log);
    }
    // Commands inherit this; the kernel's 1024 is too few for servers and package managers.
    setrlimit(Resource::RLIMIT_NOFILE, 65_536, 1_048_576).step("raise the open file limit")?;
    network::configure()?;
    Linux.set_hostname(HOSTNAME)?;

    let resolver = format!("nameserver {GATEWAY_V4}\n");
    files::replace(Path::new("/etc/resolv.conf"), resolver, 0o644).unwrap_or_else(log);
    hosts::write(Path::new("/"), HOSTNAME).unwrap_or_else(log);
    Ok(())
}

/// The initramfs names its modules so that they sort in load order.
fn load_modules() -> io::Result<()> {
    let mut paths = Vec::new();
    for entry in fs::read_dir("/modules").step("list the kernel modules")? {
        paths.push(entry?.path());
    }
    paths.sort();
    for path in paths {
        match finit_module(File::open(&path)?, c"", ModuleInitFlags::empty()) {
            Ok(()) | Err(Errno::EEXIST) => {}
            error => error.step(format_args!("load {}", path.display()))?,
        }
        // The initramfs stays in memory, and so in every snapshot.
        fs::remove_file(path)?;
    }
    Ok(())
}

/// From the disk, so that it is there whichever release made the initramfs.
fn load_balloon() -> io::Result<()> {
    const MODULE_INIT_COMPRESSED_FILE: u32 = 4;
    let modules = Path::new("/lib/modules").join(uname()?.release());
    // Root may have put a pipe in its place.
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK);
    let module = options.open(modules.join("kernel/drivers/virtio/virtio_balloon.ko.xz"))?;
    let flags = ModuleInitFlags::from_bits_retain(MODULE_INIT_COMPRESSED_FILE);
    Ok(finit_module(module, c"", flags)?)
}

fn switch_root() -> io::Result<()> {
    mount_at("devtmpfs", "devtmpfs", "/dev", MsFlags::empty(), "")?;
    devices::wait_for(DISK, || fs::metadata(DISK).ok())?;
    devices::NULL.file()?;
    devices::RANDOM.file()?;
    mount_disk()?;
    umount2("/dev", MntFlags::MNT_DETACH).step("unmount /dev")?;

    let none = None::<&str>;
    std::env::set_current_dir("/disk")?;
    mount(Some("."), "/", none, MsFlags::MS_MOVE, none).step("move the disk to /")?;
    chroot(".").step("enter the disk")?;
    // Container runtimes expect shared propagation, as systemd sets it.
    mount(none, "/", none, MsFlags::MS_SHARED, none).step("share the root mount")
}

/// A disk that is too damaged to be written is mounted read-only, so that its files can be rescued.
fn mount_disk() -> io::Result<()> {
    // Access times, and zeroing the inode tables of a grown disk, would only swell its layer.
    // The superblock, which root can change, may ask for a panic at the first error.
    const OPTIONS: &str = "discard,noinit_itable,errors=continue";
    mount_at(DISK, "ext4", "/disk", MsFlags::MS_NOATIME, OPTIONS).or_else(|error| {
        log(format_args!("{error}; trying read-only"));
        let options = format!("{OPTIONS},noload");
        mount_at(DISK, "ext4", "/disk", MsFlags::MS_RDONLY, &options)
    })
}

/// Does nothing unless the disk has grown since the last boot.
fn fill_disk() -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
    let blocks = File::open(DISK)?.seek(SeekFrom::End(0))? / BLOCK_BYTES;
    let root = File::open("/")?;
    // SAFETY: the request reads one 64-bit number, which outlives the call.
    let resized = unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) };
    Ok(Errno::result(resized).map(drop)?)
}

fn mount_at(from: &str, kind: &str, target: &str, flags: MsFlags, options: &str) -> io::Result<()> {
    make_mount_point(target)?;
    mount(Some(from), target, Some(kind), flags, Some(options))
        .step(format_args!("mount {from} on {target} as {kind}"))
}

pub(crate) fn make_mount_point(target: &str) -> io::Result<()> {
    if fs::symlink_metadata(target).is_ok() && !Path::new(target).is_dir() {
        let aside = format!("{target}.postern-old");
        fs::rename(target, &aside).step(format_args!("move {target} to {aside}"))?;
    }
    fs::create_dir_all(target).step(format_args!("create {target}"))
}
