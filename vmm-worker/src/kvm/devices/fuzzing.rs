//! A guest's driver that follows a fuzzer's script.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use virtio_bindings::virtio_mmio::*;
use virtio_queue::Queue;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::balloon::Balloon;
use super::block::Block;
use super::net::Net;
use super::virtio::{Backend, Description, Served, Virtio, Wait};
use crate::disk::{CLUSTER, Disk, DiskRates, Stack};
use crate::file::scratch_file;

const MEMORY: usize = 4096;
const DISK: u64 = 3 * CLUSTER;
/// Queue `n` has its table at `n * RINGS`, then its available ring, then its used ring.
const RINGS: u32 = 0x100;
const QUEUE: u32 = 4;

/// A network card on a socket pair, which has no offloads to set.
pub(super) struct Unplugged(Net);

/// The first byte chooses the device and its features. The rest are steps of eight bytes: a kind,
/// an offset of two, a length and a value of four.
pub fn drive(script: &[u8]) -> io::Result<()> {
    let Some((&choice, steps)) = script.split_first() else {
        return Ok(());
    };
    let (card, wire) = Unplugged::with_wire()?;
    let live = scratch_file()?;
    let backend: Box<dyn Backend> = match choice & 3 {
        0 => {
            let disk = Disk::new(Stack::open(Vec::new(), DISK)?, live.try_clone()?)?;
            Box::new(Block::new(disk, DiskRates::default()))
        }
        2 => Box::new(Balloon::new(scratch_file()?)),
        _ => Box::new(card),
    };
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY)]);
    let memory = memory.map_err(io::Error::other)?;
    let device = Virtio::new(backend, memory.clone(), EventFd::new(EFD_NONBLOCK)?)?;
    // Its bits 4 and 5 ask for indirect descriptors and event indices.
    set_up(&device, u32::from(choice & 0x30) << 24);

    for &[kind, low, high, length, ref value @ ..] in steps.as_chunks::<8>().0 {
        let offset = u16::from_le_bytes([low, high]) as usize % MEMORY;
        let value = &value[..value.len().min(length.into())];
        match kind % 6 {
            0 => drop(memory.write_slice(value, GuestAddress(offset as u64))),
            1 => drop(device.serve()),
            2 => device.write(offset as u32, value),
            3 => device.read(offset as u32, &mut [0; 8][..usize::from(length) % 9]),
            4 => drop(wire.send(&[length; MEMORY][..offset])),
            _ => {
                let mut saved = serde_json::to_vec(&device.pause()?)?;
                let at = offset % saved.len();
                saved.splice(at..at, value.iter().copied());
                if let Ok(state) = serde_json::from_slice(&saved) {
                    let _ = device.restore(&state);
                }
                device.resume();
            }
        }
    }
    assert!(
        live.metadata()?.len() <= DISK + 5 * CLUSTER,
        "the disk grew"
    );
    Ok(())
}

fn set_up(device: &Virtio, features: u32) {
    let write = |(register, value): (u32, u32)| device.write(register, &value.to_le_bytes());
    for (page, features) in [(0, features), (1, 1)] {
        write((VIRTIO_MMIO_DRIVER_FEATURES_SEL, page));
        write((VIRTIO_MMIO_DRIVER_FEATURES, features));
    }
    for queue in 0..3 {
        let registers = [
            (VIRTIO_MMIO_QUEUE_SEL, queue),
            (VIRTIO_MMIO_QUEUE_NUM, QUEUE),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, queue * RINGS),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, queue * RINGS + 0x40),
            (VIRTIO_MMIO_QUEUE_USED_LOW, queue * RINGS + 0x80),
            (VIRTIO_MMIO_QUEUE_READY, 1),
        ];
        registers.into_iter().for_each(write);
    }
    write((VIRTIO_MMIO_STATUS, 0xf));
    device.resume();
}

impl Unplugged {
    pub(super) fn with_wire() -> io::Result<(Unplugged, UnixDatagram)> {
        let (wire, tap) = UnixDatagram::pair()?;
        wire.set_nonblocking(true)?;
        tap.set_nonblocking(true)?;
        Ok((
            Unplugged(Net::over(OwnedFd::from(tap).into(), [2; 6])),
            wire,
        ))
    }
}

impl Backend for Unplugged {
    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn activate(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait> {
        self.0.serve(queues, memory)
    }
}
