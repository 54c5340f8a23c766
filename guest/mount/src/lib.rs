//! Mounts a volume in a VM or for a guarded command, and carries its requests to the gateway.

mod relay;
mod reply;

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::mount::MsFlags;
use nix::unistd::{getegid, geteuid};
use postern_protocol::volumes::VolumeMount;

pub use relay::Relay;

pub const DEVICE: &str = "/dev/fuse";

/// Opens a connection to the gateway's port for volumes.
pub type Connect = fn() -> io::Result<TcpStream>;

/// In the user namespace that is to mount it.
pub fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open(DEVICE)
}

/// Whoever uses the mount waits until the relay has started.
pub fn mount(device: File, volume: &VolumeMount, target: &Path) -> io::Result<Relay> {
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    flags.set(MsFlags::MS_RDONLY, volume.read_only);
    let options = format!(
        "fd={},rootmode=40000,user_id={},group_id={},allow_other,default_permissions",
        device.as_raw_fd(),
        geteuid(),
        getegid()
    );
    let source = format!("volume:{}", volume.name);
    nix::mount::mount(
        Some(&*source),
        target,
        Some("fuse.postern"),
        flags,
        Some(&*options),
    )?;
    Ok(Relay::new(device, volume.name.clone()))
}
