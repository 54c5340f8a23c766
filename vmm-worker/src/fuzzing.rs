//! Entry points for the fuzzer. They return errors only of their own set-up.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::disk::{CLUSTER, qcow2};
use crate::file::scratch_file;
pub use crate::kvm::drive as virtio;
use crate::memory::{HOT_FILE, PAGE};
use crate::version::Chain;

/// Parts a version's files in a fuzzer's input.
pub const SEPARATOR: u8 = 0xfe;
const DISK: u64 = 4 * CLUSTER;
const MEMORY: u64 = 128 << 20;

/// Reads a version of which `input` holds the manifest, the memory index, the hot set, and changes
/// to a sound disk layer: each a cluster, an offset in it and a byte.
pub fn version(input: &[u8], folder: &Path) -> io::Result<()> {
    let mut parts = input.splitn(4, |&byte| byte == SEPARATOR);
    for name in ["manifest.json", "memory.index", HOT_FILE] {
        fs::write(folder.join(name), parts.next().unwrap_or_default())?;
    }
    File::create(folder.join("memory.pages"))?.set_len(MEMORY)?;
    let disk = File::create(folder.join("disk.qcow2"))?;
    let mut writer = qcow2::Writer::create(disk.try_clone()?, DISK)?;
    writer.store(1, &[7; CLUSTER as usize])?;
    writer.mark_zero(2)?;
    writer.finish()?;
    for &[cluster, offset, byte] in parts.next().unwrap_or_default().as_chunks().0 {
        disk.write_all_at(
            &[byte],
            u64::from(cluster % 8) * CLUSTER + u64::from(offset),
        )?;
    }

    let Ok(chain) = Chain::open(&[folder.to_owned()]) else {
        return Ok(());
    };
    if let Ok(snapshot) = chain.snapshot() {
        chain.hot_set().after(&chain.hot_set());
        for extent in snapshot.extents().iter().take(16) {
            assert!((extent.end() * PAGE) as u64 <= MEMORY);
            let read = snapshot.read(extent.end() - 1, &mut [0; 2 * PAGE]);
            read.expect("an index that was accepted can be read");
        }
    }
    if let Ok(mut stack) = chain.disk()
        && let Ok(saved) = stack.flatten(scratch_file()?, None)
    {
        assert!(saved.disk_bytes <= chain.disk_size().next_multiple_of(CLUSTER));
    }
    Ok(())
}
