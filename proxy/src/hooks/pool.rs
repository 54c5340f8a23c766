//! Idle connections to guests, for the [direct](super::direct) way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::FutureExt;
use pingora_core::protocols::Stream;
use tokio::io::AsyncReadExt;
use tokio::task::unconstrained;

use crate::dial::POOLED_FOR;
use crate::lock;

const MOST_IDLE: usize = 1024;

/// A dialer's group, and a port.
type Key = (u64, u16);

#[derive(Default)]
pub(super) struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    /// Newest last.
    by_key: HashMap<Key, Vec<(Instant, Stream)>>,
    count: usize,
    is_swept: bool,
}

impl Pool {
    pub fn take(&self, key: Key) -> Option<Stream> {
        loop {
            let (since, mut stream) = {
                let mut idle = lock(&self.0);
                let newest = idle.by_key.get_mut(&key)?.pop()?;
                idle.count -= 1;
                newest
            };
            // Whatever can be read is a close, or bytes that would pass for the next response.
            let is_quiet = unconstrained(stream.read(&mut [0]))
                .now_or_never()
                .is_none();
            if is_quiet && since.elapsed() < POOLED_FOR {
                return Some(stream);
            }
        }
    }

    pub fn put(self: &Arc<Self>, key: Key, stream: Stream) {
        let idle = &mut *lock(&self.0);
        if idle.count >= MOST_IDLE {
            return;
        }
        idle.count += 1;
        let streams = idle.by_key.entry(key).or_default();
        streams.push((Instant::now(), stream));
        if !std::mem::replace(&mut idle.is_swept, true) {
            tokio::spawn(self.clone().sweep_until_empty());
        }
    }

    async fn sweep_until_empty(self: Arc<Self>) {
        loop {
            tokio::time::sleep(POOLED_FOR / 4).await;
            let idle = &mut *lock(&self.0);
            idle.by_key.retain(|_, streams| {
                streams.retain(|(since, _)| since.elapsed() < POOLED_FOR);
                !streams.is_empty()
            });
            idle.count = idle.by_key.values().map(Vec::len).sum();
            if idle.count == 0 {
                idle.is_swept = false;
                return;
            }
        }
    }
}
