//! Packs and unpacks tar streams, for image layers, `COPY` and `postern cp`.
//!
//! Paths and links mean what they would to a process whose root is `/`. In a guest that is the
//! point; on the host, call all but [`tree`] only inside [`confined`].

mod entries;
mod link;
mod pack;
pub mod tree;
mod unpack;

use std::io;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};

pub use link::append_symlink;
pub use pack::{Summary, pack, summarise};
pub use unpack::{MOUNT_STAGING, Mount, Placement, unpack, unpack_layer};

/// Runs `work` on a thread whose root is `root`, so that no path or link can lead out of it.
pub fn confined<T: Send>(
    root: &Path,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let enter_and_work = || {
        unshare(CloneFlags::CLONE_FS)?;
        std::os::unix::fs::chroot(root)?;
        std::env::set_current_dir("/")?;
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
        work()
    };
    let outcome = std::thread::scope(|scope| scope.spawn(enter_and_work).join());
    outcome.unwrap_or_else(|_| Err(io::Error::other("the archive could not be handled")))
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
