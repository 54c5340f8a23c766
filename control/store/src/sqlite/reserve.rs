//! Room that the database holds, so that revoking, killing and starting work on a full disk.
//!
//! The room is free pages inside the file, since each checkpoint trims blocks beyond its end.
//! While the disk is short the file may not grow, so that a checkpoint always succeeds, and
//! triggers refuse the writes that would use up the free pages.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};

use super::wal::Wal;

pub(super) const REFUSAL: &str = "the rest of the reserve is for revoking";

const MIB: i64 = 1 << 20;
/// With less than this free, the disk is short.
const MIN_DISK_BYTES: u64 = 32 << 20;
const RESERVED_BYTES: i64 = 8 * MIB;
const TOP_UP_BELOW: i64 = 6 * MIB;
/// What a new row, or a large one that grows, must leave free.
const FLOOR_FOR_GROWTH: i64 = 4 * MIB;
/// What a small row that grows must leave free: a stricter policy can be a longer one.
const FLOOR_FOR_EDITS: i64 = 2 * MIB;
/// Likewise for the default owner's policies, so that no other owner's edits can block them.
const FLOOR_FOR_OWN_POLICIES: i64 = MIB;
const MAX_SMALL_ROW: i64 = 64 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const FREE_BYTES: &str =
    "(SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size)";

/// The tables that tenants fill: which of the rows, and the columns that make a row large.
const LIMITED: [(&str, &str, &[&str]); 7] = [
    ("api_keys", "NEW.id IS NOT NULL", &["details"]),
    ("audit", "1", &["entry"]),
    ("policies", "1", &["document"]),
    ("sandboxes", "1", &["settings", "policy", "egress"]),
    ("secrets", "1", &["hosts", "source", "sealed", "details"]),
    ("settings", "NEW.name LIKE 'tokens %'", &["value"]),
    ("templates", "1", &["definition"]),
];

pub(crate) struct Reserve {
    path: PathBuf,
    wal: Wal,
    /// Stays open, since closing any descriptor of the file would drop SQLite's locks on it.
    file: OnceLock<File>,
    /// The schema is there.
    is_started: AtomicBool,
    holds_wal: AtomicBool,
    is_limited: AtomicBool,
    is_exclusive: AtomicBool,
    failed_at: Mutex<Option<Instant>>,
}

impl Reserve {
    pub(super) fn of(path: &Path) -> Reserve {
        // SQLite keeps the log beside a link's target.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Reserve {
            wal: Wal::of(&path),
            path,
            file: OnceLock::new(),
            is_started: false.into(),
            holds_wal: false.into(),
            is_limited: false.into(),
            is_exclusive: false.into(),
            failed_at: Mutex::default(),
        }
    }

    /// Call once the schema is up to date.
    pub async fn start(&self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        self.is_started.store(true, Relaxed);
        self.top_up(connection).await;
        self.before_use(connection).await
    }

    /// Whether the file once held a database, and is now empty.
    pub(super) fn is_emptied(&self) -> bool {
        self.wal.was_held() && self.path.metadata().is_ok_and(|file| file.len() == 0)
    }

    fn is_disk_short(&self) -> bool {
        statvfs(&self.path).is_ok_and(|disk| {
            disk.blocks_available().saturating_mul(disk.fragment_size()) < MIN_DISK_BYTES
        })
    }

    pub fn after_close(&self) {
        if let Err(error) = self.wal.wipe() {
            tracing::warn!("cannot wipe the database's old log: {error}");
        }
    }

    /// Whether the connection locks other programs out, although the disk has room again.
    pub(super) fn should_reopen(&self) -> bool {
        self.is_exclusive.load(Relaxed) && !self.is_disk_short()
    }

    /// Call for each new connection, before it reads. Returns whether it must do without the
    /// `-shm` file, which SQLite makes anew at each start.
    pub(super) fn before_open(&self) -> bool {
        self.holds_wal.store(false, Relaxed);
        self.is_limited.store(false, Relaxed);
        if let Err(error) = self.wal.restore() {
            tracing::warn!("cannot use the room that the database holds for its log: {error}");
        }
        let is_short = self.is_disk_short();
        self.is_exclusive.store(is_short, Relaxed);
        is_short
    }

    /// Sets or lifts the limits, if the disk has filled or has room again.
    pub(super) async fn before_use(&self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        let is_short = self.is_started.load(Relaxed) && self.is_disk_short();
        if is_short != self.is_limited.load(Relaxed) {
            let script = AssertSqlSafe(limits(is_short));
            sqlx::raw_sql(script).execute(&mut *connection).await?;
            limit_file(connection, is_short).await?;
            self.is_limited.store(is_short, Relaxed);
        }
        Ok(())
    }

    /// Replaces what was used, if the disk has room for that.
    pub(super) async fn top_up(&self, connection: &mut AnyConnection) {
        let failed_at = *self.failed_at.lock();
        if !self.is_started.load(Relaxed)
            || failed_at.is_some_and(|at| at.elapsed() < RETRY_INTERVAL)
        {
            return;
        }
        let held = self.hold_wal().map_err(sqlx::Error::Io);
        let outcome = self.add_free_pages(connection).await.and(held);
        if let (Err(error), None) = (&outcome, failed_at) {
            tracing::warn!("cannot top up the database's reserve for a full disk: {error}");
        }
        *self.failed_at.lock() = outcome.is_err().then(Instant::now);
    }

    fn hold_wal(&self) -> io::Result<()> {
        if self.holds_wal.load(Relaxed) {
            return Ok(());
        }
        let held = self.wal.hold();
        // Any other failure is for good, as on a filesystem without links.
        let is_full = matches!(&held, Err(error) if error.kind() == ErrorKind::StorageFull);
        self.holds_wal.store(!is_full, Relaxed);
        held
    }

    async fn add_free_pages(&self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        let page_bytes = number(connection, "PRAGMA page_size").await?;
        let free_bytes = number(connection, "PRAGMA freelist_count").await? * page_bytes;
        if free_bytes >= TOP_UP_BELOW {
            return Ok(());
        }
        let file_bytes = number(connection, "PRAGMA page_count").await? * page_bytes;
        // The margin is for the pages' own pointers.
        self.allocate(file_bytes - free_bytes + RESERVED_BYTES + MIB / 4)?;
        limit_file(connection, false).await?;
        let grown = grow(connection).await;
        limit_file(connection, self.is_limited.load(Relaxed)).await?;
        grown
    }

    /// Takes the blocks first: pages that only the log has room for could never leave it.
    fn allocate(&self, bytes: i64) -> io::Result<()> {
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                let file = File::options().write(true).open(&self.path)?;
                self.file.get_or_init(|| file)
            }
        };
        match fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, bytes) {
            Err(Errno::EOPNOTSUPP) if !self.is_disk_short() => Ok(()),
            allocated => Ok(allocated?),
        }
    }
}

