//! Each owner's caps, meters and budget.
//!
//! An account knows what is in use now, and settles the time since the last change before each
//! new one. So a frozen sandbox costs no work however long it is metered.

mod holdings;
mod terms;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use postern_store::Store;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Machine, Result, check_name, lock};
pub(crate) use holdings::{Holding, Seat};
pub use terms::{Amounts, Caps, Limits, Prices, Statement, Usage};

const GIB: f64 = (1_u64 << 30) as f64;
/// How much metering a crash can lose.
const STORE_EVERY: Duration = Duration::from_secs(15);

pub struct Accounts {
    store: Arc<Store>,
    by_owner: Mutex<BTreeMap<String, Arc<Account>>>,
    /// The usage that the database has. Held while writing, to keep the writes in order.
    stored: tokio::sync::Mutex<BTreeMap<String, Usage>>,
}

pub(crate) struct Account {
    owner: String,
    books: Mutex<Books>,
}

struct Books {
    lasting: Lasting,
    current: Amounts<u64>,
    versions: BTreeMap<String, holdings::Stored>,
    /// The part of the stored bytes that no sandbox runs on.
    resting_bytes: u64,
    settled: Instant,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Lasting {
    limits: Limits,
    usage: Usage,
}

impl Accounts {
    pub(crate) async fn load(store: Arc<Store>) -> Result<Accounts> {
        let mut by_owner = BTreeMap::new();
        for (owner, details) in store.accounts().await? {
            let lasting = serde_json::from_str(&details).context("a stored account is damaged")?;
            by_owner.insert(owner.clone(), Account::new(owner, lasting));
        }
        Ok(Accounts {
            store,
            by_owner: Mutex::new(by_owner),
            stored: Default::default(),
        })
    }

    pub(crate) fn of(&self, owner: &str) -> Arc<Account> {
        let mut by_owner = lock(&self.by_owner);
        let account = by_owner.entry(owner.to_owned());
        account
            .or_insert_with(|| Account::new(owner.into(), Lasting::default()))
            .clone()
    }

    pub fn owners(&self) -> Vec<String> {
        lock(&self.by_owner).keys().cloned().collect()
    }

    /// `current.templates` is left to the caller.
    pub fn statement(&self, owner: &str) -> Statement {
        let known = lock(&self.by_owner).get(owner).cloned();
        let account = known.unwrap_or_else(|| Account::new(owner.into(), Lasting::default()));
        let books = account.books();
        let Limits {
            caps,
            budget,
            prices,
        } = books.lasting.limits;
        Statement {
            owner: owner.into(),
            caps,
            current: books.current,
            usage: books.lasting.usage,
            budget,
            prices,
        }
    }

    /// Edits the limits as they are at this moment. A lower cap ends nothing that runs.
    pub async fn change_limits(
        &self,
        owner: &str,
        edit: impl FnOnce(&Limits) -> Result<Limits>,
    ) -> Result<()> {
        check_name("owner", owner)?;
        let _in_order = self.stored.lock().await;
        let account = self.of(owner);
        let (before, after) = {
            let mut books = account.books();
            let limits = edit(&books.lasting.limits)?;
            limits.validate()?;
            (
                std::mem::replace(&mut books.lasting.limits, limits),
                books.lasting.clone(),
            )
        };
        let written = self.write(&[(owner.to_owned(), after)]).await;
        written.inspect_err(|_| account.books().lasting.limits = before)
    }

    /// Refuses what would store more for an owner who is at the cap, or has no budget left.
    pub fn admit_storage(&self, owner: &str) -> Result<()> {
        let account = self.of(owner);
        let books = account.books();
        account.check_budget(&books)?;
        account.check_cap(
            "stored bytes",
            books.lasting.limits.caps.stored_bytes,
            books.current.stored_bytes,
            1,
        )
    }

    /// Whether the owner could start this now.
    pub fn admit_vm(&self, owner: &str, machine: Option<Machine>) -> Result<()> {
        machine.map_or(Ok(()), |machine| self.of(owner).seat_new(machine).map(drop))
    }

