//! Compiles the guest agent as a static executable, for `image::initramfs` to embed.
//!
//! Stable Cargo cannot depend on another package's executable, so this runs Cargo again.

use std::env;
use std::error::Error;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Named even though it is the host's, so that the flags spare build scripts and macros.
const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "guest";
const AGENT: &str = "../../guest/agent";

/// Prefixes of the variables that describe the outer build and must not shape this one.
const SCRUBBED: [&str; 11] = [
    "CARGO_BUILD_",
    "CARGO_CFG_",
    "CARGO_FEATURE_",
    "CARGO_INCREMENTAL",
    "CARGO_LLVM_COV",
    "CARGO_PROFILE_",
    "CARGO_TARGET_DIR",
    "CARGO_UNSTABLE_",
    "CLIPPY_",
    "RUSTFLAGS",
    "__CARGO_",
];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    for source in ["Cargo.toml", "init.rs", "src"] {
        println!("cargo::rerun-if-changed={AGENT}/{source}");
    }
    for input in [
        "guest/archive/src",
        "guest/mount/src",
        "guest/protocol/src",
        "guest/trust/src",
        "Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed=../../{input}");
    }

    let folder = target_folder(&out);
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if SCRUBBED.iter().any(|prefix| text.starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    // Set, not removed, so that they also override the user's Cargo configuration.
    cargo
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_TARGET_DIR", &folder)
        .current_dir(AGENT)
        .args(["build", "--example", "init"])
        .args(["--profile", PROFILE, "--target", TARGET]);
    if !cargo.status()?.success() {
        let remedy = "it links statically, which needs libc.a (libc6-dev or glibc-static)";
        return Err(format!("cannot build the guest agent, as shown above; {remedy}").into());
    }
    let built = folder.join(TARGET).join(PROFILE).join("examples/init");
    std::fs::copy(built, out.join("init"))?;
    Ok(())
}

/// Beside the outer build's profile folders, so that they all share one agent. It cannot be one of
/// them: the outer Cargo holds that lock.
fn target_folder(out: &Path) -> PathBuf {
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
    let mut folders = out.ancestors();
    let build = folders.find(|folder| folder.file_name() == Some(OsStr::new("build")));
    let target = build.and_then(|build| build.parent()?.parent());
    target.unwrap_or(out).join("guest-agent")
}
