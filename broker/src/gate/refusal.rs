//! Why traffic was refused. One type feeds the log and the answer to the guest.

use std::fmt;
use std::sync::Arc;

use http::StatusCode;
use postern_netpolicy::{Denial, Hostname, Login, Permit, Target};

/// The rule named by refusals that no policy can lift.
const GATEWAY_RULE: &str = "gateway";

#[derive(Clone)]
pub(crate) struct Refusal(Arc<Details>);

#[derive(Clone)]
struct Details {
    reason: Reason,
    rule: String,
    target: Option<Target>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Reason {
    #[error("{0}")]
    Policy(Denial),
    #[error("this host has a credential or HTTP rules, so only HTTP and HTTPS can reach it")]
    NeedsInspection,
    #[error(
        "the gateway logs in to PostgreSQL on this port, so only its clients can reach it, by the host's name"
    )]
    NeedsLogin,
    #[error("this rule logs in only as {:?} to the database {:?}", .0.username, .0.database)]
    OtherLogin(Login),
    #[error("this address belongs to {0}, which has a credential or HTTP rules; use that name")]
    Unnamed(Hostname),
    #[error("the gateway's own listeners cannot be reached")]
    OwnListener,
    #[error("QUIC would bypass name rules; use TCP, or allow the address itself")]
    Quic,
    #[error("this would exceed max_upload of {limit} bytes, of which {used} are used")]
    Upload { limit: u64, used: u64 },
    #[error("the sandbox has reached its limit of {0} connections")]
    Connections(u32),
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the request names another host than its TLS connection does")]
    Misdirected,
    #[error("CONNECT is not relayed; connect to the host directly, without proxy settings")]
    Connect,
    #[error("TRACE would echo the credential")]
    Trace,
    #[error("{0}")]
    Secret(String),
    #[error("{0}")]
    Token(String),
    #[error("the request cannot be signed for AWS: {0}")]
    Signing(&'static str),
    #[error("{0} answers with a key; to allow it, add `aws_actions: [\"{0}\"]` to the rule")]
    IssuesKey(String),
    #[error("this call answers with a key or a signature, which a `gcp` credential never fetches")]
    IssuesGoogleKey,
    #[error(
        "the body has a key of its own in the field {0:?}; the credential's `form_field` fills that \
         in, and its `keep` lets it pass"
    )]
    OtherKey(String),
    #[error("the path must start with {0}, the credential's `prefix`")]
    OtherPath(String),
    #[error("the push cannot be judged by its refs: {0}")]
    UnreadablePush(&'static str),
    #[error("the call cannot be judged: {0}")]
    UnreadableCall(String),
    #[error("the refs or calls of this request get different credentials; send them separately")]
    MixedCredentials,
    #[error("a person rejected request {id}{}", reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default())]
    Rejected { id: String, reason: Option<String> },
    #[error(
        "nobody answered request {id} in time; it stays listed, so try again after `postern approve {id}`"
    )]
    Unanswered { id: String, question: Denial },
    #[error("it needs a person's approval, but {0}")]
    CannotAsk(String),
    #[error("the credential that it carried is no longer granted")]
    CredentialWithdrawn,
}

impl Refusal {
    pub fn new(reason: Reason) -> Refusal {
        let rule = match &reason {
            Reason::Policy(denial) => denial.rule(),
            Reason::Connections(_) => "limits",
            _ => GATEWAY_RULE,
        };
        Refusal::of_rule(rule.to_owned(), reason)
    }

    /// For traffic that the policy admits, but on terms that it does not meet.
    pub fn under(permit: &Permit, reason: Reason) -> Refusal {
        Refusal::of_rule(permit.rule().to_owned(), reason)
    }

    pub fn malformed(problem: &'static str) -> Refusal {
        Refusal::new(Reason::Malformed(problem))
    }

    fn of_rule(rule: String, reason: Reason) -> Refusal {
        Refusal(Arc::new(Details {
            reason,
            rule,
            target: None,
        }))
    }

    /// Notes the question that was refused, where it says more than the guest did.
    pub fn about(mut self, target: Target) -> Refusal {
        Arc::make_mut(&mut self.0).target = Some(target);
        self
    }