    /// Whether a VM that runs could start again once it has ended.
    pub(crate) fn admit_restart(&self, owner: &str) -> Result<()> {
        let account = self.of(owner);
        account.check_room(&account.books(), None)
    }

    /// For one more than the `existing`.
    pub fn admit_template(&self, owner: &str, existing: usize) -> Result<()> {
        let account = self.of(owner);
        let cap = account.books().lasting.limits.caps.templates;
        account.check_cap("templates", cap, existing as u64, 1)
    }

    pub(crate) async fn store_usage(&self) -> Result<()> {
        let mut stored = self.stored.lock().await;
        let accounts = Vec::from_iter(lock(&self.by_owner).values().cloned());
        let mut changed = Vec::from_iter(
            accounts
                .iter()
                .map(|account| (account.owner.clone(), account.books().lasting.clone())),
        );
        changed.retain(|(owner, now)| stored.get(owner).copied().unwrap_or_default() != now.usage);
        if !changed.is_empty() {
            self.write(&changed).await?;
            stored.extend(changed.into_iter().map(|(owner, now)| (owner, now.usage)));
        }
        Ok(())
    }

    pub(crate) async fn keep_storing_usage(&self) {
        loop {
            tokio::time::sleep(STORE_EVERY).await;
            if let Err(error) = self.store_usage().await {
                tracing::warn!("cannot store the owners' usage: {error}");
            }
        }
    }

    async fn write(&self, accounts: &[(String, Lasting)]) -> Result<()> {
        let encode = |(owner, lasting): &(String, Lasting)| {
            Ok((
                owner.clone(),
                serde_json::to_string(lasting).context("cannot encode an account")?,
            ))
        };
        let rows = accounts.iter().map(encode).collect::<Result<Vec<_>>>()?;
        Ok(self.store.put_accounts(&rows).await?)
    }
}

impl Account {
    fn new(owner: String, lasting: Lasting) -> Arc<Account> {
        let books = Books {
            lasting,
            current: Amounts::default(),
            versions: BTreeMap::new(),
            resting_bytes: 0,
            settled: Instant::now(),
        };
        Arc::new(Account {
            owner,
            books: Mutex::new(books),
        })
    }

    /// Settled up to this moment.
    fn books(&self) -> MutexGuard<'_, Books> {
        let mut books = lock(&self.books);
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut books.settled, now)).as_secs_f64();
        let meanwhile = Usage {
            cpu_seconds: 0.0,
            memory_gib_seconds: books.current.memory_mib as f64 / 1024.0 * seconds,
            stored_gib_hours: books.resting_bytes as f64 / GIB * seconds / 3600.0,
        };
        books.charge(meanwhile);
        books
    }

    fn check_budget(&self, books: &Books) -> Result<()> {
        match books.lasting.limits.budget {
            Some(..=0.0) => Err(Error::OverLimit {
                code: "budget_exhausted",
                message: format!(
                    "the budget of {0} is used up, so nothing of theirs can run; an admin can add to it with `postern limit {0} --budget N`",
                    self.owner
                ),
            }),
            _ => Ok(()),
        }
    }

    fn check_cap(&self, what: &str, cap: Option<u64>, used: u64, more: u64) -> Result<()> {
        match cap {
            Some(cap) if used.saturating_add(more) > cap => Err(Error::OverLimit {
                code: "cap_reached",
                message: format!(
                    "{0} is limited to {cap} {what} and has {used}; free some, or ask an admin to raise it with `postern limit {0}`",
                    self.owner
                ),
            }),
            _ => Ok(()),
        }
    }
}

impl Books {
    fn charge(&mut self, usage: Usage) {
        let Lasting {
            limits,
            usage: total,
        } = &mut self.lasting;
        total.add(usage);
        limits.budget = limits
            .budget
            .map(|left| (left - usage.cost(limits.prices)).max(0.0));
    }
}
