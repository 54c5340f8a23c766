//! The `emulated` worker: QEMU's `microvm` machine on its software CPU, driven over QMP.
//!
//! QEMU's own migration would write all of memory each time. So QEMU saves only its devices, and
//! the gateway reads the pages. To restore, QEMU maps the base memory layer privately, the gateway
//! writes the upper layers into it, and the device state comes in as a migration.

mod command;
mod exec;
mod installed;
mod qmp;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;

use command::StateFeed;
pub use command::prepare;
pub use exec::Invocation;
pub use installed::{accelerator, find_qemu};

use crate::error::{Result, Step};
use crate::jail::STATE_PATH;
use crate::memory::{PAGE, WorkerMemory};
use crate::record::Guest;
use crate::version::{Chain, Platform};
use crate::{DiskRates, Error, WorkerKind};
use qmp::Qmp;

const OLDEST_QEMU: (u64, u64) = (7, 2);
const FEED_TIMEOUT: Duration = Duration::from_secs(120);

/// Lets the guest of a freshly started QEMU run: restored if there is a `feed`, else booted.
pub fn start(
    run_dir: &Path,
    pid: u32,
    chain: &Chain,
    feed: Option<StateFeed>,
    rates: DiskRates,
) -> Result<Guest> {
    let mut qmp = Qmp::connect(run_dir)?;
    let platform = platform(qmp.version())?;
    let memory_address = memory_address(&mut qmp)?;
    // Not by a filter among the disk's layers, which would count discards as writes.
    let limits = json!({
        "id": command::DISK,
        "bps": 0, "bps_rd": rates.read_bytes, "bps_wr": rates.written_bytes,
        "iops": rates.requests, "iops_rd": 0, "iops_wr": 0,
    });
    qmp.execute("block_set_io_throttle", limits)?;

    if let Some(StateFeed { mut ours, theirs }) = feed {
        let saved = chain.memory()?;
        saved.platform.check_host(&platform)?;
        let snapshot = chain.snapshot()?;
        let began = Instant::now();
        // Memory first: loading a virtio device reads its rings.
        WorkerMemory::open(pid, memory_address, saved.machine.pages())
            .and_then(|memory| memory.write_upper_layers(&snapshot))
            .step("write the guest's memory")?;
        tracing::debug!("worker {pid}: changed pages took {:.1?}", began.elapsed());
        let uri = format!("fd:{}", theirs.number());
        qmp.execute("migrate-incoming", json!({"uri": uri}))?;
        let mut state = chain.device_state()?;
        ours.set_write_timeout(Some(FEED_TIMEOUT))
            .and_then(|()| io::copy(&mut state, &mut ours))
            .step("hand QEMU the device state")?;
    } else {
        qmp.execute("cont", json!({}))?;
    }
    qmp.wait_until_resumed()?;
    Ok(Guest {
        memory_address,
        platform,
    })
}

pub fn pause(run_dir: &Path) -> Result<()> {
    Qmp::connect(run_dir)?.execute("stop", json!({})).map(drop)
}

pub fn pause_and_save(run_dir: &Path) -> Result<()> {
    let mut qmp = Qmp::connect(run_dir)?;
    qmp.execute("stop", json!({}))?;
    // With `live`, QEMU closes the disk until `cont` and reports a failure to flush it, which
    // `stop` alone would keep quiet about.
    let arguments = json!({"filename": STATE_PATH, "live": true});
    qmp.execute("xen-save-devices-state", arguments).map(drop)
}

pub fn resume(run_dir: &Path) -> Result<()> {
    Qmp::connect(run_dir)?.execute("cont", json!({})).map(drop)
}

pub fn is_stalled(run_dir: &Path) -> Result<bool> {
    let status = Qmp::connect(run_dir)?.execute("query-status", json!({}))?;
    Ok(status["status"] == "io-error")
}

/// Asks the guest to keep no more than `bytes` of its memory.
pub fn set_balloon(run_dir: &Path, bytes: u64) -> Result<()> {
    Qmp::connect(run_dir)?
        .execute("balloon", json!({"value": bytes}))
        .map(drop)
}

/// From trace lines such as `ram_block_discard_range ram@0x7f3c00200000 + 0x200000: madvise: 1`.
pub fn freed_pages(trace: &[u8], memory_address: u64) -> Vec<Range<usize>> {
    let pages = |line: &str| {
        let (_, range) = line.split_once(command::FREED_EVENT)?.1.split_once("@0x")?;
        let (address, rest) = range.split_once(" + 0x")?;
        let number = |text| usize::from_str_radix(text, 16).ok();
        let start = number(address)?.checked_sub(memory_address as usize)?;
        let end = start.checked_add(number(rest.split_once(':')?.0)?)?;
        Some(start.div_ceil(PAGE)..end / PAGE)
    };
    String::from_utf8_lossy(trace)
        .lines()
        .filter_map(pages)
        .collect()
}

pub fn installed_platform() -> Result<Platform> {
    platform(installed::release()?)
}

fn platform((major, minor): (u64, u64)) -> Result<Platform> {
    if (major, minor) < OLDEST_QEMU {
        return Err(Error::Unavailable(format!(
            "QEMU {major}.{minor} is too old; install {}.{} or newer",
            OLDEST_QEMU.0, OLDEST_QEMU.1
        )));
    }
    // `microvm` and the CPU model `max` both change from release to release, so the release
    // stands for the devices and the CPU's features alike.
    Ok(Platform {
        worker: WorkerKind::Emulated,
        vmm: format!("QEMU {major}.{minor}"),
        cpu_vendor: "QEMU".into(),
        cpu_features: [command::CPU_MODEL.into()].into(),
        host_kernel: Platform::host_kernel(),
        balloon: true,
    })
}

/// Where guest memory starts in QEMU's address space. It is one block, without the guest's hole.
fn memory_address(qmp: &mut Qmp) -> Result<u64> {
    let question = json!({"command-line": "gpa2hva 0"});
    let answer = qmp.execute("human-monitor-command", question)?;
    answer
        .as_str()
        .and_then(|text| text.trim().rsplit_once(" is 0x"))
        .and_then(|(_, address)| u64::from_str_radix(address, 16).ok())
        .ok_or_else(|| Error::Worker("QEMU did not say where guest memory is".into()))
}
