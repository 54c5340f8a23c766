//! One entry of `allow`, `ask` or `deny`.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::calls::Calls;
use super::endpoint::{Endpoint, HostPattern};
use super::error::Origin;
use super::git_access::GitAccess;
use super::path::{PathPattern, Readings};
use super::ports::Ports;
use crate::address::{HOST_ALIAS, is_internal_range};
use crate::decision::Depth;
use crate::git::RECEIVE_PACK;
use crate::operation::Operation;
use crate::target::Protocol;

pub(super) const NO_CREDENTIAL: &str = "none";

/// A closed list, because a misspelt method in a deny rule would deny nothing.
pub(crate) const METHODS: [&str; 21] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "CONNECT",
    "QUERY",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "MKCALENDAR",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Allow,
    Ask,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Enforce,
    Observe,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub terms: Terms,
    /// What logs and denials call the rule: its `name`, else its scope.
    pub label: Arc<str>,
    /// The ports as written, else those that a bare host implies.
    pub ports: Ports,
    pub origin: Origin,
}

/// Everything that a rule says.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Terms {
    pub action: Action,
    pub name: Option<String>,
    pub endpoint: Endpoint,
    /// Empty means any, as for `paths`.
    pub methods: Vec<&'static str>,
    pub paths: Vec<PathPattern>,
    pub git: Option<Box<GitAccess>>,
    pub calls: Option<Box<Calls>>,
    pub internal: bool,
    pub credential: Option<String>,
    /// `credential: none`: its requests get no other rule's credential either.
    pub withholds_credential: bool,
    /// The actions that issue keys and may be signed all the same, such as `sts:AssumeRole`.
    pub aws_actions: Vec<String>,
    pub until: Option<DateTime<Utc>>,
    pub max_upload: Option<u64>,
}

impl Terms {
    pub fn bare(action: Action, endpoint: Endpoint) -> Terms {
        Terms {
            action,
            name: None,
            endpoint,
            methods: Vec::new(),
            paths: Vec::new(),
            git: None,
            calls: None,
            internal: false,
            credential: None,
            withholds_credential: false,
            aws_actions: Vec::new(),
            until: None,
            max_upload: None,
        }
    }

    /// The value of its key `credential`.
    pub fn stated_credential(&self) -> Option<&str> {
        let none = self.withholds_credential.then_some(NO_CREDENTIAL);
        self.credential.as_deref().or(none)
    }

    /// The traffic that the rule speaks of, such as `GET api.example.com/v1/**`.
    pub fn scope(&self, shown_paths: usize) -> String {
        if let Some(git) = &self.git {
            return format!("{} {}", self.endpoint, git.scope(shown_paths));
        }
        let methods = self.methods.join(",");
        let space = if methods.is_empty() { "" } else { " " };
        let paths = Vec::from_iter(self.paths.iter().take(shown_paths).map(PathPattern::as_str));
        let needs_gap = self.endpoint.hosts.is_range() && !paths.is_empty();
        let gap = if needs_gap { " " } else { "" };
        let scope = format!("{methods}{space}{}{gap}{}", self.endpoint, paths.join(" "));
        let scope = match self.paths.len() - paths.len() {
            0 => scope,
            more => format!("{scope} and {more} more"),
        };
        match &self.calls {
            Some(calls) => format!("{scope} {}", calls.scope(shown_paths)),
            None => scope,
        }
    }
}

impl Rule {
    pub fn new(terms: Terms, origin: Origin) -> Rule {
        let ports = match (&terms.endpoint.ports, terms.action) {
            (Some(ports), _) => ports.clone(),
            (None, Action::Allow | Action::Ask) if !terms.endpoint.hosts.is_range() => Ports::web(),
            (None, _) => Ports::all(),
        };
        Rule {
            label: terms.name.clone().unwrap_or_else(|| terms.scope(3)).into(),
            terms,
            ports,
            origin,
        }
    }

    /// Its label, and where it was written.
    pub fn citation(&self) -> String {
        format!("`{}` ({})", self.label, self.origin)
    }

    pub fn hosts(&self) -> &HostPattern {
        &self.terms.endpoint.hosts
    }

    /// Whether it admits traffic, if only once a person has said yes.
    pub fn allows(&self) -> bool {
        self.terms.action != Action::Deny
    }

    pub fn asks(&self) -> bool {
        self.terms.action == Action::Ask
    }

    pub fn allows_unasked(&self) -> bool {
        self.terms.action == Action::Allow
    }

    pub fn depth(&self) -> Depth {
        if self.terms.git.is_some() || self.terms.calls.is_some() {
            Depth::Operation
        } else if self.is_http() {
            Depth::Request
        } else {
            Depth::Host
        }
    }

    /// The paths that it is written for, or that its repositories have. Empty means any.
    pub fn paths(&self) -> &[PathPattern] {
        let git = self.terms.git.as_ref();
        git.map_or(&self.terms.paths, |git| &git.paths)
    }

    /// Whether it takes reading the requests to apply this rule.
    pub fn is_http(&self) -> bool {
        !self.terms.methods.is_empty() || !self.paths().is_empty() || self.terms.calls.is_some()
    }

    /// Whether only HTTP rules admit its host's traffic once it is there. An exception to a
    /// credential leaves the rest of the host as it was.
    pub fn narrows(&self) -> bool {
        self.allows_unasked() && self.is_http() && !self.terms.withholds_credential
    }

    /// Whether the rule only allows or denies its hosts and ports.
    pub fn is_plain(&self) -> bool {
        !self.is_http()
            && self.terms.stated_credential().is_none()
            && self.terms.max_upload.is_none()
    }

