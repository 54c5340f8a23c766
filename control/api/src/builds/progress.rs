//! A build's state and output, kept for whoever polls.

use chrono::{DateTime, Utc};

use super::shapes::{Level, LogEntry, Polling, Reason, Report, Status};

const MAX_BYTES: usize = 1 << 20;
const MAX_LINE: usize = 4096;
/// What an entry takes beside its text.
const OVERHEAD: usize = 64;
const ENTRIES_PER_POLL: usize = 500;

pub(super) struct Progress {
    pub status: Status,
    pub since: DateTime<Utc>,
    entries: Vec<LogEntry>,
    bytes: usize,
    /// Output that has no line end yet.
    pending: String,
    failure: Option<String>,
}

impl Progress {
    pub fn new() -> Progress {
        Progress {
            status: Status::Waiting,
            since: Utc::now(),
            entries: Vec::new(),
            bytes: 0,
            pending: String::new(),
            failure: None,
        }
    }

    /// False if it has begun before.
    pub fn begin(&mut self) -> bool {
        let is_waiting = self.status == Status::Waiting;
        if is_waiting {
            (self.status, self.since) = (Status::Building, Utc::now());
        }
        is_waiting
    }

    pub fn write(&mut self, text: &str) {
        for character in text.chars() {
            if self.bytes > MAX_BYTES {
                return;
            }
            if character != '\n' {
                self.pending.push(character);
            }
            if character == '\n' || self.pending.len() >= MAX_LINE {
                self.end_line();
            }
        }
    }

    pub fn end(&mut self, outcome: postern_sandboxes::Result<()>) {
        if !self.pending.is_empty() {
            self.end_line();
        }
        // It may quote what the guest said.
        let shorten =
            |error: postern_sandboxes::Error| error.to_string().chars().take(MAX_LINE).collect();
        self.failure = outcome.err().map(shorten);
        self.status = self
            .failure
            .as_ref()
            .map_or(Status::Ready, |_| Status::Error);
        self.since = Utc::now();
        if let Some(failure) = self.failure.clone() {
            self.push(Level::Error, failure);
        }
    }

    /// Its status and the reason for a failure stay.
    pub fn forget_output(&mut self) {
        self.entries = Vec::new();
    }

    pub fn report(&self, template_id: String, build_id: String, asked: &Polling) -> Report {
        let wanted = self
            .entries
            .iter()
            .filter(|entry| asked.level.is_none_or(|least| entry.level >= least));
        let entries = wanted
            .skip(asked.logs_offset.unwrap_or(0))
            .take(asked.limit.unwrap_or(ENTRIES_PER_POLL));
        let log_entries = Vec::from_iter(entries.cloned());
        let reason = |message: &String| Reason {
            step: message
                .strip_prefix("step ")
                .and_then(|rest| Some(rest.split_once(':')?.0.to_owned())),
            message: message.clone(),
        };
        Report {
            template_id,
            build_id,
            status: self.status,
            logs: log_entries
                .iter()
                .map(|entry| entry.message.clone())
                .collect(),
            log_entries,
            reason: self.failure.as_ref().map(reason),
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.pending);
        self.bytes += line.len() + OVERHEAD;
        self.push(Level::Info, line);
        if self.bytes > MAX_BYTES {
            self.push(
                Level::Warn,
                "The output is over 1 MiB, and the rest is left out".into(),
            );
        }
    }

    fn push(&mut self, level: Level, message: String) {
        self.entries.push(LogEntry {
            timestamp: Utc::now(),
            message,
            level,
        });
    }
}
