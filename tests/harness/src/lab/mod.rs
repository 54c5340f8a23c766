//! The lab: runs a command where KVM works.
//!
//! On a host with hardware virtualisation the command runs directly. Elsewhere it runs as root in
//! a Linux booted under QEMU, whose software CPU emulates AMD-V. That Linux has:
//!
//! - the base image's programs (`nft`, `ip`, `python3`, `curl`, …) and all the kernel's modules;
//! - the base image in `$POSTERN_CACHE`, on the same filesystem as `/tmp`, so hard links work;
//! - the program and the named files at their host paths, with their shared libraries;
//! - cgroup v2, swap, 2 usable CPUs and 6 GiB of memory, but no network. Nothing it writes is kept.
//!
//! Only the given variables reach it, along with `POSTERN_CACHE`. Output is shown as it comes, and
//! returned with the exit status. A test usually runs its own binary again:
//!
//! ```no_run
//! use postern_harness::lab;
//!
//! if !lab::is_inside() {
//!     let arguments = ["--exact", "the_story_on_kvm", "--nocapture"];
//!     let output = lab::run(std::env::current_exe()?, &arguments, &[], &[])?;
//!     assert!(output.status.success());
//! }
//! # anyhow::Ok(())
//! ```

mod bochs;
mod image;
mod job;
mod qemu;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;

use crate::support::{self, cache};
pub use job::shared_libraries;

const INSIDE: &str = "POSTERN_IN_LAB";
/// Runs the command that follows in a container, whose top cgroup is no root and holds processes.
pub const IN_CONTAINER: [&str; 4] = ["sh", "-c", include_str!("container.sh"), "runtime"];
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

/// How a job differs from the usual.
#[derive(Clone, Copy, Default)]
pub struct Lab<'a> {
    pub host: Host,
    /// A folder that goes in with the job, and comes back as the job has left it.
    pub kept: Option<&'a Path>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Host {
    /// This machine if its KVM works, or else the base image's kernel under QEMU.
    #[default]
    Any,
    /// A container on cgroup v2, on the base image's kernel under QEMU.
    Container,
    /// Debian 12's Linux 6.1 under QEMU.
    OldKernel,
    /// Bochs's emulation of VT-x, with one CPU and 2 GiB. It is far slower, and keeps no folder.
    Intel,
}

/// Whether this process was started by [`run`], on the host or under QEMU.
pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// The folder of the base image.
pub fn base_image() -> Result<PathBuf> {
    let base = cache().join("base");
    let remedy = || format!("no base image at {}; run `postern prepare`", base.display());
    base.canonicalize().with_context(remedy)
}

/// Runs `program` where KVM works. `files` are other files or folders that it needs.
pub fn run(
    program: impl AsRef<Path>,
    args: &[&str],
    env: &[(&str, &str)],
    files: &[&Path],
) -> Result<Output> {
    Lab::default().run(program, args, env, files)
}

