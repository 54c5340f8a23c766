//! The stored records, and the bounds on them.
//!
//! Each sandbox has a folder with a run of segment files for each [`Novelty`]. Room is always made
//! at the cost of whoever holds the most: the largest owner, its largest sandbox, and in that the
//! largest run.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, DirBuilder, DirEntry, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use nix::sys::statvfs::statvfs;

use super::damage::{Damage, is_shortage};
use super::deletions::{Bound, Deletions};
use super::intake::Novelty;
use super::metrics::{Loss, Metrics};
use super::owners::{self, OWNER_FILE};
use super::query::LogQuery;
use super::source::{Content, Owner, Source};
use super::{LogConfig, line};
use crate::Attribution;

/// Sizes are counted in whole blocks, as the disk does.
const BLOCK: u64 = 4096;
const SEGMENTS_PER_SANDBOX: u64 = 64;
/// A larger file is not one of ours.
const MAX_SEGMENT_BYTES: u64 = 4 << 20;
const MAX_SEGMENT_NUMBER: u64 = 999_999_999_999;
/// Once the disk was full, less room than this is left to the database.
const RESUME_BYTES: u64 = 64 << 20;
const NOT_OURS: &str = "it is not one of its files";
/// A file's modification time comes from a coarser clock than its records' times.
const CLOCK_SLACK: TimeDelta = TimeDelta::seconds(1);

pub(super) struct Line<'a> {
    pub time: DateTime<Utc>,
    pub bytes: &'a [u8],
}

struct Segment {
    path: Arc<Path>,
    /// No record in it is later.
    newest: DateTime<Utc>,
    bytes: u64,
    /// False if it may end in half a line.
    appendable: bool,
}

pub(super) struct Archive {
    root: PathBuf,
    config: LogConfig,
    metrics: Metrics,
    damage: Damage,
    pub deletions: Deletions,
    /// By folder name.
    all_series: HashMap<String, SegmentSeries>,
    bytes: u64,
    next_number: u64,
    /// The sandboxes that lost the first record of some destination. The writer drains it.
    pub lost_destinations: Vec<String>,
}

#[derive(Default)]
struct SegmentSeries {
    /// Known once this process has written to the series.
    sandbox: Option<String>,
    /// As its owner file has it.
    owner: Option<String>,
    /// Whether this process has seen to that file.
    is_attributed: bool,
    /// By novelty, oldest first.
    runs: [VecDeque<Segment>; 3],
    bytes: u64,
    newest: DateTime<Utc>,
}

impl Archive {
    pub fn open(
        root: &Path,
        config: LogConfig,
        metrics: Metrics,
        damage: Damage,
    ) -> io::Result<Archive> {
        let mut archive = Archive {
            root: root.to_owned(),
            config,
            metrics,
            damage,
            deletions: Deletions::default(),
            all_series: HashMap::new(),
            bytes: 0,
            next_number: 0,
            lost_destinations: Vec::new(),
        };
        archive.scan().map_err(|error| {
            let root = root.display();
            let message = format!("cannot open the decision log in {root}: {error}");
            io::Error::new(error.kind(), message)
        })?;
        archive.expire();
        for folder in Vec::from_iter(archive.all_series.keys().cloned()) {
            archive.enforce_bounds(&folder);
        }
        archive.deletions.report_due();
        Ok(archive)
    }

    /// On an error, `lines` is left with those that were not written.
    pub fn append(
        &mut self,
        sandbox: &str,
        attribution: Option<&Attribution>,
        novelty: Novelty,
        lines: &mut &[Line],
    ) -> io::Result<()> {
        let folder = folder_name(sandbox);
        while !lines.is_empty() {
            let series = self.all_series.entry(folder.clone()).or_default();
            series.sandbox.get_or_insert_with(|| sandbox.to_owned());
            let noted = self.note_owner(&folder, attribution);
            match noted.and_then(|()| self.append_some(&folder, novelty, lines)) {
                Ok(count) => *lines = &lines[count..],
                Err(error) => {
                    if self.all_series[&folder].bytes == 0 {
                        self.evict(&folder, novelty, Bound::Sandboxes);
                    }
                    return Err(error);
                }
            }
            self.enforce_bounds(&folder);
        }
        Ok(())
    }

    pub fn has_disk_space(&self) -> bool {
        let disk = self.root.ancestors().find_map(|path| statvfs(path).ok());
        disk.is_none_or(|disk| disk.blocks_available() * disk.fragment_size() >= RESUME_BYTES)
    }

    pub fn sources(&self, query: &LogQuery) -> Vec<Source> {
        let listed = query.sandboxes.iter().flatten().map(|it| folder_name(it));
        let listed = HashSet::<_>::from_iter(listed);
        let mut sources = Vec::new();
        for (folder, series) in &self.all_series {
            if query.takes_sandbox(listed.contains(folder), series.owner.as_deref()) {
                let owner_file = Arc::<Path>::from(self.root.join(folder).join(OWNER_FILE));
                let segments = series.runs.iter().flatten().filter(|it| it.bytes > 0);
                sources.extend(segments.map(|segment| Source {
                    content: Content::File(segment.path.clone(), segment.bytes),
                    owner: Owner::File(owner_file.clone()),
                    newest: segment.newest,
                }));
            }
        }
        sources
    }

