use super::super::balloon::Balloon;
use super::{Driver, MEMORY, TO_DEVICE, TO_GUEST};
use crate::memory::PAGE;

const LIST: u64 = 0x2000;
const DATA: u64 = 0x4000;

/// The first byte of each of the last four pages, which were all ones before `parts` were offered.
fn left_after(queue: u32, parts: &[(u64, u32, u32)], list: &[u32]) -> Vec<u8> {
    let mut driver = Driver::new(Balloon::new(tempfile::tempfile().unwrap()));
    driver.put(DATA, &[1; 4 * PAGE]);
    driver.put(
        LIST,
        &Vec::from_iter(list.iter().flat_map(|it| it.to_le_bytes())),
    );
    driver.offer(queue, parts);
    driver.device.serve();
    assert_eq!(driver.answered(queue), Some(0));
    driver
        .get(DATA, 4 * PAGE)
        .into_iter()
        .step_by(PAGE)
        .collect()
}

#[test]
fn only_whole_pages_of_the_guests_own_are_released() {
    let reported = |at, length| left_after(2, &[(at, length, TO_GUEST)], &[]);
    assert_eq!(reported(0x5000, 0x2000), [1, 0, 0, 1]);
    for (at, length) in [
        (0x5001, 0x1000),
        (0x5000, 1),
        (0x5000, MEMORY as u32),
        (u64::MAX - 0xfff, 0x2000),
    ] {
        assert_eq!(reported(at, length), [1; 4]);
    }

    let listed = |queue| left_after(queue, &[(LIST, 16, TO_DEVICE)], &[7, u32::MAX, 4, 4]);
    assert_eq!(listed(0), [0, 1, 1, 0]);
    assert_eq!(listed(1), [1; 4]);
}
