//! E2B's process service: commands and terminals.

pub(crate) mod calls;
mod events;
mod output;
pub(crate) mod pipe;
pub(crate) mod reaper;
pub(crate) mod running;
pub(crate) mod spawn;
mod stream;
