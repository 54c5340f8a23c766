//! The built-in images: Debian disks and the kernel that boots them, built once and kept in a cache.

mod build;
mod cache_entry;
mod extract;
pub(crate) mod initramfs;
mod interpreter;
mod kernel;
mod tool;

pub(crate) use build::write_disk;
pub(crate) use interpreter::InterpreterImage;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cache_entry::{CacheEntry, Shelved};

/// Raised whenever the image's content or the layout of its folder changes; older ones are rebuilt.
const RECIPE: u32 = 1;

const DISK: &str = "disk.raw";
const VMLINUX: &str = "vmlinux";
const VMLINUZ: &str = "vmlinuz";
const MODULES: &str = "modules";
const BOOT_MODULES: &str = "boot-modules";

const SHELF: CacheEntry = CacheEntry {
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

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("building an image needs root; run `sudo postern prepare` with the template's name")]
    NotRoot,
    #[error("building an image needs {missing}; install with `sudo apt-get install {packages}`")]
    Missing { missing: String, packages: String },
    #[error("{step} failed ({status}). Its last output:\n{output}{remedy}")]
    Tool {
        step: &'static str,
        status: std::process::ExitStatus,
        output: String,
        remedy: &'static str,
    },
    #[error("cannot extract the kernel from Debian's bzImage: {0}")]
    Kernel(String),
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
}

impl BaseImage {
    /// Whether this host has what a build needs.
    pub fn check_host() -> Result<(), ImageError> {
        build::check_host()
    }

    /// The image in `cache`, if it is complete and made by the current recipe.
    pub fn cached(cache: &Path) -> Option<BaseImage> {
        SHELF.look(cache).map(BaseImage::at)
    }

    /// The image in `cache`, built first if need be. A build blocks for minutes and needs root and
    /// Debian's archive; `progress` receives lines to show to a person.
    pub fn ensure(cache: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<BaseImage, ImageError> {
        if let Some(image) = BaseImage::cached(cache) {
            return Ok(image);
        }
        build::check_host()?;
        let build = |scratch: &Path, into: &Path| build::build(scratch, into, progress);
        SHELF.fill(cache, progress, build).map(BaseImage::at)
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

    fn at(Shelved { folder, id }: Shelved) -> BaseImage {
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

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> ImageError + use<> {
    let path = path.to_owned();
    move |cause| ImageError::Io {
        action,
        path,
        cause,
    }
}

#[cfg(test)]
mod tests;
