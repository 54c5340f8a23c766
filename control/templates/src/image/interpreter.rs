//! The code interpreter's image: the base image with more of Debian's packages.
//!
//! The server is not in it, so that a new release of Postern downloads nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::build::{self, DISK_BYTES, DOWNLOAD_REMEDY};
use super::cache_entry::{CacheEntry, Shelved};
use super::extract::extract;
use super::{BaseImage, DISK, ImageError, cannot};

/// Raised whenever the image's content changes; older ones are rebuilt.
const RECIPE: u32 = 1;

/// Its disk boots with the kernel of the base image, and must never be written to.
pub(crate) struct InterpreterImage {
    pub id: String,
    pub disk: PathBuf,
}

impl InterpreterImage {
    /// As [`BaseImage::ensure`].
    pub fn ensure(
        cache: &Path,
        base: &BaseImage,
        progress: &dyn Fn(&str),
    ) -> Result<InterpreterImage, ImageError> {
        let cache_entry = CacheEntry {
            name: crate::CODE_INTERPRETER,
            recipe: RECIPE,
            files: &[DISK],
            made_from: Some(&base.id),
        };
        let Shelved { folder, id } = match cache_entry.look(cache) {
            Some(image) => image,
            None => {
                build::check_host()?;
                cache_entry.fill(cache, progress, |scratch, into| {
                    build(base, &scratch.join("root"), &into.join(DISK), progress)
                })?
            }
        };
        let disk = folder.join(DISK);
        Ok(InterpreterImage { id, disk })
    }
}

fn build(
    base: &BaseImage,
    root: &Path,
    disk: &Path,
    progress: &dyn Fn(&str),
) -> Result<String, ImageError> {
    let started = Instant::now();
    progress("Building the code-interpreter image. This happens once and takes a minute or two");

    progress("[1/3] Copying the base image");
    extract(&base.disk, root)?;
    build::configure_dpkg(root)?;
    lend_name_resolution(root)?;

    progress("[2/3] Installing IPython, numpy, pandas and matplotlib");
    build::recipe(root, "interpreter").run("installing packages", DOWNLOAD_REMEDY)?;

    progress("[3/3] Writing the disk");
    build::write_disk(root, disk, DISK_BYTES)?;

    let seconds = started.elapsed().as_secs();
    progress(&format!("Built the code-interpreter image in {seconds} s"));
    build::identify(disk, RECIPE)
}

/// The recipe removes these files again.
fn lend_name_resolution(root: &Path) -> Result<(), ImageError> {
    for name in ["etc/resolv.conf", "etc/hosts"] {
        let (own, lent) = (Path::new("/").join(name), root.join(name));
        if own.exists() {
            // apt downloads as an unprivileged user.
            fs::copy(&own, &lent)
                .and_then(|_| fs::set_permissions(&lent, fs::Permissions::from_mode(0o644)))
                .map_err(cannot("copy", &own))?;
        }
    }
    Ok(())
}
