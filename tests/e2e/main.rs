//! The `postern` binary as its users run it, each test with a gateway and a world of its own.
//!
//! `POSTERN_TEST_WORKER` (default `emulated`) and `POSTERN_TEST_BINARY` (default: the one just
//! built) choose what is tested; `elsewhere` uses them to run `story` again on other terms.

mod support;

mod access;
mod api;
mod backups;
mod browser;
mod clients;
mod cluster;
mod console;
mod crashes;
mod e2b;
mod elsewhere;
mod forward;
mod guard;
mod https;
mod interpreter;
mod learning;
mod lifecycle;
mod limits;
mod noise;
mod oauth;
mod operating;
mod policy_changes;
mod policy_commands;
mod postgres;
mod scopes;
mod sdks;
mod secrets;
mod soak;
mod story;
mod templates;
mod terminal;
mod versions;
