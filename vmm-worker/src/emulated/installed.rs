//! The host's QEMU: where it is, its release, and how it runs vCPUs.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use crate::Error;
use crate::error::{Result, Step};

const QEMU: &str = "qemu-system-x86_64";

pub fn find_qemu() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_program = |path: &PathBuf| {
        let metadata = path.metadata();
        metadata.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    std::env::split_paths(&path)
        .chain(["/usr/bin".into()])
        .filter_map(|folder| folder.join(QEMU).canonicalize().ok())
        .find(is_program)
        .ok_or_else(|| {
            Error::Unavailable(format!(
                "{QEMU} is not installed; on Debian or Ubuntu run \
                 `apt-get install qemu-system-x86`"
            ))
        })
}

/// Major and minor.
pub(super) fn release() -> Result<(u64, u64)> {
    let asked = Command::new(find_qemu()?).arg("--version").output();
    let answer = asked.step("ask QEMU for its version")?.stdout;
    let answer = String::from_utf8_lossy(&answer);
    let release = || {
        let mut numbers = answer.split_once("version ")?.1.split('.');
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    };
    release().ok_or_else(|| Error::Worker("QEMU did not say its version".into()))
}

/// The value of QEMU's `-accel`. Saved state does not depend on it.
///
/// Several vCPUs take turns on one thread. Otherwise one can translate code while another rewrites
/// it, and keep the stale translation: Linux then dies with `Oops: int3` as it patches itself.
pub fn accelerator(cpus: u32) -> &'static str {
    match cpus {
        1 => "tcg,thread=multi,tb-size=128",
        _ => "tcg,thread=single,tb-size=128",
    }
}
