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
use postern_common::names::{VersionId, check_name};
use postern_common::{Context, Error, Result};
use postern_store::{Keys, Store};
use postern_vmm_worker::Machine;
use serde::{Deserialize, Serialize};

pub use quotas::{Charge, SandboxQuota, Size, VmQuota};
pub use terms::{Amounts, Caps, Limits, Prices, Statement, Usage};

const ROW: &str = "account";
const GIB: f64 = (1_u64 << 30) as f64;
/// How much metering a crash can lose.
const STORE_EVERY: Duration = Duration::from_secs(15);

pub struct Accounts {
    store: Arc<Store>,
    by_owner: Mutex<BTreeMap<String, Arc<Account>>>,
    /// Keeps the database and the ledgers in the same order of changes.
    writing: tokio::sync::Mutex<()>,
}

pub struct Account {
    owner: String,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// As the database last had it, and `unstored`.
    record: Record,
    /// Usage is stored by adding to it, since other nodes add theirs.
    unstored: Usage,
    /// On this node, which meters only that.
    current: Amounts<u64>,
    elsewhere: Amounts<u64>,
    versions: BTreeMap<VersionId, quotas::Stored>,
    /// The sizes of the layers of its templates, by version.
    template_layers: HashMap<VersionId, u64>,
    /// The sum of those that are not among `versions`.
    template_bytes: u64,
    /// The part of the stored bytes that no sandbox runs on.
    resting_bytes: u64,
    /// What running VMs use beyond their base sizes.
    burst_mib: u64,
    /// The part that is disks, on all nodes. Only that stops a writer or a wake, so that a
    /// sandbox is never locked in by the memory that its own freeze saved.
    disk_bytes: u64,
    /// Its row cannot be read, so its limits are unknown and nothing may run.
    is_damaged: bool,
    /// When time was last charged for.
    settled: Option<Instant>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    limits: Limits,
    usage: Usage,
}

impl Accounts {
    pub async fn load(store: Arc<Store>) -> Result<Accounts> {
        let accounts = Accounts {
            store,
            by_owner: Mutex::default(),
            writing: Default::default(),
        };
        accounts.refresh(&Keys::All).await.map(|()| accounts)
    }

    /// Reads these rows anew.
    pub async fn refresh(&self, owners: &Keys) -> Result<()> {
        if owners.is_empty() {
            return Ok(());
        }
        let _in_order = self.writing.lock().await;
        for (owner, details) in self.store.accounts_of(owners).await? {
            self.take_row(&self.of(&owner), Record::decode(&details));
        }
        Ok(())
    }

    fn take_row(&self, account: &Account, row: Result<Record>) {
        let mut ledger = account.ledger();
        ledger.is_damaged = row.is_err();
        match row {
            Ok(mut record) => {
                self.store.clear_damage(ROW, &account.owner);
                record.charge(ledger.unstored);
                ledger.record = record;
            }
            Err(error) => self.store.report_damage(ROW, &account.owner, error),
        }
    }

    /// The size of all VMs that run on this node.
    pub fn running_mib(&self) -> u64 {
        let by_owner = self.by_owner.lock();
        let sizes = by_owner.values().map(|it| it.ledger().current.memory_mib);
        sizes.sum()
    }

    pub fn of(&self, owner: &str) -> Arc<Account> {
        let mut by_owner = self.by_owner.lock();
        let account = by_owner.entry(owner.to_owned());
        account.or_insert_with(|| Account::new(owner)).clone()
    }

    pub fn owners(&self) -> Vec<String> {
        self.by_owner.lock().keys().cloned().collect()
    }

    /// `current.templates` is left to the caller.
    pub fn statement(&self, owner: &str) -> Statement {
        let known = self.by_owner.lock().get(owner).cloned();
        let account = known.unwrap_or_else(|| Account::new(owner));
        let ledger = account.ledger();
        let Record { limits, usage } = &ledger.record;
        Statement {
            owner: owner.into(),
            caps: limits.caps,
            current: ledger.used(),
            usage: *usage,
            budget: limits.budget,
            prices: limits.prices,
        }
    }

    /// How many more bytes the owner may store, if it has a cap.
    pub fn room_of(&self, owner: &str) -> Option<u64> {
        let statement = self.statement(owner);
        let cap = statement.caps.stored_bytes?;
        Some(cap.saturating_sub(statement.current.stored_bytes))
    }

    /// Counts among the owner's stored bytes until it is dropped, whatever the cap is.
    pub fn charge(&self, owner: &str, stored_bytes: u64) -> Charge {
        let amounts = Amounts {
            stored_bytes,
            ..Amounts::default()
        };
        self.of(owner).charge(amounts, 0)
    }

    /// Meters bytes that no sandbox holds, for the time that they were stored.
    pub fn meter_stored(&self, owner: &str, bytes: u64, time: Duration) {
        let stored_gib_hours = bytes as f64 / GIB * time.as_secs_f64() / 3600.0;
        self.of(owner).ledger().charge(Usage {
            stored_gib_hours,
            ..Usage::default()
        });
    }

    /// Edits the limits as they are at this moment.
    pub async fn change_limits(
        &self,
        owner: &str,
        edit: impl FnOnce(&Limits) -> Result<Limits>,
    ) -> Result<()> {
        check_name("owner", owner)?;
        let mut edit = Some(edit);
        let change = |present: Result<Record>| {
            // This is how a damaged row is replaced.
            let mut record = present.unwrap_or_default();
            if let Some(edit) = edit.take() {
                record.limits = edit(&record.limits)?;
            }
            record.limits.validate().map(|()| Ok(record))
        };
        self.write(&[self.of(owner)], change).await
    }

