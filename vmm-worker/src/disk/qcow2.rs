//! The subset of qcow2 that layers use: version 3, 64 KiB clusters, 16-bit reference counts, and
//! no compression, encryption, internal snapshots or backing file name.
//!
//! A live layer is written by a worker, so the reader trusts nothing in it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::error::damaged;

pub const CLUSTER: u64 = 64 * 1024;
pub const MAX_SIZE: u64 = 1 << 40;

const MAGIC: u32 = u32::from_be_bytes(*b"QFI\xfb");
const HEADER_LENGTH: usize = 104;
pub const ENTRIES_PER_TABLE: u64 = CLUSTER / 8;
const COUNTS_PER_BLOCK: u64 = CLUSTER / 2;

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const READS_AS_ZERO: u64 = 1;
const COMPRESSED: u64 = 1 << 62;
const SOLE_REFERENCE: u64 = 1 << 63;

// Where a new image keeps its fixed tables. One cluster each is enough for `MAX_SIZE`.
const REFCOUNT_TABLE: u64 = CLUSTER;
const L1_TABLE: u64 = 2 * CLUSTER;
const FIRST_FREE: u64 = 3 * CLUSTER;

/// Where a layer keeps a cluster.
pub enum ClusterLocation {
    Below,
    Zero,
    At(u64),
}

/// Offsets of the header's fields.
mod field {
    pub const VERSION: usize = 4;
    pub const BACKING_FILE: usize = 8;
    pub const CLUSTER_BITS: usize = 20;
    pub const SIZE: usize = 24;
    pub const ENCRYPTION: usize = 32;
    pub const L1_ENTRIES: usize = 36;
    pub const L1_OFFSET: usize = 40;
    pub const REFCOUNT_OFFSET: usize = 48;
    pub const REFCOUNT_CLUSTERS: usize = 56;
    pub const SNAPSHOTS: usize = 60;
    pub const INCOMPATIBLE_FEATURES: usize = 72;
    pub const REFCOUNT_ORDER: usize = 96;
    pub const LENGTH: usize = 100;
}

pub struct Image {
    file: File,
    size: u64,
    l1: Vec<u64>,
    /// L2 tables as stored, read on first use.
    tables: Vec<Option<Vec<u8>>>,
}

