//! A driver, honest and then hostile, against the devices.

mod balloon;
mod block;
mod net;

use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::virtio::{Backend, Virtio};

const MEMORY: usize = 0x8000;
/// Each queue has this many bytes for its table, its available ring and its used ring.
const RINGS: u32 = 0x800;
const TABLE: u32 = 0;
const AVAILABLE: u32 = 0x200;
const USED: u32 = 0x400;
const QUEUE: u16 = 8;

/// An address, a length, and `TO_DEVICE` or `TO_GUEST`.
type Part = (u64, u32, u32);
const TO_DEVICE: u32 = 0;
const TO_GUEST: u32 = VRING_DESC_F_WRITE;

struct Driver {
    device: Virtio,
    memory: GuestMemoryMmap,
    sent: [u16; 3],
}

impl Driver {
    fn new(backend: impl Backend + 'static) -> Driver {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY)]).unwrap();
        let line = EventFd::new(EFD_NONBLOCK).unwrap();
        let device = Virtio::new(Box::new(backend), memory.clone(), line).unwrap();
        device.resume();
        let mut driver = Driver {
            device,
            memory,
            sent: [0; 3],
        };
        driver.reset();
        driver
    }

    fn reset(&mut self) {
        self.sent = [0; 3];
        self.put(0, &[0; MEMORY]);
        let set = |register, value: u32| self.device.write(register, &value.to_le_bytes());
        set(VIRTIO_MMIO_STATUS, 0);
        set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in 0..3 {
            set(VIRTIO_MMIO_QUEUE_SEL, queue);
            set(VIRTIO_MMIO_QUEUE_NUM, QUEUE.into());
            set(VIRTIO_MMIO_QUEUE_DESC_LOW, queue * RINGS + TABLE);
            set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, queue * RINGS + AVAILABLE);
            set(VIRTIO_MMIO_QUEUE_USED_LOW, queue * RINGS + USED);
            set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        set(VIRTIO_MMIO_STATUS, 0xf);
    }

    fn put(&self, at: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(at)).unwrap();
    }

    fn get(&self, at: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory
            .read_slice(&mut bytes, GuestAddress(at))
            .unwrap();
        bytes
    }

    /// Every request starts at the first descriptor, so one at a time may be open.
    fn offer(&mut self, queue: u32, parts: &[Part]) {
        for (index, &(address, length, direction)) in (0..).zip(parts) {
            let is_last = index as usize + 1 == parts.len();
            let flags = direction | if is_last { 0 } else { VRING_DESC_F_NEXT };
            let entry = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &(flags | (index + 1) << 16).to_le_bytes(),
            ];
            self.put((queue * RINGS + TABLE + 16 * index).into(), &entry.concat());
        }
        self.sent[queue as usize] += 1;
        let sent = self.sent[queue as usize].to_le_bytes();
        self.put((queue * RINGS + AVAILABLE + 2).into(), &sent);
    }

    /// The bytes that the device wrote for the last request, once it has given that back.
    fn answered(&self, queue: u32) -> Option<u32> {
        let at = |offset: u16| GuestAddress(u64::from(queue * RINGS + USED) + u64::from(offset));
        let used: u16 = self.memory.read_obj(at(2)).unwrap();
        let length = || self.memory.read_obj(at(8 + 8 * ((used - 1) % QUEUE)));
        (used == self.sent[queue as usize]).then(|| length().unwrap())
    }
}
