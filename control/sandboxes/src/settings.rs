//! What a sandbox was created with. Stored as JSON under the database's schema version.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use postern_common::names::{DEFAULT_OWNER, TemplateRef, check_name};
use postern_common::{Clock, Error, Ingress, Result, Token};
use postern_netpolicy::Rules;
use postern_protocol::volumes::VolumeMount;
use postern_tenants::{Approvals, MAX_ENTRIES, Narrowing, Policies, PolicyChoice, check_entries};
use postern_vmm_worker::Machine;
use serde::{Deserialize, Serialize};

use crate::waiting::Waiting;

/// So that the request which resumes a sandbox is not cut off by the next pause.
const MIN_TIMEOUT_AFTER_RESUME: Duration = Duration::from_secs(300);

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub owner: String,
    /// The id of the API key that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// `None` for a guarded host command, which has no VM.
    pub vm: Option<VmSettings>,
    pub public: bool,
    pub ingress: Ingress,
    pub narrowing: Narrowing,
    /// No copy inherits them.
    #[serde(skip_serializing_if = "Approvals::is_empty")]
    pub approvals: Arc<Approvals>,
    pub lifecycle: Lifecycle,
    /// The API keys that hold derived tokens, by id, with when each expires.
    #[serde(rename = "borrowers")]
    pub token_holders: BTreeMap<String, Option<DateTime<Utc>>>,
    pub idle: Option<Duration>,
    pub deadline: Option<Deadline>,
    /// While it runs. `None` is the gateway's default, and `Duration::MAX` never.
    pub snapshot_every: Option<Duration>,
    pub labels: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// Its owner's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// The private networks that it is a member of, which are its owner's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub networks: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VmSettings {
    pub template: TemplateRef,
    /// What the guest sees.
    pub machine: Machine,
    /// For a sandbox that bursts, the smaller size that it is admitted at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Machine>,
    pub disk_mib: u32,
    pub defaults: Defaults,
}

/// What a template says about its guest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Run after every boot.
    pub start: Option<Vec<String>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Deadline {
    pub at: DateTime<Utc>,
    pub action: OnTimeout,
}

/// E2B's pause: a freeze that stops the deadline, and that traffic does not end unless asked to.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifecycle {
    /// Makes a pause of the freeze at the deadline.
    pub auto_pause: Option<Pausing>,
    pub auto_resume: bool,
    /// Whether a later deadline freezes too, as the last one did or would have.
    pub freezes: bool,
    /// How far off the deadline is after a pause, unless whoever resumes says.
    pub timeout: Duration,
    /// It is killed once it has been paused for this long.
    pub retention: Option<Duration>,
    pub paused_at: Option<DateTime<Utc>>,
    pub waiting: Option<Waiting>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pausing {
    Full,
    Filesystem,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Freeze,
    Kill,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            owner: DEFAULT_OWNER.into(),
            key: None,
            approvals: Arc::default(),
            vm: None,
            public: false,
            ingress: Ingress::default(),
            narrowing: Narrowing::default(),
            lifecycle: Lifecycle::default(),
            token_holders: BTreeMap::new(),
            idle: None,
            deadline: None,
            snapshot_every: None,
            labels: BTreeMap::new(),
            env: BTreeMap::new(),
            volumes: Vec::new(),
            networks: BTreeSet::new(),
        }
    }
}

impl VmSettings {
    /// What counts against caps, and what it keeps when the host is short.
    pub fn admitted(&self) -> Machine {
        self.base.unwrap_or(self.machine)
    }
}

impl Lifecycle {
    /// When a paused sandbox is deleted.
    pub fn expiry(&self) -> Option<DateTime<Utc>> {
        Some(self.paused_at? + self.retention?)
    }

    pub(crate) fn refuses_traffic(&self) -> bool {
        self.paused_at.is_some() && !self.auto_resume
    }
}

