//! Ages that a wrong wall clock cannot inflate, for every rule that deletes by age.
//!
//! Things are stamped with the wall clock, but only time that the host's uptime confirms counts
//! towards their age. The rest is a *gap*: a jump of the clock, or the time between two boots.

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use nix::time::ClockId;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// The two clocks are not read at the same instant.
const TOLERANCE: TimeDelta = TimeDelta::seconds(2);
const MAX_GAPS: usize = 64;

/// The default one has no file, and takes everything before its making at face value.
#[derive(Clone, Debug)]
pub struct Clock {
    file: Option<PathBuf>,
    history: Arc<Mutex<History>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct History {
    format: u32,
    boot: String,
    last: Reading,
    /// Oldest first.
    gaps: Vec<Range<DateTime<Utc>>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Reading {
    wall: DateTime<Utc>,
    uptime: Duration,
}

/// A clock that cannot be set, and that runs on while the host is suspended.
pub fn uptime() -> Duration {
    // Past any deadline, should the kernel lack that clock.
    let now = ClockId::CLOCK_BOOTTIME.now();
    now.map_or(Duration::MAX, Duration::from)
}

impl Default for Clock {
    fn default() -> Clock {
        Clock {
            file: None,
            history: Arc::new(History::starting(Reading::now()).into()),
        }
    }
}

impl Clock {
    /// Without a usable file nothing confirms the past, so all ages start now.
    pub fn open(file: PathBuf) -> Clock {
        let now = Reading::now();
        let stored = std::fs::read(&file).unwrap_or_default();
        let stored = serde_json::from_slice::<History>(&stored).ok();
        let stored = stored.filter(|history| history.format == FORMAT);
        let mut history = stored.unwrap_or_else(|| {
            History::starting(Reading {
                wall: DateTime::UNIX_EPOCH,
                ..now
            })
        });
        let boot = boot_id();
        if history.boot != boot || boot.is_empty() {
            history.boot = boot;
            history.last.uptime = now.uptime;
        }
        history.observe(now);
        Clock {
            file: Some(file),
            history: Arc::new(history.into()),
        }
    }

    /// How much time has surely passed since the wall clock said `stamp`.
    pub fn age(&self, stamp: DateTime<Utc>) -> Duration {
        self.history().age(stamp)
    }

    /// Whatever was stamped up to the returned time is at least this old.
    pub fn cutoff(&self, age: Duration) -> DateTime<Utc> {
        self.history().cutoff(age)
    }

    /// Call now and then: after a reboot, the time since the last call is a gap.
    pub fn save(&self) -> io::Result<()> {
        let Some(path) = &self.file else {
            return Ok(());
        };
        let text = serde_json::to_vec(&*self.history())?;
        let draft = path.with_extension("new");
        let mut file = std::fs::File::create(&draft)?;
        file.write_all(&text)?;
        file.sync_all()?;
        std::fs::rename(draft, path)
    }

    fn history(&self) -> MutexGuard<'_, History> {
        let mut history = self.history.lock();
        if let Some(jump) = history.observe(Reading::now()) {
            let seconds = jump.num_seconds();
            tracing::warn!("the clock jumped by {seconds} s; nothing has aged by that");
        }
        history
    }
}

impl Reading {
    fn now() -> Reading {
        Reading {
            wall: Utc::now(),
            uptime: uptime(),
        }
    }
}

impl History {
    fn starting(last: Reading) -> History {
        History {
            format: FORMAT,
            boot: boot_id(),
            last,
            gaps: Vec::new(),
        }
    }

    /// Returns by how much the wall clock has jumped, if it has.
    fn observe(&mut self, now: Reading) -> Option<TimeDelta> {
        let last = std::mem::replace(&mut self.last, now);
        let passed = TimeDelta::from_std(now.uptime.saturating_sub(last.uptime));
        let expected = last.wall.checked_add_signed(passed.unwrap_or_default());
        let expected = expected.unwrap_or(last.wall);
        let jump = now.wall - expected;
        if jump > TOLERANCE {
            self.gaps.push(expected..now.wall);
        } else if jump < -TOLERANCE {
            self.gaps.retain(|gap| gap.start < now.wall);
            if let Some(gap) = self.gaps.last_mut() {
                gap.end = gap.end.min(now.wall);
            }
        } else {
            return None;
        }
        // Joining two gaps can only make things younger.
        if self.gaps.len() > MAX_GAPS {
            let oldest = self.gaps.remove(0);
            self.gaps[0].start = oldest.start;
        }
        Some(jump)
    }

    fn age(&self, stamp: DateTime<Utc>) -> Duration {
        let later = self.gaps.iter().filter(|gap| gap.end > stamp);
        let unconfirmed: TimeDelta = later.map(|gap| gap.end - gap.start.max(stamp)).sum();
        let age = self.last.wall - stamp - unconfirmed;
        age.to_std().unwrap_or_default()
    }

    fn cutoff(&self, age: Duration) -> DateTime<Utc> {
        let age = TimeDelta::from_std(age).ok();
        let mut cutoff = age.and_then(|age| self.last.wall.checked_sub_signed(age));
        for gap in self.gaps.iter().rev() {
            if let Some(time) = cutoff.filter(|time| *time < gap.end) {
                cutoff = time.checked_sub_signed(gap.end - gap.start);
            }
        }
        cutoff.unwrap_or(DateTime::UNIX_EPOCH)
    }
}

fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn at(wall_hours: u32, uptime_hours: u32) -> Reading {
        Reading {
            wall: DateTime::UNIX_EPOCH + HOUR * (100_000 + wall_hours),
            uptime: HOUR * uptime_hours,
        }
    }

    #[test]
    fn a_jump_ages_nothing_and_what_follows_it_ages_as_usual() {
        let mut history = History::starting(at(0, 0));
        history.observe(at(1002, 2));
        history.observe(at(1005, 5));
        assert_eq!(history.age(at(0, 0).wall), 5 * HOUR);
        assert_eq!(history.age(at(1004, 4).wall), HOUR);
        assert_eq!(history.cutoff(HOUR), at(1004, 4).wall);
        assert_eq!(history.cutoff(4 * HOUR), at(1, 1).wall);
    }

    #[test]
    fn a_clock_that_is_set_right_again_goes_on_counting() {
        let mut history = History::starting(at(0, 0));
        history.observe(at(1002, 2));
        history.observe(at(2, 2));
        history.observe(at(50, 50));
        assert_eq!(history.age(at(0, 0).wall), 50 * HOUR);
        assert_eq!(history.age(at(1002, 2).wall), Duration::ZERO);
    }

    #[test]
    fn many_jumps_never_make_anything_older() {
        let mut history = History::starting(at(0, 0));
        for hour in 1..=200 {
            history.observe(at(10 * hour, hour));
        }
        assert_eq!(history.gaps.len(), MAX_GAPS);
        assert!(history.age(at(0, 0).wall) <= 200 * HOUR);
        assert_eq!(history.age(at(1900, 190).wall), 10 * HOUR);
    }
}
