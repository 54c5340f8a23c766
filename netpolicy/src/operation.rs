//! What the body of a request asks for, where the gateway reads it.

use std::fmt;

use crate::git::RefUpdate;
use crate::text::quoted;

const MAX_NAME: usize = 256;
/// MCP methods that set a session up, keep it going or list what it offers.
const SESSION_METHODS: [&str; 14] = [
    Call::RESPONSE,
    "initialize",
    "logging/setLevel",
    "ping",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "server/discover",
    "subscriptions/listen",
    "tasks/cancel",
    "tasks/get",
    "tasks/list",
    "tasks/result",
    Call::LIST_TOOLS,
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    /// One of the refs of a git push.
    Push(RefUpdate),
    Call(Call),
}

/// One MCP message, or one root field of a GraphQL operation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call {
    kind: CallKind,
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CallKind {
    Tool,
    /// Any MCP message but a tool's call.
    Method,
    Query,
    Mutation,
    Subscription,
}

/// The protocol of a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dialect {
    Mcp,
    GraphQl,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0} is not a name that rules can judge: it takes up to {MAX_NAME} letters, digits and {1}"
)]
pub struct InvalidCall(String, &'static str);

impl Operation {
    pub fn push(&self) -> Option<&RefUpdate> {
        match self {
            Operation::Push(update) => Some(update),
            Operation::Call(_) => None,
        }
    }

    pub fn call(&self) -> Option<&Call> {
        match self {
            Operation::Call(call) => Some(call),
            Operation::Push(_) => None,
        }
    }
}

impl Call {
    /// Stands for the method of a client's answer to a request of the server's.
    pub const RESPONSE: &str = "response";
    pub const LIST_TOOLS: &str = "tools/list";

    pub fn new(kind: CallKind, name: &str) -> Result<Call, InvalidCall> {
        let marks = match kind.dialect() {
            Dialect::Mcp => "_-./:",
            Dialect::GraphQl => "_",
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
        // A server may take a name for a path.
        if !(1..=MAX_NAME).contains(&name.len())
            || !name.chars().all(is_plain)
            || name.contains("..")
        {
            return Err(InvalidCall(quoted(name), marks));
        }
        let name = name.to_owned();
        Ok(Call { kind, name })
    }

    pub fn kind(&self) -> CallKind {
        self.kind
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether every rule that admits an MCP endpoint admits it.
    pub(crate) fn is_of_session(&self) -> bool {
        self.kind == CallKind::Method
            && (SESSION_METHODS.contains(&self.name()) || self.name.starts_with("notifications/"))
    }

    /// What follows the URL in a target.
    pub(crate) fn words(&self) -> String {
        match self.kind {
            CallKind::Tool => self.name.clone(),
            CallKind::Method => format!("method {}", self.name),
            kind => format!("{} {}", kind.key(), self.name),
        }
    }
}

impl CallKind {
    pub fn dialect(self) -> Dialect {
        match self {
            CallKind::Tool | CallKind::Method => Dialect::Mcp,
            CallKind::Query | CallKind::Mutation | CallKind::Subscription => Dialect::GraphQl,
        }
    }

    /// Its list in a rule.
    pub(crate) fn key(self) -> &'static str {
        match self {
            CallKind::Tool => "tools",
            CallKind::Method => "methods",
            CallKind::Query => "query",
            CallKind::Mutation => "mutation",
            CallKind::Subscription => "subscription",
        }
    }
}

impl Dialect {
    pub const ALL: [Dialect; 2] = [Dialect::Mcp, Dialect::GraphQl];

    /// Its key in a rule and, in capitals, the first word of a target.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Dialect::Mcp => "mcp",
            Dialect::GraphQl => "graphql",
        }
    }

    pub(crate) fn kinds(self) -> &'static [CallKind] {
        match self {
            Dialect::Mcp => &[CallKind::Tool, CallKind::Method],
            Dialect::GraphQl => &[CallKind::Query, CallKind::Mutation, CallKind::Subscription],
        }
    }
}

/// As the log has it: `push main`, `tools/call get_issue`, `ping` or `mutation addComment`.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operation::Push(update) => write!(f, "push {update}"),
            Operation::Call(call) => match call.kind {
                CallKind::Tool => write!(f, "tools/call {}", call.name),
                CallKind::Method => f.write_str(&call.name),
                _ => f.write_str(&call.words()),
            },
        }
    }
}
