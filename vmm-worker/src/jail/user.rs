//! The user and group that a worker runs as, which no other worker shares.

use std::fs;
use std::os::unix::fs::MetadataExt;

/// Plus its pid. The range lies above those that distributions give to users and containers.
const FIRST_HOST_ID: u32 = 0x7000_0000;
/// A user namespace has 65,536 ids. These lie between the accounts of an image build and `nobody`.
const FIRST_SUBORDINATE_ID: u32 = 2000;
const SUBORDINATE_IDS: u32 = 60_000;
const MAX_PID: u32 = 1 << 22;

/// `None` if a worker with another pid has the id that falls to this one.
pub fn user_for(pid: u32) -> Option<u32> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if map.is_empty() || is_mapped(&map, FIRST_HOST_ID + pid) {
        return Some(FIRST_HOST_ID + pid);
    }
    let id = FIRST_SUBORDINATE_ID + pid % SUBORDINATE_IDS;
    let has_id = |other| fs::metadata(format!("/proc/{other}")).is_ok_and(|it| it.uid() == id);
    let mut congruent = (pid % SUBORDINATE_IDS..=MAX_PID).step_by(SUBORDINATE_IDS as usize);
    (!congruent.any(has_id)).then_some(id)
}

fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_range_is_missing_from_a_user_namespace() {
        assert!(is_mapped("  0   0 4294967295\n", FIRST_HOST_ID));
        assert!(!is_mapped("0 1000 1\n1 100000 65536\n", FIRST_HOST_ID));
    }
}
