//! The story again: on the `kvm` worker, and with binaries that `cargo install` made.

use std::path::Path;
use std::process::{Command, Output};

use postern_harness::lab;

use crate::support::{assert_contains, binary};

const STORY: [&str; 3] = ["story::", "--test-threads=1", "--nocapture"];
const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_story_on_the_kvm_worker() {
    story_on_kvm(&binary());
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
    let binaries = sources.map(|source| {
        let root = scratch.path().join(source[0].trim_start_matches('-'));
        let mut install = Command::new("cargo");
        install.arg("install").args(source).arg("--root").arg(&root);
        // Shared, so that the dependencies are compiled once.
        install.env(
            "CARGO_TARGET_DIR",
            Path::new(env!("CARGO_TARGET_TMPDIR")).join("install"),
        );
        succeed(install.current_dir(scratch.path()));
        root.join("bin/postern")
    });
    std::fs::remove_dir_all(&copy).unwrap();

    for binary in binaries {
        let mut story = Command::new(std::env::current_exe().unwrap());
        story.args(STORY).env("POSTERN_TEST_BINARY", &binary);
        expect_whole_story(
            story
                .env("POSTERN_TEST_WORKER", "emulated")
                .output()
                .unwrap(),
        );
        story_on_kvm(&binary);
    }
}

fn story_on_kvm(binary: &Path) {
    let env = [
        ("POSTERN_TEST_WORKER", "kvm"),
        ("POSTERN_TEST_BINARY", binary.to_str().unwrap()),
    ];
    expect_whole_story(
        lab::run(std::env::current_exe().unwrap(), &STORY, &env, &[binary]).unwrap(),
    );
}

fn expect_whole_story(output: Output) {
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    assert_contains(&text, "3 passed; 0 failed");
}

fn succeed(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}
