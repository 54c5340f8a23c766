//! The `postern` binary as its users run it, each test with a gateway and a world of its own.
//!
//! `POSTERN_TEST_WORKER` (default `emulated`) and `POSTERN_TEST_BINARY` (default: the one just
//! built) choose what is tested; `elsewhere` uses them to run `story` again on other terms.

mod access;
mod agents;
mod api;
mod approvals;
mod attribution;
mod backups;
mod blocked;
mod bounds;
mod browser;
mod browser_trust;
mod build_mounts;
mod builds;
mod bursting;
mod calls;
mod clients;
mod cluster;
mod console;
mod crashes;
mod databases;
mod e2b;
mod elsewhere;
mod forward;
mod giving_back;
mod guard;
mod https;
mod interpreter;
mod jobs;
mod learning;
mod lifecycle;
mod limits;
mod minted;
mod noise;
mod oauth;
mod operating;
mod outages;
mod own_authority;
mod policy_answers;
mod policy_changes;
mod policy_commands;
mod postgres;
mod pressure;
mod private_networks;
mod retention;
mod revisions;
mod rootless;
mod run;
mod scopes;
mod sdks;
mod secrets;
mod soak;
mod ssh;
mod story;
mod templates;
mod tenants;
mod terminal;
mod tutorials;
mod upgrade;
mod versions;
mod volumes;

use postern_harness::support;
