//! A confined command's volumes. A process beside it carries their requests to the gateway.

use std::fs::{self, File};
use std::io;
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::{ForkResult, fork};
use postern_mount::{DEVICE, Relay};
use postern_netpolicy::{GATEWAY_V4, VOLUME_PORT};

use super::keeper::release_streams;
use super::restrict::Restrictions;
use super::spec::Spec;

/// While the host's `/dev` is still there.
pub fn open_devices(spec: &Spec) -> Result<Vec<File>> {
    let devices = spec.volumes.iter().map(|_| postern_mount::open_device());
    devices.collect::<io::Result<_>>().with_context(|| {
        format!("volumes need {DEVICE}; install fuse3, which opens it to all users")
    })
}

/// While the command's root can still be written.
pub fn make_mount_points(spec: &Spec) -> Result<()> {
    spec.volumes.iter().try_for_each(|volume| {
        fs::create_dir_all(&volume.path)
            .with_context(|| format!("cannot make {} for volume {}", volume.path, volume.name))
    })
}

/// Call it with no other thread. The relays end with all other processes of the command.
pub fn mount(spec: &Spec, devices: Vec<File>, restrictions: &mut Restrictions) -> Result<()> {
    for (volume, device) in spec.volumes.iter().zip(devices) {
        let mounted = postern_mount::mount(device, volume, Path::new(&volume.path));
        let relay = mounted
            .with_context(|| format!("cannot mount volume {} at {}", volume.name, volume.path))?;
        // SAFETY: this is the only thread, so the child finds no lock held.
        if let ForkResult::Child = unsafe { fork() }? {
            let _ = carry(spec, relay, restrictions);
            // SAFETY: the parent's values and buffers are its own to drop and flush.
            unsafe { libc::_exit(1) }
        }
    }
    Ok(())
}

fn carry(spec: &Spec, relay: Relay, restrictions: &mut Restrictions) -> Result<()> {
    release_streams()?;
    restrictions.apply()?;
    let owner = (spec.account.uid.as_raw(), spec.account.gid.as_raw());
    relay.start(
        || TcpStream::connect((GATEWAY_V4, VOLUME_PORT)),
        Some(owner),
    )?;
    loop {
        std::thread::park();
    }
}
