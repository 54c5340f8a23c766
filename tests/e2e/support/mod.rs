mod gateway;
mod http;
mod registries;
mod run;

pub use gateway::Gateway;
pub use http::Answer;
pub use registries::Registries;
pub use run::{Finished, Run, Started};

use std::path::PathBuf;

pub fn binary() -> PathBuf {
    let chosen = std::env::var_os("POSTERN_TEST_BINARY");
    chosen.map_or(env!("CARGO_BIN_EXE_postern").into(), PathBuf::from)
}

pub fn worker() -> String {
    std::env::var("POSTERN_TEST_WORKER").unwrap_or("emulated".into())
}

/// A program that `scripts/test-tools` installs.
pub fn tool(path: &str) -> PathBuf {
    let tool = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("target")
        .join(path);
    assert!(tool.exists(), "{path} is missing; run scripts/test-tools");
    tool
}

/// Panics unless `condition` comes true in good time.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    postern_harness::wait_until_blocking(what, condition).unwrap();
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}
