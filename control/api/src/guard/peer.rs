//! Who is at the other end of a guard socket, and which namespace they may ask a link for.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::libc;
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use nix::unistd::geteuid;
use postern_netpolicy::Namespace;
use tokio::net::UnixStream;

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    /// The gateway's own user, who could read the admin key.
    Own,
    Other {
        uid: u32,
    },
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Peer> {
        match stream.peer_cred()?.uid() {
            uid if uid == geteuid().as_raw() => Ok(Peer::Own),
            uid => Ok(Peer::Other { uid }),
        }
    }

    /// Anyone can open the host's namespace, so another user's must be one that they made.
    pub fn namespace(self, descriptor: OwnedFd) -> io::Result<Namespace> {
        // Other file systems give the requests below other meanings.
        if fstatfs(&descriptor)?.filesystem_type() != NSFS_MAGIC {
            return Err(io::Error::other("that is no namespace"));
        }
        let file = File::from(descriptor);
        let is_hosts = is_same(&file, "/proc/self/ns/net")?;
        let is_theirs = match self {
            Peer::Own => true,
            Peer::Other { uid } => maker_of(&file)? == Some(uid),
        };
        if is_hosts || !is_theirs {
            return Err(io::Error::other("that namespace is not the command's own"));
        }
        Ok(OwnedFd::from(file).into())
    }
}

/// Who made the user namespace that owns `namespace`. `None` for the gateway's own.
fn maker_of(namespace: &File) -> io::Result<Option<u32>> {
    // SAFETY: the request takes no argument.
    let owner = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) };
    // SAFETY: the kernel has just made this descriptor for us.
    let owner = unsafe { File::from_raw_fd(nix::Error::result(owner)?) };
    let mut uid: libc::uid_t = 0;
    // SAFETY: the request writes one `uid_t`.
    let asked = unsafe { libc::ioctl(owner.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut uid) };
    nix::Error::result(asked)?;
    Ok((!is_same(&owner, "/proc/self/ns/user")?).then_some(uid))
}

fn is_same(namespace: &File, path: &str) -> io::Result<bool> {
    Ok(namespace.metadata()?.ino() == std::fs::metadata(path)?.ino())
}
