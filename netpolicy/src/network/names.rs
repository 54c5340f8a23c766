//! The names that each address was handed out for.
//!
//! Nothing here expires: clients keep addresses far past their TTL, and a stale entry grants
//! nothing, since the relay resolves the name afresh. Only the size is bounded.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::error::NetworkError;
use crate::Hostname;
use crate::address::STAND_INS;

const FORMAT: u32 = 1;
/// Pairs of name and address, per sandbox.
const MAX_PAIRS: usize = 4096;
const MAX_NAMES_PER_ADDRESS: usize = 64;

/// What a sandbox has looked up, to carry it across a freeze.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedNames {
    version: u32,
    /// Least recently used address first; each one's names newest first.
    addresses: Vec<(IpAddr, Vec<Hostname>)>,
}

impl Default for SavedNames {
    fn default() -> SavedNames {
        Names::default().save()
    }
}

#[derive(Default)]
pub(super) struct Names {
    entries: HashMap<IpAddr, Entry>,
    by_last_use: BTreeMap<u64, IpAddr>,
    clock: u64,
    pairs: usize,
}

#[derive(Default)]
struct Entry {
    newest_first: Vec<Hostname>,
    last_use: u64,
}

impl Names {
    pub fn restore(saved: SavedNames) -> Result<Names, NetworkError> {
        if saved.version != FORMAT {
            return Err(NetworkError::UnknownNamesFormat(saved.version));
        }
        let mut names = Names::default();
        for (address, newest_first) in saved.addresses {
            for name in newest_first.iter().rev() {
                names.insert(address, name);
            }
        }
        Ok(names)
    }

    pub fn save(&self) -> SavedNames {
        let with_names = |address: &IpAddr| (*address, self.entries[address].newest_first.clone());
        SavedNames {
            version: FORMAT,
            addresses: self.by_last_use.values().map(with_names).collect(),
        }
    }

    /// Returns the addresses that were forgotten to make room.
    pub fn insert(&mut self, address: IpAddr, name: &Hostname) -> Vec<IpAddr> {
        let names = &mut self.entries.entry(address).or_default().newest_first;
        self.pairs -= names.len();
        names.retain(|known| known != name);
        names.insert(0, name.clone());
        names.truncate(MAX_NAMES_PER_ADDRESS);
        self.pairs += names.len();
        self.mark_used(address);

        let mut forgotten = Vec::new();
        while self.pairs > MAX_PAIRS
            && let Some((_, oldest)) = self.by_last_use.pop_first()
            && let Some(entry) = self.entries.remove(&oldest)
        {
            self.pairs -= entry.newest_first.len();
            forgotten.push(oldest);
        }
        forgotten
    }

    /// Newest first. Counts as a use, so that an address which a client still dials is kept.
    pub fn of(&mut self, address: IpAddr) -> Vec<Hostname> {
        self.mark_used(address);
        let entry = self.entries.get(&address);
        entry.map_or_else(Vec::new, |entry| entry.newest_first.clone())
    }

    /// Whether `name` is the address's newest. Counts as a use.
    pub fn renew(&mut self, address: IpAddr, name: &Hostname) -> bool {
        self.mark_used(address);
        let entry = self.entries.get(&address);
        entry.is_some_and(|entry| entry.newest_first.first() == Some(name))
    }

    /// The one that it has, else the one unused for longest. Only its address tells the relay which
    /// name a protocol such as SSH is after.
    pub fn stand_in_for(&self, name: &Hostname) -> Ipv4Addr {
        let rank = |address: &Ipv4Addr| match self.entries.get(&IpAddr::V4(*address)) {
            Some(entry) => (entry.newest_first.first() != Some(name), entry.last_use),
            None => (true, 0),
        };
        STAND_INS
            .hosts()
            .min_by_key(rank)
            .unwrap_or(STAND_INS.addr())
    }

    pub fn pairs(&self) -> impl Iterator<Item = (IpAddr, &Hostname)> {
        self.entries
            .iter()
            .flat_map(|(address, entry)| entry.newest_first.iter().map(|name| (*address, name)))
    }

    fn mark_used(&mut self, address: IpAddr) {
        if let Some(entry) = self.entries.get_mut(&address) {
            self.by_last_use.remove(&entry.last_use);
            self.clock += 1;
            entry.last_use = self.clock;
            self.by_last_use.insert(self.clock, address);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn address(index: usize) -> IpAddr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, index as u16).into()
    }

    fn name(index: usize) -> Hostname {
        format!("n{index}.example.test").parse().unwrap()
    }

    #[test]
    fn forgets_the_least_recently_used_address() {
        let mut names = Names::default();
        for index in 0..MAX_PAIRS {
            assert!(names.insert(address(index), &name(index)).is_empty());
        }
        assert_eq!(names.of(address(0)), [name(0)]);
        assert_eq!(names.insert(address(MAX_PAIRS), &name(0)), [address(1)]);
        assert_eq!(names.pairs().count(), MAX_PAIRS);
    }

    #[test]
    fn keeps_the_newest_names_of_an_address() {
        let mut names = Names::default();
        for index in (0..100).chain([50]) {
            names.insert(address(1), &name(index));
        }
        let kept = names.of(address(1));
        assert_eq!(kept.len(), MAX_NAMES_PER_ADDRESS);
        assert_eq!(kept[..2], [name(50), name(99)]);
    }

    #[test]
    fn saving_keeps_both_orders() {
        let mut names = Names::default();
        for (at, called) in [(1, 1), (2, 2), (1, 3)] {
            names.insert(address(at), &name(called));
        }
        let text = serde_json::to_string(&names.save()).unwrap();
        let restored = Names::restore(serde_json::from_str(&text).unwrap()).unwrap();
        assert_eq!(restored.save(), names.save());
    }

    #[test]
    fn refuses_a_newer_format() {
        let saved = serde_json::from_str(r#"{"version": 2, "addresses": []}"#).unwrap();
        assert!(matches!(
            Names::restore(saved),
            Err(NetworkError::UnknownNamesFormat(2))
        ));
    }
}
