//! The little in which SQLite and PostgreSQL differ: their URLs, and keeping writers apart.

use std::ops::{Deref, DerefMut};

use sqlx::{Any, AnyConnection, AnyPool, Executor};

use crate::generation::Generation;
use crate::postgres::{self, Receipt};
use crate::{Result, Store, StoreError};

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
    Secrets,
    Locks,
    Policies,
}

pub(crate) struct Transaction<'pool> {
    pool: &'pool AnyPool,
    inner: sqlx::Transaction<'static, Any>,
    /// `None` on SQLite, whose answers are never lost.
    receipt: Option<Receipt<'pool>>,
    /// The home's counter, and what this transaction makes of it.
    raised: Option<(&'pool Generation, i64)>,
}

impl Engine {
    pub fn of(url: &str) -> Result<Engine> {
        postgres::install_drivers();
        match url.split_once(':') {
            Some(("sqlite", _)) => Ok(Engine::Sqlite),
            Some(("postgres" | "postgresql", _)) => Ok(Engine::Postgres),
            _ => Err(StoreError::UnsupportedUrl),
        }
    }
}

impl Store {
    pub(crate) async fn begin(&self, subject: Subject) -> Result<Transaction<'_>> {
        let node = self.member.get().map(|member| member.id.as_str());
        let mut inner = self.pool.begin().await?;
        let receipt = match self.engine {
            // Its one connection keeps every transaction apart.
            Engine::Sqlite => None,
            Engine::Postgres => {
                // Under a stricter default, what follows would not see the lock's last holder.
                let fresh_reads = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";
                // A node that is cut off while it has the lock must not hold up the others.
                let fresh_and_brief = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                                       SET LOCAL idle_in_transaction_session_timeout = '10s'";
                let terms = node.map_or(fresh_reads, |_| fresh_and_brief);
                inner.execute(terms).await?;
                let lock = FIRST_LOCK + subject as i64;
                let node = node.unwrap_or("-");
                Some(match subject {
                    // The receipts' table may not be there yet.
                    Subject::Schema => Receipt::bare(&mut inner, lock).await?,
                    _ => Receipt::write(&mut inner, lock, &self.receipts, node).await?,
                })
            }
        };
        let mut transaction = Transaction {
            pool: &self.pool,
            inner,
            receipt,
            raised: None,
        };
        if let (Subject::Versions, Some(generation)) = (subject, self.generation.get()) {
            transaction.raised = Some((generation, generation.raise(&mut transaction).await?));
        }
        Ok(transaction)
    }
}

impl Transaction<'_> {
    /// An error means that nothing changed. Callers delete files on the strength of that, so if
    /// the server's answer is lost, this waits until the server can say what happened.
    pub async fn commit(self) -> Result<()> {
        if let Err(error) = self.inner.commit().await {
            match &self.receipt {
                Some(receipt) if receipt.was_committed(self.pool).await => {}
                _ => return Err(error.into()),
            }
        }
        if let Some((generation, raised)) = self.raised {
            generation.note(raised);
        }
        Ok(())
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
