//! What can go wrong, sorted by who can mend it. Every message is written for the user.

use postern_netpolicy::PolicyError;
use postern_store::StoreError;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    #[error("its memory cannot be resumed here: {0}; `postern reset` boots its disk afresh")]
    Incompatible(String),
    /// Worth trying again shortly.
    #[error("{0}")]
    Unavailable(String),
    /// The owner's budget or a cap is in the way. `code` is for programs.
    #[error("{message}")]
    OverLimit { code: &'static str, message: String },
    /// Nothing was done, and the node that has it now can be asked.
    #[error("the sandbox is moving to another node; try again shortly")]
    Moved,
    /// A saved layer is missing, or is not as it was written.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn no_sandbox(reference: &str) -> Error {
        Error::NotFound(format!(
            "sandbox {reference:?} was not found; `postern ls` lists the ones that exist"
        ))
    }

    pub(crate) fn guarded_cannot_freeze() -> Error {
        Error::Conflict(
            "a guarded command has no VM, so it has no versions and cannot be frozen".into(),
        )
    }

    pub(crate) fn shutting_down() -> Error {
        Error::Unavailable("the gateway is shutting down; try again once it is back".into())
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Error {
        match error {
            StoreError::NotHere => Error::Moved,
            StoreError::Outdated => Error::Conflict(error.to_string()),
            StoreError::DiskFull | StoreError::Unresponsive => {
                Error::Unavailable(error.to_string())
            }
            error => Error::Failed(error.to_string()),
        }
    }
}

impl From<PolicyError> for Error {
    fn from(error: PolicyError) -> Error {
        Error::Invalid(error.to_string())
    }
}

pub trait Context<T> {
    /// Turns any failure into [`Error::Failed`], naming the step and every cause.
    fn context(self, step: &str) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for std::result::Result<T, E> {
    fn context(self, step: &str) -> Result<T> {
        self.map_err(|error| {
            let mut message = format!("{step}: {error}");
            for cause in std::iter::successors(error.source(), |cause| cause.source()) {
                let cause = cause.to_string();
                if !message.contains(&cause) {
                    message = format!("{message}: {cause}");
                }
            }
            Error::Failed(message)
        })
    }
}
