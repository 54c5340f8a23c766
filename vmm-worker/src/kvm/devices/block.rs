//! virtio-blk on the disk's layers.

use std::io::{self, Read, Write};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_S_IOERR,
    VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Queue, QueueT, Reader, Writer};
use vm_memory::GuestMemoryMmap;

use super::virtio::{
    BUDGET, Backend, Description, QUEUE_SIZE, Request, Served, Wait, next_request,
};
use crate::disk::{Disk, SECTOR};

/// A request also takes a descriptor for its header and one for its status.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 128 * 1024;
const BUFFER_BYTES: usize = 256 * 1024;

pub struct Block {
    disk: Disk,
    /// For a driver that cannot ask for flushes.
    write_through: bool,
    buffer: Vec<u8>,
}

impl Block {
    pub fn new(disk: Disk) -> Self {
        Self {
            disk,
            write_through: true,
            buffer: vec![0; BUFFER_BYTES],
        }
    }

    /// Returns the bytes written to the guest, or `None` if there is nowhere to put a status.
    fn answer(&mut self, request: Request, memory: &GuestMemoryMmap) -> Option<usize> {
        let mut from_guest = request.clone().reader(memory).ok()?;
        let mut to_guest = request.writer(memory).ok()?;
        let data_length = to_guest.available_bytes().checked_sub(1)?;
        let mut status_byte = to_guest.split_at(data_length).ok()?;
        let status = self.execute(&mut from_guest, &mut to_guest);
        let status = status.unwrap_or(VIRTIO_BLK_S_IOERR) as u8;
        status_byte.write_all(&[status]).ok()?;
        Some(to_guest.bytes_written() + 1)
    }

    fn execute(&mut self, from_guest: &mut Reader, to_guest: &mut Writer) -> io::Result<u32> {
        let [kind, _priority]: [u32; 2] = from_guest.read_obj()?;
        let sector: u64 = from_guest.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => {
                for (offset, length) in self.parts(sector, to_guest.available_bytes())? {
                    self.disk.read(offset, &mut self.buffer[..length])?;
                    to_guest.write_all(&self.buffer[..length])?;
                }
            }
            VIRTIO_BLK_T_OUT => {
                for (offset, length) in self.parts(sector, from_guest.available_bytes())? {
                    from_guest.read_exact(&mut self.buffer[..length])?;
                    self.disk.write(offset, &self.buffer[..length])?;
                }
                if self.write_through {
                    self.disk.flush()?;
                }
            }
            VIRTIO_BLK_T_FLUSH => self.disk.flush()?,
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        }
        Ok(VIRTIO_BLK_S_OK)
    }

    /// Checks a transfer and cuts it into offsets and lengths that fit the buffer.
    fn parts(
        &self,
        sector: u64,
        length: usize,
    ) -> io::Result<impl Iterator<Item = (u64, usize)> + use<>> {
        let (size, length) = (self.disk.size(), length as u64);
        if !length.is_multiple_of(SECTOR)
            || length > u64::from(MAX_SEGMENTS * MAX_SEGMENT_BYTES)
            || sector > size / SECTOR
            || sector * SECTOR + length > size
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (start, end) = (sector * SECTOR, sector * SECTOR + length);
        let offsets = (start..end).step_by(BUFFER_BYTES);
        Ok(offsets.map(move |offset| (offset, BUFFER_BYTES.min((end - offset) as usize))))
    }
}

impl Backend for Block {
    fn describe(&self) -> Description {
        let sectors = (self.disk.size() / SECTOR).to_le_bytes();
        let limits = [MAX_SEGMENT_BYTES, MAX_SEGMENTS].map(u32::to_le_bytes);
        Description {
            id: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_FLUSH
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | 1 << VIRTIO_BLK_F_SIZE_MAX,
            queues: 1,
            config: [&sectors, limits.as_flattened()].concat(),
        }
    }

    fn activate(&mut self, features: u64) -> io::Result<()> {
        self.write_through = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        Ok(())
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait> {
        let queue = &mut queues[0];
        for _ in 0..BUDGET {
            let Some(request) = next_request(queue, memory)? else {
                return Ok(Wait::Doorbell);
            };
            let head = request.head_index();
            let written = self.answer(request, memory).unwrap_or(0);
            queue.add_used(memory, head, written as u32)?;
        }
        Ok(Wait::Nothing)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.disk.flush()
    }
}
