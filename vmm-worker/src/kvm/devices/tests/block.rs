use std::io::Write;

use fastrand::Rng;
use virtio_bindings::virtio_blk::*;

use super::super::block::Block;
use super::super::virtio::Wait;
use super::{AVAILABLE, Driver, Part, TABLE, TO_DEVICE, TO_GUEST, USED};
use crate::disk::{CLUSTER, Disk, DiskRates, Format, SECTOR, Stack};

const SECTORS: u64 = 3 * CLUSTER / SECTOR;
const HEADER: u64 = 0x2000;
const STATUS: u64 = 0x3000;
const DATA: u64 = 0x4000;

impl Driver {
    /// The disk starts with `root`, and has no layer below it if that is empty.
    fn of_disk(root: &[u8]) -> Driver {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(root).unwrap();
        let layers = Vec::from_iter((!root.is_empty()).then_some((Format::Raw, file)));
        let below = Stack::open(layers, SECTORS * SECTOR).unwrap();
        let disk = Disk::new(below, tempfile::tempfile().unwrap()).unwrap();
        let rates = DiskRates {
            requests: 1 << 40,
            ..DiskRates::default()
        };
        Driver::new(Block::new(disk, rates))
    }

    fn prepare(&mut self, kind: u32, sector: u64, data: &[(u64, u32)]) {
        let direction = if kind == VIRTIO_BLK_T_IN {
            TO_GUEST
        } else {
            TO_DEVICE
        };
        let mut parts: Vec<Part> = vec![(HEADER, 16, TO_DEVICE)];
        parts.extend(data.iter().map(|&(at, length)| (at, length, direction)));
        parts.push((STATUS, 1, TO_GUEST));
        self.put(
            HEADER,
            [kind.into(), sector].map(u64::to_le_bytes).as_flattened(),
        );
        self.put(STATUS, &[0xff]);
        self.offer(0, &parts);
    }

    fn request(&mut self, kind: u32, sector: u64, length: u32) -> u32 {
        self.prepare(kind, sector, &[(DATA, length)]);
        assert_eq!(self.device.serve(), Wait::Doorbell);
        self.get(STATUS, 1)[0].into()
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
        assert_eq!(self.get(DATA + 511, 2), [7, 0]);
    }
}

#[test]
fn a_request_outside_the_disk_fails_and_the_next_one_works() {
    let mut driver = Driver::of_disk(&[]);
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
fn a_discard_within_the_disk_clears_its_range_and_any_other_is_refused() {
    let mut driver = Driver::of_disk(&[5; 2 * CLUSTER as usize]);
    let mut discard = |sector: u64, sectors: u32, flags: u32| {
        let range = [sector, u64::from(sectors) | u64::from(flags) << 32];
        driver.put(DATA, range.map(u64::to_le_bytes).as_flattened());
        driver.request(VIRTIO_BLK_T_DISCARD, 0, 16)
    };
    assert_eq!(discard(0, u32::MAX, 0), VIRTIO_BLK_S_IOERR);
    assert_eq!(discard(u64::MAX, 128, 0), VIRTIO_BLK_S_IOERR);
    assert_eq!(discard(0, 128, 1), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(discard(128, 128, 0), VIRTIO_BLK_S_OK);
    driver.request(VIRTIO_BLK_T_IN, 127, 1024);
    assert_eq!(driver.get(DATA + 511, 2), [5, 0]);
}

#[test]
fn whatever_a_guest_writes_to_rings_and_registers_a_reset_brings_the_device_back() {
    let (mut driver, mut random) = (Driver::of_disk(&[]), Rng::with_seed(1));
    for _ in 0..1000 {
        driver.prepare(random.u32(0..5), random.u64(0..SECTORS), &[(DATA, 512)]);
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

#[test]
fn a_read_fills_any_buffers_from_layers_holes_and_past_the_end_of_a_file() {
    let mut random = Rng::with_seed(2);
    for root_length in [0, CLUSTER as usize + 700] {
        let mut model = vec![0; 3 * CLUSTER as usize];
        random.fill(&mut model[..root_length]);
        let mut driver = Driver::of_disk(&model[..root_length]);
        driver.writes_and_reads_back();
        model.last_chunk_mut::<1024>().unwrap().fill(7);

        for _ in 0..200 {
            let length = random.u32(1..=24) * SECTOR as u32;
            let boundary = random.u64(1..3) * CLUSTER / SECTOR;
            let sector = boundary - random.u64(..16);
            // The second part lies before the first, and the byte between them is not theirs.
            let first = random.u32(..=length);
            let (second, between) = (length - first, DATA + u64::from(length - first));
            driver.put(DATA, &vec![0xee; length as usize + 1]);
            driver.prepare(
                VIRTIO_BLK_T_IN,
                sector,
                &[(between + 1, first), (DATA, second)],
            );
            driver.device.serve();

            assert_eq!(driver.answered(0), Some(length + 1));
            assert_eq!(driver.get(STATUS, 1), [VIRTIO_BLK_S_OK as u8]);
            assert_eq!(driver.get(between, 1), [0xee]);
            let read = [
                driver.get(between + 1, first as usize),
                driver.get(DATA, second as usize),
            ];
            assert!(read.concat() == model[(sector * SECTOR) as usize..][..length as usize]);
        }
    }
}
