//! A disk as a stack of layers: a raw or qcow2 root, then qcow2 overlays.

pub mod qcow2;
mod rates;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use serde::{Deserialize, Serialize};

pub use self::qcow2::{CLUSTER, MAX_SIZE};
use self::qcow2::{ClusterLocation, ENTRIES_PER_TABLE, read_padded};
pub use self::rates::DiskRates;
use crate::error::damaged;
use crate::version::Saved;

pub const SECTOR: u64 = 512;

static ZERO_CLUSTER: [u8; CLUSTER as usize] = [0; CLUSTER as usize];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Raw,
    Qcow2,
}

/// A file and an offset, or `None` for zeros. Whatever lies past the end of the file is zero too.
pub type Source<'a> = Option<(&'a File, u64)>;

enum Layer {
    Raw(File),
    Qcow2(qcow2::Image),
}

/// Read-only layers, lowest first.
pub struct Stack {
    layers: Vec<Layer>,
    size: u64,
}

impl Stack {
    pub fn open(files: Vec<(Format, File)>, size: u64) -> io::Result<Self> {
        let mut layers = Vec::new();
        for (format, file) in files {
            let (layer_size, layer) = match format {
                Format::Raw => (file.metadata()?.len(), Layer::Raw(file)),
                Format::Qcow2 => {
                    let image = qcow2::Image::open(file)?;
                    (image.size(), Layer::Qcow2(image))
                }
            };
            // A disk can grow, and what a lower layer lacks is zero.
            if layer_size > size {
                return Err(damaged("a layer is larger than its disk"));
            }
            layers.push(layer);
        }
        Ok(Self { layers, size })
    }

    /// Writes these layers as one into the empty `file`. Clusters that `parent` already has with
    /// the same content are left out.
    pub fn flatten(&mut self, file: File, mut parent: Option<Stack>) -> io::Result<Saved> {
        let mut writer = qcow2::Writer::create(file, self.size)?;
        let mut data = vec![0; CLUSTER as usize];
        let mut before = data.clone();
        let mut saved = Saved::default();
        // A table at a time, since a guest can discard millions of clusters in a moment.
        for table in 0..qcow2::table_count(self.size) {
            for cluster in self.clusters_of(table)? {
                if let Some(parent) = &mut parent
                    && self.is_hole(cluster)?
                    && parent.is_hole(cluster)?
                {
                    continue;
                }
                self.read(cluster, &mut data)?;
                if let Some(parent) = &mut parent {
                    parent.read(cluster, &mut before)?;
                    if data == before {
                        continue;
                    }
                }
                if data == ZERO_CLUSTER {
                    writer.mark_zero(cluster)?;
                    saved.freed_bytes += CLUSTER;
                } else {
                    writer.store(cluster, &data)?;
                    saved.disk_bytes += CLUSTER;
                }
            }
        }
        writer.finish()?;
        Ok(saved)
    }

    /// Those that some layer decides.
    fn clusters_of(&mut self, table: usize) -> io::Result<BTreeSet<u64>> {
        let mut clusters = BTreeSet::new();
        let first = table as u64 * ENTRIES_PER_TABLE;
        for layer in &mut self.layers {
            match layer {
                Layer::Qcow2(image) => image.list_clusters(table, &mut clusters)?,
                Layer::Raw(raw) => {
                    for cluster in first..first + ENTRIES_PER_TABLE {
                        if has_data(raw, cluster * CLUSTER)? {
                            clusters.insert(cluster);
                        }
                    }
                }
            }
        }
        Ok(clusters)
    }

    fn is_hole(&mut self, cluster: u64) -> io::Result<bool> {
        match self.source(cluster)? {
            Some((file, at)) => Ok(!has_data(file, at)?),
            None => Ok(true),
        }
    }

    fn read(&mut self, cluster: u64, buffer: &mut [u8]) -> io::Result<()> {
        match self.source(cluster)? {
            Some((file, at)) => read_padded(file, buffer, at)?,
            None => buffer.copy_from_slice(&ZERO_CLUSTER),
        }
        Ok(())
    }

    fn source(&mut self, cluster: u64) -> io::Result<Source<'_>> {
        for layer in self.layers.iter_mut().rev() {
            match layer {
                Layer::Raw(file) => return Ok(Some((file, cluster * CLUSTER))),
                Layer::Qcow2(image) => match image.locate(cluster)? {
                    ClusterLocation::At(at) => return Ok(Some((image.file(), at))),
                    ClusterLocation::Zero => break,
                    ClusterLocation::Below => {}
                },
            }
        }
        Ok(None)
    }
}

