//! The stored records, and the bounds on them.
//!
//! Each sandbox has a folder with a run of segment files for each [`Novelty`]. Room is always made
//! at the cost of whoever holds the most: the largest sandbox, and in it the largest run.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use chrono::{DateTime, TimeDelta, Utc};

use super::LogConfig;
use super::intake::Novelty;
use super::metrics::{Loss, Metrics};

/// Sizes are counted in whole blocks, as the disk does.
const BLOCK: u64 = 4096;
const SEGMENTS_PER_SANDBOX: u64 = 64;
/// A file's modification time comes from a coarser clock than its records' times.
const CLOCK_SLACK: TimeDelta = TimeDelta::seconds(1);

pub(super) struct Line<'a> {
    pub time: DateTime<Utc>,
    pub bytes: &'a [u8],
}

#[derive(Clone)]
pub(super) struct Segment {
    pub path: PathBuf,
    /// No record in it is later.
    pub newest: DateTime<Utc>,
    bytes: u64,
    /// False if it may end in half a line.
    appendable: bool,
}

pub(super) struct Archive {
    root: PathBuf,
    config: LogConfig,
    metrics: Metrics,
    /// By folder name.
    shelves: HashMap<String, Shelf>,
    bytes: u64,
    next_number: u64,
    lost_destinations: Vec<String>,
}

#[derive(Default)]
struct Shelf {
    /// Known once this process has written to the shelf.
    sandbox: Option<String>,
    /// By novelty, oldest first.
    runs: [VecDeque<Segment>; 3],
    bytes: u64,
    newest: DateTime<Utc>,
}

impl Archive {
    pub fn open(root: &Path, config: LogConfig, metrics: Metrics) -> io::Result<Archive> {
        let mut archive = Archive {
            root: root.to_owned(),
            config,
            metrics,
            shelves: HashMap::new(),
            bytes: 0,
            next_number: 0,
            lost_destinations: Vec::new(),
        };
        archive.scan().map_err(|error| {
            let message = format!(
                "cannot open the decision log in {}: {error}",
                root.display()
            );
            io::Error::new(error.kind(), message)
        })?;
        archive.expire();
        for folder in Vec::from_iter(archive.shelves.keys().cloned()) {
            archive.make_room(&folder);
        }
        Ok(archive)
    }

