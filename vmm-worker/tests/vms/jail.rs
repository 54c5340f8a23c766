//! What the kernel says about a running worker.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use postern_harness::{wait_until, within_deadline};
use postern_vmm_worker::WorkerKind;

use crate::fixture::Running;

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
        WorkerKind::Kvm => "devices.state freed",
        WorkerKind::Emulated => "devices.state etc freed initramfs lib lib64 usr vmlinuz",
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
            mount.starts_with("jail / tmpfs")
                || mount.starts_with("jail /freed tmpfs")
                || mount.contains(" ro,nosuid,nodev"),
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

/// Checks the limits of a guest with two vCPUs, then lowers them until they bite, which ends it.
/// The lab has cgroup v2, so on a host with v1 the two workers' tests cover both.
pub async fn limits_bite(vm: &Running) -> Result<()> {
    let folders = cgroups(vm.pid())?;
    let find = |names: [&str; 2]| {
        let mut files = (folders.iter()).flat_map(|folder| names.map(|name| folder.join(name)));
        files
            .find(|file| file.exists())
            .context(names[0].to_owned())
    };
    let quota = find(["cpu.max", "cpu.cfs_quota_us"])?;
    println!("{}: limits in {}", vm.kind(), quota.display());
    ensure!(fs::read_to_string(&quota)?.starts_with("300000"));
    let throttled = || {
        let figures = fs::read_to_string(quota.with_file_name("cpu.stat")).unwrap_or_default();
        let mut counts = figures
            .lines()
            .filter_map(|it| it.strip_prefix("nr_throttled "));
        counts.any(|count| count != "0")
    };
    vm.sh("(while :; do :; done) >/dev/null 2>&1 </dev/null &")
        .await?;
    fs::write(&quota, "2000")?;
    wait_until("the worker is throttled", throttled).await?;
    fs::write(&quota, "300000")?;

    let limit = find(["memory.max", "memory.limit_in_bytes"])?;
    let used = fs::read_to_string(find(["memory.current", "memory.usage_in_bytes"])?)?;
    let lowered = used.trim().parse::<u64>()? + (16 << 20);
    fs::write(&limit, lowered.to_string())?;
    // Or the host's swap would take the excess. Each version has one of the two.
    for name in ["memory.swap.max", "memory.swappiness"] {
        let _ = fs::write(limit.with_file_name(name), "0");
    }
    let filled = vm.sh("dd if=/dev/zero of=/dev/null bs=1G count=1").await;
    ensure!(filled.is_err(), "the guest took a GiB");
    within_deadline("the worker's end", vm.exited()).await
}

fn holds_only_its_own_files(process: &Path, run_dir: &Path) -> Result<()> {
    let mut layers = 0;
    for entry in fs::read_dir(process.join("fd"))? {
        let entry = entry?;
        let (target, kind) = (fs::read_link(entry.path())?, fs::metadata(entry.path())?);
        ensure!(!kind.is_dir(), "it holds the folder {target:?}");
        let own = [
            run_dir.join("live.qcow2"),
            "/devices.state".into(),
            "/freed/pages".into(),
        ];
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
