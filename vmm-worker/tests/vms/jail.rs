//! What the kernel says about a running worker.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use postern_vmm_worker::WorkerKind;

use crate::rig::Running;

pub fn is_in_force(vm: &Running) -> Result<()> {
    let process = PathBuf::from(format!("/proc/{}", vm.pid()));
    for thread in fs::read_dir(process.join("task"))? {
        // QEMU's pool threads come and go.
        let Ok(status) = fs::read_to_string(thread?.path().join("status")) else {
            continue;
        };
        for name in ["Uid", "Gid"] {
            ensure!(field(&status, name)?.split('\t').all(|id| id != "0"));
        }
        for name in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            ensure!(
                u64::from_str_radix(field(&status, name)?, 16)? == 0,
                "{name}"
            );
        }
        ensure!(field(&status, "Groups")?.is_empty());
        ensure!(field(&status, "NoNewPrivs")? == "1" && field(&status, "Seccomp")? == "2");
        ensure!(field(&status, "NSsid")? == vm.pid().to_string());
    }
    ensure!(fs::read(process.join("environ"))?.is_empty());

    let namespace = |of: &Path, kind| fs::metadata(of.join("ns").join(kind)).map(|ns| ns.ino());
    for kind in ["mnt", "ipc", "uts"] {
        ensure!(namespace(&process, kind)? != namespace(Path::new("/proc/self"), kind)?);
    }
    ensure!(namespace(&process, "net")? == nix::sys::stat::fstat(vm.namespace.as_fd())?.st_ino);

    let allowed = match vm.kind() {
        WorkerKind::Kvm => "devices.state",
        WorkerKind::Emulated => "devices.state etc initramfs lib lib64 usr vmlinuz",
    };
    for entry in fs::read_dir(process.join("root"))? {
        let name = entry?.file_name();
        ensure!(
            allowed.split(' ').any(|allowed| name == allowed),
            "{name:?}"
        );
    }
    for mount in fs::read_to_string(process.join("mounts"))?.lines() {
        ensure!(
            mount.starts_with("jail / tmpfs") || mount.contains(" ro,nosuid,nodev"),
            "{mount}"
        );
    }
    holds_only_its_own_files(&process, &vm.run_dir)?;

    let limits = cgroups(vm.pid())?.into_iter().flat_map(|folder| {
        ["memory.max", "memory.limit_in_bytes", "pids.max"].map(|name| folder.join(name))
    });
    let limits = limits.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    ensure!(limits.filter(|&limit: &u64| limit < 5 << 30).count() == 2);
    Ok(())
}

fn holds_only_its_own_files(process: &Path, run_dir: &Path) -> Result<()> {
    let mut layers = 0;
    for entry in fs::read_dir(process.join("fd"))? {
        let entry = entry?;
        let (target, kind) = (fs::read_link(entry.path())?, fs::metadata(entry.path())?);
        ensure!(!kind.is_dir(), "it holds the folder {target:?}");
        let own = [run_dir.join("live.qcow2"), "/devices.state".into()];
        if kind.is_file() && target.is_absolute() && !own.contains(&target) {
            let info = fs::read_to_string(process.join("fdinfo").join(entry.file_name()))?;
            let flags = i32::from_str_radix(field(&info, "flags")?, 8)?;
            ensure!(
                flags & libc::O_ACCMODE == libc::O_RDONLY,
                "it can write {target:?}"
            );
            layers += 1;
        }
    }
    ensure!(layers > 0);
    for mapping in fs::read_to_string(process.join("maps"))?.lines() {
        ensure!(!mapping.contains("memory.pages") || mapping.contains(" rw-p "));
    }
    Ok(())
}

/// The cgroup folders that are the worker's own.
pub fn cgroups(pid: u32) -> Result<Vec<PathBuf>> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let own = membership
        .lines()
        .filter(|line| line.ends_with(&format!("test-{pid}")));
    let folders: Vec<PathBuf> = own
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .map(|(controllers, path)| format!("/sys/fs/cgroup/{controllers}{path}").into())
        .collect();
    ensure!(!folders.is_empty() && folders.iter().all(|folder| folder.exists()));
    Ok(folders)
}

pub fn field<'a>(status: &'a str, name: &str) -> Result<&'a str> {
    let value = |line: &'a str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim());
    status.lines().find_map(value).context("no such field")
}
