//! The `postern` binary as its users run it, each test with a gateway and a world of its own.
//!
//! `POSTERN_TEST_WORKER` (default `emulated`) and `POSTERN_TEST_BINARY` (default: the one just
//! built) choose what is tested; `elsewhere` uses them to run `story` again on other terms.

mod support;

mod api;
mod backups;
mod clients;
mod crashes;
mod elsewhere;
mod guard;
mod learning;
mod lifecycle;
mod oauth;
mod policy_changes;
mod policy_commands;
mod secrets;
mod story;
mod templates;
mod versions;