    /// Removes the segments whose records are all past the age limit.
    pub fn expire(&mut self) {
        let cutoff = self.config.clock.cutoff(self.config.max_age);
        let mut expired = Vec::new();
        for (folder, series) in &self.all_series {
            for (novelty, run) in Novelty::ALL.into_iter().zip(&series.runs) {
                let old = run.iter().take_while(|segment| segment.newest < cutoff);
                expired.extend(old.map(|_| (folder.clone(), novelty)));
            }
        }
        for (folder, novelty) in expired {
            self.evict(&folder, novelty, Bound::Age);
        }
        self.metrics.set_stored_bytes(self.bytes);
    }

    fn scan(&mut self) -> io::Result<()> {
        match private_folder(&self.root) {
            // The first write makes it.
            Err(error) if is_shortage(&error) => return Ok(()),
            made => made?,
        }
        for folder in fs::read_dir(&self.root)? {
            let folder = folder?;
            if let Err(error) = self.scan_folder(&folder) {
                self.damage.report(&folder.path(), error);
            }
        }
        Ok(())
    }

    fn scan_folder(&mut self, folder: &DirEntry) -> io::Result<()> {
        let is_dir = folder.file_type()?.is_dir();
        let (true, Ok(name)) = (is_dir, folder.file_name().into_string()) else {
            return Err(io::Error::other(NOT_OURS));
        };
        let mut files = fs::read_dir(folder.path())?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(DirEntry::file_name);
        let mut series = SegmentSeries::default();
        for file in files {
            if let Err(error) = self.scan_file(&file, &mut series) {
                self.damage.report(&file.path(), error);
            }
        }
        if series.runs.iter().any(|run| !run.is_empty()) {
            self.bytes += series.bytes;
            self.all_series.insert(name, series);
        }
        Ok(())
    }

    fn scan_file(&mut self, file: &DirEntry, series: &mut SegmentSeries) -> io::Result<()> {
        let not_ours = || io::Error::other(NOT_OURS);
        let name = file.file_name();
        if name == OWNER_FILE && file.file_type()?.is_file() {
            series.owner = owners::read(&file.path()).map(|it| it.owner);
            return Ok(());
        }
        let parsed = name.to_str().and_then(parse_segment_name);
        let (novelty, number) = parsed.ok_or_else(not_ours)?;
        self.next_number = self.next_number.max(number + 1);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > MAX_SEGMENT_BYTES {
            return Err(not_ours());
        }
        let modified = DateTime::from_timestamp(metadata.mtime(), metadata.mtime_nsec() as u32);
        let newest = modified.and_then(|time| time.checked_add_signed(CLOCK_SLACK));
        let segment = Segment {
            path: file.path().into(),
            newest: newest.ok_or_else(not_ours)?,
            bytes: metadata.len(),
            appendable: false,
        };
        series.newest = series.newest.max(segment.newest - CLOCK_SLACK);
        series.bytes += segment.footprint();
        series.runs[novelty as usize].push_back(segment);
        Ok(())
    }

    fn note_owner(&mut self, folder: &str, attribution: Option<&Attribution>) -> io::Result<()> {
        let series = self
            .all_series
            .get_mut(folder)
            .filter(|it| !it.is_attributed);
        if let (Some(series), Some(attribution)) = (series, attribution) {
            let path = self.root.join(folder);
            let write = |()| owners::write(&path.join(OWNER_FILE), attribution);
            match private_folder(&path).and_then(write) {
                Err(error) if is_shortage(&error) => return Err(error),
                _ => series.owner = Some(attribution.owner.clone()),
            }
            series.is_attributed = true;
        }
        Ok(())
    }