    /// Refuses what would store more for an owner who is at the cap, or has no budget left.
    pub fn admit_storage(&self, owner: &str) -> Result<()> {
        let account = self.of(owner);
        let ledger = account.ledger();
        account.check_budget(&ledger)?;
        let cap = ledger.record.limits.caps.stored_bytes;
        account.check_cap("stored bytes", cap, ledger.used().stored_bytes, 1)
    }

    /// Charges each owner for these layers, in place of those that its templates had before.
    pub fn set_template_layers(&self, mut by_owner: HashMap<String, HashMap<VersionId, u64>>) {
        let mut owners = BTreeSet::from_iter(self.owners());
        owners.extend(by_owner.keys().cloned());
        for owner in owners {
            let layers = by_owner.remove(&owner).unwrap_or_default();
            let account = self.of(&owner);
            let mut ledger = account.ledger();
            let unheld = layers
                .iter()
                .filter(|(id, _)| !ledger.versions.contains_key(*id));
            ledger.template_bytes = unheld.map(|(_, bytes)| bytes).sum();
            ledger.template_layers = layers;
        }
    }

    /// Whether the owner could start this now.
    pub fn admit_vm(&self, owner: &str, machine: Option<Machine>) -> Result<()> {
        machine.map_or(Ok(()), |machine| {
            self.of(owner).new_vm_quota(machine).map(drop)
        })
    }

    /// Whether a VM that runs could start again once it has ended.
    pub fn admit_restart(&self, owner: &str) -> Result<()> {
        let account = self.of(owner);
        account.check_room(&account.ledger(), None)
    }

    /// For one more than the `existing`.
    pub fn admit_template(&self, owner: &str, existing: usize) -> Result<()> {
        let account = self.of(owner);
        let cap = account.ledger().record.limits.caps.templates;
        account.check_cap("templates", cap, existing as u64, 1)
    }

    pub async fn store_usage(&self) -> Result<()> {
        let mut accounts = Vec::from_iter(self.by_owner.lock().values().cloned());
        accounts.retain(|account| account.ledger().unstored != Usage::default());
        if accounts.is_empty() {
            return Ok(());
        }
        self.write(&accounts, Ok).await
    }

    pub async fn keep_storing_usage(&self) {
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
        mut edit: impl FnMut(Result<Record>) -> Result<Result<Record>>,
    ) -> Result<()> {
        let _in_order = self.writing.lock().await;
        let owners = Vec::from_iter(accounts.iter().map(|account| account.owner.as_str()));
        let mut outcomes = Vec::new();
        let add = |index: usize, present: Option<String>| {
            let usage = accounts[index].ledger().unstored;
            let stored = present.as_deref().map(Record::decode);
            let mut row = stored.unwrap_or(Ok(Record::default()));
            if let Ok(record) = &mut row {
                record.charge(usage);
            }
            let row = edit(row)?;
            let text = match &row {
                Ok(record) => serde_json::to_string(record).context("cannot encode an account"),
                Err(_) => Ok(present.unwrap_or_default()),
            };
            outcomes.push((usage, row));
            text
        };
        self.store.edit_accounts(&owners, add).await?;
        for (account, (stored, row)) in accounts.iter().zip(outcomes) {
            account.ledger().unstored.subtract(stored);
            self.take_row(account, row);
        }
        Ok(())
    }
}

impl Account {
    fn new(owner: &str) -> Arc<Account> {
        Arc::new(Account {
            owner: owner.into(),
            ledger: Mutex::default(),
        })
    }

    /// Settled up to this moment.
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        let now = Instant::now();
        let seconds = (now - ledger.settled.replace(now).unwrap_or(now)).as_secs_f64();
        let meanwhile = Usage {
            cpu_seconds: 0.0,
            memory_gib_seconds: (ledger.current.memory_mib + ledger.burst_mib) as f64 / 1024.0
                * seconds,
            stored_gib_hours: ledger.resting_bytes as f64 / GIB * seconds / 3600.0,
        };
        ledger.charge(meanwhile);
        ledger
    }

    fn check_budget(&self, ledger: &Ledger) -> Result<()> {
        match ledger.record.limits.budget {
            _ if ledger.is_damaged => Err(Error::BudgetExhausted(format!(
                "the stored limits of {0} are damaged, so nothing of theirs can run; an admin can set them anew with `postern limit {0}`",
                self.owner
            ))),
            Some(..=0.0) => Err(Error::BudgetExhausted(format!(
                "the budget of {0} is used up, so nothing of theirs can run; an admin can add to it with `postern limit {0} --budget N`",
                self.owner
            ))),
            _ => Ok(()),
        }
    }

    fn check_cap(&self, what: &str, cap: Option<u64>, used: u64, more: u64) -> Result<()> {
        match cap {
            Some(cap) if used.saturating_add(more) > cap => Err(Error::CapReached(format!(
                "{0} is limited to {cap} {what} and has {used}; free some, or ask an admin to raise it with `postern limit {0}`",
                self.owner
            ))),
            _ => Ok(()),
        }
    }
}

impl Ledger {
    fn charge(&mut self, usage: Usage) {
        self.unstored.add(usage);
        self.record.charge(usage);
    }

    /// On all nodes.
    fn used(&self) -> Amounts<u64> {
        let mut used = self.current.combined(self.elsewhere, u64::saturating_add);
        used.stored_bytes += self.template_bytes;
        used
    }
}

impl Record {
    fn decode(details: &str) -> Result<Record> {
        serde_json::from_str(details).context("its limits and usage cannot be read")
    }

    fn charge(&mut self, usage: Usage) {
        self.usage.add(usage);
        if let Some(left) = &mut self.limits.budget {
            *left = (*left - usage.cost(self.limits.prices)).max(0.0);
        }
    }
}
