//! The gateway as its users meet it: the binary, its commands and its URLs.

mod counter;
mod developer;
mod disk;
mod gateway;
mod guarded;
mod http;
mod meminfo;
mod programs;
mod registries;
mod run;
mod s3;
mod site;
mod visitor;

pub use counter::{COUNTER, Counter};
pub use developer::Developer;
pub use disk::{Disk, enter_own_mounts};
pub use gateway::Gateway;
pub(crate) use gateway::cache;
pub use guarded::Guarded;
pub use http::Answer;
pub use meminfo::Meminfo;
pub use programs::bundle;
pub use registries::Registries;
pub use run::{Finished, Run, Started};
pub use s3::{make_bucket, start_s3, use_s3};
pub use site::{NODES, Site};
pub use visitor::Visitor;

use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Cargo puts it in the folder above the running test's.
pub fn binary() -> PathBuf {
    let chosen = std::env::var_os("POSTERN_TEST_BINARY");
    let built = || {
        let test = std::env::current_exe().unwrap();
        test.parent().unwrap().with_file_name("postern")
    };
    chosen.map_or_else(built, PathBuf::from)
}

/// For a user to whom the build's own folder may be closed.
pub fn install_binary(path: &Path) {
    if std::fs::hard_link(binary(), path).is_err() {
        copy_binary(path);
    }
}

/// By another process: a child that another test forks meanwhile would hold the copy open for
/// writing, and so keep it from being run.
pub fn copy_binary(path: &Path) {
    std::process::Command::new("cp")
        .arg(binary())
        .arg(path)
        .succeed();
}

pub fn worker() -> String {
    std::env::var("POSTERN_TEST_WORKER").unwrap_or("emulated".into())
}

/// A program that a script in `tools/` installs.
pub fn tool(path: &str) -> PathBuf {
    let tool = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .join("target")
        .join(path);
    assert!(
        tool.exists(),
        "{path} is missing; run `make test-setup` and tools/test-tools"
    );
    tool
}

pub fn send(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

/// A field of `/proc/PID/smaps_rollup` or `status`, in KiB.
pub fn kib_of(pid: u32, file: &str, field: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

/// Panics unless `condition` comes true in good time.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    crate::wait_until_blocking(what, condition).unwrap();
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

/// Calls `step` over and over on a thread of its own while `work` runs. Returns how often.
pub fn meanwhile(mut step: impl FnMut() + Send, work: impl FnOnce()) -> usize {
    let (working, ended) = std::sync::mpsc::channel::<()>();
    std::thread::scope(move |scope| {
        let repeating = scope.spawn(move || {
            let goes_on = |_: &()| ended.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty);
            std::iter::repeat_with(&mut step)
                .take_while(goes_on)
                .count()
        });
        // Dropped also when `work` panics.
        let working = working;
        work();
        drop(working);
        repeating.join().unwrap()
    })
}
