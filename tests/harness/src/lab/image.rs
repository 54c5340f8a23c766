//! The lab's root disk: the base image, with a copy of the base image inside. Made once per image.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{base_image, cache, tool};

/// Where the copy lies in the lab.
pub const CACHE: &str = "/var/cache/postern";

/// With another kernel's `modules` too, if they are given.
pub fn ensure(modules: Option<&Path>) -> Result<PathBuf> {
    let base = base_image()?;
    let name = base.file_name().context("the base image has no name")?;
    let name = name.to_string_lossy();
    let release = modules.and_then(Path::file_name);
    let folder = release.map_or("lab".into(), |it| format!("lab-{}", it.display()));
    let folder = std::path::absolute(cache().join(folder))?;
    fs::create_dir_all(&folder)?;
    let lock = File::open(&folder)?;
    lock.lock()?;

    let disk = folder.join(format!("{name}.raw"));
    if !disk.exists() {
        for outdated in fs::read_dir(&folder)? {
            fs::remove_file(outdated?.path())?;
        }
        let draft = folder.join("draft");
        build(&base, &name, modules, &draft).context("cannot make the lab's disk")?;
        fs::rename(draft, &disk)?;
    }
    Ok(disk)
}

fn build(base: &Path, name: &str, modules: Option<&Path>, disk: &Path) -> Result<()> {
    let mut copy = Command::new("cp");
    tool(
        copy.arg("--sparse=always")
            .arg(base.join("disk.raw"))
            .arg(disk),
    )?;

    let inside = format!("{CACHE}/{name}");
    let mut script = format!("mkdir {CACHE}\nsymlink {CACHE}/base {name}\n");
    copy_commands(base, &inside, &mut script)?;
    if let Some((modules, release)) = modules.zip(modules.and_then(Path::file_name)) {
        copy_commands(
            modules,
            &format!("/usr/lib/modules/{}", release.display()),
            &mut script,
        )?;
    }
    let script_file = tempfile::NamedTempFile::new()?;
    fs::write(&script_file, script)?;

    let mut debugfs = Command::new("debugfs");
    let output = tool(debugfs.args(["-w", "-f"]).arg(script_file.path()).arg(disk))?;
    // It succeeds whatever happens, and its first line is its version.
    let complaints = String::from_utf8_lossy(&output.stderr);
    ensure!(complaints.lines().count() <= 1, "{complaints}");
    Ok(File::open(disk)?.sync_all()?)
}

fn copy_commands(folder: &Path, inside: &str, script: &mut String) -> Result<()> {
    writeln!(script, "mkdir \"{inside}\"")?;
    for entry in fs::read_dir(folder)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let name = name.display();
        if path.is_dir() {
            copy_commands(&path, &format!("{inside}/{name}"), script)?;
        } else if path.is_file() {
            writeln!(
                script,
                "cd \"{inside}\"\nwrite \"{}\" \"{name}\"",
                path.display()
            )?;
        }
    }
    Ok(())
}
