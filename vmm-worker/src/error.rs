//! What can go wrong, worded for the operator.

use std::path::Path;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request itself is wrong.
    #[error("{0}")]
    Invalid(String),
    /// This host cannot run the worker. The text names the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// The saved memory cannot run here. The version is intact, and its disk still boots.
    #[error("the saved VM cannot be restored here: {0}")]
    Incompatible(String),
    /// The worker refused a command or broke the protocol.
    #[error("the worker failed: {0}")]
    Worker(String),
    #[error("cannot {step}: {cause}")]
    Failed { step: String, cause: Cause },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the step that failed.
pub(crate) trait Step<T> {
    fn step(self, step: &str) -> Result<T>;
    fn step_on(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<Cause>> Step<T> for Result<T, E> {
    fn step(self, step: &str) -> Result<T> {
        self.map_err(|cause| Error::Failed {
            step: step.to_owned(),
            cause: cause.into(),
        })
    }

    fn step_on(self, verb: &str, path: &Path) -> Result<T> {
        self.or_else(|cause| Err(cause).step(&format!("{verb} {}", path.display())))
    }
}

pub(crate) fn damaged(what: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what)
}

/// A worker's or guest's words, made short and safe for a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.trim()
        .chars()
        .take(1000)
        .map(|c| if c.is_ascii_graphic() { c } else { ' ' })
        .collect()
}
