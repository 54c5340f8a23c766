//! Idle connections of the direct path: to guests, and to the nodes that have other sandboxes.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Instant;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::dial::POOL_IDLE_TIMEOUT;
use crate::{Arrival, Socket};

const MAX_IDLE: usize = 1024;

pub(crate) trait Connection: Sized + Send + 'static {
    /// What two requests must have in common to share one.
    type Key: Eq + Hash + Send;

    /// Whatever can be read is a close, or bytes that would pass for the next response.
    fn if_quiet(self, is_from_this_shard: bool) -> Option<Self>;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct GuestKey {
    pub group: u64,
    pub port: u16,
    /// A server that leaves a body unread must not spoil the pages of other visitors.
    pub carries_bodies: bool,
}

pub(crate) struct Tunnel(pub Box<dyn Socket>);

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct TunnelKey {
    pub sandbox: String,
    /// The other node was told this once, for all that the tunnel carries.
    pub arrival: Arrival,
}

pub(crate) struct Pool<C: Connection>(Mutex<Idle<C>>);

struct Idle<C: Connection> {
    /// Newest last.
    by_key: HashMap<C::Key, Vec<IdleConnection<C>>>,
    count: usize,
    is_swept: bool,
}

struct IdleConnection<C> {
    since: Instant,
    /// The shard whose runtime watches it.
    thread: ThreadId,
    stream: C,
}

impl<C: Connection> Default for Pool<C> {
    fn default() -> Self {
        Pool(Mutex::new(Idle {
            by_key: HashMap::new(),
            count: 0,
            is_swept: false,
        }))
    }
}

impl<C: Connection> Pool<C> {
    /// Moving a connection from another shard pays for a new client, but busy clients would pass
    /// theirs back and forth.
    pub fn take(&self, key: &C::Key, from_any_shard: bool) -> Option<C> {
        let here = thread::current().id();
        loop {
            let kept = {
                let idle = &mut *self.0.lock();
                let all = idle.by_key.get_mut(key)?;
                let own = all.iter().rposition(|kept| kept.thread == here);
                let any = all.len().checked_sub(1).filter(|_| from_any_shard);
                let kept = all.remove(own.or(any)?);
                idle.count -= 1;
                kept
            };
            if kept.since.elapsed() < POOL_IDLE_TIMEOUT
                && let Some(stream) = kept.stream.if_quiet(kept.thread == here)
            {
                return Some(stream);
            }
        }
    }

    pub fn put(self: &Arc<Self>, key: C::Key, stream: C) {
        let idle = &mut *self.0.lock();
        if idle.count >= MAX_IDLE {
            return;
        }
        idle.count += 1;
        let streams = idle.by_key.entry(key).or_default();
        streams.push(IdleConnection {
            since: Instant::now(),
            thread: thread::current().id(),
            stream,
        });
        if !std::mem::replace(&mut idle.is_swept, true) {
            tokio::spawn(self.clone().sweep_until_empty());
        }
    }

    async fn sweep_until_empty(self: Arc<Self>) {
        loop {
            tokio::time::sleep(POOL_IDLE_TIMEOUT / 4).await;
            let idle = &mut *self.0.lock();
            idle.by_key.retain(|_, streams| {
                streams.retain(|kept| kept.since.elapsed() < POOL_IDLE_TIMEOUT);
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

impl Connection for TcpStream {
    type Key = GuestKey;

    fn if_quiet(self, is_from_this_shard: bool) -> Option<TcpStream> {
        let is_quiet =
            |read: io::Result<_>| read.is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
        if is_from_this_shard {
            return is_quiet(self.try_read(&mut [0])).then_some(self);
        }
        let stream = self.into_std().ok()?;
        is_quiet(stream.peek(&mut [0])).then(|| TcpStream::from_std(stream).ok())?
    }
}

impl Connection for Tunnel {
    type Key = TunnelKey;

    fn if_quiet(mut self, _: bool) -> Option<Tunnel> {
        self.0
            .read(&mut [0])
            .now_or_never()
            .is_none()
            .then_some(self)
    }
}
