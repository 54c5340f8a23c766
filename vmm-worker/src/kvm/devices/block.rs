//! virtio-blk on the disk's layers.

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::io::{self, Read};
use std::ops::Range;
use std::time::Instant;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Queue, QueueOwnedT, QueueT, Reader};
use vm_memory::GuestMemoryMmap;

use super::buffers::Buffers;
use super::throttle::Throttle;
use super::virtio::{Backend, Description, QUEUE_SIZE, Request, Served, Wait, next_request};
use crate::disk::{CLUSTER, Disk, DiskRates, SECTOR};

/// A request also takes a descriptor for its header and one for its status.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 128 * 1024;
const MAX_DISCARD_SECTORS: u32 = (16 << 20) / SECTOR as u32;
/// Where the limits of a discard lie in the device's configuration.
const DISCARD_CONFIG: usize = 36;
const BATCH: usize = 32;
const BUFFER_BYTES: usize = 256 * 1024;

pub struct Block {
    disk: Disk,
    throttle: Throttle,
    /// For a driver that cannot ask for flushes.
    write_through: bool,
    /// For writes. Reads go straight into guest memory.
    buffer: Vec<u8>,
}

/// A request that has nowhere to put a status gets none.
enum Answer {
    /// This many bytes went to the guest.
    Written(usize),
    /// An error would make the guest drop the data, so it waits. Writes can be repeated.
    Later,
}

impl Block {
    pub fn new(disk: Disk, rates: DiskRates) -> Self {
        Self {
            disk,
            throttle: Throttle::new(rates, Instant::now()),
            write_through: true,
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    fn answer(&mut self, request: Request, memory: &GuestMemoryMmap) -> Option<Answer> {
        let mut from_guest = request.clone().reader(memory).ok()?;
        let mut to_guest = Buffers::of(request.writable(), memory)?;
        let capacity = to_guest.length().checked_sub(1)?;
        let mut data = to_guest.take(capacity);
        let status = match self.execute(&mut from_guest, &mut data) {
            Ok(status) => status,
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                return Some(Answer::Later);
            }
            Err(_) => VIRTIO_BLK_S_IOERR,
        };
        to_guest.fill(&[status as u8]);
        Some(Answer::Written(capacity - data.length() + 1))
    }

    fn execute(&mut self, from_guest: &mut Reader, to_guest: &mut Buffers) -> io::Result<u32> {
        let [kind, _priority]: [u32; 2] = from_guest.read_obj()?;
        let sector: u64 = from_guest.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => {
                let range = self.range(sector, to_guest.length())?;
                self.disk.locate(range, |length, source| {
                    let part = to_guest.take(length);
                    match source {
                        Some((file, at)) => part.fill_from(file, at)?,
                        None => part.clear(),
                    }
                    Ok(())
                })?;
            }
            VIRTIO_BLK_T_OUT => {
                let range = self.range(sector, from_guest.available_bytes())?;
                for offset in range.clone().step_by(BUFFER_BYTES) {
                    let length = BUFFER_BYTES.min((range.end - offset) as usize);
                    from_guest.read_exact(&mut self.buffer[..length])?;
                    self.disk.write(offset, &self.buffer[..length])?;
                }
                if self.write_through {
                    self.disk.flush()?;
                }
            }
            VIRTIO_BLK_T_DISCARD => {
                let sector: u64 = from_guest.read_obj()?;
                let [sectors, flags]: [u32; 2] = from_guest.read_obj()?;
                if flags != 0 || from_guest.available_bytes() > 0 {
                    return Ok(VIRTIO_BLK_S_UNSUPP);
                }
                let range = self.range(sector, sectors as usize * SECTOR as usize)?;
                self.disk.discard(range)?;
            }
            VIRTIO_BLK_T_FLUSH => self.disk.flush()?,
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        }
        Ok(VIRTIO_BLK_S_OK)
    }

    /// The bytes of the disk that a transfer covers, if it is allowed.
    fn range(&self, sector: u64, length: usize) -> io::Result<Range<u64>> {
        let (size, length) = (self.disk.size(), length as u64);
        if !length.is_multiple_of(SECTOR)
            || length > u64::from(MAX_SEGMENTS * MAX_SEGMENT_BYTES)
            || sector > size / SECTOR
            || sector * SECTOR + length > size
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(sector * SECTOR..sector * SECTOR + length)
    }
}

impl Backend for Block {
    fn describe(&self) -> Description {
        let sectors = (self.disk.size() / SECTOR).to_le_bytes();
        let limits = [MAX_SEGMENT_BYTES, MAX_SEGMENTS].map(u32::to_le_bytes);
        let mut config = [&sectors, limits.as_flattened()].concat();
        config.resize(DISCARD_CONFIG, 0);
        // One range a request. Linux cuts a long one at multiples of the last number.
        let discard = [MAX_DISCARD_SECTORS, 1, (CLUSTER / SECTOR) as u32];
        config.extend(discard.map(u32::to_le_bytes).as_flattened());
        Description {
            id: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_DISCARD
                | 1 << VIRTIO_BLK_F_FLUSH
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | 1 << VIRTIO_BLK_F_SIZE_MAX,
            queues: 1,
            config,
        }
    }

    fn activate(&mut self, features: u64) -> io::Result<()> {
        self.write_through = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        Ok(())
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait> {
        let queue = &mut queues[0];
        for _ in 0..BATCH {
            if let Some(time) = self.throttle.wait(Instant::now()) {
                return Ok(Wait::Time(time));
            }
            let Some(request) = next_request(queue, memory)? else {
                return Ok(Wait::Doorbell);
            };
            let head = request.head_index();
            let written = match self.answer(request, memory) {
                Some(Answer::Written(bytes)) => bytes,
                Some(Answer::Later) => {
                    queue.go_to_previous_position();
                    return Ok(Wait::DiskSpace);
                }
                None => 0,
            };
            self.throttle
                .charge(written as u64, self.disk.take_written(), Instant::now());
            queue.add_used(memory, head, written as u32)?;
        }
        Ok(Wait::Nothing)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.disk.flush()
    }
}
