use std::os::unix::net::UnixDatagram;

use super::super::fuzzing::Unplugged;
use super::super::virtio::Wait;
use super::{Driver, MEMORY, TO_DEVICE, TO_GUEST};

const RECEIVE: u32 = 0;
const TRANSMIT: u32 = 1;
const FIRST: u64 = 0x3000;
const SECOND: u64 = 0x2000;
const OUTSIDE: u64 = MEMORY as u64 - 8;

fn card() -> (Driver, UnixDatagram) {
    let (card, wire) = Unplugged::with_wire().unwrap();
    (Driver::new(card), wire)
}

fn next_frame(wire: &UnixDatagram) -> Option<Vec<u8>> {
    let mut frame = vec![0; 1 << 17];
    let length = wire.recv(&mut frame).ok()?;
    Some(frame[..length].into())
}

#[test]
fn a_frame_in_several_buffers_leaves_as_one() {
    let (mut driver, wire) = card();
    driver.put(FIRST, b"virtio head.");
    driver.put(SECOND, b"payload");
    let parts = [(FIRST, 12), (FIRST, 0), (SECOND, 7)];
    driver.offer(TRANSMIT, &parts.map(|(at, length)| (at, length, TO_DEVICE)));
    driver.device.serve();
    assert_eq!(next_frame(&wire).unwrap(), b"virtio head.payload");
    assert_eq!(driver.answered(TRANSMIT), Some(0));
}

#[test]
fn a_frame_that_is_too_long_or_leaves_memory_is_dropped_whole() {
    let (mut driver, wire) = card();
    let too_long = [(0, MEMORY as u32, TO_DEVICE); 3];
    let astray = [(FIRST, 12, TO_DEVICE), (OUTSIDE, 9, TO_DEVICE)];
    for parts in [&too_long[..], &astray] {
        driver.offer(TRANSMIT, parts);
        driver.device.serve();
        assert_eq!(driver.answered(TRANSMIT), Some(0));
        assert_eq!(next_frame(&wire), None);
    }
}

#[test]
fn a_frame_waits_for_a_sound_buffer_and_a_buffer_for_a_frame() {
    let (mut driver, wire) = card();
    wire.send(b"0123456789..payload").unwrap();
    assert_eq!(driver.device.serve(), Wait::Doorbell);
    for useless in [
        (OUTSIDE, 100, TO_GUEST),
        (FIRST, 5, TO_GUEST),
        (FIRST, 100, TO_DEVICE),
    ] {
        driver.offer(RECEIVE, &[useless]);
        driver.device.serve();
        assert_eq!(driver.answered(RECEIVE), Some(0));
    }

    // The count of buffers, which the device fills in, lies across the two.
    let parts = [(FIRST, 11, TO_GUEST), (SECOND, 100, TO_GUEST)];
    driver.offer(RECEIVE, &parts);
    driver.device.serve();
    assert_eq!(driver.answered(RECEIVE), Some(19));
    assert_eq!(driver.get(FIRST, 12), b"0123456789\x01\0");
    assert_eq!(driver.get(SECOND, 9), b"\0payload\0");

    driver.offer(RECEIVE, &parts);
    assert!(matches!(driver.device.serve(), Wait::DoorbellOrInput(_)));
    assert_eq!(driver.answered(RECEIVE), None);
    wire.send(&[7; 200]).unwrap();
    driver.device.serve();
    assert_eq!(driver.answered(RECEIVE), Some(111));
    assert_eq!(driver.get(SECOND + 99, 2), [7, 0]);
}
