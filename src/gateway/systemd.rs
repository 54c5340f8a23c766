//! Tells systemd how a `Type=notify` service is doing. Without systemd this does nothing.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::home;

pub(super) const READY: &str = "READY=1";
pub(super) const RELOADING: &str = "RELOADING=1";
pub(super) const STOPPING: &str = "STOPPING=1";

pub(super) fn notify(state: &str) {
    let send = |socket: String| -> io::Result<usize> {
        let address = match socket.strip_prefix('@') {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&socket)?,
        };
        UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address)
    };
    if let Some(Err(error)) = home::variable("NOTIFY_SOCKET").map(send) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