/// A stack with a writable layer on top: what a running guest sees.
pub struct Disk {
    below: Stack,
    live: qcow2::Writer,
}

impl Disk {
    pub fn new(below: Stack, empty_file: File) -> io::Result<Self> {
        let live = qcow2::Writer::create(empty_file, below.size)?;
        Ok(Self { below, live })
    }

    pub fn size(&self) -> u64 {
        self.below.size
    }

    /// Tells `read` the length and the source of each piece of `range`, in order.
    pub fn locate(
        &mut self,
        range: Range<u64>,
        mut read: impl FnMut(usize, Source) -> io::Result<()>,
    ) -> io::Result<()> {
        let length = range.end.saturating_sub(range.start) as usize;
        for (cluster, within, part) in pieces(range.start, length, self.size())? {
            let live = self.live.image();
            let source = match live.locate(cluster)? {
                ClusterLocation::At(at) => Some((live.file(), at)),
                ClusterLocation::Zero => None,
                ClusterLocation::Below => self.below.source(cluster)?,
            };
            read(part.len(), source.map(|(file, at)| (file, at + within)))?;
        }
        Ok(())
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        for (cluster, within, part) in pieces(offset, data.len(), self.size())? {
            let (live, data) = (self.live.image(), &data[part]);
            let location = live.locate(cluster)?;
            if let ClusterLocation::At(at) = location {
                live.file().write_all_at(data, at + within)?;
                self.live.written += data.len() as u64;
            } else if data.len() as u64 == CLUSTER {
                self.live.store(cluster, data)?;
            } else {
                let mut whole = vec![0; CLUSTER as usize];
                if let ClusterLocation::Below = location {
                    self.below.read(cluster, &mut whole)?;
                }
                whole[within as usize..][..data.len()].copy_from_slice(data);
                self.live.store(cluster, &whole)?;
            }
        }
        Ok(())
    }

    /// Clears the whole clusters in `range`. A part of one stays, since the gateway goes by the
    /// file's blocks for what a save will take.
    pub fn discard(&mut self, range: Range<u64>) -> io::Result<()> {
        let length = range.end.saturating_sub(range.start) as usize;
        let mut holes: Vec<Range<u64>> = Vec::new();
        let pieces = pieces(range.start, length, self.size())?;
        for (cluster, ..) in pieces.filter(|(.., part)| part.len() as u64 == CLUSTER) {
            match (self.live.image().locate(cluster)?, holes.last_mut()) {
                (ClusterLocation::At(at), Some(last)) if last.end == at => last.end += CLUSTER,
                (ClusterLocation::At(at), _) => holes.push(at..at + CLUSTER),
                (ClusterLocation::Below, _) => {}
                (ClusterLocation::Zero, _) => continue,
            }
            self.live.mark_zero(cluster)?;
        }
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        for hole in holes {
            let (at, length) = (hole.start as i64, (hole.end - hole.start) as i64);
            // Not every filesystem has holes.
            let _ = fallocate(self.live.image().file(), flags, at, length);
        }
        Ok(())
    }

    /// The bytes written to the host since the last call. A cluster's first write takes all of it.
    pub fn take_written(&mut self) -> u64 {
        std::mem::take(&mut self.live.written)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.live.flush()
    }
}

/// Cuts a request at cluster boundaries: the cluster, the offset in it, the part of the buffer.
fn pieces(
    offset: u64,
    length: usize,
    size: u64,
) -> io::Result<impl Iterator<Item = (u64, u64, Range<usize>)>> {
    let end = offset.checked_add(length as u64).filter(|&end| end <= size);
    let end = end.ok_or(io::ErrorKind::InvalidInput)?;
    let clusters = offset / CLUSTER..end.div_ceil(CLUSTER);
    Ok(clusters.map(move |cluster| {
        let from = offset.max(cluster * CLUSTER);
        let to = end.min((cluster + 1) * CLUSTER);
        let part = (from - offset) as usize..(to - offset) as usize;
        (cluster, from % CLUSTER, part)
    }))
}

/// Whether the cluster at this offset of a file is more than a hole.
fn has_data(file: &File, at: u64) -> io::Result<bool> {
    match lseek(file, at as i64, Whence::SeekData) {
        Err(Errno::ENXIO) => Ok(false),
        start => Ok((start? as u64) < at + CLUSTER),
    }
}

/// The parts of a sparse file that are not holes.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(ranges),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        ranges.push(start as u64..end as u64);
    }
}
