//! The JSON Lines file that a SIEM follows.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::config::{LogConfig, LogFormat};
use super::damage::is_shortage;
use super::intake::Queued;
use super::metrics::{Loss, Metrics};
use super::{line, ocsf};
use crate::{Attribution, Record};

/// The memory for lines that wait for disk space.
const MAX_WAITING_BYTES: usize = 16 << 20;
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Export {
    path: PathBuf,
    format: LogFormat,
    file_bytes: u64,
    metrics: Metrics,
    waiting: Vec<u8>,
    failed_at: Instant,
}

impl Export {
    pub fn open(path: PathBuf, config: &LogConfig, metrics: Metrics) -> io::Result<Export> {
        let export = Export {
            path,
            format: config.siem_format,
            file_bytes: config.siem_bytes / 2,
            metrics,
            waiting: Vec::new(),
            failed_at: Instant::now(),
        };
        match export.reopen() {
            Err(error) if !is_shortage(&error) => Err(export.naming_file(error)),
            _ => Ok(export),
        }
    }

    pub fn is_behind(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn write(&mut self, records: &[Queued]) -> io::Result<()> {
        let encode = |queued: &Queued| {
            let record = Record {
                time: queued.time,
                attribution: queued.attribution.as_ref().map(Attribution::for_export),
                ..queued.prepared.record.clone()
            };
            match self.format {
                LogFormat::Postern => line::encode(queued.sequence, &record),
                LogFormat::Ocsf => {
                    format!("{}\n", ocsf::event(queued.sequence, &record)).into_bytes()
                }
            }
        };
        let lines = Vec::from_iter(records.iter().filter(|it| it.export).map(encode));
        self.append(&Vec::from_iter(lines.iter().map(Vec::as_slice)))
    }

    /// Writes the lines that wait for disk space first, then `lines`.
    fn append(&mut self, lines: &[&[u8]]) -> io::Result<()> {
        if self.is_behind() && self.failed_at.elapsed() < RETRY_EVERY {
            self.hold(lines);
            return Ok(());
        }
        let waiting = std::mem::take(&mut self.waiting);
        let earlier = waiting.split_inclusive(|byte| *byte == b'\n');
        let lines = Vec::from_iter(earlier.chain(lines.iter().copied()));
        let mut lines = &lines[..];
        while !lines.is_empty() {
            match self.append_some(lines) {
                Ok(written) => lines = &lines[written..],
                Err(error) => {
                    if is_shortage(&error) {
                        self.failed_at = Instant::now();
                        self.hold(lines);
                    } else {
                        self.metrics.count_lost(Loss::Export, lines.len() as u64);
                    }
                    return Err(self.naming_file(error));
                }
            }
        }
        Ok(())
    }

    fn hold(&mut self, lines: &[&[u8]]) {
        for line in lines {
            if self.waiting.len() + line.len() <= MAX_WAITING_BYTES {
                self.waiting.extend_from_slice(line);
            } else {
                self.metrics.count_lost(Loss::Export, 1);
            }
        }
    }

    /// Writes the lines that fit, or else rotates the file.
    fn append_some(&self, lines: &[&[u8]]) -> io::Result<usize> {
        let mut file = self.reopen()?;
        let size = file.metadata()?.len();
        let mut batch = Vec::new();
        if ends_mid_line(&file, size) {
            batch.push(b'\n');
        }
        let mut count = 0;
        for line in lines {
            let used = size + batch.len() as u64;
            if used > 0 && used + line.len() as u64 > self.file_bytes {
                break;
            }
            batch.extend_from_slice(line);
            count += 1;
        }
        if count == 0 {
            fs::rename(&self.path, self.path.with_added_extension("1"))?;
        } else if let Err(error) = file.write_all(&batch) {
            // The whole batch may be written again.
            drop(file.set_len(size));
            return Err(error);
        }
        Ok(count)
    }

    /// Opened anew for each batch, so that logrotate may move or truncate it without a signal.
    fn reopen(&self) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(true).mode(0o640);
        // Opening a named pipe, or writing to one, would otherwise stall the whole log.
        options.custom_flags(libc::O_NONBLOCK);
        let file = options.open(&self.path).or_else(|_| {
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            options.open(&self.path)
        })?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    fn naming_file(&self, error: io::Error) -> io::Error {
        let path = self.path.display();
        let message = format!("cannot write the SIEM file {path}: {error}");
        io::Error::new(error.kind(), message)
    }
}

/// After a crash or a full disk. The broken line must not swallow the next record.
fn ends_mid_line(file: &File, size: u64) -> bool {
    let mut last = [0];
    size > 0 && file.read_exact_at(&mut last, size - 1).is_ok() && last != *b"\n"
}
