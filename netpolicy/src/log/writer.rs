//! The one thread that changes the log's files.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::archive::{Archive, Line};
use super::export::Export;
use super::intake::{Intake, Novelty, Queued, Request};
use super::line::Lines;
use super::metrics::{Loss, Metrics};

const TIDY_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Writer {
    pub archive: Archive,
    pub export: Option<Export>,
    pub metrics: Metrics,
}

impl Writer {
    pub fn run(mut self, intake: &Intake) {
        let mut tidied = Instant::now();
        // A full disk fails every write, and must not flood the gateway's own log.
        let mut warned = false;
        loop {
            let work = intake.take(TIDY_EVERY);
            if tidied.elapsed() >= TIDY_EVERY {
                self.archive.expire();
                intake.forget_quiet_sandboxes();
                (tidied, warned) = (Instant::now(), false);
            }
            if let (Err(error), false) = (self.write(&work.records), warned) {
                tracing::warn!("decision records are being lost: {error}");
                warned = true;
            }
            for sandbox in self.archive.take_lost_destinations() {
                intake.forget_destinations(&sandbox);
            }
            for request in work.requests {
                // The one who asked may have stopped waiting.
                match request {
                    Request::Flush(reply) => reply.send(()).unwrap_or(()),
                    Request::Segments(sandbox, reply) => {
                        drop(reply.send(self.archive.segments(sandbox.as_deref())));
                    }
                    Request::Stop => return,
                }
            }
        }
    }

    /// Writes all that it can, and returns the last failure.
    fn write(&mut self, records: &[Queued]) -> std::io::Result<()> {
        let mut result = Ok(());
        let mut lines = Lines::default();
        let encode = |queued: &Queued| {
            let start = lines.bytes.len();
            lines.push(queued.sequence, queued.time, &queued.prepared);
            start..lines.bytes.len()
        };
        let places = Vec::from_iter(records.iter().map(encode));

        let mut by_sandbox: BTreeMap<&str, [Vec<Line>; 3]> = BTreeMap::new();
        let mut exported = Vec::new();
        for (queued, place) in records.iter().zip(places) {
            let streams = by_sandbox
                .entry(&queued.prepared.record.sandbox)
                .or_default();
            let (time, bytes) = (queued.time, &lines.bytes[place]);
            streams[queued.novelty as usize].push(Line { time, bytes });
            exported.extend(queued.export.then_some(bytes));
        }
        for (sandbox, streams) in by_sandbox {
            for (novelty, lines) in Novelty::ALL.into_iter().zip(streams) {
                result = self.archive.append(sandbox, novelty, &lines).and(result);
            }
        }
        if let Some(Err(error)) = self.export.as_ref().map(|export| export.append(&exported)) {
            self.metrics.count_lost(Loss::Export, exported.len() as u64);
            result = Err(error);
        }
        result
    }
}
