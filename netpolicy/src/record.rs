//! One entry of the decision log.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::decision::{Denial, Permit};
use crate::host::Host;
use crate::target::Target;

/// Never holds a secret or a query string.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub time: DateTime<Utc>,
    pub sandbox: String,
    /// The log adds it. `None` if it was not recorded.
    #[serde(flatten)]
    pub attribution: Option<Arc<Attribution>>,
    pub layer: Layer,
    /// The text form of a [`Target`].
    pub target: String,
    pub verdict: Verdict,
    pub rule: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The name of the credential that was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
    /// The secrets that went out, by their names in the store, with commas between.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The text form of an [`Operation`](crate::Operation), or a database login as `USER@DATABASE`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    /// The `allow` entry that would admit the target, where one can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
    #[serde(default)]
    pub bytes_up: u64,
    #[serde(default)]
    pub bytes_down: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// How long before `time` the connection or request began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// The guest's own W3C trace context.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

/// Whose a sandbox is. The log stores it once, and gives it with each record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribution {
    pub owner: String,
    /// The id of the API key that made the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

/// Where the decision was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Dns,
    Kernel,
    Tcp,
    Udp,
    Tls,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Deny,
    /// Passed only because the policy is in `observe` mode.
    Observe,
    /// Waits for a person. The answer gets a record of its own.
    Ask,
}

impl Record {
    /// Of a refusal that no [`Target`] can express, or one that is filled in later.
    pub fn denial(sandbox: &str, layer: Layer, target: String, rule: &str) -> Record {
        Record {
            time: Utc::now(),
            sandbox: sandbox.to_owned(),
            attribution: None,
            layer,
            target,
            verdict: Verdict::Deny,
            rule: rule.to_owned(),
            address: None,
            credential: None,
            secret: None,
            operation: None,
            suggestion: None,
            bytes_up: 0,
            bytes_down: 0,
            outcome: None,
            status: None,
            duration_ms: None,
            traceparent: None,
        }
    }

    /// The record of a decision taken just now.
    pub fn of(
        sandbox: &str,
        layer: Layer,
        target: &Target,
        decision: &Result<Permit, Denial>,
    ) -> Record {
        let (rule, credential, suggestion) = match decision {
            Ok(permit) => (
                permit.rule(),
                permit.credential().map(|used| used.name.clone()),
                permit.observed().then(|| target.suggested_rule()).flatten(),
            ),
            Err(denial) => (denial.rule(), None, denial.suggestion(target)),
        };
        Record {
            verdict: Verdict::of(decision),
            address: target.destination().map(|destination| destination.ip),
            credential,
            secret: decision
                .as_ref()
                .ok()
                .and_then(Permit::credential)
                .and_then(|it| it.secret().map(str::to_owned)),
            operation: target.operation().map(ToString::to_string),
            suggestion,
            ..Record::denial(sandbox, layer, target.to_string(), rule)
        }
    }

    pub fn login(&self) -> Option<&str> {
        (self.operation.as_deref()).filter(|_| self.layer == Layer::Tcp)
    }

    /// Also of traffic that no rule can name.
    pub fn host(&self) -> Option<Host> {
        let unnamable = || self.target.split_once("://")?.1.parse().ok();
        self.to_target()
            .and_then(|target| target.host())
            .or_else(unnamable)
    }

    /// What was asked for. `None` for traffic that no rule can name, such as ICMP.
    pub fn to_target(&self) -> Option<Target> {
        let mut target: Target = self.target.parse().ok()?;
        if matches!(self.layer, Layer::Tcp | Layer::Udp) {
            target = target.into_opaque();
        }
        Some(match self.address {
            Some(ip) => target.at(ip.into()),
            None => target,
        })
    }
}

impl Attribution {
    /// Labels can be far larger than a record, so outputs that all owners share get only so many.
    const EXPORTED_LABEL_BYTES: usize = 4096;

    pub fn for_export(self: &Arc<Self>) -> Arc<Attribution> {
        if self.label_bytes() <= Attribution::EXPORTED_LABEL_BYTES {
            return self.clone();
        }
        let mut left = Attribution::EXPORTED_LABEL_BYTES;
        let fits = |(key, value): &(&String, &String)| {
            let rest = left.checked_sub(key.len() + value.len());
            rest.inspect(|rest| left = *rest).is_some()
        };
        let labels = self
            .labels
            .iter()
            .filter(fits)
            .map(|(key, value)| (key.clone(), value.clone()));
        Arc::new(Attribution {
            owner: self.owner.clone(),
            key: self.key.clone(),
            name: self.name.clone(),
            labels: labels.collect(),
        })
    }

    pub(crate) fn label_bytes(&self) -> usize {
        self.labels
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum()
    }
}

impl Layer {
    pub fn as_str(self) -> &'static str {
        match self {
            Layer::Dns => "dns",
            Layer::Kernel => "kernel",
            Layer::Tcp => "tcp",
            Layer::Udp => "udp",
            Layer::Tls => "tls",
            Layer::Http => "http",
        }
    }
}

impl Verdict {
    pub fn of(decision: &Result<Permit, Denial>) -> Verdict {
        match decision {
            Ok(permit) if permit.observed() => Verdict::Observe,
            Ok(_) => Verdict::Allow,
            Err(denial) if denial.is_question() => Verdict::Ask,
            Err(_) => Verdict::Deny,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Verdict::Allow => "allow",
            Verdict::Deny => "deny",
            Verdict::Observe => "observe",
            Verdict::Ask => "ask",
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
