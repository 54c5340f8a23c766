//! The built-in images: Debian disks and the kernel that boots them, built once and kept in a cache.

mod build;
mod cache_entry;
mod derived;
mod error;
mod extract;
pub(crate) mod initramfs;
mod kernel;
mod tool;

pub(crate) use build::{DISK, write_disk};
pub(crate) use cache_entry::CachedImage;
pub(crate) use derived::Derived;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use build::{BOOT_MODULES, MODULES, RECIPE, VMLINUX, VMLINUZ};
use cache_entry::CacheEntry;
pub use error::ImageError;

const BASE_ENTRY: CacheEntry = CacheEntry {
    name: crate::BASE,
    recipe: RECIPE,
    files: &[DISK, VMLINUX, VMLINUZ, MODULES, BOOT_MODULES],
    made_from: None,
};

/// A complete base image in the cache. Its files must never be written to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseImage {
    /// Differs between any two builds. It does not cover the agent, which is in the initramfs.
    pub id: String,
    /// The root filesystem: ext4 in a sparse raw file.
    pub disk: PathBuf,
    /// The kernel as an ELF file.
    pub vmlinux: PathBuf,
    /// The kernel as a bzImage.
    pub vmlinuz: PathBuf,
    /// The kernel's `/lib/modules/VERSION` tree.
    pub modules: PathBuf,
    boot_modules: PathBuf,
}

impl BaseImage {
    /// Whether this host has what a build needs.
    pub fn check_host(cache: &Path) -> Result<(), ImageError> {
        build::check_host(cache)
    }

    /// The image in `cache`, if it is complete and made by the current recipe.
    pub fn cached(cache: &Path) -> Option<BaseImage> {
        BASE_ENTRY.look(cache).map(BaseImage::at)
    }

    /// The image in `cache`, built first if need be. A build blocks for minutes and needs root, if
    /// only of a user namespace, and Debian's archive; `progress` receives lines to show to a person.
    pub fn ensure(cache: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<BaseImage, ImageError> {
        if let Some(image) = BaseImage::cached(cache) {
            return Ok(image);
        }
        build::check_host(cache)?;
        let build = |scratch: &Path, into: &Path| build::build(scratch, into, progress);
        BASE_ENTRY.fill(cache, progress, build).map(BaseImage::at)
    }

    /// A cpio archive of the agent and the modules it loads. The same inputs give the same bytes.
    pub fn initramfs(&self) -> Result<Vec<u8>, ImageError> {
        initramfs::pack(&self.boot_modules)
    }

    /// As `uname -r` prints it.
    pub(crate) fn kernel_release(&self) -> io::Result<String> {
        kernel::release(&fs::read(&self.vmlinuz)?)
            .ok_or(io::Error::other("the kernel names no release"))
    }

    fn at(CachedImage { folder, id }: CachedImage) -> BaseImage {
        BaseImage {
            id,
            disk: folder.join(DISK),
            vmlinux: folder.join(VMLINUX),
            vmlinuz: folder.join(VMLINUZ),
            modules: folder.join(MODULES),
            boot_modules: folder.join(BOOT_MODULES),
        }
    }
}

#[cfg(test)]
mod tests;
