//! Each owner's caps, meters and budget.
//!
//! An account knows what is in use now, and settles the time since the last change before each
//! new one. So a frozen sandbox costs no work however long it is metered.

mod quotas;
mod terms;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use postern_store::{Keys, Store};
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Machine, Result, check_name};
pub(crate) use quotas::{RemoteQuota, SandboxQuota, Size, VmQuota};
pub use terms::{Amounts, Caps, Limits, Prices, Statement, Usage};

const ROW: &str = "account";
const GIB: f64 = (1_u64 << 30) as f64;
/// How much metering a crash can lose.
const STORE_EVERY: Duration = Duration::from_secs(15);

pub struct Accounts {
    store: Arc<Store>,
    by_owner: Mutex<BTreeMap<String, Arc<Account>>>,
    /// Keeps the database and the books in the same order of changes.
    writing: tokio::sync::Mutex<()>,
}

pub(crate) struct Account {
    owner: String,
    books: Mutex<Books>,
}

struct Books {
    /// As the database last had it, and `unstored`.
    lasting: Lasting,
    /// Usage is stored by adding to it, since other nodes add theirs.
    unstored: Usage,
    /// On this node, which meters only that.
    current: Amounts<u64>,
    elsewhere: Amounts<u64>,
    versions: BTreeMap<String, quotas::Stored>,
    /// The sizes of the layers of its templates, by version.
    template_layers: HashMap<String, u64>,
    /// The sum of those that are not among `versions`.
    template_bytes: u64,
    /// The part of the stored bytes that no sandbox runs on.
    resting_bytes: u64,
    /// The part that is disks, on all nodes. Only that stops a writer or a wake, so that a
    /// sandbox is never locked in by the memory that its own freeze saved.
    disk_bytes: u64,
    /// Its row cannot be read, so its limits are unknown and nothing may run.
    is_damaged: bool,
    settled: Instant,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Lasting {
    limits: Limits,
    usage: Usage,
}

impl Accounts {
    pub(crate) async fn load(store: Arc<Store>) -> Result<Accounts> {
        let accounts = Accounts {
            store,
            by_owner: Mutex::default(),
            writing: Default::default(),
        };
        accounts.refresh(&Keys::All).await.map(|()| accounts)
    }

    /// Reads these rows anew.
    pub(crate) async fn refresh(&self, owners: &Keys) -> Result<()> {
        if owners.is_empty() {
            return Ok(());
        }
        let _in_order = self.writing.lock().await;
        for (owner, details) in self.store.accounts_of(owners).await? {
            self.take_row(&self.of(&owner), Lasting::decode(&details));
        }
        Ok(())
    }

    fn take_row(&self, account: &Account, row: Result<Lasting>) {
        let mut books = account.books();
        books.is_damaged = row.is_err();
        match row {
            Ok(lasting) => {
                self.store.clear_damage(ROW, &account.owner);
                books.rebase(lasting);
            }
            Err(error) => self.store.report_damage(ROW, &account.owner, error),
        }
    }

    /// The size of all VMs that run on this node.
    pub(crate) fn running_mib(&self) -> u64 {
        let by_owner = self.by_owner.lock();
        by_owner
            .values()
            .map(|it| it.books().current.memory_mib)
            .sum()
    }

    pub(crate) fn of(&self, owner: &str) -> Arc<Account> {
        let mut by_owner = self.by_owner.lock();
        let account = by_owner.entry(owner.to_owned());
        account
            .or_insert_with(|| Account::new(owner.into(), Lasting::default()))
            .clone()
    }

    pub fn owners(&self) -> Vec<String> {
        self.by_owner.lock().keys().cloned().collect()
    }

    /// `current.templates` is left to the caller.
    pub fn statement(&self, owner: &str) -> Statement {
        let known = self.by_owner.lock().get(owner).cloned();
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
            current: books.used(),
            usage: books.lasting.usage,
            budget,
            prices,
        }
    }

    /// Edits the limits as they are at this moment.
    pub async fn change_limits(
        &self,
        owner: &str,
        edit: impl FnOnce(&Limits) -> Result<Limits>,
    ) -> Result<()> {
        check_name("owner", owner)?;
        let mut edit = Some(edit);
        let change = |present: Result<Lasting>| {
            // This is how a damaged row is replaced.
            let mut lasting = present.unwrap_or_default();
            if let Some(edit) = edit.take() {
                lasting.limits = edit(&lasting.limits)?;
            }
            lasting.limits.validate().map(|()| Ok(lasting))
        };
        self.write(&[self.of(owner)], change).await
    }

