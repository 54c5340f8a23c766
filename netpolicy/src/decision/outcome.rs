//! What a decision returns.

use std::net::IpAddr;
use std::sync::Arc;

use super::HeaderRule;
use crate::host::Host;
use crate::language::{Credential, Login};
use crate::operation::Operation;
use crate::target::Target;

/// The rule that is reported when none matches.
pub(crate) const DEFAULT_RULE: &str = "default";

/// Permission for the traffic to pass. Only the decision makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permit {
    pub(super) rule: Option<Arc<str>>,
    pub(super) observed: bool,
    pub(super) http_rules: bool,
    /// The rule under which the requests of this connection will wait for a person.
    pub(crate) asks_later: Option<Arc<str>>,
    pub(super) host_has_credential: bool,
    pub(super) credential: Option<Arc<Credential>>,
    pub(super) aws_actions: Vec<String>,
    pub(super) headers: Option<Arc<HeaderRule>>,
    pub(super) upload_limits: Vec<UploadLimit>,
}

/// How closely a rule looks. A grant answers only a question that looks no closer than it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Host,
    /// At the method or the path.
    Request,
    /// At the refs or calls in the body.
    Operation,
}

/// A person's yes to one connection or request, which the caller holds for as long as that lasts.
#[derive(Clone, Debug)]
pub struct Approval {
    pub(super) label: Arc<str>,
    host: Option<Host>,
    operation: Option<Operation>,
}

impl Approval {
    /// What the rule of its record starts with.
    pub(crate) const LABEL: &str = "approval: ";
    pub fn new(request_id: &str, target: &Target) -> Approval {
        Approval {
            label: format!("{}{request_id}", Approval::LABEL).into(),
            host: target.host(),
            operation: target.operation().cloned(),
        }
    }

    /// A request's also holds for the connection that carries it.
    pub(super) fn is_for(&self, target: &Target) -> bool {
        self.host == target.host()
            && (matches!(target, Target::Connection { .. })
                || self.operation.as_ref() == target.operation())
    }
}

/// A `max_upload` that the traffic counts against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UploadLimit {
    /// The scope of its rule, which stays the same across reloads, renames and a changed limit.
    pub key: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("no rule allows it, and the default is deny")]
    Default,
    #[error("the rule `{rule}` denies it")]
    Rule { rule: Arc<str> },
    #[error("only certain requests are allowed on this host and port, such as `{rule}`")]
    Narrowed { rule: Arc<str> },
    #[error("the rule `{rule}` {objection}")]
    Operation { rule: Arc<str>, objection: String },
    #[error("the rule `{rule}` judges what is in the body, and that is not known here")]
    Unread { rule: Arc<str> },
    #[error("{}, so it needs a person's approval", why_it_asks(rule))]
    Ask {
        rule: Arc<str>,
        depth: Depth,
        /// The name of the one that a yes would add.
        credential: Option<String>,
    },
    #[error(
        "the rule `{rule}` needs HTTP requests on this port, and this traffic cannot be read as such"
    )]
    NotHttp { rule: Arc<str> },
    #[error("the rule `{rule}` logs in to PostgreSQL on this port, so nothing else passes there")]
    NotPostgres { rule: Arc<str> },
    #[error(
        "the traffic does not name its host by TLS or HTTP, and the rule `{rule}` names no port"
    )]
    Unnamed { rule: Arc<str> },
    #[error("QUIC would bypass the rules on names; clients fall back to TCP")]
    Quic,
    #[error("{address} is an internal address, and no rule opens it")]
    Internal {
        address: IpAddr,
        /// Whether HTTP rules would deny the target as well.
        is_narrowed: bool,
    },
    #[error("the path {reason}")]
    Malformed { reason: &'static str },
    #[error("the policy `{policy}` is damaged, and denies everything until it is replaced")]
    Damaged { policy: Arc<str> },
    #[error("the gateway's ceiling forbids it: {reason}")]
    Ceiling { rule: Arc<str>, reason: Box<Denial> },
    #[error("the sandbox's own network settings forbid it: {reason}")]
    Narrowing { rule: Arc<str>, reason: Box<Denial> },
}

