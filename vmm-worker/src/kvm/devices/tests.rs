//! A driver, honest and then hostile, against the block device.

use fastrand::Rng;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::block::Block;
use super::virtio::{Virtio, Wait};
use crate::disk::{Disk, Stack};

const MEMORY: usize = 0x8000;
const SECTORS: u64 = 64;
const TABLE: u32 = 0;
const AVAILABLE: u32 = 0x1000;
const USED: u32 = 0x2000;
const HEADER: u64 = 0x3000;
const DATA: u64 = 0x4000;
const STATUS: u64 = 0x5000;
const QUEUE: u16 = 8;

struct Driver {
    device: Virtio,
    memory: GuestMemoryMmap,
    sent: u16,
}

impl Driver {
    fn new() -> Driver {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY)]).unwrap();
        let below = Stack::open(Vec::new(), SECTORS * 512).unwrap();
        let block = Block::new(Disk::new(below, tempfile::tempfile().unwrap()).unwrap());
        let line = EventFd::new(EFD_NONBLOCK).unwrap();
        let device = Virtio::new(Box::new(block), memory.clone(), line).unwrap();
        device.resume();
        let mut driver = Driver {
            device,
            memory,
            sent: 0,
        };
        driver.reset();
        driver
    }

    fn reset(&mut self) {
        self.sent = 0;
        self.memory
            .write_slice(&[0; MEMORY], GuestAddress(0))
            .unwrap();
        for (register, value) in [
            (VIRTIO_MMIO_STATUS, 0),
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1),
            (VIRTIO_MMIO_DRIVER_FEATURES, 1),
            (VIRTIO_MMIO_QUEUE_NUM, QUEUE.into()),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, TABLE),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, AVAILABLE),
            (VIRTIO_MMIO_QUEUE_USED_LOW, USED),
            (VIRTIO_MMIO_QUEUE_READY, 1),
            (VIRTIO_MMIO_STATUS, 0xf),
        ] {
            self.device.write(register, &value.to_le_bytes());
        }
    }

    fn put(&self, at: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(at)).unwrap();
    }

    fn prepare(&mut self, kind: u32, sector: u64, length: u32) {
        let to_guest = if kind == VIRTIO_BLK_T_IN {
            VRING_DESC_F_WRITE
        } else {
            0
        };
        let parts = [
            (HEADER, 16, VRING_DESC_F_NEXT),
            (DATA, length, VRING_DESC_F_NEXT | to_guest),
            (STATUS, 1, VRING_DESC_F_WRITE),
        ];
        for (index, (address, length, flags)) in (0..).zip(parts) {
            let flags_and_next = flags | (index + 1) << 16;
            let entry = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &flags_and_next.to_le_bytes(),
            ];
            self.put(u64::from(TABLE + 16 * index), &entry.concat());
        }
        self.put(
            HEADER,
            [kind.into(), sector].map(u64::to_le_bytes).as_flattened(),
        );
        self.put(STATUS, &[0xff]);
        self.sent += 1;
        self.put(u64::from(AVAILABLE) + 2, &self.sent.to_le_bytes());
    }

    fn request(&mut self, kind: u32, sector: u64, length: u32) -> u32 {
        self.prepare(kind, sector, length);
        assert_eq!(self.device.serve(), Wait::Doorbell);
        self.memory
            .read_obj::<u8>(GuestAddress(STATUS))
            .unwrap()
            .into()
    }

    fn writes_and_reads_back(&mut self) {
        self.put(DATA, &[7; 1024]);
        assert_eq!(
            self.request(VIRTIO_BLK_T_OUT, SECTORS - 2, 1024),
            VIRTIO_BLK_S_OK
        );
        self.put(DATA, &[0; 1024]);
        assert_eq!(
            self.request(VIRTIO_BLK_T_IN, SECTORS - 1, 512),
            VIRTIO_BLK_S_OK
        );
        assert_eq!(
            self.memory
                .read_obj::<[u8; 2]>(GuestAddress(DATA + 511))
                .unwrap(),
            [7, 0]
        );
    }
}

#[test]
fn a_request_outside_the_disk_fails_and_the_next_one_works() {
    let mut driver = Driver::new();
    for (sector, length) in [
        (SECTORS, 512),
        (SECTORS - 1, 1024),
        (u64::MAX, 512),
        (0, 100),
    ] {
        assert_eq!(
            driver.request(VIRTIO_BLK_T_OUT, sector, length),
            VIRTIO_BLK_S_IOERR
        );
    }
    assert_eq!(driver.request(99, 0, 512), VIRTIO_BLK_S_UNSUPP);
    driver.writes_and_reads_back();
}

#[test]
fn whatever_a_guest_writes_to_rings_and_registers_a_reset_brings_the_device_back() {
    let (mut driver, mut random) = (Driver::new(), Rng::with_seed(1));
    for _ in 0..1000 {
        driver.prepare(random.u32(0..5), random.u64(0..SECTORS), 512);
        for _ in 0..random.usize(1..6) {
            let (start, length) = random
                .choice([(TABLE, 48), (AVAILABLE, 8), (USED, 8)])
                .unwrap();
            driver.put((start + random.u32(..length)).into(), &[random.u8(..)]);
        }
        let (register, value) = (random.u32(..0x120) & !3, random.u32(..) >> random.u32(..32));
        driver.device.write(register, &value.to_le_bytes());
        driver
            .device
            .read(random.u32(..0x1000), &mut [0; 8][..random.usize(..9)]);
        assert!((0..100).any(|_| driver.device.serve() != Wait::Nothing));
        driver.reset();
    }
    driver.writes_and_reads_back();
}