    /// Refuses what would store more for an owner who is at the cap, or has no budget left.
    pub fn admit_storage(&self, owner: &str) -> Result<()> {
        let account = self.of(owner);
        let books = account.books();
        account.check_budget(&books)?;
        account.check_cap(
            "stored bytes",
            books.lasting.limits.caps.stored_bytes,
            books.used().stored_bytes,
            1,
        )
    }

    /// Charges each owner for these layers, in place of those that its templates had before.
    pub fn set_template_layers(&self, mut by_owner: HashMap<String, HashMap<String, u64>>) {
        let mut owners = BTreeSet::from_iter(self.owners());
        owners.extend(by_owner.keys().cloned());
        for owner in owners {
            let layers = by_owner.remove(&owner).unwrap_or_default();
            let account = self.of(&owner);
            let mut books = account.books();
            let unheld = layers
                .iter()
                .filter(|(id, _)| !books.versions.contains_key(*id));
            books.template_bytes = unheld.map(|(_, bytes)| bytes).sum();
            books.template_layers = layers;
        }
    }

    /// Whether the owner could start this now.
    pub fn admit_vm(&self, owner: &str, machine: Option<Machine>) -> Result<()> {
        machine.map_or(Ok(()), |machine| {
            self.of(owner).new_vm_quota(machine).map(drop)
        })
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
        let mut accounts = Vec::from_iter(self.by_owner.lock().values().cloned());
        accounts.retain(|account| account.books().unstored != Usage::default());
        match accounts.is_empty() {
            true => Ok(()),
            false => self.write(&accounts, Ok).await,
        }
    }

    pub(crate) async fn keep_storing_usage(&self) {
        loop {
            tokio::time::sleep(STORE_EVERY).await;
            if let Err(error) = self.store_usage().await {
                tracing::warn!("cannot store the owners' usage: {error}");
            }
        }
    }

    /// Adds their usage to what the database has, and edits the result. A row that is still
    /// damaged after `edit` stays as it is.
    async fn write(
        &self,
        accounts: &[Arc<Account>],
        mut edit: impl FnMut(Result<Lasting>) -> Result<Result<Lasting>>,
    ) -> Result<()> {
        let _in_order = self.writing.lock().await;
        let owners = Vec::from_iter(accounts.iter().map(|account| account.owner.as_str()));
        let mut outcomes = Vec::new();
        let add = |index: usize, present: Option<String>| {
            let usage = accounts[index].books().unstored;
            let row = present
                .as_deref()
                .map_or(Ok(Lasting::default()), Lasting::decode);
            let row = edit(row.map(|mut lasting| {
                lasting.charge(usage);
                lasting
            }))?;
            let text = match &row {
                Ok(lasting) => serde_json::to_string(lasting).context("cannot encode an account"),
                Err(_) => Ok(present.unwrap_or_default()),
            };
            outcomes.push((usage, row));
            text
        };
        self.store.edit_accounts(&owners, add).await?;
        for (account, (stored, row)) in accounts.iter().zip(outcomes) {
            account.books().unstored.subtract(stored);
            self.take_row(account, row);
        }
        Ok(())
    }
}

impl Account {
    fn new(owner: String, lasting: Lasting) -> Arc<Account> {
        let books = Books {
            lasting,
            unstored: Usage::default(),
            current: Amounts::default(),
            elsewhere: Amounts::default(),
            versions: BTreeMap::new(),
            template_layers: HashMap::new(),
            template_bytes: 0,
            resting_bytes: 0,
            disk_bytes: 0,
            is_damaged: false,
            settled: Instant::now(),
        };
        Arc::new(Account {
            owner,
            books: Mutex::new(books),
        })
    }

    /// Settled up to this moment.
    fn books(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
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
            _ if books.is_damaged => Err(Error::OverLimit {
                code: "budget_exhausted",
                message: format!(
                    "the stored limits of {0} are damaged, so nothing of theirs can run; an admin can set them anew with `postern limit {0}`",
                    self.owner
                ),
            }),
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
        self.unstored.add(usage);
        self.lasting.charge(usage);
    }

    fn rebase(&mut self, stored: Lasting) {
        self.lasting = stored;
        self.lasting.charge(self.unstored);
    }

    /// On all nodes.
    fn used(&self) -> Amounts<u64> {
        let mut used = self.current.combined(self.elsewhere, u64::saturating_add);
        used.stored_bytes += self.template_bytes;
        used
    }
}

impl Lasting {
    fn decode(details: &str) -> Result<Lasting> {
        serde_json::from_str(details).context("its limits and usage cannot be read")
    }

    fn charge(&mut self, usage: Usage) {
        let limits = &mut self.limits;
        self.usage.add(usage);
        limits.budget = limits
            .budget
            .map(|left| (left - usage.cost(limits.prices)).max(0.0));
    }
}