fn why_it_asks(rule: &str) -> String {
    match rule {
        DEFAULT_RULE => "no rule allows it, and the default is ask".into(),
        rule => format!("the rule `{rule}` asks"),
    }
}

impl Permit {
    pub fn rule(&self) -> &str {
        self.rule.as_deref().unwrap_or(DEFAULT_RULE)
    }

    /// Whether the target passes only because the policy is in `observe` mode.
    pub fn observed(&self) -> bool {
        self.observed
    }

    /// Whether the host has a credential or an HTTP rule on this port, so that each request
    /// needs a decision of its own.
    pub fn needs_inspection(&self) -> bool {
        self.http_rules || self.host_has_credential
    }

    /// Whether methods or paths are judged here, so that method overrides must be refused.
    pub fn restricts_requests(&self) -> bool {
        self.http_rules
    }

    /// Only ever set for a request over TLS, or for a connection that needs a login.
    pub fn credential(&self) -> Option<&Credential> {
        self.credential.as_deref()
    }

    /// If it is set, the connection may be made only by logging in so.
    pub fn login(&self) -> Option<&Login> {
        self.credential()?.login()
    }

    /// Whether a rule names this action, such as `sts:AssumeRole`.
    pub fn names_aws_action(&self, action: &str) -> bool {
        (self.aws_actions.iter()).any(|named| named.eq_ignore_ascii_case(action))
    }

    /// Only ever set for a request over TLS.
    pub fn headers(&self) -> Option<&Arc<HeaderRule>> {
        self.headers.as_ref()
    }

    /// For a request, those of every matching rule. For a connection, those of the rules that
    /// hold for all of its requests.
    pub fn upload_limits(&self) -> &[UploadLimit] {
        &self.upload_limits
    }

    /// One permit for a request that needs both, unless they grant different credentials.
    pub fn joined(mut self, other: Permit) -> Option<Permit> {
        for limit in other.upload_limits {
            let mut own_limits = self.upload_limits.iter_mut();
            match own_limits.find(|own| own.key == limit.key) {
                Some(own) => own.bytes = own.bytes.min(limit.bytes),
                None => self.upload_limits.push(limit),
            }
        }
        (self.credential == other.credential).then_some(self)
    }
}

impl Denial {
    /// The rule's name, or `default`, `internal`, `malformed` or `damaged policy`. A ceiling's
    /// start with `ceiling: `.
    pub fn rule(&self) -> &str {
        match self {
            Denial::Default | Denial::Unnamed { .. } | Denial::Quic => DEFAULT_RULE,
            Denial::Internal { .. } => "internal",
            Denial::Malformed { .. } => "malformed",
            Denial::Damaged { .. } => "damaged policy",
            Denial::Rule { rule }
            | Denial::Narrowed { rule }
            | Denial::Operation { rule, .. }
            | Denial::Unread { rule }
            | Denial::Ask { rule, .. }
            | Denial::NotHttp { rule }
            | Denial::NotPostgres { rule }
            | Denial::Ceiling { rule, .. }
            | Denial::Narrowing { rule, .. } => rule,
        }
    }

    pub fn is_question(&self) -> bool {
        matches!(self, Denial::Ask { .. })
    }

    /// Whether the request gets 400 instead of 403.
    pub fn is_malformed(&self) -> bool {
        matches!(self, Denial::Malformed { .. })
    }

    pub(super) fn by_narrowing(self) -> Denial {
        if self.is_malformed() {
            return self;
        }
        Denial::Narrowing {
            rule: format!("narrowing: {}", self.rule()).into(),
            reason: Box::new(self),
        }
    }

    pub(super) fn by_ceiling(self) -> Denial {
        if self.is_malformed() {
            return self;
        }
        Denial::Ceiling {
            rule: format!("ceiling: {}", self.rule()).into(),
            reason: Box::new(self),
        }
    }
}
