//! Carries a command's output to whoever is reading, at the pace of the slowest.

use std::future::poll_fn;
use std::process::ExitStatus;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::events::{data_event, end_event};
use super::pipe::Pipe;
use super::stream::{Event, Reader};
use crate::jobs::{Recorder, Stream};

/// How long a command's end waits for its children to close its output, as `tee` in a
/// process substitution soon does and a background server never does.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct Source {
    /// Its name in a data event.
    field: &'static str,
    pub pipe: Arc<Pipe>,
}

impl Source {
    pub(super) fn new(field: &'static str, pipe: Arc<Pipe>) -> Source {
        Source { field, pipe }
    }
}

#[derive(Default)]
pub(super) struct Exit {
    /// `None` if the agent lost track of the command.
    pub status: Option<ExitStatus>,
    pub timed_out: bool,
}

pub(super) struct Readers {
    streams: Mutex<Vec<Reader>>,
    job: Option<Recorder>,
}

impl Readers {
    pub(super) fn new(job: Option<Recorder>) -> Readers {
        let streams = Mutex::default();
        Readers { streams, job }
    }

    pub(super) fn add(&self, reader: Reader) {
        let mut readers = self.streams.lock();
        readers.retain(|reader| !reader.is_closed());
        readers.push(reader);
    }

    async fn send_data(&self, field: &str, chunk: &[u8]) {
        if let Some(job) = &self.job {
            let stream = match field {
                "stderr" => Stream::Stderr,
                _ => Stream::Stdout,
            };
            job.write(stream, chunk);
        }
        self.send(|| Event::Data(data_event(field, chunk))).await;
    }

    /// With no reader, the event is not even made.
    async fn send(&self, event: impl FnOnce() -> Event) {
        let readers = self.streams.lock().clone();
        if !readers.is_empty() {
            let event = event();
            for reader in readers {
                if reader.send(event.clone()).await.is_err() {
                    self.streams.lock().retain(|other| !other.is_closed());
                }
            }
        }
        // A command that floods its output must not starve the others.
        tokio::task::yield_now().await;
    }
}

/// Forwards output until `exit` resolves, then whatever the command had written, then its end.
pub(super) async fn forward(
    mut sources: Vec<Source>,
    readers: Arc<Readers>,
    exit: impl Future<Output = Exit>,
) {
    let mut exit = std::pin::pin!(exit);
    let Exit { status, timed_out } = loop {
        tokio::select! {
            biased;
            exit = &mut exit => break exit,
            Some((field, chunk)) = next_chunk(&mut sources) => readers.send_data(field, &chunk).await,
        }
    };

    let grace = Instant::now() + DRAIN_TIMEOUT;
    for Source { field, pipe } in &sources {
        // Bounded, because a background process may be refilling the pipe.
        let mut budget = pipe.capacity();
        while budget > 0
            && let Some(chunk) = pipe.read_now().filter(|chunk| !chunk.is_empty())
        {
            budget = budget.saturating_sub(chunk.len());
            readers.send_data(field, &chunk).await;
        }
    }
    while Instant::now() < grace
        && let Ok(Some((field, chunk))) = timeout_at(grace, next_chunk(&mut sources)).await
    {
        readers.send_data(field, &chunk).await;
    }
    if let Some(job) = &readers.job {
        job.end(status, timed_out);
    }
    if let Some(status) = status {
        readers.send(|| Event::End(end_event(status))).await;
    }
    readers.streams.lock().clear();

    // Closing the pipes would kill background processes with SIGPIPE.
    while next_chunk(&mut sources).await.is_some() {
        tokio::task::yield_now().await;
    }
}

/// `None` once every source has ended. The sources take turns.
async fn next_chunk(sources: &mut Vec<Source>) -> Option<(&'static str, Vec<u8>)> {
    poll_fn(|context| {
        let mut index = 0;
        while let Some(source) = sources.get(index) {
            match source.pipe.poll_read(context) {
                Poll::Pending => index += 1,
                Poll::Ready(chunk) if chunk.is_empty() => drop(sources.remove(index)),
                Poll::Ready(chunk) => {
                    let field = source.field;
                    sources.rotate_left(index + 1);
                    return Poll::Ready(Some((field, chunk)));
                }
            }
        }
        if sources.is_empty() {
            Poll::Ready(None)
        } else {
            Poll::Pending
        }
    })
    .await
}
