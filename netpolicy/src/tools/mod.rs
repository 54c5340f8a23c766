//! What `postern policy` prints. Results display for people and serialise for `--json`.

mod diff;
mod explain;
mod grants;
mod learn;
mod probe;
mod replay;
mod ruling;
mod run_tests;
mod samples;
mod undone;
mod warnings;

pub use diff::{Diff, diff};
pub use explain::{Explanation, Stage, Step, explain, explain_target, outcome_of};
pub use grants::grant_obstacle;
pub use learn::{learn, learn_from};
pub use probe::TrafficChange;
pub use replay::{Replay, Replayed, replay};
pub use ruling::{Effect, Ruling};
pub use run_tests::{TestReport, TestResult, run_tests};
pub use warnings::{Warning, WarningKind};

/// `1 rule`, `2 rules`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
