//! Version folders. Only the gateway writes them, and only once. Nothing here syncs: the caller does
//! that for the whole folder, while the guest may run again.
//!
//! | File | Holds |
//! |---|---|
//! | `manifest.json` | The format number, and what the other files are; written last |
//! | `disk.raw` or `disk.qcow2` | The disk layer |
//! | `memory.index`, `memory.pages` | The memory layer, if any |
//! | `devices.state` | With memory: CPU and device state, which only a worker parses |
//! | `memory.hot` | With memory: the pages to preload at a wake |

mod chain;
mod manifest;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

pub use chain::{Chain, MAX_CHAIN};
pub use manifest::{Manifest, MemoryLayer, Platform};
use manifest::{STATE, disk_file};

use crate::Error;
use crate::disk::{self, Format, Stack};
use crate::error::{Result, Step};
use crate::file::create_private;
use crate::memory::LayerWriter;

pub const SAVE_MEMORY: &str = "save memory to";

/// The bytes of guest data that a new version stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Saved {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Of the layers beneath, what the guest has given up since.
    pub freed_bytes: u64,
    /// Whether its memory layer is whole, and needs none beneath it.
    pub is_memory_base: bool,
}

/// How a merge stores memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergedMemory {
    /// As a base layer only if one of the merged layers is.
    AsLayered,
    /// As a base layer, which is all that emulated VMs can share.
    Whole,
    /// As the changes to the version beneath, if that has memory of the same machine.
    OnParent,
}

/// Makes the empty folder `into` the root of a chain. The image is hard-linked if it can be, so it
/// must never change afterwards.
pub fn import_disk(raw_image: &Path, into: &Path) -> Result<(), Error> {
    // A hard link to a symbolic link would be one more symbolic link.
    let source = fs::canonicalize(raw_image).step_on("open", raw_image)?;
    let metadata = fs::metadata(&source).step_on("open", raw_image)?;
    let size = metadata.len();
    if !metadata.is_file() || !(1..=disk::MAX_SIZE).contains(&size) || size % disk::SECTOR != 0 {
        return Err(Error::Invalid(format!(
            "{} is not a disk image: it must be a file of whole 512-byte sectors, at most 1 TiB",
            raw_image.display()
        )));
    }
    let target = disk_file(into, Format::Raw);
    fs::hard_link(&source, &target)
        .or_else(|_| copy_sparse(&source, &target, size))
        .step_on("copy the disk image to", &target)?;
    Manifest::new(Format::Raw, size, None).write(into)
}

/// Writes `chain[from..]` into the empty folder `into`, as one version on top of `chain[..from]`.
pub fn merge(
    chain: &[PathBuf],
    from: usize,
    form: MergedMemory,
    into: &Path,
) -> Result<Saved, Error> {
    if from >= chain.len() {
        return Err(Error::Invalid(format!(
            "a chain of {} versions has nothing to merge from number {from}",
            chain.len()
        )));
    }
    let (below, chain) = (&chain[..from], Chain::open(chain)?);
    let size = chain.disk_size();
    let disk_bytes = write_disk(chain.disk_files(from)?, size, None, into)?.disk_bytes;

    let (mut memory, mut memory_bytes) = (None, 0);
    if let Some(base) = chain.memory_base() {
        let own = chain.memory()?;
        let has_base = base >= from;
        let below = (form == MergedMemory::OnParent && has_base).then(|| Chain::open(below));
        let below = below
            .transpose()?
            .filter(|it| it.memory().is_ok_and(|it| it.machine == own.machine));
        let parent = below.map(|it| it.snapshot()).transpose()?;
        let layer = MemoryLayer {
            base: form == MergedMemory::Whole || (has_base && parent.is_none()),
            ..own.clone()
        };
        let snapshot = chain.snapshot()?;
        let mut writer = start_memory(&layer, into)?;
        let merged = match &parent {
            Some(parent) => snapshot.rebase(parent, &mut writer),
            None => snapshot.merge(if layer.base { 0 } else { from - base }, &mut writer),
        };
        merged.step_on(SAVE_MEMORY, into)?;
        memory_bytes = finish_memory(writer, chain.device_state()?, into)?;
        chain.hot_set().write(into).step_on("write to", into)?;
        memory = Some(layer);
    }
    let is_memory_base = memory.as_ref().is_some_and(|layer| layer.base);
    Manifest::new(Format::Qcow2, size, memory).write(into)?;
    Ok(Saved {
        is_memory_base,
        memory_bytes,
        disk_bytes,
        freed_bytes: 0,
    })
}

/// Makes the empty folder `into` a version with the disk of `chain`, grown to `least_size` if it is
/// smaller, and no memory.
pub fn keep_disk(chain: &[PathBuf], least_size: u64, into: &Path) -> Result<(), Error> {
    let size = Chain::open(chain)?.disk_size().max(least_size);
    if size > disk::MAX_SIZE {
        return Err(Error::Invalid("a disk takes at most 1 TiB".into()));
    }
    write_disk(Vec::new(), size, None, into)?;
    Manifest::new(Format::Qcow2, size, None).write(into)
}

/// Makes the empty folder `into` the same version as `folder`, without its memory.
pub fn drop_memory(folder: &Path, into: &Path) -> Result<(), Error> {
    let disk = Manifest::read(folder)?.disk;
    let (from, to) = (disk_file(folder, disk.format), disk_file(into, disk.format));
    fs::hard_link(from, &to).step_on("link", &to)?;
    Manifest::new(disk.format, disk.size, None).write(into)
}

/// Writes `layers` as the disk layer of `into`. Only guest data is carried over, so nothing else
/// that a worker put in its file reaches a version.
pub fn write_disk(
    layers: Vec<(Format, File)>,
    size: u64,
    parent: Option<Stack>,
    into: &Path,
) -> Result<Saved> {
    let path = disk_file(into, Format::Qcow2);
    let mut stack = Stack::open(layers, size).step("read the disk")?;
    create_private(&path)
        .and_then(|file| stack.flatten(file, parent))
        .step_on("save the disk to", &path)
}

pub fn start_memory(layer: &MemoryLayer, into: &Path) -> Result<LayerWriter> {
    let writer = if layer.base {
        LayerWriter::base(into, layer.machine.pages())
    } else {
        LayerWriter::upper(into)
    };
    writer.step_on(SAVE_MEMORY, into)
}

/// Adds the device state, and returns the bytes of pages stored.
pub fn finish_memory(writer: LayerWriter, mut device_state: impl Read, into: &Path) -> Result<u64> {
    let write = || {
        io::copy(&mut device_state, &mut create_private(&into.join(STATE))?)?;
        writer.finish()
    };
    write().step_on(SAVE_MEMORY, into)
}

fn copy_sparse(source: &Path, target: &Path, size: u64) -> io::Result<()> {
    let (mut source, mut target) = (File::open(source)?, create_private(target)?);
    target.set_len(size)?;
    for range in disk::data_ranges(&source)? {
        source.seek(SeekFrom::Start(range.start))?;
        target.seek(SeekFrom::Start(range.start))?;
        io::copy(&mut (&source).take(range.end - range.start), &mut target)?;
    }
    Ok(())
}