impl Lab<'_> {
    pub fn run(
        self,
        program: impl AsRef<Path>,
        args: &[&str],
        env: &[(&str, &str)],
        files: &[&Path],
    ) -> Result<Output> {
        let program = std::path::absolute(program)?;
        let scratch = tempfile::tempdir()?;
        let at = |name: &str| scratch.path().join(name);
        let (stdout, stderr) = (File::create(at("stdout"))?, File::create(at("stderr"))?);

        if host_has_kvm() && self.host == Host::Any {
            let mut command = Command::new(program);
            command
                .args(args)
                .envs(env.iter().copied())
                .env(INSIDE, "1");
            return follow(command.stdout(stdout).stderr(stderr), scratch.path());
        }

        job::pack(&program, args, env, files, self, scratch.path())?;
        let (kernel, modules) = self.kernel()?;
        let root_disk = image::ensure(modules.as_deref())?;
        let mut emulator = match self.host {
            Host::Intel => bochs::command(&kernel, &root_disk, scratch.path())?,
            _ => qemu::command(&kernel, &root_disk),
        };
        let mut output = follow(emulator.current_dir(scratch.path()), scratch.path());
        // Races between the emulator's threads can still bring down the lab's own kernel.
        let console = fs::read(at("console")).unwrap_or_default();
        let has_status = fs::metadata(at("status")).is_ok_and(|file| file.len() > 0);
        if !has_status && String::from_utf8_lossy(&console).contains("Kernel panic") {
            eprintln!("The lab's kernel panicked; running the job once more.");
            for name in ["stdout", "stderr"] {
                File::create(at(name))?;
            }
            output = follow(&mut emulator, scratch.path());
        }
        let status = fs::read_to_string(at("status")).unwrap_or_default();
        if let Some(kept) = self.kept.filter(|_| !status.is_empty()) {
            tool(
                Command::new("tar")
                    .arg("-xf")
                    .arg(at("kept"))
                    .arg("-C")
                    .arg(kept),
            )?;
        }
        match (output, status.trim().parse::<i32>()) {
            (Ok(output), Ok(code)) => Ok(Output {
                status: ExitStatus::from_raw(code << 8),
                ..output
            }),
            (output, _) => {
                let cause =
                    output.map_or_else(|error| format!("{error:#}"), |_| "no status".into());
                let console = fs::read(at("console")).unwrap_or_default();
                let tail = String::from_utf8_lossy(&console[console.len().saturating_sub(4000)..]);
                bail!("the lab failed ({cause}); its console ends with:\n{tail}")
            }
        }
    }

    /// Also its modules, unless the base image has them.
    fn kernel(self) -> Result<(PathBuf, Option<PathBuf>)> {
        if self.host != Host::OldKernel {
            return Ok((base_image()?.join("vmlinuz"), None));
        }
        let package = support::tool("old-kernel");
        let mut releases = fs::read_dir(package.join("lib/modules"))?;
        let release = releases.next().context("the old kernel has no modules")??;
        let kernel = package.join(format!("boot/vmlinuz-{}", release.file_name().display()));
        Ok((kernel, Some(release.path())))
    }
}

/// `/dev/kvm` alone proves nothing: a software KVM such as PVM cannot boot a stock kernel.
fn host_has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace()
        .any(|flag| matches!(flag, "vmx" | "svm"))
        && !Path::new("/sys/module/kvm_pvm").exists()
        && File::options().write(true).open("/dev/kvm").is_ok()
}

/// Runs `command`, showing what arrives in the files `stdout` and `stderr` of `scratch`.
fn follow(command: &mut Command, scratch: &Path) -> Result<Output> {
    let mut files = [
        File::open(scratch.join("stdout"))?,
        File::open(scratch.join("stderr"))?,
    ];
    // SAFETY: the hook makes one system call and does not allocate.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let child = command.stdin(Stdio::null()).spawn();
    let program = command.get_program().display();
    let mut child = child.with_context(|| format!("cannot run {program}; is it installed?"))?;

    let deadline = Instant::now() + TIME_LIMIT;
    let mut seen = [Vec::new(), Vec::new()];
    loop {
        let status = child.try_wait()?;
        let shown: [&mut dyn Write; 2] = [&mut io::stdout(), &mut io::stderr()];
        for ((file, seen), shown) in files.iter_mut().zip(&mut seen).zip(shown) {
            let new = file.read_to_end(seen)?;
            shown.write_all(&seen[seen.len() - new..])?;
            shown.flush()?;
        }
        if let Some(status) = status {
            let [stdout, stderr] = seen;
            return Ok(Output {
                status,
                stdout,
                stderr,
            });
        }
        if Instant::now() > deadline {
            child.kill()?;
            child.wait()?;
            bail!("{program} did not finish within {TIME_LIMIT:?}");
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Runs a host tool to its end and returns what it printed.
fn tool(command: &mut Command) -> Result<Output> {
    let output = command.output();
    let output = output.with_context(|| format!("cannot run {command:?}; is it installed?"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(output)
}
