//! The database, its migrations and secrets at rest.
//!
//! All SQL here runs unchanged on SQLite and PostgreSQL: text and 64-bit integer columns only,
//! with `$n` parameters.

mod accounts;
mod api_keys;
mod audit;
mod former;
mod master_key;
mod migrations;
mod policies;
mod sandboxes;
mod secrets;
mod templates;
mod versions;

use std::fmt::Write as _;
use std::path::Path;

use chrono::{DateTime, Utc};
use ring::rand::{SecureRandom, SystemRandom};
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, Executor};

pub use api_keys::KeyHolder;
pub use former::FormerSandbox;
pub use master_key::MasterKey;
pub use policies::PolicyRow;
pub use sandboxes::{SandboxRow, Tokens};
pub use secrets::SecretRow;
pub use templates::{StoredTemplate, TemplateRow};
pub use versions::{Holder, VersionRow};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error(
        "the database has schema {found}, but this release knows only up to {known}; \
         run the newer release that wrote it"
    )]
    NewerSchema { found: i64, known: i64 },
    #[error("only SQLite is supported so far; give a URL such as sqlite:///path/postern.db")]
    UnsupportedUrl,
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
}

pub type Result<T> = std::result::Result<T, StoreError>;

pub struct Store {
    pool: AnyPool,
    master_key: MasterKey,
}

impl Store {
    /// Opens or creates the database and brings its schema up to date.
    pub async fn open(url: &str, master_key: MasterKey) -> Result<Store> {
        if !url.starts_with("sqlite:") {
            return Err(StoreError::UnsupportedUrl);
        }
        let separator = if url.contains('?') { '&' } else { '?' };
        sqlx::any::install_default_drivers();
        // SQLite has one writer anyway, and one connection never meets SQLITE_BUSY.
        let pool = AnyPoolOptions::new()
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .after_connect(|connection, _| {
                Box::pin(async move {
                    let durable = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; \
                                   PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON";
                    connection.execute(durable).await.map(drop)
                })
            })
            .connect(&format!("{url}{separator}mode=rwc"))
            .await?;
        migrations::apply(&pool).await?;
        let store = Store { pool, master_key };
        store.check_master_key().await?;
        Ok(store)
    }

    /// The URL of a SQLite file, whatever characters its path has.
    pub fn sqlite_url(path: &Path) -> String {
        let mut url = String::from("sqlite://");
        for &byte in path.as_os_str().as_encoded_bytes() {
            if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
                url.push(char::from(byte));
            } else {
                let _ = write!(url, "%{byte:02X}");
            }
        }
        url
    }

    /// For a secret that is kept inside another crate's document.
    pub fn seal(&self, purpose: &str, plain: &[u8]) -> String {
        self.master_key.seal(purpose, plain)
    }

    pub fn unseal(&self, purpose: &str, sealed: &str) -> Result<zeroize::Zeroizing<Vec<u8>>> {
        self.master_key.open(purpose, sealed)
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    /// Refuses a wrong key at start-up, before anything is sealed under it.
    async fn check_master_key(&self) -> Result<()> {
        const PURPOSE: &str = "master key check";
        sqlx::query("INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(PURPOSE)
            .bind(self.master_key.seal(PURPOSE, b""))
            .execute(&self.pool)
            .await?;
        let sealed: String = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1")
            .bind(PURPOSE)
            .fetch_one(&self.pool)
            .await?;
        match self.master_key.open(PURPOSE, &sealed) {
            Ok(_) => Ok(()),
            Err(_) => Err(StoreError::WrongMasterKey),
        }
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .expect("getrandom does not fail on Linux");
    bytes
}

pub fn hex(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len() * 2);
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

fn unhex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    text.as_bytes()
        .chunks(2)
        .map(|pair| match *pair {
            [high, low] => u8::try_from(digit(high)? << 4 | digit(low)?).ok(),
            _ => None,
        })
        .collect()
}

fn time_from(milliseconds: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(milliseconds).unwrap_or_default()
}
