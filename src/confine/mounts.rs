//! Mounts that are held by descriptor, so that they can be carried into a new root.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

pub const NONE: Option<&str> = None;
pub const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
pub const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
/// The device can be written, but not its file's mode.
pub const DEVICE: u64 = READ_ONLY & !libc::MOUNT_ATTR_NODEV;

/// A copy of the mounts at and below a path, attached nowhere yet.
pub struct Tree(File);

impl Tree {
    /// A final link is not followed.
    pub fn copy(path: &Path, attributes: u64) -> io::Result<Tree> {
        Tree::open(libc::AT_FDCWD, path, libc::AT_SYMLINK_NOFOLLOW, attributes)
    }

    pub fn of(file: &File, attributes: u64) -> io::Result<Tree> {
        Tree::open(
            file.as_raw_fd(),
            Path::new(""),
            libc::AT_EMPTY_PATH,
            attributes,
        )
    }

    fn open(folder: RawFd, path: &Path, flags: i32, attributes: u64) -> io::Result<Tree> {
        let flags = (flags | libc::AT_RECURSIVE).cast_unsigned();
        let flags = flags | libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
        let opened = path.with_nix_path(|path| {
            // SAFETY: the path is a C string that outlives the call.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_open_tree, folder, path.as_ptr(), flags)
            })
        })??;
        // SAFETY: the kernel has just made this descriptor for us.
        let tree = unsafe { File::from_raw_fd(opened as RawFd) };
        set_attributes(&tree, libc::AT_RECURSIVE, attributes)?;
        Ok(Tree(tree))
    }

    pub fn is_folder(&self) -> io::Result<bool> {
        Ok(self.0.metadata()?.is_dir())
    }

    /// A final link is covered, not followed.
    pub fn attach(self, target: &Path) -> io::Result<()> {
        let (tree, flags) = (self.0.as_raw_fd(), libc::MOVE_MOUNT_F_EMPTY_PATH);
        let here = libc::AT_FDCWD;
        target.with_nix_path(|target| {
            let (source, target) = (c"".as_ptr(), target.as_ptr());
            // SAFETY: both paths are C strings that outlive the call.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_move_mount, tree, source, here, target, flags)
            })
        })??;
        Ok(())
    }
}

/// Only the mount that `file` is the root of, unless `flags` has `AT_RECURSIVE`.
pub fn set_attributes(file: &File, flags: i32, attributes: u64) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let (file, flags, size) = (
        file.as_raw_fd(),
        flags | libc::AT_EMPTY_PATH,
        size_of_val(&change),
    );
    // SAFETY: the call reads an empty C string, and `size` bytes of `change`.
    let changed = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            file,
            c"".as_ptr(),
            flags,
            &raw const change,
            size,
        )
    };
    Ok(Errno::result(changed).map(drop)?)
}

pub fn tmpfs(target: &Path, options: &str, flags: MsFlags) -> io::Result<()> {
    let flags = flags | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    Ok(mount(
        Some("tmpfs"),
        target,
        Some("tmpfs"),
        flags,
        Some(options),
    )?)
}

/// Shows an empty folder or an empty file in its place.
pub fn cover(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        return tmpfs(path, "mode=755", MsFlags::MS_RDONLY);
    }
    Tree::copy(Path::new("/dev/null"), DEVICE)?.attach(path)
}
