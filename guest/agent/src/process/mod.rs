//! E2B's process service: commands and terminals.

mod calls;
mod messages;
mod output;
mod pipe;
mod reaper;
mod running;
mod spawn;
mod stream;

use std::collections::BTreeMap;

pub(crate) use calls::Call;
pub(crate) use reaper::start_reaping;
pub(crate) use running::Processes;

use crate::rpc::Error;

pub(crate) type Environment = BTreeMap<String, String>;

pub(crate) fn check_environment(environment: &Environment) -> Result<(), Error> {
    for (name, value) in environment {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!(
                "cannot set the variable {name:?}: it needs a name without `=`, and no NUL"
            )));
        }
    }
    Ok(())
}
