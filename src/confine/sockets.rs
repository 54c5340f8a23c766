//! Covers the host's sockets that a command can see, for a kernel that cannot refuse them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::mounts;
use super::spec::Spec;
use crate::git::{Survey, walk};

/// `table` is the host's `/proc/net/unix`, which lacks what a container has bound. So the shares
/// are searched too.
pub fn cover(spec: &Spec, survey: &Survey, mut table: File) -> Result<()> {
    let mut text = Vec::new();
    table.read_to_end(&mut text)?;
    let bound = text.split(|byte| *byte == b'\n').filter_map(bound_path);
    let in_place = spec.shares.iter().filter(|it| it.target.is_none());
    let shared = Vec::from_iter(in_place.flat_map(|it| it.source.canonicalize()));
    let unread = walk(&shared, survey.roots(), false).sockets;
    let found = survey.sockets().iter().chain(&unread).map(PathBuf::as_path);
    for path in bound.chain(found).flat_map(Path::canonicalize) {
        let is_socket = path.metadata()?.file_type().is_socket();
        if is_socket && !shared.contains(&path) && !is_left_over(&path) {
            mounts::cover(&path).with_context(|| format!("cannot hide {}", path.display()))?;
        }
    }
    Ok(())
}

/// Such a file stays, so that the command can replace it. A server notices nothing of the question.
fn is_left_over(socket: &Path) -> bool {
    let ask = || -> io::Result<()> {
        // Its own path may be too long for an address.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(socket)?;
        UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", file.as_raw_fd()))
    };
    ask().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// From a line of `/proc/net/unix`, where it follows seven fields.
fn bound_path(line: &[u8]) -> Option<&Path> {
    let mut rest = line;
    for _ in 0..7 {
        let field = rest.trim_ascii_start();
        rest = &field[field.iter().position(|byte| *byte == b' ')? + 1..];
    }
    Some(Path::new(OsStr::from_bytes(rest))).filter(|path| path.is_absolute())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use nix::sys::stat::{Mode, SFlag};

    use super::*;

    #[test]
    fn a_socket_is_left_over_unless_it_has_a_server() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("server.sock");
        let server = UnixListener::bind(&path).unwrap();
        server.set_nonblocking(true).unwrap();
        assert!(!is_left_over(&path));
        assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        let unserved = folder.path().join("old.sock");
        nix::sys::stat::mknod(&unserved, SFlag::S_IFSOCK, Mode::S_IRWXU, 0).unwrap();
        assert!(is_left_over(&unserved));
    }
}
