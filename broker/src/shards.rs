//! A thread for each CPU, each with a runtime of its own.
//!
//! A request passes between three tasks: the guest's connection, the exchange and the origin's
//! connection. On one thread that wakes no other, which costs more than the rest of the request.
//! It also keeps a guest's floods off the threads that serve the front door and the API.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::runtime::{Builder, EnterGuard, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) struct Shards {
    runtimes: Vec<Handle>,
    turn: AtomicUsize,
    _running: DropGuard,
}

impl Shards {
    /// The threads are in the caller's network namespace, and end when this is dropped.
    pub fn start() -> io::Result<Shards> {
        let stopped = CancellationToken::new();
        let _running = stopped.clone().drop_guard();
        let start = |_| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (handle, stopped) = (runtime.handle().clone(), stopped.clone());
            let thread = std::thread::Builder::new().name("egress".into());
            thread.spawn(move || runtime.block_on(stopped.cancelled()))?;
            Ok(handle)
        };
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Shards {
            runtimes: (0..count).map(start).collect::<io::Result<_>>()?,
            turn: AtomicUsize::new(0),
            _running,
        })
    }

    /// Sockets and tasks that are made under the guard belong to the next shard in turn.
    pub fn enter(&self) -> EnterGuard<'_> {
        let turn = self.turn.fetch_add(1, Relaxed);
        self.runtimes[turn % self.runtimes.len()].enter()
    }
}
