//! The database, its migrations and secrets at rest.
//!
//! All SQL but that of `engine` and `cluster` runs unchanged on SQLite and PostgreSQL: text and 64-bit integer
//! columns only, with `$n` parameters.

mod accounts;
mod api_keys;
mod audit;
mod cluster;
mod damage;
mod engine;
mod former;
mod generation;
mod master_key;
mod migrations;
mod moving;
mod policies;
mod postgres;
mod sandboxes;
mod secrets;
mod settings;
mod sql;
mod sqlite;
mod templates;
mod tokens;
mod versions;

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::AnyPool;
use sqlx::postgres::PgDatabaseError;

pub use api_keys::KeyHolder;
pub use cluster::{
    Changes, Claim, ClusterLock, Cursor, Heartbeat, Keys, NewLayer, NodeRow, Notices, OwnedSandbox,
    StoredVersion, Stranding,
};
pub use damage::UNNAMED_SANDBOX;
use engine::{Engine, Subject};
pub use former::FormerSandbox;
pub use master_key::MasterKey;
pub use policies::{NewPolicy, PolicyRow, Revision};
pub use sandboxes::{SandboxRow, Tokens};
pub use secrets::{DamagedSecret, SecretRow};
pub use templates::{StoredTemplate, TemplateRow};
pub use tokens::TokenRecord;
pub use versions::{Holder, VersionRow};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(#[source] sqlx::Error),
    #[error("the database's disk is full; free some space on it")]
    DiskFull,
    #[error("the database is truncated or corrupt ({0}); restore it from a backup")]
    Corrupt(String),
    #[error("the database does not answer; check that it is up, reachable and not overloaded")]
    Unresponsive,
    #[error(
        "the database has schema {found}, but this release knows only up to {known}; \
         run the newer release that wrote it"
    )]
    NewerSchema { found: i64, known: i64 },
    #[error("a database's URL is sqlite:///PATH or postgres://USER@HOST/DATABASE")]
    UnsupportedUrl,
    #[error("cannot connect to PostgreSQL ({0}); check the URL, and that the database exists")]
    Unreachable(sqlx::Error),
    #[error(
        "cannot verify the PostgreSQL server ({0}); give it a certificate for the URL's host and \
         add sslrootcert=FILE to the URL if its authority is private, or, on a network that you \
         trust, add sslmode=disable or sslmode=require"
    )]
    Unverified(sqlx::Error),
    #[error("the owner's OAuth tokens take more than {0} MiB; delete some of its secrets")]
    TooManyTokens(i64),
    #[error(
        "the database belongs to another POSTERN_HOME; to share it, give every gateway the same \
         --backup-store, and start the one in that home first"
    )]
    OtherHome,
    #[error("the database was moved by `postern database move`; give --database its new URL")]
    Moved,
    #[error(
        "the database lacks the last {0} changes to this home's VMs, so it is an old copy or a \
         standby that lagged; bring back the current one or, if that is lost, delete the home's \
         file `generation` and start again, which sets aside what this one does not know"
    )]
    OlderThanHome(i64),
    #[error("the new database is in use; give an empty one")]
    Occupied,
    #[error("a master key is 64 hex digits; make one with `openssl rand -hex 32`")]
    MalformedMasterKey,
    #[error(
        "the master key is not the one this database was made with; restore master.key or \
         set POSTERN_MASTER_KEY to the original"
    )]
    WrongMasterKey,
    #[error("the stored {0} is damaged; restore the database from a backup")]
    Damaged(String),
    #[error("the name is already taken")]
    NameTaken,
    #[error("the database is a cluster's, which only gateways with its --backup-store can use")]
    Clustered,
    #[error(
        "a node with this home's id has a lease at another address; if the home is a copy, start \
         in an empty one, and else wait for that lease to end"
    )]
    TwinNode,
    #[error("this node was removed, or another gateway has started with its id; stop this one")]
    Ousted,
    #[error("the sandbox is no longer on this node")]
    NotHere,
    #[error("another node changed a version meanwhile; try again")]
    Outdated,
    #[error(
        "the policy is at revision {current}, not {based_on}; `postern policy history` shows what has changed since"
    )]
    OtherRevision { current: i64, based_on: i64 },
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> StoreError {
        match &error {
            sqlx::Error::PoolTimedOut => Some(StoreError::Unresponsive),
            sqlx::Error::Io(cause) if cause.kind() == ErrorKind::TimedOut => {
                Some(StoreError::Unresponsive)
            }
            sqlx::Error::Database(cause) => match cause.try_downcast_ref::<PgDatabaseError>() {
                Some(cause) => match cause.code() {
                    "53100" => Some(StoreError::DiskFull),
                    "XX001" | "XX002" => Some(StoreError::Corrupt(cause.message().into())),
                    _ => None,
                },
                None => sqlite::diagnose(&**cause),
            },
            _ => None,
        }
        .unwrap_or(StoreError::Database(error))
    }
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

