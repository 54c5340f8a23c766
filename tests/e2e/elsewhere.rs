//! Tests again, on other terms: on the `kvm` worker, and with binaries that `cargo install` made.

use std::path::Path;
use std::process::{Command, Output};

use postern_harness::lab::{Host, Lab};

use crate::support::{assert_contains, binary};

const STORY: &str = "story::";
const STORY_TESTS: usize = 3;
const IN_TURN: [&str; 2] = ["--test-threads=1", "--nocapture"];
const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_story_on_the_kvm_worker() {
    expect_passes(on_kvm(&binary(), &[STORY]), STORY_TESTS);
}

#[test]
#[ignore = "slow: make test-full"]
fn the_story_on_the_kvm_worker_under_linux_6_1() {
    let lab = Lab {
        host: Host::OldKernel,
        kept: None,
    };
    expect_passes(in_lab(lab, &binary(), &[STORY]), STORY_TESTS);
}

#[test]
#[ignore = "slow: make test-full"]
fn the_story_on_the_kvm_worker_in_a_container() {
    let lab = Lab {
        host: Host::Container,
        kept: None,
    };
    expect_passes(in_lab(lab, &binary(), &[STORY]), STORY_TESTS);
}

#[test]
#[ignore = "slow: make test-full"]
fn versions_on_the_kvm_worker() {
    let tests = [
        "random_histories",
        "holds_only_what_changed",
        "the_gateway_is_killed_at_each_step",
    ];
    expect_passes(on_kvm(&binary(), &tests), tests.len());
}

#[test]
#[ignore = "slow: make test-full"]
fn the_kvm_worker_shares_its_host() {
    let tests = [
        "a_burst_is_admitted",
        "no_faster_than_the_gateways_rates",
        "clock_is_kept_on_time",
    ];
    expect_passes(on_kvm(&binary(), &tests), tests.len());
}

#[test]
#[ignore = "slow: make test-full"]
fn the_kvm_worker_gives_back_what_its_guest_frees() {
    expect_passes(on_kvm(&binary(), &["what_a_guest_frees"]), 1);
}

#[test]
#[ignore = "slow: make test-full"]
fn freed_memory_and_files_are_reused_on_the_kvm_worker() {
    expect_passes(on_kvm(&binary(), &["histories_that_free_and_reuse"]), 1);
}

#[test]
#[ignore = "slow: make test-full"]
fn volumes_on_the_kvm_worker() {
    let tests = ["forks_write_to_one_volume", "random_file_operations"];
    expect_passes(on_kvm(&binary(), &tests), tests.len());
}

/// The lab's kernel is also one that cannot itself refuse a confined command the host's sockets.
#[test]
#[ignore = "slow: make test-full"]
fn an_ordinary_user_on_the_kvm_worker() {
    let tests = ["a_users_vm_runs", "a_hostile_command_reaches"];
    expect_passes(on_kvm(&binary(), &tests), tests.len());
}

#[test]
#[ignore = "slow: make test-full"]
fn cargo_install_gives_a_binary_that_needs_no_checkout() {
    let scratch = tempfile::tempdir().unwrap();
    let copy = scratch.path().join("checkout");
    succeed(
        Command::new("git")
            .args(["clone", "-q", CHECKOUT])
            .arg(&copy),
    );
    let url = format!("file://{}", copy.display());
    let sources = [["--git", &url], ["--path", copy.to_str().unwrap()]];
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
    // Cargo takes what it once built from a git source as fresh, whatever the commit.
    let mut clean = Command::new("cargo");
    clean.args(["clean", "--release", "--workspace", "--target-dir"]);
    succeed(clean.arg(&built).current_dir(&copy));
    let binaries = sources.map(|source| {
        let root = scratch.path().join(source[0].trim_start_matches('-'));
        let mut install = Command::new("cargo");
        install.arg("install").args(source).arg("--root").arg(&root);
        // So that the dependencies are compiled once: only `--path` reads the checkout's flags.
        install.env("CARGO_TARGET_DIR", &built).env("RUSTFLAGS", "");
        succeed(install.current_dir(scratch.path()));
        root.join("bin/postern")
    });
    std::fs::remove_dir_all(&copy).unwrap();

    for binary in binaries {
        let mut story = Command::new(std::env::current_exe().unwrap());
        story
            .arg(STORY)
            .args(IN_TURN)
            .env("POSTERN_TEST_BINARY", &binary);
        story.env("POSTERN_TEST_WORKER", "emulated");
        expect_passes(story.output().unwrap(), STORY_TESTS);
        expect_passes(on_kvm(&binary, &[STORY]), STORY_TESTS);
    }
}

fn on_kvm(binary: &Path, tests: &[&str]) -> Output {
    in_lab(Lab::default(), binary, tests)
}

fn in_lab(lab: Lab, binary: &Path, tests: &[&str]) -> Output {
    let env = [
        ("POSTERN_TEST_WORKER", "kvm"),
        ("POSTERN_TEST_BINARY", binary.to_str().unwrap()),
    ];
    let arguments = [tests, &IN_TURN, &["--include-ignored"]].concat();
    lab.run(
        std::env::current_exe().unwrap(),
        &arguments,
        &env,
        &[
            binary,
            Path::new("/usr/bin/newuidmap"),
            Path::new("/usr/bin/newgidmap"),
        ],
    )
    .unwrap()
}

fn expect_passes(output: Output, count: usize) {
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    assert_contains(&text, &format!(" {count} passed; 0 failed"));
}

fn succeed(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}