    /// Writes at least one line, and as many more as fit the same segment.
    fn append_some(&mut self, folder: &str, novelty: Novelty, lines: &[Line]) -> io::Result<usize> {
        let capacity = self.config.sandbox_bytes / SEGMENTS_PER_SANDBOX;
        let capacity = capacity.clamp(BLOCK, MAX_SEGMENT_BYTES);
        let series = self.all_series.get_mut(folder);
        let series = series.expect("the caller made the series");
        let run = &mut series.runs[novelty as usize];
        let fits = |used: u64, line: &Line| used + line.bytes.len() as u64 <= capacity;
        let has_room = |last: &Segment| last.appendable && fits(last.bytes, &lines[0]);
        if !run.back().is_some_and(has_room) {
            // After a failure, drop the segment that never got a byte instead of piling them up.
            if let Some(unused) = run.pop_back_if(|last| last.bytes == 0) {
                drop(fs::remove_file(unused.path));
            }
            let name = segment_name(novelty, self.next_number);
            run.push_back(Segment {
                path: self.root.join(folder).join(name).into(),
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
        series.bytes += segment.footprint() - before;
        self.bytes += segment.footprint() - before;
        series.newest = Utc::now();
        written.map(|()| count)
    }

    fn enforce_bounds(&mut self, folder: &str) {
        let limit = self.config.sandbox_bytes;
        let is_too_large = |series: &SegmentSeries| series.bytes > limit;
        while self.all_series.get(folder).is_some_and(is_too_large) {
            self.evict_from_largest_run(folder, Bound::SandboxSize);
        }
        while self.all_series.len() > self.config.max_sandboxes
            && let Some(quietest) = self.victim(|_| 1, |series| Reverse(series.newest))
        {
            while self.all_series.contains_key(&quietest) {
                self.evict_from_largest_run(&quietest, Bound::Sandboxes);
            }
        }
        while self.bytes > self.config.total_bytes
            && let Some(largest) = self.victim(
                |series| series.bytes,
                |series| (series.bytes, Reverse(series.newest)),
            )
        {
            self.evict_from_largest_run(&largest, Bound::TotalSize);
        }
        self.metrics.set_stored_bytes(self.bytes);
    }

    /// Of the owner whose `amount`s have the largest sum, the folder with the highest `rank`.
    fn victim<K: Ord>(
        &self,
        amount: fn(&SegmentSeries) -> u64,
        rank: fn(&SegmentSeries) -> K,
    ) -> Option<String> {
        let all_series = self.all_series.values();
        let owner =
            owners::with_most(all_series.map(|series| (series.owner.as_deref(), amount(series))));
        let all_series = self.all_series.iter();
        let owned = all_series.filter(|(_, series)| series.owner.as_deref() == owner);
        let (folder, _) = owned.max_by_key(|(_, series)| rank(series))?;
        Some(folder.clone())
    }

    fn evict_from_largest_run(&mut self, folder: &str, bound: Bound) {
        let size = |novelty: &Novelty| {
            let run = &self.all_series[folder].runs[*novelty as usize];
            (run.iter().map(Segment::footprint).sum::<u64>(), run.len())
        };
        // Of equals this takes the last, which is the least novel.
        let largest = Novelty::ALL.into_iter().max_by_key(size);
        self.evict(folder, largest.unwrap_or(Novelty::Repeat), bound);
    }

    /// Removes the oldest segment of a run, and the series with its last segment.
    fn evict(&mut self, folder: &str, novelty: Novelty, bound: Bound) {
        let Some(series) = self.all_series.get_mut(folder) else {
            return;
        };
        if let Some(segment) = series.runs[novelty as usize].pop_front() {
            series.bytes -= segment.footprint();
            self.bytes -= segment.footprint();
            let records = segment.remove(&self.damage);
            self.metrics.count_lost(Loss::Evicted, records);
            self.deletions.note(bound, folder, records);
            if novelty == Novelty::NewDestination {
                self.lost_destinations.extend(series.sandbox.clone());
            }
        }
        if series.runs.iter().all(VecDeque::is_empty) {
            self.all_series.remove(folder);
            let path = self.root.join(folder);
            drop(fs::remove_file(path.join(OWNER_FILE)));
            // It stays if someone has put other files in it.
            drop(fs::remove_dir(path));
        }
    }
}

impl Segment {
    fn footprint(&self) -> u64 {
        self.bytes.next_multiple_of(BLOCK)
    }

    fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        self.appendable = false;
        let mut options = OpenOptions::new();
        options.append(true).create(true).mode(0o600);
        let mut file = options.open(&self.path).or_else(|_| {
            self.path.parent().map_or(Ok(()), private_folder)?;
            options.open(&self.path)
        })?;
        if let Err(error) = file.write_all(batch) {
            // The whole batch waits or is counted as lost, so none of it should stay.
            drop(file.set_len(self.bytes));
            return Err(error);
        }
        self.bytes += batch.len() as u64;
        self.appendable = true;
        Ok(())
    }

    /// Returns how many records it held. One that holds anything else is set aside instead.
    fn remove(self, damage: &Damage) -> u64 {
        let mut text = Vec::new();
        let read = |file: File| file.take(MAX_SEGMENT_BYTES).read_to_end(&mut text);
        let records = match File::open(&self.path).and_then(read) {
            Ok(_) => line::count(&text),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return 0,
            // The next start takes it up again.
            Err(error) if is_shortage(&error) => return 0,
            Err(_) => None,
        };
        let outcome = match records {
            Some(_) => fs::remove_file(&self.path),
            None => {
                let aside = self.path.with_added_extension("damaged");
                fs::rename(&self.path, &aside).map(|()| damage.report(&aside, "it is damaged"))
            }
        };
        if let Err(error) = outcome {
            damage.report(&self.path, error);
        }
        records.unwrap_or(0)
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
    let novelty = Novelty::ALL.into_iter().find(|&it| run_name(it) == run)?;
    let number = number.parse().ok()?;
    (number < MAX_SEGMENT_NUMBER).then_some((novelty, number))
}
