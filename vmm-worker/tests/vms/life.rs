//! One guest's life, the same on both workers. It is one test because each boot is costly.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount, umount2};
use postern_vmm_worker::{
    Error, Keep, Machine, MergedMemory, Saved, Start, Vm, WorkerKind, merge, salvage,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::fixture::{Fixture, Running, TIMEOUT, log};
use crate::{hosts, inside, jail, precopy};

const MIB: u64 = 1 << 20;
const LARGE: Machine = Machine {
    cpus: 2,
    memory_mib: 4096,
};
const SMALL: Machine = Machine {
    cpus: 1,
    memory_mib: 256,
};

/// `/run` is in memory. The disk is read past the guest's cache. Little goes through a pipe, whose
/// buffers dirty more or fewer fresh pages as its ends move between CPUs.
const HASHES: &str = "md5sum /run/data* | md5sum; \
    for file in /data*; do dd if=$file iflag=direct bs=1M status=none; done | md5sum";

/// Prints how many pages of a file in memory lie above 4 GiB.
const PAGES_ABOVE_4_GIB: &str = r#"python3 -IS -c '
import ctypes, mmap, os, struct
pages = mmap.mmap(os.open("/run/data", os.O_RDWR), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
first = ctypes.addressof(ctypes.c_char.from_buffer(pages)) // 4096
entries = os.pread(os.open("/proc/self/pagemap", os.O_RDONLY), len(pages) // 512, first * 8)
print(sum(entry % 2**55 >= 2**20 for (entry,) in struct.iter_unpack("Q", entries)))'"#;

pub fn run(kind: WorkerKind) -> Result<()> {
    let fixture = Fixture::new(kind)?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut chain = vec![fixture.root.clone()];
        let vm = fixture.start(LARGE, &chain, fixture.boot()).await?;
        has_its_hardware(&vm).await?;
        jail::is_in_force(&vm)?;
        let hashes = fill(&vm).await?;
        survives_a_failed_save(&fixture, &vm, &chain).await?;
        freeze(&fixture, vm, &mut chain).await?;
        let template = chain.clone();

        saves_only_what_changed(&fixture, &mut chain, &hashes).await?;
        let hashes = survives_cycles_under_load(&fixture, &mut chain).await?;
        survives_merges(&fixture, &chain, &hashes).await?;
        foreign_saves_are_refused(&fixture, &template).await?;
        the_jail_holds_from_inside(&fixture, &template).await?;
        // On `kvm` the CPU decides that, and the lab's threads can fail it.
        if kind == WorkerKind::Emulated {
            the_kernel_survives_patching_itself(&fixture, &template).await?;
        } else {
            hosts::a_save_outlasts_its_hosts_kernel(&fixture, LARGE, &template).await?;
            precopy::misses_no_write(&fixture, LARGE, &template).await?;
        }
        writes_wait_for_room(&fixture, &template).await?;
        a_crash_keeps_flushed_writes(&fixture, &template).await
    })
}

/// Also across a save and a restore, in which the request that waits is part of the state.
async fn writes_wait_for_room(fixture: &Fixture, chain: &[PathBuf]) -> Result<()> {
    let launch = fixture.request(LARGE, chain, Start::Restore)?;
    let run_dir = launch.run_dir.clone();
    let resize = |flags, size| mount(Some("small"), &run_dir, Some("tmpfs"), flags, Some(size));
    resize(MsFlags::empty(), "size=3m")?;
    let vm = fixture.launch(launch).await?;
    vm.sh("(dd if=/run/data of=/copy bs=1M oflag=direct; echo $? >/run/code) >/dev/null 2>&1 &")
        .await?;
    let stalls = async || {
        while !vm.is_stalled().await? {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        anyhow::Ok(())
    };
    timeout(TIMEOUT, stalls()).await??;
    let _ = vm.pause().await;
    resize(MsFlags::MS_REMOUNT, "size=6m")?;
    vm.resume().await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    timeout(TIMEOUT, stalls()).await??;
    vm.pause().await.or_else(|error| {
        ensure!(error.to_string().contains("No space left"), "{error}");
        Ok(())
    })?;

    resize(MsFlags::MS_REMOUNT, "size=64m")?;
    let version = fixture.folder()?;
    vm.save(chain, Keep::Everything, &version).await?;
    vm.kill().await;
    umount2(&run_dir, MntFlags::MNT_DETACH)?;
    let chain = [chain, &[version]].concat();
    let vm = fixture.start(LARGE, &chain, Start::Restore).await?;
    let check = "until test -s /run/code; do sleep 0.1; done; cat /run/code; \
                 dd if=/copy bs=1M iflag=direct status=none | cmp - /run/data";
    ensure!(vm.sh(check).await? == "0");
    vm.kill().await;
    Ok(())
}

/// Each switch of `sched_schedstats` rewrites scheduler code that the other vCPU is running.
async fn the_kernel_survives_patching_itself(fixture: &Fixture, chain: &[PathBuf]) -> Result<()> {
    let vm = fixture.start(LARGE, chain, Start::Restore).await?;
    let patch = "while :; do sleep 0; done >/dev/null 2>&1 </dev/null & \
                 for round in $(seq 1000); do \
                     echo $((round % 2)) >/proc/sys/kernel/sched_schedstats; \
                 done; dmesg | grep -c Oops || true";
    ensure!(vm.sh(patch).await? == "0");
    vm.kill().await;
    Ok(())
}

async fn the_jail_holds_from_inside(fixture: &Fixture, chain: &[PathBuf]) -> Result<()> {
    let vm = fixture.start(LARGE, chain, Start::Restore).await?;
    inside::finds_nothing_within_reach(&vm, chain)?;
    jail::limits_bite(&vm).await?;
    vm.kill().await;
    // QEMU has only a list of what it may not do, and needs the last two.
    let calls = match fixture.kind {
        WorkerKind::Kvm => &inside::UNLISTED_CALLS[..],
        WorkerKind::Emulated => &inside::UNLISTED_CALLS[..3],
    };
    for &call in calls {
        let vm = Vm::launch(fixture.request(LARGE, chain, Start::Restore)?).await?;
        inside::cannot_make(fixture.kind, vm.pid(), call)?;
        vm.kill().await;
    }
    Ok(())
}

async fn has_its_hardware(vm: &Running) -> Result<()> {
    ensure!(vm.sh("nproc").await? == "2");
    let memory = vm.sh("cat /proc/meminfo").await?;
    let kib: u64 = jail::field(&memory, "MemTotal")?
        .trim_end_matches(" kB")
        .parse()?;
    ensure!(kib > 3900 * 1024, "{kib} kB");
    ensure!(vm.sh("cat /sys/block/vda/queue/write_cache").await? == "write back");

    // Checksums (bits 0 and 1) and TCP segmentation (7 and 11), each way.
    let features = vm.sh("cat /sys/class/net/eth0/device/features").await?;
    ensure!(
        [0, 1, 7, 11]
            .iter()
            .all(|&bit| features.as_bytes()[bit] == b'1')
    );
    let mut bulk = vec![0; 4 * MIB as usize];
    fastrand::Rng::with_seed(1).fill(&mut bulk);
    ensure!(vm.pipe("cat", &bulk).await? == bulk);
    Ok(())
}

/// Writes to memory and disk, and returns their hashes.
async fn fill(vm: &Running) -> Result<String> {
    vm.sh("head -c 8M /dev/urandom >/run/data; head -c 2M /dev/urandom >/data")
        .await?;
    let high: u32 = vm.sh(PAGES_ABOVE_4_GIB).await?.parse()?;
    ensure!(high > 1024, "only {high} pages lie above the hole");
    vm.sh(&format!("sync; {HASHES}")).await
}

async fn survives_a_failed_save(fixture: &Fixture, vm: &Running, chain: &[PathBuf]) -> Result<()> {
    let full = fixture.folder()?;
    mount(
        Some("full"),
        &full,
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=16m"),
    )?;
    let outcome = vm.save(chain, Keep::Everything, &full).await;
    let sealed = full.join("manifest.json").exists();
    umount(&full)?;
    let error = outcome.err().context("the save fitted")?.to_string();
    ensure!(error.contains("No space left") && !sealed, "{error}");
    ensure!(vm.sh("echo alive >/alive; sync /alive; cat /alive").await? == "alive");
    Ok(())
}

async fn saves_only_what_changed(
    fixture: &Fixture,
    chain: &mut Vec<PathBuf>,
    hashes: &str,
) -> Result<()> {
    let vm = fixture.start(LARGE, chain, Start::Restore).await?;
    jail::is_in_force(&vm)?;
    ensure!(vm.sh(HASHES).await? == hashes);
    if fixture.kind == WorkerKind::Kvm {
        vm.sh("dmesg | grep 'crng reseeded due to virtual machine fork'")
            .await?;
    }
    let write = "head -c 10M /dev/urandom >/run/data2; \
                 dd if=/dev/zero of=/run/data bs=1M count=2 conv=notrunc status=none; \
                 dd if=/dev/urandom of=/data2 bs=1M count=1 oflag=direct conv=fsync status=none";
    let hashes = vm.sh(&format!("{write}; {HASHES}")).await?;
    swap_out(&vm)?;
    let saved = freeze(fixture, vm, chain).await?;
    ensure!(
        (10 * MIB..30 * MIB).contains(&saved.memory_bytes),
        "{saved:?}"
    );
    ensure!((MIB..3 * MIB).contains(&saved.disk_bytes), "{saved:?}");

    // Pages that were copied in from that layer look written, but are no changes.
    let vm = fixture.start(LARGE, chain, Start::Restore).await?;
    let saved = freeze(fixture, vm, chain).await?;
    ensure!(
        saved.memory_bytes < 10 * MIB && saved.disk_bytes < MIB,
        "{saved:?}"
    );
    let vm = fixture.start(LARGE, chain, Start::Restore).await?;
    ensure!(vm.sh(HASHES).await? == hashes);
    vm.kill().await;
    Ok(())
}

/// Pushes the worker's memory into swap, where the host has swap and cgroup v2, as the lab has.
fn swap_out(vm: &Running) -> Result<()> {
    let reclaim = jail::cgroups(vm.pid())?[0].join("memory.reclaim");
    if reclaim.exists() && fs::read_to_string("/proc/swaps")?.lines().count() > 1 {
        // Fails once nothing more can be reclaimed.
        let _ = fs::write(reclaim, "4G");
        let status = fs::read_to_string(format!("/proc/{}/status", vm.pid()))?;
        let swapped = jail::field(&status, "VmSwap")?;
        println!("{}: {swapped} in swap", vm.kind());
        ensure!(swapped != "0 kB");
    }
    Ok(())
}

/// Saves in the midst of disk writes, vector arithmetic and timers. Returns the last hashes.
async fn survives_cycles_under_load(fixture: &Fixture, chain: &mut Vec<PathBuf>) -> Result<String> {
    let load = "head -c 256K /run/data2 >/run/sample; sum=$(sha1sum </run/sample); \
        for cpu in 0 1; do taskset -c $cpu sh -ec \"until [ -e /run/stop ]; do \
            dd if=/run/sample of=/load$cpu bs=16K oflag=direct conv=fsync status=none; \
            dd if=/load$cpu bs=16K iflag=direct status=none | sha1sum | grep -qx '$sum'; \
            sleep 0.05; done; touch /run/done$cpu\" >/run/log$cpu 2>&1 </dev/null & done";
    let mut vm = fixture.start(LARGE, chain, Start::Restore).await?;
    vm.sh(load).await?;

    // A gateway dies between a save and its commit; the next one adopts the paused worker.
    let abandoned = fixture.folder()?;
    vm.save(chain, Keep::Everything, &abandoned).await?;
    fs::remove_dir_all(abandoned)?;
    let pid = vm.pid();
    vm.vm = {
        drop(vm.vm);
        Vm::adopt(&vm.run_dir)
            .await?
            .context("the worker is gone")?
    };
    ensure!(vm.pid() == pid && vm.kind() == fixture.kind);
    vm.sh("true").await?;
    vm.save(chain, Keep::Everything, &fixture.folder()?).await?;
    vm.resume().await?;

    for cycle in 0..3 {
        vm.sh(&format!("echo {cycle} >>/run/data3")).await?;
        freeze(fixture, vm, chain).await?;
        vm = fixture.start(LARGE, chain, Start::Restore).await?;
    }
    let finish = "touch /run/stop; for wait in $(seq 100); do \
        [ -e /run/done0 -a -e /run/done1 ] && break; sleep 0.5; done; \
        cat /run/log0 /run/log1 /run/done0 /run/done1 /run/data3";
    ensure!(vm.sh(finish).await? == "0\n1\n2");
    let hashes = vm.sh(HASHES).await?;
    freeze(fixture, vm, chain).await?;
    Ok(hashes)
}

async fn survives_merges(fixture: &Fixture, chain: &[PathBuf], hashes: &str) -> Result<()> {
    let mut chain = chain.to_vec();
    // Above the template, then with the template's base layer.
    for from in [2, 1] {
        let merged = fixture.folder()?;
        merge(&chain, from, MergedMemory::AsLayered, &merged)?;
        chain.splice(from.., [merged]);
        let vm = fixture.start(LARGE, &chain, Start::Restore).await?;
        ensure!(vm.sh(HASHES).await? == hashes);
        vm.kill().await;
    }
    Ok(())
}

async fn foreign_saves_are_refused(fixture: &Fixture, template: &[PathBuf]) -> Result<()> {
    let path = template[1].join("manifest.json");
    let original = fs::read(&path)?;
    let other = if fixture.kind == WorkerKind::Kvm {
        "emulated"
    } else {
        "kvm"
    };
    for (field, value, named) in [
        ("/platform/cpu_features", json!(["avx1024"]), "avx1024"),
        ("/platform/cpu_vendor", json!("OtherVendor"), "OtherVendor"),
        ("/platform/vmm", json!("QEMU 99.0"), "QEMU 99.0"),
        ("/platform/worker", json!(other), other),
        ("/machine/cpus", json!(3), "3 vCPUs"),
    ] {
        let mut manifest: Value = serde_json::from_slice(&original)?;
        *manifest["memory"].pointer_mut(field).context(field)? = value;
        fs::write(&path, manifest.to_string())?;
        let launch = fixture.request(LARGE, template, Start::Restore)?;
        let run_dir = launch.run_dir.clone();
        let refusal = Vm::launch(launch).await;
        let is_named = matches!(&refusal, Err(Error::Incompatible(why)) if why.contains(named));
        ensure!(is_named, "{refusal:?}");
        ensure!(Vm::adopt(&run_dir).await?.is_none());
    }
    Ok(fs::write(path, original)?)
}

async fn a_crash_keeps_flushed_writes(fixture: &Fixture, template: &[PathBuf]) -> Result<()> {
    let vm = fixture.start(LARGE, template, Start::Restore).await?;
    ensure!(
        vm.sh("ls /data*").await? == "/data",
        "later runs changed the template"
    );
    let write = "head -c 1M /dev/urandom >/precious; sync /precious /";
    let hash = vm.sh(&format!("{write}; md5sum /precious /data")).await?;
    let rescued = fixture.folder()?;
    ensure!(
        salvage(&vm.run_dir, template, &rescued).is_err(),
        "the worker still runs"
    );

    vm.kill().await;
    ensure!(Vm::adopt(&vm.run_dir).await?.is_none());
    ensure!(salvage(&vm.run_dir, template, &rescued)?.disk_bytes >= MIB);
    let mut chain = [template, &[rescued]].concat();
    let refusal = Vm::launch(fixture.request(LARGE, &chain, Start::Restore)?).await;
    ensure!(matches!(refusal, Err(Error::Incompatible(_))));

    let vm = fixture.start(SMALL, &chain, fixture.boot()).await?;
    ensure!(vm.sh("md5sum /precious /data").await? == hash);
    freeze(fixture, vm, &mut chain).await?;

    // Power off, reboot and panic each end the worker.
    for (key, last_words) in [
        ("o", "Power down"),
        ("b", "Resetting"),
        ("c", "Kernel panic"),
    ] {
        let vm = fixture.start(SMALL, &chain, Start::Restore).await?;
        let traces = traces(&vm)?;
        let end = format!("dmesg -n 7; echo {key} >/proc/sysrq-trigger");
        // The guest may well be gone before it answers.
        let _ = vm.sh(&end).await;
        let exited = timeout(TIMEOUT, vm.exited()).await;
        exited.with_context(|| format!("the worker outlives {last_words:?}"))?;
        ensure!(
            log(&vm.run_dir).contains(last_words),
            "{}",
            log(&vm.run_dir)
        );
        ensure!(!traces.iter().any(|trace| trace.exists()));
    }
    Ok(())
}

async fn freeze(fixture: &Fixture, vm: Running, chain: &mut Vec<PathBuf>) -> Result<Saved> {
    let (version, traces) = (fixture.folder()?, traces(&vm)?);
    let began = Instant::now();
    let saved = vm.save(chain, Keep::Everything, &version).await?;
    let [memory, disk] = [saved.memory_bytes, saved.disk_bytes].map(|n| n as f64 / MIB as f64);
    let (kind, took) = (fixture.kind, began.elapsed());
    println!("{kind}: saved {memory:.1} MiB of memory and {disk:.1} MiB of disk in {took:.2?}");
    vm.kill().await;
    ensure!(!traces.iter().any(|trace| trace.exists()), "{traces:?}");
    fs::remove_dir_all(&vm.run_dir)?;
    chain.push(version);
    Ok(saved)
}

/// What must be gone once the worker has ended.
fn traces(vm: &Running) -> Result<Vec<PathBuf>> {
    let mut traces = jail::cgroups(vm.pid())?;
    traces.push(Path::new("/proc").join(vm.pid().to_string()));
    Ok(traces)
}

pub fn bad_launches_are_refused() -> Result<()> {
    let fixture = Fixture::new(WorkerKind::Emulated)?;
    let junk = fixture.folder()?.join("junk");
    fs::write(&junk, "not a kernel")?;
    let with_kernel = |vmlinuz: &Path| Start::Boot {
        vmlinux: vmlinuz.into(),
        vmlinuz: vmlinuz.into(),
        initramfs: junk.clone(),
        arguments: String::new(),
    };
    let root = std::slice::from_ref(&fixture.root);
    let mut badly_named = fixture.request(SMALL, root, fixture.boot())?;
    badly_named.name = "../up".into();
    let no_cpus = Machine { cpus: 0, ..SMALL };

    let runtime = tokio::runtime::Runtime::new()?;
    for (launch, cause) in [
        (badly_named, "letters, digits"),
        (
            fixture.request(no_cpus, root, fixture.boot())?,
            "1 to 32 vCPUs",
        ),
        (
            fixture.request(SMALL, &[], fixture.boot())?,
            "a chain takes",
        ),
        (fixture.request(SMALL, root, Start::Restore)?, "only a disk"),
        (
            fixture.request(SMALL, root, with_kernel(Path::new("/absent")))?,
            "/absent",
        ),
        // Only QEMU can tell, and its words come back.
        (fixture.request(SMALL, root, with_kernel(&junk))?, "kernel"),
    ] {
        let run_dir = launch.run_dir.clone();
        let error = runtime.block_on(Vm::launch(launch)).err().context(cause)?;
        ensure!(error.to_string().contains(cause), "{error}");
        ensure!(runtime.block_on(Vm::adopt(&run_dir))?.is_none());
    }
    Ok(())
}
