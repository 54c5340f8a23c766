//! The images that are the base image with more of Debian's packages.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use postern_common::Context;

use super::BaseImage;
use super::build::{self, DISK, DISK_BYTES, DOWNLOAD_REMEDY};
use super::cache_entry::{CacheEntry, CachedImage};
use super::error::{ImageError, cannot};
use super::extract::extract;

pub(crate) struct Derived {
    /// In the cache, and of its step in the recipe.
    name: &'static str,
    /// Raised whenever the image's content changes; older ones are rebuilt.
    recipe: u32,
    adds: &'static str,
}

impl Derived {
    /// The server is not in it, so that a new release of Postern downloads nothing.
    pub const INTERPRETER: Derived = Derived {
        name: crate::CODE_INTERPRETER,
        recipe: 1,
        adds: "IPython, numpy, pandas and matplotlib",
    };
    pub const AGENT: Derived = Derived {
        name: "agent",
        recipe: 1,
        adds: "gh, ripgrep, jq, make and a C compiler",
    };

    /// As [`BaseImage::ensure`]. Its disk boots with the base kernel, and must never be written to.
    pub fn ensure(
        &self,
        cache: &Path,
        base: &BaseImage,
        progress: &dyn Fn(&str),
    ) -> postern_common::Result<CachedImage> {
        let entry = CacheEntry {
            name: self.name,
            recipe: self.recipe,
            files: &[DISK],
            made_from: Some(&base.id),
        };
        if let Some(image) = entry.look(cache) {
            return Ok(image);
        }
        let build = |scratch: &Path, into: &Path| {
            self.build(base, &scratch.join("root"), &into.join(DISK), progress)
        };
        let built = build::check_host(cache).and_then(|()| entry.fill(cache, progress, build));
        built.context(&format!("cannot build the {} image", self.name))
    }

    fn build(
        &self,
        base: &BaseImage,
        root: &Path,
        disk: &Path,
        progress: &dyn Fn(&str),
    ) -> Result<String, ImageError> {
        let started = Instant::now();
        let name = self.name;
        progress(&format!(
            "Building the {name} image. This happens once and takes a minute or two"
        ));

        progress("[1/3] Copying the base image");
        extract(&base.disk, root)?;
        build::configure_dpkg(root)?;
        copy_name_resolution(root)?;

        progress(&format!("[2/3] Installing {}", self.adds));
        let step = name.replace('-', "_");
        build::recipe(root, &step).run("installing packages", DOWNLOAD_REMEDY)?;

        progress("[3/3] Writing the disk");
        build::write_disk(root, disk, DISK_BYTES)?;

        let seconds = started.elapsed().as_secs();
        progress(&format!("Built the {name} image in {seconds} s"));
        build::identify(disk, self.recipe)
    }
}

/// The recipe removes these files again.
fn copy_name_resolution(root: &Path) -> Result<(), ImageError> {
    for name in ["etc/resolv.conf", "etc/hosts"] {
        let (own, copy) = (Path::new("/").join(name), root.join(name));
        if own.exists() {
            // apt downloads as an unprivileged user.
            fs::copy(&own, &copy)
                .and_then(|_| fs::set_permissions(&copy, fs::Permissions::from_mode(0o644)))
                .map_err(cannot("copy", &own))?;
        }
    }
    Ok(())
}
