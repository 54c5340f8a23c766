//! The one thread that changes the log's files.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::archive::{Archive, Line};
use super::backlog::Backlog;
use super::damage::is_shortage;
use super::export::Export;
use super::intake::{Intake, Novelty, Queued, Request};
use super::line::Lines;
use super::metrics::{Loss, Metrics};
use crate::Attribution;

const TIDY_EVERY: Duration = Duration::from_secs(60);
const RETRY_EVERY: Duration = Duration::from_secs(1);

type ByKind<'a> = [Vec<Line<'a>>; 3];

pub(super) struct Writer {
    archive: Archive,
    backlog: Backlog,
    export: Option<Export>,

    metrics: Metrics,
    /// Set by a shortage. Records then go to the backlog, until a retry finds room.
    is_waiting: bool,
    /// A failing disk fails every write, and must not flood the gateway's own log.
    warned: [Option<Instant>; 3],
}

#[derive(Clone, Copy)]
enum Warning {
    Waiting,
    Lost,
    Export,
}

impl Writer {
    pub fn new(
        archive: Archive,
        backlog: Backlog,
        export: Option<Export>,
        metrics: Metrics,
    ) -> Writer {
        Writer {
            archive,
            backlog,
            export,

            metrics,
            is_waiting: false,
            warned: [None; 3],
        }
    }

    pub fn run(mut self, intake: &Intake) {
        let mut tidied = Instant::now();
        let mut retried = Instant::now();
        loop {
            let is_behind = self.is_waiting || self.export.as_ref().is_some_and(Export::is_behind);
            let work = intake.take(if is_behind { RETRY_EVERY } else { TIDY_EVERY });

            if tidied.elapsed() >= TIDY_EVERY {
                self.archive.expire();
                intake.forget_quiet_sandboxes();
                tidied = Instant::now();
            }
            if self.is_waiting && retried.elapsed() >= RETRY_EVERY {
                if self.archive.has_disk_space() {
                    self.retry();
                }
                retried = Instant::now();
            }
            self.write(&work.records);
            self.archive.deletions.report_due();
            for sandbox in self.archive.lost_destinations.drain(..) {
                intake.forget_destinations(&sandbox);
            }
            for request in work.requests {
                // The one who asked may have stopped waiting.
                match request {
                    Request::Flush(reply) => {
                        self.retry();
                        reply.send(()).unwrap_or(());
                    }
                    Request::Sources(query, reply) => {
                        let mut sources = self.archive.sources(&query);
                        sources.extend(self.backlog.sources(&query));
                        drop(reply.send(sources));
                    }
                    Request::Stop => return self.retry(),
                }
            }
        }
    }

    fn write(&mut self, records: &[Queued]) {
        let mut lines = Lines::default();
        let encode = |queued: &Queued| {
            let start = lines.bytes.len();
            lines.push(queued.sequence, queued.time, &queued.prepared);
            start..lines.bytes.len()
        };
        let ranges = Vec::from_iter(records.iter().map(encode));

        let mut by_sandbox: BTreeMap<&str, (Option<&Arc<Attribution>>, ByKind)> = BTreeMap::new();
        for (queued, range) in records.iter().zip(ranges) {
            let sandbox = &queued.prepared.record.sandbox;
            let (attribution, streams) = by_sandbox.entry(sandbox).or_default();
            *attribution = queued.attribution.as_ref().or(*attribution);
            let time = queued.time;
            let bytes = &lines.bytes[range];
            streams[queued.novelty as usize].push(Line { time, bytes });
        }
        for (sandbox, (attribution, streams)) in by_sandbox {
            for (novelty, lines) in Novelty::ALL.into_iter().zip(streams) {
                self.store(sandbox, attribution, novelty, &lines);
            }
        }
        while let Some((sandbox, novelty, batch)) = self.backlog.pop_surplus() {
            let cause = io::Error::other("too many wait for room on the disk");
            self.lose(&sandbox, novelty, batch.records, &cause);
        }
        if let Some(Err(error)) = self.export.as_mut().map(|export| export.write(records)) {
            self.warn(Warning::Export, &error);
        }
    }

    fn store(
        &mut self,
        sandbox: &str,
        attribution: Option<&Arc<Attribution>>,
        novelty: Novelty,
        mut lines: &[Line],
    ) {
        if !self.is_waiting {
            let known = attribution.map(Arc::as_ref);
            let Err(error) = self.archive.append(sandbox, known, novelty, &mut lines) else {
                return;
            };
            if !is_shortage(&error) {
                return self.lose(sandbox, novelty, lines.len() as u64, &error);
            }
            self.warn(Warning::Waiting, &error);
            self.is_waiting = true;
        }
        self.backlog.push(sandbox, attribution, novelty, lines);
    }

    fn retry(&mut self) {
        self.is_waiting = false;
        for (sandbox, novelty, queue) in self.backlog.take_all() {
            for batch in queue.batches {
                self.store(
                    &sandbox,
                    queue.attribution.as_ref(),
                    novelty,
                    &Vec::from_iter(batch.lines()),
                );
            }
        }
    }

    fn lose(&mut self, sandbox: &str, novelty: Novelty, records: u64, cause: &io::Error) {
        self.metrics.count_lost(Loss::Disk, records);
        if novelty == Novelty::NewDestination {
            self.archive.lost_destinations.push(sandbox.to_owned());
        }
        self.warn(Warning::Lost, cause);
    }

    fn warn(&mut self, warning: Warning, cause: &io::Error) {
        let warned = &mut self.warned[warning as usize];
        if warned.is_some_and(|at| at.elapsed() < TIDY_EVERY) {
            return;
        }
        *warned = Some(Instant::now());
        match warning {
            Warning::Waiting => tracing::warn!("decision records wait in memory: {cause}"),
            Warning::Lost => tracing::warn!("decision records are being lost: {cause}"),
            Warning::Export => tracing::warn!("{cause}"),
        }
    }
}