    pub fn append(
        &mut self,
        sandbox: &str,
        novelty: Novelty,
        mut lines: &[Line],
    ) -> io::Result<()> {
        let folder = folder_name(sandbox);
        while !lines.is_empty() {
            let shelf = self.shelves.entry(folder.clone()).or_default();
            shelf.sandbox.get_or_insert_with(|| sandbox.to_owned());
            let written = self.append_some(&folder, novelty, lines);
            self.make_room(&folder);
            match written {
                Ok(count) => lines = &lines[count..],
                Err(error) => {
                    self.metrics.count_lost(Loss::Disk, lines.len() as u64);
                    if novelty == Novelty::NewDestination {
                        self.lost_destinations.push(sandbox.to_owned());
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub fn segments(&self, sandbox: Option<&str>) -> Vec<Segment> {
        let shelves: Vec<&Shelf> = match sandbox {
            Some(sandbox) => Vec::from_iter(self.shelves.get(&folder_name(sandbox))),
            None => self.shelves.values().collect(),
        };
        shelves
            .iter()
            .flat_map(|shelf| shelf.runs.iter().flatten())
            .filter(|segment| segment.bytes > 0)
            .cloned()
            .collect()
    }

    /// Removes the segments whose records are all past the age limit.
    pub fn expire(&mut self) {
        let now = Utc::now();
        let max_age = TimeDelta::from_std(self.config.max_age).unwrap_or(TimeDelta::MAX);
        let mut expired = Vec::new();
        for (folder, shelf) in &self.shelves {
            for (novelty, run) in Novelty::ALL.into_iter().zip(&shelf.runs) {
                let old = run
                    .iter()
                    .take_while(|segment| now - segment.newest > max_age);
                expired.extend(old.map(|_| (folder.clone(), novelty)));
            }
        }
        for (folder, novelty) in expired {
            self.evict(&folder, novelty);
        }
        self.metrics.set_stored_bytes(self.bytes);
    }

    /// The sandboxes that lost the first record of some destination since the last call.
    pub fn take_lost_destinations(&mut self) -> Vec<String> {
        std::mem::take(&mut self.lost_destinations)
    }

    fn scan(&mut self) -> io::Result<()> {
        private_folder(&self.root)?;
        for folder in fs::read_dir(&self.root)? {
            let folder = folder?;
            let (true, Ok(name)) = (
                folder.file_type()?.is_dir(),
                folder.file_name().into_string(),
            ) else {
                continue;
            };
            let mut files = fs::read_dir(folder.path())?.collect::<io::Result<Vec<_>>>()?;
            files.sort_by_key(fs::DirEntry::file_name);
            for file in files {
                let Some((novelty, number)) =
                    file.file_name().to_str().and_then(parse_segment_name)
                else {
                    continue;
                };
                let metadata = file.metadata()?;
                let segment = Segment {
                    path: file.path(),
                    newest: DateTime::from(metadata.modified()?) + CLOCK_SLACK,
                    bytes: metadata.len(),
                    appendable: false,
                };
                let shelf = self.shelves.entry(name.clone()).or_default();
                shelf.newest = shelf.newest.max(segment.newest - CLOCK_SLACK);
                shelf.bytes += segment.footprint();
                self.bytes += segment.footprint();
                self.next_number = self.next_number.max(number.saturating_add(1));
                shelf.runs[novelty as usize].push_back(segment);
            }
        }
        Ok(())
    }

    /// Writes at least one line, and as many more as fit the same segment.
    fn append_some(&mut self, folder: &str, novelty: Novelty, lines: &[Line]) -> io::Result<usize> {
        let capacity = (self.config.sandbox_bytes / SEGMENTS_PER_SANDBOX).max(BLOCK);
        let shelf = self
            .shelves
            .get_mut(folder)
            .expect("the caller made the shelf");
        let run = &mut shelf.runs[novelty as usize];
        let fits = |used: u64, line: &Line| used + line.bytes.len() as u64 <= capacity;
        if !run
            .back()
            .is_some_and(|last| last.appendable && fits(last.bytes, &lines[0]))
        {
            // After a failure, drop the segment that never got a byte instead of piling them up.
            if let Some(unused) = run.pop_back_if(|last| last.bytes == 0) {
                drop(fs::remove_file(unused.path));
            }
            run.push_back(Segment {
                path: self
                    .root
                    .join(folder)
                    .join(segment_name(novelty, self.next_number)),
                newest: lines[0].time,
                bytes: 0,
                appendable: true,
            });
            self.next_number += 1;
        }
        let segment = run.back_mut().expect("there is a segment by now");

        let (mut batch, mut count) = (Vec::new(), 0);
        for line in lines {
            if count > 0 && !fits(segment.bytes + batch.len() as u64, line) {
                break;
            }
            batch.extend_from_slice(line.bytes);
            segment.newest = segment.newest.max(line.time);
            count += 1;
        }
        let before = segment.footprint();
        let written = segment.append(&batch);
        shelf.bytes += segment.footprint() - before;
        self.bytes += segment.footprint() - before;
        shelf.newest = Utc::now();
        written.map(|()| count)
    }

    fn make_room(&mut self, folder: &str) {
        let limit = self.config.sandbox_bytes;
        while self
            .shelves
            .get(folder)
            .is_some_and(|shelf| shelf.bytes > limit)
        {
            self.evict_from_largest_run(folder);
        }
        while self.shelves.len() > self.config.max_sandboxes
            && let Some(quietest) = self.folder_with_most(|shelf| std::cmp::Reverse(shelf.newest))
        {
            while self.shelves.contains_key(&quietest) {
                self.evict_from_largest_run(&quietest);
            }
        }
        while self.bytes > self.config.total_bytes
            && let Some(largest) =
                self.folder_with_most(|shelf| (shelf.bytes, std::cmp::Reverse(shelf.newest)))
        {
            self.evict_from_largest_run(&largest);
        }
        self.metrics.set_stored_bytes(self.bytes);
    }

    fn folder_with_most<K: Ord>(&self, key: impl Fn(&Shelf) -> K) -> Option<String> {
        let most = self.shelves.iter().max_by_key(|(_, shelf)| key(shelf));
        most.map(|(folder, _)| folder.clone())
    }

    fn evict_from_largest_run(&mut self, folder: &str) {
        let size = |novelty: &Novelty| {
            let run = &self.shelves[folder].runs[*novelty as usize];
            (run.iter().map(Segment::footprint).sum::<u64>(), run.len())
        };
        // Of equals this takes the last, which is the least novel.
        let largest = Novelty::ALL.into_iter().max_by_key(size);
        self.evict(folder, largest.unwrap_or(Novelty::Repeat));
    }

    /// Removes the oldest segment of a run, and the shelf with its last segment.
    fn evict(&mut self, folder: &str, novelty: Novelty) {
        let Some(shelf) = self.shelves.get_mut(folder) else {
            return;
        };
        if let Some(segment) = shelf.runs[novelty as usize].pop_front() {
            shelf.bytes -= segment.footprint();
            self.bytes -= segment.footprint();
            self.metrics.count_lost(Loss::Evicted, segment.remove());
            if novelty == Novelty::NewDestination {
                self.lost_destinations.extend(shelf.sandbox.clone());
            }
        }
        if shelf.runs.iter().all(VecDeque::is_empty) {
            self.shelves.remove(folder);
            // It stays if someone has put other files in it.
            drop(fs::remove_dir(self.root.join(folder)));
        }
    }
}

impl Segment {
    fn footprint(&self) -> u64 {
        self.bytes.next_multiple_of(BLOCK)
    }

    fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        self.appendable = false;
        let open = || {
            OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&self.path)
        };
        let mut file = open().or_else(|_| {
            self.path.parent().map_or(Ok(()), private_folder)?;
            open()
        })?;
        if let Err(error) = file.write_all(batch) {
            // The whole batch is counted as lost, so none of it should stay.
            drop(file.set_len(self.bytes));
            return Err(error);
        }
        self.bytes += batch.len() as u64;
        self.appendable = true;
        Ok(())
    }

    /// Returns how many records it held.
    fn remove(self) -> u64 {
        let content = fs::read(&self.path).unwrap_or_default();
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.path.display());
            }
            _ => {}
        }
        content.iter().filter(|byte| **byte == b'\n').count() as u64
    }
}

fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// An id stands for itself. Anything else is escaped, so that it cannot name a path.
fn folder_name(sandbox: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    match sandbox {
        "" => "%".to_owned(),
        _ => sandbox.bytes().map(escape).collect(),
    }
}

fn run_name(novelty: Novelty) -> &'static str {
    match novelty {
        Novelty::NewDestination => "destinations",
        Novelty::NewRequest => "requests",
        Novelty::Repeat => "repeats",
    }
}

fn segment_name(novelty: Novelty, number: u64) -> String {
    format!("{}-{number:012}.jsonl", run_name(novelty))
}

fn parse_segment_name(name: &str) -> Option<(Novelty, u64)> {
    let (run, number) = name.strip_suffix(".jsonl")?.split_once('-')?;
    let novelty = Novelty::ALL
        .into_iter()
        .find(|novelty| run_name(*novelty) == run)?;
    Some((novelty, number.parse().ok()?))
}
