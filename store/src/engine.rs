//! The little in which SQLite and PostgreSQL differ: connecting, and keeping writers apart.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyConnection, AnyPool, Connection, Executor};
use tokio::time::error::Elapsed;

use crate::generation::Generation;
use crate::sqlite::{self, Reserve};
use crate::{Result, StoreError};

const POSTGRES_CONNECTIONS: u32 = 8;
/// How long a query waits for a server that is restarting.
const POSTGRES_PATIENCE: Duration = Duration::from_secs(10);
/// Less than that, so that a query which waits for a connection gets the one that this frees.
const LONGEST_ABANDONED: Duration = Duration::from_secs(5);
const BETWEEN_INQUIRIES: Duration = Duration::from_millis(200);
/// "PSTN", so that another program's advisory locks are not taken for ours.
const FIRST_LOCK: i64 = 0x5053_544e << 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Engine {
    Sqlite,
    Postgres,
}

/// Transactions on one subject run in turn, since each reads before it writes.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Schema,
    Versions,
    Keys,
    Accounts,
    Audit,
}

pub(crate) struct Transaction<'pool> {
    pool: &'pool AnyPool,
    inner: sqlx::Transaction<'static, Any>,
    /// PostgreSQL's number for it.
    number: Option<String>,
    /// The home's counter, and what this transaction makes of it.
    pub raised: Option<(&'pool Generation, i64)>,
}

impl Engine {
    pub fn of(url: &str) -> Result<Engine> {
        sqlx::any::install_default_drivers();
        match url.split_once(':') {
            Some(("sqlite", _)) => Ok(Engine::Sqlite),
            Some(("postgres" | "postgresql", _)) => Ok(Engine::Postgres),
            _ => Err(StoreError::UnsupportedUrl),
        }
    }

    /// Creates nothing.
    pub async fn probe(self, url: &str) -> Result<()> {
        if self == Engine::Sqlite {
            return Ok(());
        }
        let connecting = tokio::time::timeout(POSTGRES_PATIENCE, AnyConnection::connect(url));
        let connection = connecting.await.map_err(timed_out).flatten();
        Ok(connection.map_err(StoreError::Unreachable)?.close().await?)
    }

    pub async fn connect(self, url: &str) -> Result<(AnyPool, Option<Arc<Reserve>>)> {
        match self {
            Engine::Sqlite => {
                let (pool, reserve) = sqlite::connect(url).await?;
                Ok((pool, Some(reserve)))
            }
            Engine::Postgres => {
                // A pool would try again and again, and then report only that time ran out.
                self.probe(url).await?;
                let options = AnyPoolOptions::new()
                    .max_connections(POSTGRES_CONNECTIONS)
                    .acquire_timeout(POSTGRES_PATIENCE)
                    .after_release(|connection, _| Box::pin(check_answers(connection)));
                Ok((options.connect_lazy(url)?, None))
            }
        }
    }

    pub async fn begin(
        self,
        pool: &AnyPool,
        subject: Subject,
        is_shared: bool,
    ) -> Result<Transaction<'_>> {
        let mut inner = pool.begin().await?;
        let number = match self {
            // Its one connection keeps every transaction apart.
            Engine::Sqlite => None,
            Engine::Postgres => {
                // Under a stricter default, what follows would not see the lock's last holder.
                let fresh_reads = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";
                // A node that is cut off while it has the lock must not hold up the others.
                let fresh_and_brief = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                                       SET LOCAL idle_in_transaction_session_timeout = '10s'";
                let terms = if is_shared {
                    fresh_and_brief
                } else {
                    fresh_reads
                };
                inner.execute(terms).await?;
                let lock = "SELECT pg_current_xact_id()::text FROM pg_advisory_xact_lock($1)";
                let lock = sqlx::query_scalar(lock).bind(FIRST_LOCK + subject as i64);
                Some(lock.fetch_one(&mut *inner).await?)
            }
        };
        Ok(Transaction {
            pool,
            inner,
            number,
            raised: None,
        })
    }
}

/// The pool would wait without end for the answer to an abandoned query, with one connection less.
async fn check_answers(connection: &mut AnyConnection) -> sqlx::Result<bool> {
    let pinged = tokio::time::timeout(LONGEST_ABANDONED, connection.ping()).await;
    pinged.map_err(timed_out).flatten().map(|()| true)
}

fn timed_out(_: Elapsed) -> sqlx::Error {
    sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())
}

impl Transaction<'_> {
    /// An error means that nothing changed. Callers delete files on the strength of that, so if
    /// the server's answer is lost, this waits until the server can say what happened.
    pub async fn commit(self) -> Result<()> {
        if let Err(error) = self.inner.commit().await {
            match self.number {
                Some(number) if was_committed(self.pool, &number).await => {}
                _ => return Err(error.into()),
            }
        }
        if let Some((generation, raised)) = self.raised {
            generation.note(raised);
        }
        Ok(())
    }
}

async fn was_committed(pool: &AnyPool, number: &str) -> bool {
    /// For a number that a server which crashed had not yet written down.
    const NEVER_BEGUN: &str = "22023";
    loop {
        let inquiry = sqlx::query_scalar("SELECT pg_xact_status($1::xid8)").bind(number);
        let status: sqlx::Result<Option<String>> = inquiry.fetch_one(pool).await;
        match status {
            Ok(Some(status)) if status == "in progress" => {}
            Ok(status) => return status.is_some_and(|status| status == "committed"),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(NEVER_BEGUN) => {
                return false;
            }
            // Also once the pool is closed: the process is ending, and the next start sorts it out.
            Err(_) => {}
        }
        tokio::time::sleep(BETWEEN_INQUIRIES).await;
    }
}

impl Deref for Transaction<'_> {
    type Target = AnyConnection;

    fn deref(&self) -> &AnyConnection {
        &self.inner
    }
}

impl DerefMut for Transaction<'_> {
    fn deref_mut(&mut self) -> &mut AnyConnection {
        &mut self.inner
    }
}

/// A caller's text as something to look for. PostgreSQL refuses a NUL, which nothing stored has.
pub(crate) fn sought(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
