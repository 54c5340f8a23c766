//! The replies to each sandbox's last changes.
//!
//! A freeze can come between a change and its reply. The guest then asks again, and must not append
//! twice, or hear that the folder which it made exists already.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use postern_common::names::SandboxId;
use postern_protocol::volumes::{REPEATED_AT, REQUEST_HEADER_BYTES};

const KEPT: usize = 32;

/// Oldest first, each with its request's digest.
type Replies = VecDeque<(u64, Vec<u8>)>;

#[derive(Default)]
pub(crate) struct RecentReplies {
    by_sandbox: Mutex<HashMap<SandboxId, Replies>>,
    hasher: RandomState,
}

impl RecentReplies {
    /// `request` has a whole header.
    pub fn find(&self, sandbox: &SandboxId, volume: &str, request: &[u8]) -> Option<Vec<u8>> {
        let digest = (request[REPEATED_AT] != 0).then(|| self.digest(volume, request))?;
        let by_sandbox = self.by_sandbox.lock();
        let found = by_sandbox
            .get(sandbox)?
            .iter()
            .rfind(|(it, _)| *it == digest);
        found.map(|(_, reply)| reply.clone())
    }

    pub fn keep(&self, sandbox: &SandboxId, volume: &str, request: &[u8], reply: &[u8]) {
        let mut by_sandbox = self.by_sandbox.lock();
        let replies = by_sandbox.entry(sandbox.clone()).or_default();
        if replies.len() == KEPT {
            replies.pop_front();
        }
        replies.push_back((self.digest(volume, request), reply.into()));
    }

    pub fn retain(&self, exists: &dyn Fn(&str) -> bool) {
        self.by_sandbox.lock().retain(|sandbox, _| exists(sandbox));
    }

    /// Of all of it, since a guest that is rolled back uses its requests' numbers again.
    fn digest(&self, volume: &str, request: &[u8]) -> u64 {
        let (head, body) = (&request[..REPEATED_AT], &request[REQUEST_HEADER_BYTES..]);
        self.hasher.hash_one((volume, head, body))
    }
}