impl Settings {
    /// All that a sandbox with this policy is under, but for the ceiling.
    pub async fn rules(&self, policies: &Policies, policy: &PolicyChoice) -> Result<Rules> {
        let rules = policies.rules_of(&self.owner, policy, &self.narrowing);
        Ok(self.approvals.added_to(rules.await?))
    }

    /// Sets the deadline this far off, keeping its action. `None` lifts it.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        let is_freeze = |deadline: Deadline| deadline.action == OnTimeout::Freeze;
        self.lifecycle.freezes = self.deadline.map_or(
            self.lifecycle.freezes || self.lifecycle.auto_pause.is_some(),
            is_freeze,
        );
        let action = if self.lifecycle.freezes {
            OnTimeout::Freeze
        } else {
            OnTimeout::Kill
        };
        self.deadline = timeout.map(|timeout| Deadline {
            at: Utc::now() + timeout,
            action,
        });
        self.lifecycle.timeout = timeout.unwrap_or_default();
        if let Some(waiting) = &mut self.lifecycle.waiting {
            waiting.since = Utc::now();
        }
    }

    /// Ends a wait, and puts the deadline off by as long. Ends a pause, and starts the deadline anew.
    pub fn resume(&mut self) {
        let lifecycle = &mut self.lifecycle;
        let (waiting, paused_at) = (lifecycle.waiting.take(), lifecycle.paused_at.take());
        let Some(deadline) = &mut self.deadline else {
            return;
        };
        if paused_at.is_some() {
            lifecycle.timeout = lifecycle.timeout.max(MIN_TIMEOUT_AFTER_RESUME);
            deadline.at = Utc::now() + lifecycle.timeout;
        } else if let Some(waiting) = waiting {
            deadline.at += (Utc::now() - waiting.since).max(TimeDelta::zero());
        }
    }

    /// `token`, which now also accepts those derived from it for the holders.
    pub(crate) fn with_derived(&self, token: &Token) -> Token {
        let token_holders = self.token_holders.iter();
        token.derived_for(token_holders.map(|(key, end)| (key.as_str(), end.map(Into::into))))
    }

    /// The deadline or, while it is paused, the end of its retention.
    pub fn due(&self) -> Option<Deadline> {
        match self.lifecycle.paused_at {
            Some(_) => self.lifecycle.expiry().map(|at| Deadline {
                at,
                action: OnTimeout::Kill,
            }),
            None => self.deadline.filter(|_| self.lifecycle.waiting.is_none()),
        }
    }

    /// The time until [`Settings::due`], of which a jump of the wall clock takes nothing.
    pub(crate) fn due_in(&self, clock: &Clock) -> Option<(Duration, OnTimeout)> {
        let due = self.due()?;
        let length = match self.lifecycle.paused_at {
            Some(_) => self.lifecycle.retention?,
            None => self.lifecycle.timeout,
        };
        let whole = TimeDelta::from_std(length).ok()?;
        let by_clock = length.saturating_sub(clock.age(due.at.checked_sub_signed(whole)?));
        let by_wall = (due.at - Utc::now()).to_std().unwrap_or_default();
        Some((by_wall.max(by_clock), due.action))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_name("owner", &self.owner)?;
        self.narrowing.lists_as_policy()?;
        if self.token_holders.len() > MAX_ENTRIES {
            return Err(Error::Conflict(format!(
                "{MAX_ENTRIES} keys hold tokens of this sandbox already; delete some of them"
            )));
        }
        if let Some(vm) = &self.vm {
            let checked = vm.machine.validate();
            checked.map_err(|error| Error::Invalid(error.to_string()))?;
        }
        let is_too_short = |period: Duration| period < Duration::from_secs(1);
        if self.idle.is_some_and(is_too_short) {
            return Err(Error::Invalid(
                "the idle time must be at least 1 second, or \"never\"".into(),
            ));
        }
        if self.snapshot_every.is_some_and(is_too_short) {
            return Err(Error::Invalid(
                "snapshots must be at least 1 second apart".into(),
            ));
        }
        check_entries("label", &self.labels)?;
        check_entries("environment variable", &self.env)
    }
}
