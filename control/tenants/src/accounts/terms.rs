//! What an owner may use, and what has been used. Stored as JSON under the database's schema version.

use postern_common::{Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_AMOUNT: f64 = 1e15;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub caps: Caps,
    /// Credits left. At zero, sandboxes are frozen and stay so. Null is no budget.
    pub budget: Option<f64>,
    pub prices: Prices,
}

/// Null is no cap.
pub type Caps = Amounts<Option<u64>>;

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(inline)]
pub struct Amounts<T: Default> {
    /// In any state.
    pub sandboxes: T,
    /// VMs, those of builds too.
    pub running: T,
    /// Of the running VMs together.
    pub cpu_count: T,
    /// Of the running VMs together.
    #[serde(rename = "memoryMB")]
    pub memory_mib: T,
    /// Of the sandboxes' live disks and versions, and the snapshots that they build on.
    pub stored_bytes: T,
    pub templates: T,
}

/// In credits.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Prices {
    pub cpu_second: f64,
    pub memory_gib_second: f64,
    pub stored_gib_hour: f64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// What the workers took of the host's CPUs.
    pub cpu_seconds: f64,
    /// The size of the VMs while they ran, and what they used of their bursts.
    pub memory_gib_seconds: f64,
    /// The size of the sandboxes' versions, while those did not run.
    pub stored_gib_hours: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Statement {
    pub owner: String,
    pub caps: Caps,
    pub current: Amounts<u64>,
    pub usage: Usage,
    pub budget: Option<f64>,
    pub prices: Prices,
}

impl Default for Prices {
    fn default() -> Prices {
        Prices {
            cpu_second: 1.0,
            memory_gib_second: 0.25,
            stored_gib_hour: 1.0,
        }
    }
}

impl Amounts<u64> {
    pub(super) fn combined(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Amounts {
            sandboxes: by(self.sandboxes, other.sandboxes),
            running: by(self.running, other.running),
            cpu_count: by(self.cpu_count, other.cpu_count),
            memory_mib: by(self.memory_mib, other.memory_mib),
            stored_bytes: by(self.stored_bytes, other.stored_bytes),
            templates: by(self.templates, other.templates),
        }
    }
}

impl Limits {
    pub(super) fn validate(&self) -> Result<()> {
        let prices = self.prices;
        let amounts = [
            prices.cpu_second,
            prices.memory_gib_second,
            prices.stored_gib_hour,
        ];
        let is_valid = |amount: &f64| (0.0..=MAX_AMOUNT).contains(amount);
        if amounts.iter().chain(&self.budget).all(is_valid) {
            return Ok(());
        }
        Err(Error::Invalid(
            "a budget or price is a number from 0 to 10^15".into(),
        ))
    }
}

impl Usage {
    pub(super) fn add(&mut self, more: Usage) {
        self.cpu_seconds += more.cpu_seconds;
        self.memory_gib_seconds += more.memory_gib_seconds;
        self.stored_gib_hours += more.stored_gib_hours;
    }

    pub(super) fn subtract(&mut self, part: Usage) {
        self.cpu_seconds -= part.cpu_seconds;
        self.memory_gib_seconds -= part.memory_gib_seconds;
        self.stored_gib_hours -= part.stored_gib_hours;
    }

    pub(super) fn cost(self, prices: Prices) -> f64 {
        self.cpu_seconds * prices.cpu_second
            + self.memory_gib_seconds * prices.memory_gib_second
            + self.stored_gib_hours * prices.stored_gib_hour
    }
}