pub struct Store {
    pool: AnyPool,
    engine: Engine,
    reserve: Option<Arc<sqlite::Reserve>>,
    master_key: MasterKey,
    member: OnceLock<Arc<cluster::Member>>,
    generation: OnceLock<generation::Generation>,
    damage: damage::Damage,
    receipts: postgres::Slots,
    /// Each renewal of an OAuth token holds it for reading.
    renewals: Arc<tokio::sync::RwLock<()>>,
}

impl Store {
    /// Opens the database and brings its schema up to date. A SQLite file is made if need be.
    pub async fn open(url: &str, master_key: MasterKey) -> Result<Store> {
        let engine = Engine::of(url)?;
        let (pool, reserve) = match engine {
            Engine::Sqlite => sqlite::connect(url).await?,
            Engine::Postgres => (postgres::connect(url).await?, None),
        };
        let store = Store {
            pool,
            reserve,
            engine,
            master_key,
            member: OnceLock::new(),
            generation: OnceLock::new(),
            damage: Default::default(),
            receipts: Default::default(),
            renewals: Default::default(),
        };
        migrations::apply(store.begin(Subject::Schema).await?).await?;
        store.check_not_moved().await?;
        store.check_master_key().await?;
        if let Some(reserve) = &store.reserve {
            reserve.start(&mut *store.pool.acquire().await?).await?;
        }
        Ok(store)
    }

    /// Checks the URL, and that a server lets us in. Changes nothing.
    pub async fn probe(url: &str) -> Result<()> {
        match Engine::of(url)? {
            Engine::Sqlite => Ok(()),
            Engine::Postgres => postgres::probe(url).await,
        }
    }

    /// The URL of a SQLite file, whatever characters its path has.
    pub fn sqlite_url(path: &Path) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
            .remove(b'/')
            .remove(b'.')
            .remove(b'-')
            .remove(b'_');
        let path = path.as_os_str().as_encoded_bytes();
        format!("sqlite://{}", percent_encode(path, ESCAPED))
    }

    /// For a secret that is kept inside another crate's document.
    pub fn seal(&self, purpose: &str, plain: &[u8]) -> String {
        self.master_key.seal(purpose, plain)
    }

    pub fn unseal(&self, purpose: &str, sealed: &str) -> Result<zeroize::Zeroizing<Vec<u8>>> {
        self.master_key.open(purpose, sealed)
    }

    pub async fn close(&self) {
        let _no_renewals = self.finish_renewals().await;
        self.pool.close().await;
        if let Some(reserve) = &self.reserve {
            reserve.after_close();
        }
    }
}

fn time_from(milliseconds: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(milliseconds).unwrap_or_default()
}

/// For a statement that points at a version, which another node may just have deleted.
fn outdated_if_dangling(error: sqlx::Error) -> StoreError {
    match error {
        sqlx::Error::Database(error) if error.is_foreign_key_violation() => StoreError::Outdated,
        error => error.into(),
    }
}

impl From<StoreError> for postern_common::Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NotHere => Self::Moved,
            StoreError::Outdated | StoreError::OtherRevision { .. } => {
                Self::Conflict(error.to_string())
            }
            StoreError::DiskFull | StoreError::Unresponsive => Self::Unavailable(error.to_string()),
            error => Self::Failed(error.to_string()),
        }
    }
}
