//! Reads one entry of `allow`, `ask` or `deny`.

use postern_common::text::is_unprintable;

use super::calls::Calls;
use super::endpoint::Endpoint;
use super::error::Problem;
use super::fields::{Fields, too_long};
use super::git_access::GitAccess;
use super::path::PathPattern;
use super::ports::Ports;
use super::quantity::{parse_instant, parse_size};
use super::rule::{Action, Terms};
use super::yaml::{Node, Value};
use super::{MAX_LIST, METHODS};
use crate::operation::Dialect;
use crate::target::Protocol;
use crate::text::{did_you_mean, quoted};

const KEYS: [&str; 13] = [
    "host",
    "ports",
    "name",
    "methods",
    "paths",
    "internal",
    "credential",
    "until",
    "max_upload",
    "git",
    "mcp",
    "graphql",
    "aws_actions",
];
const HOST: &str = "a host such as `api.example.com`";
const MAX_NAME: usize = 200;
const RESERVED_NAMES: [&str; 7] = [
    "default",
    "internal",
    "malformed",
    "ceiling",
    "gateway",
    "built-in",
    "limits",
];

pub(super) fn read_rule(node: &Node, action: Action) -> Result<Terms, Problem> {
    let terms = match &node.value {
        Value::Map(_) => read_long_form(node, action)?,
        Value::List(_) => {
            let help = "rules stand in one flat list, and an IPv6 address in brackets needs quotes";
            let problem = node.problem(format!("expected {HOST}, found a list"));
            return Err(problem.help(help));
        }
        Value::Null | Value::Text(_) => Terms::bare(action, node.parse(HOST, Endpoint::parse)?),
    };
    let Endpoint { hosts, ports, .. } = &terms.endpoint;
    let is_udp = terms.endpoint.protocol == Some(Protocol::Udp);
    if action != Action::Deny && is_udp && ports.is_none() && !hosts.is_range() {
        let problem = node.problem("a UDP rule for a name needs a port");
        return Err(problem.help(format!("write it like `udp://{hosts}:123`")));
    }
    if ports.as_ref().map_or(0, |ports| ports.ranges().len()) > MAX_LIST {
        return Err(too_long(node, "ports"));
    }
    Ok(terms)
}

fn read_long_form(node: &Node, action: Action) -> Result<Terms, Problem> {
    if let [[key, _]] = node.pairs("a rule")?
        && let Value::Text(host) = &key.value
        && host.contains(['.', ':'])
    {
        return Err(key.problem(format!("YAML reads {} as a key", quoted(host))).help(
            "write `host:port` with no space after the colon, and quote an address that ends in one",
        ));
    }
    let fields = node.fields("a rule", &KEYS)?;
    if fields.get("git").is_some() {
        let reason = "cannot stand beside `git`; give it a rule of its own";
        fields.refuse(&["methods", "paths", "mcp", "graphql"], reason)?;
    }
    if action == Action::Deny {
        let reason = "has no meaning in a deny rule";
        fields.refuse(&["internal", "credential", "max_upload", "git"], reason)?;
    }
    if fields.get("credential").is_none() {
        fields.refuse(&["aws_actions"], "needs a `credential` in the same rule")?;
    }
    let mut endpoint = fields.require("host")?.parse(HOST, Endpoint::parse)?;
    if endpoint.ports.is_some() {
        let reason = "cannot be given when `host` names a port or is a URL";
        fields.refuse(&["ports"], reason)?;
    }
    if endpoint.protocol == Some(Protocol::Udp) {
        let reason = "has no meaning in a UDP rule";
        fields.refuse(
            &["methods", "paths", "credential", "git", "mcp", "graphql"],
            reason,
        )?;
    }
    if endpoint.hosts.is_range() {
        let reason = "needs a host name, to check the certificate against";
        fields.refuse(&["credential"], reason)?;
    }
    let ports = fields.list("ports", Ports::parse)?;
    if !ports.is_empty() {
        endpoint.ports = Some(ports.iter().flat_map(Ports::ranges).collect());
    }
    let mut methods = fields.list("methods", parse_method)?;
    methods.sort_unstable();
    methods.dedup();
    if fields.get("mcp").is_some() && !methods.contains(&"POST") {
        fields.refuse(
            &["methods"],
            "needs POST beside `mcp`, since every call is one",
        )?;
    }
    let mut paths = fields.list("paths", PathPattern::parse)?;
    paths.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
    paths.dedup();
    paths.shrink_to_fit();
    let read_git = |node| GitAccess::read(node).map(Box::new);
    Ok(Terms {
        action,
        name: fields.parse("name", parse_name)?,
        endpoint,
        methods,
        paths,
        git: fields.get("git").map(read_git).transpose()?,
        calls: read_calls(&fields, action)?,
        internal: fields.flag("internal")?,
        credential: fields.parse("credential", |name| Ok(name.into()))?,
        // The loader knows whether `none` is a credential's name.
        withholds_credential: false,
        aws_actions: fields.list("aws_actions", parse_aws_action)?,
        until: fields.parse("until", parse_instant)?,
        max_upload: fields.parse("max_upload", parse_size)?,
    })
}

fn read_calls(fields: &Fields<'_>, action: Action) -> Result<Option<Box<Calls>>, Problem> {
    let stated = |dialect: Dialect| Some((dialect, fields.get(dialect.key())?));
    let Some((dialect, node)) = Dialect::ALL.into_iter().find_map(stated) else {
        return Ok(None);
    };
    if dialect == Dialect::Mcp {
        fields.refuse(
            &["graphql"],
            "cannot stand beside `mcp`; give it a rule of its own",
        )?;
    }
    // Any other endpoint of the host would act on such a request without reading its body.
    if action != Action::Deny && fields.get("paths").is_none() {
        let key = dialect.key();
        let problem = node.problem(format!(
            "`{key}` needs `paths`, to say where the endpoint is"
        ));
        return Err(problem.help(format!("add `paths: [/{key}]`, or whatever path it has")));
    }
    Calls::read(dialect, node, action == Action::Allow).map(|calls| Some(calls.into()))
}

fn parse_method(text: &str) -> Result<&'static str, Problem> {
    let is_meant = |method: &&str| method.eq_ignore_ascii_case(text);
    METHODS.into_iter().find(is_meant).ok_or_else(|| {
        let example = "write a list such as `[GET, HEAD]`, or leave `methods` out for all";
        let help = did_you_mean(text, METHODS).unwrap_or(example.into());
        Problem::new(format!("unknown method {}", quoted(text))).help(help)
    })
}

fn parse_aws_action(text: &str) -> Result<String, Problem> {
    let is_word = |word: &str| {
        (1..=64).contains(&word.len())
            && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    match text.split_once(':') {
        Some((service, action)) if is_word(service) && is_word(action) => Ok(text.into()),
        _ => Err(Problem::about(text, "is not an action")
            .help("write it like \"sts:AssumeRole\", with no wildcard")),
    }
}

fn parse_name(text: &str) -> Result<String, Problem> {
    if text.chars().count() > MAX_NAME || text.contains(is_unprintable) {
        let message = format!("a rule's name is one line of at most {MAX_NAME} characters");
        return Err(Problem::new(message));
    }
    if RESERVED_NAMES.contains(&text) || text.starts_with("ceiling: ") {
        let message = format!("the log uses {} for its own purposes", quoted(text));
        return Err(Problem::new(message).help("give the rule another name"));
    }
    Ok(text.into())
}