    pub fn is_live(&self, now: DateTime<Utc>) -> bool {
        self.terms.until.is_none_or(|until| now < until)
    }

    pub fn expiry(&self) -> DateTime<Utc> {
        self.terms.until.unwrap_or(DateTime::<Utc>::MAX_UTC)
    }

    /// Whether the rule spells out its ports instead of implying them.
    pub fn names_ports(&self) -> bool {
        self.terms.endpoint.ports.is_some()
    }

    /// Without a scheme, an allow rule means TCP and a deny rule means both protocols.
    pub fn has_protocol(&self, protocol: Protocol) -> bool {
        match self.terms.endpoint.protocol {
            Some(written) => written == protocol,
            None => protocol == Protocol::Tcp || !self.allows(),
        }
    }

    /// A deny rule that leaves nothing of its hosts, so that even their lookup is refused.
    pub fn denies_everything(&self) -> bool {
        !self.allows()
            && !self.is_http()
            && self.terms.endpoint.protocol.is_none()
            && self.ports.is_all()
    }

    /// Whether its names may have internal addresses.
    pub fn opens_internal_names(&self) -> bool {
        let is_host_alias =
            matches!(self.hosts(), HostPattern::Exact(name) if name.as_str() == HOST_ALIAS);
        self.terms.internal || (self.allows() && is_host_alias)
    }

    /// An allow rule that reaches internal addresses.
    pub fn is_internal(&self) -> bool {
        self.opens_internal_names()
            || (self.allows()
                && matches!(self.hosts(), HostPattern::Range(range) if is_internal_range(range)))
    }

    /// Matches as narrowly as an allow rule must.
    pub fn admits_request(
        &self,
        method: &str,
        path: &Readings,
        operation: Option<&Operation>,
    ) -> bool {
        let Terms {
            methods,
            paths,
            git,
            calls,
            ..
        } = &self.terms;
        if let Some(git) = git {
            return git.admits(method, path, operation.and_then(Operation::push));
        }
        (methods.is_empty() || methods.contains(&method))
            && (paths.is_empty() || PathPattern::admit(paths, path))
            && calls
                .as_ref()
                .is_none_or(|it| it.admits(method, operation.and_then(Operation::call)))
    }

    /// Matches as widely as a rule must that denies or asks.
    pub fn catches_request(
        &self,
        method: &str,
        path: &Readings,
        operation: Option<&Operation>,
    ) -> bool {
        let Terms {
            methods,
            git,
            calls,
            ..
        } = &self.terms;
        let call = operation.and_then(Operation::call);
        (methods.is_empty() || methods.iter().any(|own| own.eq_ignore_ascii_case(method)))
            && self.catches_path(path)
            && git
                .as_ref()
                .is_none_or(|it| it.catches(operation.and_then(Operation::push)))
            && calls
                .as_ref()
                .is_none_or(|it| call.is_some_and(|call| it.catches(call)))
    }

    pub fn catches_path(&self, path: &Readings) -> bool {
        self.paths().is_empty() || PathPattern::catch(self.paths(), path)
    }

    /// Whether it cannot judge this request without the operations in its body.
    pub fn needs_operation(&self, method: &str, path: &Readings) -> bool {
        let asks_for_pushes =
            self.asks() && self.terms.git.is_some() && path.stem().ends_with(RECEIVE_PACK);
        (self.terms.calls.is_some() || asks_for_pushes)
            && !matches!(method, "GET" | "HEAD" | "DELETE" | "OPTIONS")
            && self.catches_path(path)
    }

    /// Whether this rule matches all the traffic that `other` does, leaving time aside.
    pub fn covers(&self, other: &Rule) -> bool {
        let (own, their) = (&self.terms, &other.terms);
        let has_methods =
            !their.methods.is_empty() && their.methods.iter().all(|m| own.methods.contains(m));
        let has_path = |path: &PathPattern| self.paths().iter().any(|outer| outer.covers(path));
        let has_protocol = |protocol| self.has_protocol(protocol) || !other.has_protocol(protocol);
        let has_calls = |own: &Calls| their.calls.as_ref().is_some_and(|their| own.covers(their));
        let their_git = their.git.as_deref();
        let has_pushes = |own: &GitAccess| their_git.is_some_and(|their| own.pushes_all_of(their));
        self.hosts().covers(other.hosts())
            && self.ports.covers(&other.ports)
            && [Protocol::Tcp, Protocol::Udp].into_iter().all(has_protocol)
            && (own.methods.is_empty() || has_methods)
            && (self.paths().is_empty()
                || (!other.paths().is_empty() && other.paths().iter().all(has_path)))
            && own.git.as_deref().is_none_or(has_pushes)
            && own.calls.as_deref().is_none_or(has_calls)
    }

    /// Of several matching rules the least is reported, so that their order never shows.
    pub fn precedence(&self) -> impl Ord + '_ {
        let narrow = (
            self.terms.withholds_credential,
            self.terms.credential.is_some(),
            self.hosts().specificity(),
            self.names_ports(),
        );
        (Reverse(narrow), &self.label)
    }
}

impl Action {
    pub const KEYWORDS: [(&str, Action); 3] = [
        ("allow", Action::Allow),
        ("ask", Action::Ask),
        ("deny", Action::Deny),
    ];
}

impl Mode {
    pub const KEYWORDS: [(&str, Mode); 2] =
        [("enforce", Mode::Enforce), ("observe", Mode::Observe)];

    pub fn as_str(self) -> &'static str {
        match self {
            Mode::Enforce => "enforce",
            Mode::Observe => "observe",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Action::Allow => "allow",
            Action::Ask => "ask",
            Action::Deny => "deny",
        })
    }
}
