//! The volumes that are mounted.

use std::ffi::CString;
use std::fs;
use std::io;
use std::net::{SocketAddrV4, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, socket};
use postern_protocol::volumes::VolumeMount;

use crate::addresses::{GATEWAY_V4, GUEST_V4, VOLUME_PORT};
use crate::boot::make_mount_point;
use crate::console::{Step, log};

/// The gateway takes no other, or any user could pass over the files' permissions.
const ROOTS_PORTS: std::ops::Range<u16> = 700..1024;
const READ_AHEAD_KIB: &str = "4096";

/// Each with where its path has led.
#[derive(Default)]
pub(crate) struct Volumes(Vec<(VolumeMount, PathBuf)>);

impl Volumes {
    pub(crate) fn mounted(&self) -> Vec<VolumeMount> {
        self.0.iter().map(|(volume, _)| volume.clone()).collect()
    }

    pub(super) fn apply(&mut self, wanted: Vec<VolumeMount>) -> io::Result<()> {
        for (_, target) in self.0.extract_if(.., |(it, _)| !wanted.contains(it)) {
            umount2(&target, MntFlags::MNT_DETACH)
                .step("unmount a volume")
                .unwrap_or_else(log);
        }
        for volume in wanted {
            if !self.0.iter().any(|(it, _)| *it == volume) {
                let step = format!("mount the volume {} at {}", volume.name, volume.path);
                let target = mount(&volume).step(step)?;
                self.0.push((volume, target));
            }
        }
        Ok(())
    }
}

fn mount(volume: &VolumeMount) -> io::Result<PathBuf> {
    make_mount_point(&volume.path)?;
    let target = fs::canonicalize(&volume.path)?;
    let relay = postern_mount::mount(postern_mount::open_device()?, volume, &target)?;
    read_far_ahead(&target)
        .step("have a volume read ahead")
        .unwrap_or_else(log);
    relay.start(connect_as_root, None)?;
    Ok(target)
}

/// A filesystem's own answer can only lower the kernel's 128 KiB.
fn read_far_ahead(target: &Path) -> io::Result<()> {
    let path = CString::new(target.as_os_str().as_bytes())?;
    // SAFETY: it holds only numbers.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the call reads a C string and writes one statx. It asks the filesystem nothing.
    Errno::result(unsafe {
        libc::statx(
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_STATX_DONT_SYNC,
            0,
            &raw mut found,
        )
    })?;
    let (major, minor) = (found.stx_dev_major, found.stx_dev_minor);
    fs::write(
        format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"),
        READ_AHEAD_KIB,
    )
}

fn connect_as_root() -> io::Result<TcpStream> {
    let address = |ip, port| SockaddrIn::from(SocketAddrV4::new(ip, port));
    let socket = socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    let take = |port| bind(socket.as_raw_fd(), &address(GUEST_V4, port)).ok();
    ROOTS_PORTS
        .rev()
        .find_map(take)
        .ok_or(io::ErrorKind::AddrInUse)?;
    connect(socket.as_raw_fd(), &address(GATEWAY_V4, VOLUME_PORT))?;
    Ok(socket.into())
}