impl Image {
    pub fn open(file: File) -> io::Result<Self> {
        let mut header = [0; HEADER_LENGTH];
        read_padded(&file, &mut header, 0)?;
        if be32(&header, 0) != MAGIC || be32(&header, field::VERSION) != 3 {
            return Err(damaged("not a qcow2 version 3 image"));
        }
        if be32(&header, field::CLUSTER_BITS) != CLUSTER.ilog2()
            || be64(&header, field::BACKING_FILE) != 0
            || be32(&header, field::ENCRYPTION) != 0
            || be32(&header, field::SNAPSHOTS) != 0
            || be64(&header, field::INCOMPATIBLE_FEATURES) != 0
        {
            return Err(damaged("the image uses a qcow2 feature that layers do not"));
        }
        let size = be64(&header, field::SIZE);
        if size > MAX_SIZE || (be32(&header, field::L1_ENTRIES) as usize) < table_count(size) {
            return Err(damaged("the image's size is out of range"));
        }

        let mut l1 = vec![0; table_count(size) * 8];
        let l1_offset = cluster_offset(be64(&header, field::L1_OFFSET))?;
        read_padded(&file, &mut l1, l1_offset)?;
        let offset = |entry| cluster_offset(be64(entry, 0));
        let l1: Vec<_> = l1.chunks_exact(8).map(offset).collect::<io::Result<_>>()?;
        Ok(Self {
            file,
            size,
            tables: vec![None; l1.len()],
            l1,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn locate(&mut self, cluster: u64) -> io::Result<ClusterLocation> {
        let (index, at) = position(cluster);
        if self.l1.get(index).is_none_or(|&table| table == 0) {
            return Ok(ClusterLocation::Below);
        }
        let entry = be64(self.table(index)?, at);
        if entry & COMPRESSED != 0 {
            return Err(damaged("the image has a compressed cluster"));
        }
        if entry & READS_AS_ZERO != 0 {
            return Ok(ClusterLocation::Zero);
        }
        Ok(match cluster_offset(entry)? {
            0 => ClusterLocation::Below,
            offset => ClusterLocation::At(offset),
        })
    }

    /// Adds the clusters of one table that this image decides.
    pub fn list_clusters(&mut self, index: usize, clusters: &mut BTreeSet<u64>) -> io::Result<()> {
        const GROUP: usize = 64;
        if self.l1.get(index).is_none_or(|&table| table == 0) {
            return Ok(());
        }
        let end = self.size.div_ceil(CLUSTER);
        for (group, entries) in self.table(index)?.chunks_exact(GROUP * 8).enumerate() {
            if entries == [0; GROUP * 8] {
                continue;
            }
            let first = index as u64 * ENTRIES_PER_TABLE + (group * GROUP) as u64;
            for (cluster, entry) in (first..end).zip(entries.chunks_exact(8)) {
                if be64(entry, 0) & !SOLE_REFERENCE != 0 {
                    clusters.insert(cluster);
                }
            }
        }
        Ok(())
    }

    fn table(&mut self, index: usize) -> io::Result<&mut Vec<u8>> {
        let slot = &mut self.tables[index];
        if slot.is_none() {
            let mut table = vec![0; CLUSTER as usize];
            read_padded(&self.file, &mut table, self.l1[index])?;
            *slot = Some(table);
        }
        Ok(slot.get_or_insert_default())
    }
}

/// Fills a new image. A cluster keeps its place in the file for good, so every reference count is
/// one, and the file never outgrows the disk.
pub struct Writer {
    image: Image,
    end: u64,
    refcount_blocks: Vec<u64>,
    /// The file's clusters below this one have their reference count written.
    counted: u64,
    changed_tables: BTreeSet<usize>,
    /// The clusters and tables that it has written, in bytes.
    pub written: u64,
}

impl Writer {
    /// Makes `file`, which is empty or fresh from this function, an image that decides no cluster.
    pub fn create(file: File, size: u64) -> io::Result<Self> {
        let tables = table_count(size);
        let mut header = [0; HEADER_LENGTH];
        for (at, value) in [
            (0, MAGIC),
            (field::VERSION, 3),
            (field::CLUSTER_BITS, CLUSTER.ilog2()),
            (field::L1_ENTRIES, tables as u32),
            (field::REFCOUNT_CLUSTERS, 1),
            (field::REFCOUNT_ORDER, 4),
            (field::LENGTH, HEADER_LENGTH as u32),
        ] {
            header[at..at + 4].copy_from_slice(&value.to_be_bytes());
        }
        for (at, value) in [
            (field::SIZE, size),
            (field::L1_OFFSET, L1_TABLE),
            (field::REFCOUNT_OFFSET, REFCOUNT_TABLE),
        ] {
            header[at..at + 8].copy_from_slice(&value.to_be_bytes());
        }
        file.write_all_at(&header, 0)?;

        let mut writer = Self {
            image: Image {
                file,
                size,
                l1: vec![0; tables],
                tables: vec![None; tables],
            },
            end: FIRST_FREE,
            refcount_blocks: Vec::new(),
            counted: 0,
            changed_tables: BTreeSet::new(),
            written: 0,
        };
        writer.write_reference_counts()?;
        Ok(writer)
    }

    pub fn image(&mut self) -> &mut Image {
        &mut self.image
    }

    /// Stores a whole cluster.
    pub fn store(&mut self, cluster: u64, data: &[u8]) -> io::Result<()> {
        debug_assert_eq!(data.len() as u64, CLUSTER);
        let place = self.place_of(cluster)?;
        self.image
            .file
            .write_all_at(data, place.unwrap_or(self.end))?;
        self.written += CLUSTER;
        let offset = place.unwrap_or_else(|| self.allocate());
        self.set_entry(cluster, offset | SOLE_REFERENCE)
    }

    /// Hides what this image and the layers below hold in a cluster.
    pub fn mark_zero(&mut self, cluster: u64) -> io::Result<()> {
        let place = self.place_of(cluster)?.map_or(0, |at| at | SOLE_REFERENCE);
        self.set_entry(cluster, place | READS_AS_ZERO)
    }

    fn place_of(&mut self, cluster: u64) -> io::Result<Option<u64>> {
        let (index, at) = position(cluster);
        if self.image.l1[index] == 0 {
            return Ok(None);
        }
        let offset = cluster_offset(be64(self.image.table(index)?, at))?;
        Ok((offset != 0).then_some(offset))
    }

    /// Makes every write so far durable. Data reaches the disk before the tables that point to it.
    pub fn flush(&mut self) -> io::Result<()> {
        if !self.changed_tables.is_empty() {
            self.write_reference_counts()?;
            self.sync()?;
            self.write_tables()?;
        }
        self.sync()
    }

    /// The kernel drops what it failed to write back, so no failure here may pass for one that a
    /// second try can mend.
    fn sync(&self) -> io::Result<()> {
        self.image.file.sync_data().map_err(io::Error::other)
    }

    /// Completes a file that nothing relies on yet, without a sync.
    pub fn finish(mut self) -> io::Result<()> {
        self.write_reference_counts()?;
        self.write_tables()
    }

    fn allocate(&mut self) -> u64 {
        self.end += CLUSTER;
        self.end - CLUSTER
    }

    fn set_entry(&mut self, cluster: u64, entry: u64) -> io::Result<()> {
        let (index, at) = position(cluster);
        if self.image.l1[index] == 0 {
            self.image.l1[index] = self.allocate();
            self.image.tables[index] = Some(vec![0; CLUSTER as usize]);
        }
        self.image.table(index)?[at..at + 8].copy_from_slice(&entry.to_be_bytes());
        self.changed_tables.insert(index);
        Ok(())
    }

    fn write_tables(&mut self) -> io::Result<()> {
        let Image {
            file, l1, tables, ..
        } = &self.image;
        for &index in &self.changed_tables {
            file.write_all_at(tables[index].as_deref().unwrap_or_default(), l1[index])?;
            let entry = l1[index] | SOLE_REFERENCE;
            file.write_all_at(&entry.to_be_bytes(), L1_TABLE + index as u64 * 8)?;
        }
        self.written += self.changed_tables.len() as u64 * CLUSTER;
        self.changed_tables.clear();
        Ok(())
    }

    fn write_reference_counts(&mut self) -> io::Result<()> {
        while self.counted < self.end / CLUSTER {
            let index = self.counted / COUNTS_PER_BLOCK;
            if index as usize == self.refcount_blocks.len() {
                let block = self.allocate();
                self.refcount_blocks.push(block);
            }
            let block = self.refcount_blocks[index as usize];
            let until = (self.end / CLUSTER).min((index + 1) * COUNTS_PER_BLOCK);
            let ones = 1u16.to_be_bytes().repeat((until - self.counted) as usize);
            let file = &self.image.file;
            file.write_all_at(&ones, block + self.counted % COUNTS_PER_BLOCK * 2)?;
            file.write_all_at(&block.to_be_bytes(), REFCOUNT_TABLE + index * 8)?;
            self.counted = until;
        }
        self.image.file.set_len(self.end)
    }
}

pub fn table_count(size: u64) -> usize {
    size.div_ceil(CLUSTER * ENTRIES_PER_TABLE) as usize
}

/// A cluster's L2 table, and the byte offset of its entry there.
fn position(cluster: u64) -> (usize, usize) {
    let table = (cluster / ENTRIES_PER_TABLE) as usize;
    (table, (cluster % ENTRIES_PER_TABLE) as usize * 8)
}

fn cluster_offset(entry: u64) -> io::Result<u64> {
    let offset = entry & OFFSET_MASK;
    if !offset.is_multiple_of(CLUSTER) {
        return Err(damaged("the image has a misaligned cluster"));
    }
    Ok(offset)
}

fn be32(bytes: &[u8], at: usize) -> u32 {
    let mut field = [0; 4];
    field.copy_from_slice(&bytes[at..at + 4]);
    u32::from_be_bytes(field)
}

fn be64(bytes: &[u8], at: usize) -> u64 {
    let mut field = [0; 8];
    field.copy_from_slice(&bytes[at..at + 8]);
    u64::from_be_bytes(field)
}

/// Reads as qcow2 prescribes: whatever lies past the end of the file is zero.
pub(super) fn read_padded(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        match file.read_at(buffer, offset) {
            Ok(0) => break,
            Ok(count) => {
                buffer = &mut buffer[count..];
                offset += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.fill(0);
    Ok(())
}
