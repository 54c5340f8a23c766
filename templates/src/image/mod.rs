//! The base image: a Debian disk and the kernel that boots it, built once and kept in a cache.

mod build;
mod initramfs;
mod kernel;
mod tool;

pub(crate) use build::write_disk;

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Raised whenever the image's content or the layout of its folder changes; older ones are rebuilt.
const RECIPE: u32 = 1;

const LINK: &str = "base";
const LOCK: &str = "base.lock";
const STAGING: &str = "base.partial";
const FOLDER_PREFIX: &str = "base-";

const MANIFEST: &str = "image.json";
const DISK: &str = "disk.raw";
const VMLINUX: &str = "vmlinux";
const VMLINUZ: &str = "vmlinuz";
const MODULES: &str = "modules";
const BOOT_MODULES: &str = "boot-modules";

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
    #[error("building the base image needs root; run `sudo postern prepare`")]
    NotRoot,
    #[error(
        "building the base image needs {missing}; install with `sudo apt-get install {packages}`"
    )]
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

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    id: String,
}

impl BaseImage {
    /// Whether this host has what a build needs.
    pub fn check_host() -> Result<(), ImageError> {
        build::check_host()
    }

    /// The image in `cache`, if it is complete and made by the current recipe.
    pub fn cached(cache: &Path) -> Option<BaseImage> {
        let folder = fs::canonicalize(cache.join(LINK)).ok()?;
        let manifest = fs::read(folder.join(MANIFEST)).ok()?;
        let manifest: Manifest = serde_json::from_slice(&manifest).ok()?;
        let complete = [DISK, VMLINUX, VMLINUZ, MODULES, BOOT_MODULES]
            .iter()
            .all(|name| folder.join(name).exists());
        (manifest.version == RECIPE && complete).then(|| BaseImage::at(&folder, manifest.id))
    }

    /// The image in `cache`, built first if need be. A build blocks for minutes and needs root and
    /// Debian's archive; `progress` receives lines to show to a person.
    pub fn ensure(cache: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<BaseImage, ImageError> {
        if let Some(image) = BaseImage::cached(cache) {
            return Ok(image);
        }
        build::check_host()?;
        BaseImage::fill(cache, progress, |scratch, into| {
            build::build(scratch, into, progress)
        })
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

    /// Publishes what `build` makes, unless another builder gets there first. `build` receives a
    /// scratch folder and the folder to fill, and returns the image's id.
    fn fill(
        cache: &Path,
        progress: &dyn Fn(&str),
        build: impl FnOnce(&Path, &Path) -> Result<String, ImageError>,
    ) -> Result<BaseImage, ImageError> {
        fs::create_dir_all(cache).map_err(cannot("create", cache))?;
        let cache = fs::canonicalize(cache).map_err(cannot("resolve", cache))?;
        let _lock = lock(&cache.join(LOCK), progress)?;
        if let Some(image) = BaseImage::cached(&cache) {
            return Ok(image);
        }

        let staging = Staging::create(cache.join(STAGING))?;
        let made = staging.0.join("image");
        fs::create_dir(&made).map_err(cannot("create", &made))?;
        let id = build(&staging.0, &made)?;
        let manifest = serde_json::json!(Manifest {
            version: RECIPE,
            id: id.clone()
        });
        fs::write(made.join(MANIFEST), manifest.to_string()).map_err(cannot("write to", &made))?;
        sync_tree(&made).map_err(cannot("sync", &made))?;

        let name = format!("{FOLDER_PREFIX}{id}");
        publish(&cache, &staging.0, &made, &name).map_err(cannot("publish to", &cache))?;
        Ok(BaseImage::at(&cache.join(name), id))
    }

    fn at(folder: &Path, id: String) -> BaseImage {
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

/// Holds a build in progress. Removed on drop or, if the builder was killed, by the next one.
struct Staging(PathBuf);

impl Staging {
    fn create(path: PathBuf) -> Result<Staging, ImageError> {
        if path.exists() {
            fs::remove_dir_all(&path).map_err(cannot("remove", &path))?;
        }
        // Private, because the unpacked tree has setuid programs.
        let created = fs::DirBuilder::new().mode(0o700).create(&path);
        created.map_err(cannot("create", &path))?;
        Ok(Staging(path))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

fn lock(path: &Path, progress: &dyn Fn(&str)) -> Result<File, ImageError> {
    let file = File::create(path).map_err(cannot("create", path))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            progress("Waiting for another process that is building the base image");
            file.lock().map_err(cannot("lock", path))?;
        }
        Err(TryLockError::Error(error)) => return Err(cannot("lock", path)(error)),
    }
    Ok(file)
}

/// Switches the link to the new image in one step. The image it replaces goes into `staging`, to
/// be removed with it; templates hold their own links to its disk.
fn publish(cache: &Path, staging: &Path, made: &Path, name: &str) -> io::Result<()> {
    for entry in fs::read_dir(cache)? {
        let entry = entry?;
        let old = entry.file_name();
        if old.to_string_lossy().starts_with(FOLDER_PREFIX) && entry.path().join(MANIFEST).exists()
        {
            fs::rename(entry.path(), staging.join(old))?;
        }
    }
    fs::rename(made, cache.join(name))?;
    symlink(name, staging.join(LINK))?;
    fs::rename(staging.join(LINK), cache.join(LINK))?;
    File::open(cache)?.sync_all()
}

fn sync_tree(folder: &Path) -> io::Result<()> {
    Ok(nix::unistd::syncfs(File::open(folder)?)?)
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