    /// The same refusal, for a more telling reason.
    pub fn because(mut self, reason: Reason) -> Refusal {
        let details = Arc::make_mut(&mut self.0);
        // As for a yes, the answer stands for the rule, which the question's record has.
        match &reason {
            Reason::Rejected { id, .. } => details.rule = format!("rejection: {id}"),
            Reason::Unanswered { id, .. } => details.rule = format!("unanswered: {id}"),
            _ => {}
        }
        details.reason = reason;
        self
    }

    pub fn reason(&self) -> &Reason {
        &self.0.reason
    }

    pub fn rule(&self) -> &str {
        &self.0.rule
    }

    pub fn target(&self) -> Option<&Target> {
        self.0.target.as_ref()
    }

    /// The denial behind this refusal, whether it is the policy's or the ceiling's.
    pub(super) fn denial(&self) -> Option<&Denial> {
        match self.reason() {
            Reason::Policy(Denial::Ceiling { reason, .. } | Denial::Narrowing { reason, .. }) => {
                Some(reason)
            }
            Reason::Policy(denial) => Some(denial),
            _ => None,
        }
    }

    /// Whether a rule stops the traffic, as opposed to none allowing it.
    pub(super) fn is_prohibition(&self) -> bool {
        match self.denial() {
            Some(Denial::Ask { .. }) => self.rule() != "default",
            denial => matches!(
                denial,
                Some(
                    Denial::Rule { .. }
                        | Denial::Narrowed { .. }
                        | Denial::NotHttp { .. }
                        | Denial::NotPostgres { .. }
                )
            ),
        }
    }

    /// Whether a person's yes would lift it.
    pub fn is_question(&self) -> bool {
        matches!(self.reason(), Reason::Policy(denial) if denial.is_question())
    }

    /// Whether it is what came of a question.
    pub fn is_answer(&self) -> bool {
        matches!(
            self.reason(),
            Reason::Rejected { .. } | Reason::Unanswered { .. } | Reason::CannotAsk(_)
        )
    }

    /// Whether the host is open to other requests than this one.
    pub fn is_about_requests(&self) -> bool {
        matches!(
            self.denial(),
            Some(
                Denial::Narrowed { .. }
                    | Denial::Operation { .. }
                    | Denial::Unread { .. }
                    | Denial::Ask { .. }
            )
        )
    }

    /// The HTTP status, and a word for programs to match on.
    pub fn http_form(&self) -> (StatusCode, &'static str) {
        let forbidden = |code| (StatusCode::FORBIDDEN, code);
        match self.reason() {
            Reason::Policy(denial) if denial.is_malformed() => {
                (StatusCode::BAD_REQUEST, "malformed")
            }
            Reason::Malformed(_) => (StatusCode::BAD_REQUEST, "malformed"),
            Reason::Misdirected => (StatusCode::MISDIRECTED_REQUEST, "misdirected"),
            Reason::Connections(_) => (StatusCode::TOO_MANY_REQUESTS, "connection_limit"),
            Reason::Upload { .. } => forbidden("upload_limit"),
            Reason::Secret(_) => forbidden("secret_unavailable"),
            Reason::Token(_) => (StatusCode::BAD_GATEWAY, "token_unavailable"),
            Reason::Signing(_) => forbidden("aws_signing_unsupported"),
            Reason::Rejected { .. } => forbidden("rejected"),
            Reason::Unanswered { .. } => forbidden("unanswered"),
            Reason::Policy(_)
            | Reason::CannotAsk(_)
            | Reason::UnreadableCall(_)
            | Reason::NeedsInspection
            | Reason::Unnamed(_)
            | Reason::OwnListener
            | Reason::Quic
            | Reason::Connect
            | Reason::Trace
            | Reason::IssuesKey(_)
            | Reason::IssuesGoogleKey
            | Reason::NeedsLogin
            | Reason::OtherLogin(_)
            | Reason::OtherKey(_)
            | Reason::OtherPath(_)
            | Reason::UnreadablePush(_)
            | Reason::MixedCredentials
            | Reason::CredentialWithdrawn => forbidden("denied"),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.reason().fmt(formatter)
    }
}
