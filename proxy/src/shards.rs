//! A thread for each CPU, each with a runtime of its own.
//!
//! A connection stays on one thread, so a request wakes no other.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) struct Shards {
    runtimes: Vec<Handle>,
    turn: usize,
    _running: DropGuard,
}

impl Shards {
    /// The threads end when this is dropped. If none can start, the caller's runtime serves.
    pub fn start() -> Self {
        let stopped = CancellationToken::new();
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (handle, stopped) = (runtime.handle().clone(), stopped.clone());
            let (give, take) = std::sync::mpsc::channel::<tokio::runtime::Runtime>();
            let thread = std::thread::Builder::new().name("door".into());
            let spawned =
                thread.spawn(move || take.recv().map(|it| it.block_on(stopped.cancelled())));
            // Dropping a runtime inside another would panic.
            if let Err(unsent) = give.send(runtime) {
                unsent.0.shutdown_background();
            }
            spawned.map(|_| handle)
        };
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let warn = |error: &io::Error| tracing::warn!("the front door lacks a thread: {error}");
        let mut runtimes =
            Vec::from_iter((0..count).filter_map(|_| start().inspect_err(warn).ok()));
        if runtimes.is_empty() {
            runtimes.push(Handle::current());
        }
        Self {
            runtimes,
            turn: 0,
            _running: stopped.drop_guard(),
        }
    }

    pub fn next_in_turn(&mut self) -> &Handle {
        self.turn = (self.turn + 1) % self.runtimes.len();
        &self.runtimes[self.turn]
    }
}
