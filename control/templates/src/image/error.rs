//! Why an image could not be built.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("building an image needs {missing}; install with `sudo apt-get install {packages}`")]
    Missing { missing: String, packages: String },
    #[error(
        "this host's debian-archive-keyring is too old to verify Debian's archive; install that \
         package from Debian 12 or Ubuntu 24.04"
    )]
    OldKeyring,
    #[error(
        "an image cannot be built in {}, which is mounted noexec; set POSTERN_CACHE to a folder \
         on another filesystem", .0.display()
    )]
    NoExec(PathBuf),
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

pub(super) fn cannot(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(io::Error) -> ImageError + use<> {
    let path = path.to_owned();
    move |cause| ImageError::Io {
        action,
        path,
        cause,
    }
}
