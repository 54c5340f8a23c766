//! The last release's binary, installed so that today's can take its place.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use postern_harness::lab;
use serde_json::json;

use crate::support::{Gateway, Run, binary};

const PROGRAM: &str = "bin/postern";
const IMAGE: &str = "cache/base";

/// `tools/build-release` makes it.
fn released_binary() -> PathBuf {
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/released/postern");
    let binary = std::env::var_os("POSTERN_TEST_RELEASE").map_or(built, PathBuf::from);
    assert!(binary.exists(), "run tools/build-release");
    binary
}

/// How much the release gets of this machine's base image, whichever recipe made that.
pub enum Image {
    Whole,
    /// A blank disk, and no modules for templates to take.
    KernelOnly,
}

pub fn install(gateway: &Gateway, kind: Image) {
    let image = gateway.path("cache/released");
    fs::create_dir_all(&image).unwrap();
    let mut linked = vec!["vmlinux", "vmlinuz", "boot-modules"];
    match kind {
        Image::Whole => linked.extend(["disk.raw", "modules"]),
        Image::KernelOnly => {
            fs::create_dir(image.join("modules")).unwrap();
            let disk = fs::File::create(image.join("disk.raw")).unwrap();
            disk.set_len(10 << 30).unwrap();
        }
    }
    for name in linked {
        symlink(lab::base_image().unwrap().join(name), image.join(name)).unwrap();
    }
    let manifest = json!({"version": 1, "id": "1-released"});
    fs::write(image.join("image.json"), manifest.to_string()).unwrap();
    symlink(image, gateway.path(IMAGE)).unwrap();
    for folder in ["app", "bin"] {
        fs::create_dir(gateway.path(folder)).unwrap();
    }
    symlink(released_binary(), gateway.path(PROGRAM)).unwrap();
}

/// As a package manager would.
pub fn replace_with_todays(gateway: &Gateway) {
    for (link, target) in [(PROGRAM, binary()), (IMAGE, lab::base_image().unwrap())] {
        fs::remove_file(gateway.path(link)).unwrap();
        symlink(target, gateway.path(link)).unwrap();
    }
}

/// The same command, for whichever binary is installed.
pub fn installed(gateway: &Gateway, todays: &Command) -> Command {
    let mut command = with_program(gateway, todays, &gateway.path(PROGRAM));
    command.env("POSTERN_CACHE", gateway.path("cache"));
    command
}

/// The release's CLI, with these space-separated arguments.
pub fn command(gateway: &Gateway, line: &str) -> Command {
    let todays = gateway.command(&Vec::from_iter(line.split(' ')));
    with_program(gateway, &todays, &released_binary())
}

#[track_caller]
pub fn run(gateway: &Gateway, line: &str) -> String {
    command(gateway, line).succeed()
}

fn with_program(gateway: &Gateway, model: &Command, program: &Path) -> Command {
    let mut command = gateway.host().command(program);
    command.args(model.get_args()).current_dir(gateway.path(""));
    for (name, value) in model.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}
