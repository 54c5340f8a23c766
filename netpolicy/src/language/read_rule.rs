//! Reads one entry of `allow` or `deny`.

use super::endpoint::Endpoint;
use super::error::Problem;
use super::fields::Fields;
use super::git_access::GitAccess;
use super::path::PathPattern;
use super::ports::Ports;
use super::quantity::{parse_instant, parse_size};
use super::rule::{Action, Terms};
use super::yaml::{Node, Value};
use super::{MAX_LIST, METHODS};
use crate::target::Protocol;
use crate::text::{closest, is_unprintable, quoted};

const KEYS: [&str; 11] = [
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
    "aws_actions",
];
const HOST: &str = "a host such as `api.example.com`";
const MAX_NAME: usize = 200;

pub(super) fn read_rule(node: &Node, action: Action) -> Result<Terms, Problem> {
    let terms = match &node.value {
        Value::Map(_) => read_long_form(node, action)?,
        Value::List(_) => {
            let help = "rules stand in one flat list, and an IPv6 address in brackets needs quotes";
            return Err(node
                .problem(format!("expected {HOST}, found a list"))
                .help(help));
        }
        Value::Null | Value::Text(_) => Terms::bare(action, node.parse(HOST, Endpoint::parse)?),
    };
    let Endpoint {
        protocol,
        hosts,
        ports,
    } = &terms.endpoint;
    if action == Action::Allow
        && *protocol == Some(Protocol::Udp)
        && ports.is_none()
        && !hosts.is_range()
    {
        let help = format!("write it like `udp://{hosts}:123`");
        return Err(node
            .problem("a UDP rule for a name needs a port")
            .help(help));
    }
    if ports
        .as_ref()
        .is_some_and(|ports| ports.ranges().len() > MAX_LIST)
    {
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
        fields.refuse(
            &["methods", "paths"],
            "cannot stand beside `git`; give it a rule of its own",
        )?;
    }
    if action == Action::Deny {
        fields.refuse(
            &["internal", "credential", "max_upload", "git"],
            "has no meaning in a deny rule",
        )?;
    }
    if fields.get("credential").is_none() {
        fields.refuse(&["aws_actions"], "needs a `credential` in the same rule")?;
    }
    let mut endpoint = fields.require("host")?.parse(HOST, Endpoint::parse)?;
    if endpoint.ports.is_some() {
        fields.refuse(
            &["ports"],
            "cannot be given when `host` names a port or is a URL",
        )?;
    }
    if endpoint.protocol == Some(Protocol::Udp) {
        fields.refuse(
            &["methods", "paths", "credential", "git"],
            "has no meaning in a UDP rule",
        )?;
    }
    if endpoint.hosts.is_range() {
        fields.refuse(
            &["credential"],
            "needs a host name, to check the certificate against",
        )?;
    }
    let ports = read_list(&fields, "ports", Ports::parse)?;
    if !ports.is_empty() {
        endpoint.ports = Some(ports.iter().flat_map(Ports::ranges).collect());
    }
    let mut methods = read_list(&fields, "methods", parse_method)?;
    methods.sort_unstable();
    methods.dedup();
    let mut paths = read_list(&fields, "paths", PathPattern::parse)?;
    paths.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
    paths.dedup();
    paths.shrink_to_fit();
    Ok(Terms {
        action,
        name: fields.parse("name", parse_name)?,
        endpoint,
        methods,
        paths,
        git: fields
            .get("git")
            .map(GitAccess::read)
            .transpose()?
            .map(Box::new),
        internal: fields.flag("internal")?,
        credential: fields.parse("credential", |name| Ok(name.into()))?,
        // The loader knows whether `none` is a credential's name.
        withholds_credential: false,
        aws_actions: read_list(&fields, "aws_actions", parse_aws_action)?,
        until: fields.parse("until", parse_instant)?,
        max_upload: fields.parse("max_upload", parse_size)?,
    })
}

pub(super) fn read_list<T>(
    fields: &Fields<'_>,
    key: &str,
    parse: fn(&str) -> Result<T, Problem>,
) -> Result<Vec<T>, Problem> {
    let Some(node) = fields.get(key) else {
        return Ok(Vec::new());
    };
    match node.items() {
        // It could mean all or none, and either guess would surprise someone.
        [] => Err(node
            .problem(format!("`{key}` is empty"))
            .help("leave the key out for no restriction, or remove the rule")),
        items if items.len() > MAX_LIST => Err(too_long(node, key)),
        items => {
            let expected = format!("an entry of `{key}`");
            items
                .iter()
                .map(|item| item.parse(&expected, parse))
                .collect()
        }
    }
}

fn too_long(node: &Node, key: &str) -> Problem {
    node.problem(format!("a rule has more than {MAX_LIST} {key}"))
        .help("split it into several")
}

fn parse_method(text: &str) -> Result<&'static str, Problem> {
    let known = METHODS
        .iter()
        .find(|method| method.eq_ignore_ascii_case(text));
    known.copied().ok_or_else(|| {
        let help = match closest(text, METHODS) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "write a list such as `[GET, HEAD]`, or leave `methods` out for all".into(),
        };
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
        _ => Err(Problem::new(format!("{} is not an action", quoted(text)))
            .help("write it like \"sts:AssumeRole\", with no wildcard")),
    }
}

fn parse_name(text: &str) -> Result<String, Problem> {
    if text.chars().count() > MAX_NAME || text.contains(is_unprintable) {
        return Err(Problem::new(format!(
            "a rule's name is one line of at most {MAX_NAME} characters"
        )));
    }
    if [
        "default",
        "internal",
        "malformed",
        "ceiling",
        "gateway",
        "built-in",
        "limits",
    ]
    .contains(&text)
        || text.starts_with("ceiling: ")
    {
        return Err(Problem::new(format!(
            "the log uses {} for its own purposes",
            quoted(text)
        ))
        .help("give the rule another name"));
    }
    Ok(text.into())
}