async fn number(connection: &mut AnyConnection, pragma: &'static str) -> sqlx::Result<i64> {
    sqlx::query_scalar(pragma).fetch_one(connection).await
}

async fn grow(connection: &mut AnyConnection) -> sqlx::Result<()> {
    let mut transaction = connection.begin().await?;
    let ballast = sqlx::query("INSERT INTO settings VALUES ('ballast', zeroblob($1))");
    let ballast = ballast.bind(RESERVED_BYTES);
    ballast.execute(&mut *transaction).await?;
    let free = "DELETE FROM settings WHERE name = 'ballast'";
    transaction.execute(free).await?;
    transaction.commit().await?;
    connection.execute("PRAGMA wal_checkpoint").await.map(drop)
}

async fn limit_file(connection: &mut AnyConnection, is_limited: bool) -> sqlx::Result<()> {
    // SQLite raises a lower limit to the present size.
    let limit = if is_limited {
        "PRAGMA max_page_count = 1"
    } else {
        "PRAGMA max_page_count = 4294967294"
    };
    connection.execute(limit).await.map(drop)
}

/// SQL that makes the triggers or drops them. They are the connection's own, and not in the file.
fn limits(are_wanted: bool) -> String {
    let refuse = format!("BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END");
    // A kill goes on without its note.
    let mut triggers = vec![format!(
        "BEFORE INSERT ON former_sandboxes
         WHEN {FREE_BYTES} - octet_length(NEW.policy) < {FLOOR_FOR_GROWTH}
         BEGIN SELECT RAISE(IGNORE); END"
    )];
    for (table, rows, columns) in LIMITED {
        let [old, new] = ["OLD", "NEW"].map(|row| {
            let lengths = columns.iter().map(|it| format!("octet_length({row}.{it})"));
            Vec::from_iter(lengths).join(" + ")
        });
        triggers.push(format!(
            "AFTER INSERT ON {table} WHEN {rows} AND {FREE_BYTES} < {FLOOR_FOR_GROWTH} {refuse}"
        ));
        let floor = match table {
            "policies" => {
                format!("iif(NEW.name LIKE '%/%', {FLOOR_FOR_EDITS}, {FLOOR_FOR_OWN_POLICIES})")
            }
            _ => FLOOR_FOR_EDITS.to_string(),
        };
        triggers.push(format!(
            "AFTER UPDATE ON {table} WHEN {rows} AND {new} > {old} AND {FREE_BYTES} <
             iif({new} > {MAX_SMALL_ROW}, {FLOOR_FOR_GROWTH}, {floor}) {refuse}"
        ));
    }
    let statements = triggers.iter().enumerate().map(|(index, trigger)| {
        if are_wanted {
            format!("CREATE TEMP TRIGGER IF NOT EXISTS reserve_{index} {trigger};")
        } else {
            format!("DROP TRIGGER IF EXISTS temp.reserve_{index};")
        }
    });
    statements.collect()
}
