//! Reads one policy file, leaving its includes to the loader.

use std::collections::HashSet;
use std::sync::Arc;

use super::credential::Credential;
use super::error::{Origin, Problem};
use super::limits::{MAX_PATHS, MAX_RULES};
use super::parameters::{self, Arguments};
use super::quantity::{parse_bandwidth, parse_connections, parse_lookups};
use super::read_credential::read_credential;
use super::read_rule::read_rule;
use super::rule::{Action, Mode, Rule};
use super::yaml::{self, Node, Value};
use crate::target::Target;
use crate::text::quoted;

pub(super) const FORMAT_VERSION: u32 = 1;
const KEYS: [&str; 12] = [
    "default",
    "mode",
    "include",
    "providers",
    "allow",
    "ask",
    "deny",
    "credentials",
    "limits",
    "tests",
    "version",
    "$schema",
];

#[derive(Default)]
pub(super) struct File {
    pub default: Option<Action>,
    pub mode: Option<Mode>,
    pub includes: Vec<(String, Origin)>,
    pub providers: Vec<(String, Origin, Arguments)>,
    pub rules: Vec<Rule>,
    pub credentials: Vec<(Credential, Origin)>,
    pub limits: StatedLimits,
    pub tests: Vec<Test>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StatedLimits {
    pub bandwidth: Option<u64>,
    pub connections: Option<u32>,
    pub lookups: Option<u32>,
}

/// One entry of `tests`.
#[derive(Clone, Debug)]
pub(crate) struct Test {
    pub expected: Action,
    pub text: String,
    pub target: Target,
    /// What the name resolves to.
    pub address: Option<std::net::IpAddr>,
    /// `Some(None)` expects that no credential is added.
    pub credential: Option<Option<String>>,
    pub origin: Origin,
}

impl File {
    pub fn read(
        name: &Arc<str>,
        text: &str,
        arguments: &Arguments,
        expanded: &mut usize,
    ) -> Result<File, Problem> {
        match yaml::parse(text)? {
            Some(root) => File::from_tree(name, parameters::fill(root, arguments, expanded)?),
            None => Ok(File::default()),
        }
    }

    pub fn from_tree(name: &Arc<str>, root: Node) -> Result<File, Problem> {
        let origin = |node: &Node| Origin {
            file: name.clone(),
            position: node.position,
        };
        let fields = root.fields("a policy", &KEYS)?;
        fields.parse("version", check_version)?;
        let mut file = File {
            default: fields.choice("default", &Action::KEYWORDS)?,
            mode: fields.choice("mode", &Mode::KEYWORDS)?,
            ..File::default()
        };
        for node in fields.items("include") {
            file.includes
                .push((node.text("a preset or a file")?.into(), origin(node)));
        }
        for node in fields.items("providers") {
            if let Value::Text(name) = &node.value {
                file.providers
                    .push((name.trim().into(), origin(node), Arguments::default()));
                continue;
            }
            let mut names = HashSet::new();
            for [key, value] in node.pairs("providers by name")? {
                let name = key.text("a provider or a file")?;
                if !names.insert(name) {
                    return Err(key.problem(format!("the key {} is repeated", quoted(name))));
                }
                file.providers
                    .push((name.into(), origin(key), Arguments::read(value)?));
            }
        }
        let mut paths = 0;
        for (key, action) in Action::KEYWORDS {
            let nodes = fields.items(key);
            if let Some(excess) = nodes.get(MAX_RULES - file.rules.len()) {
                return Err(too_many_rules().at(excess.position));
            }
            file.rules.reserve_exact(nodes.len());
            for node in nodes {
                let rule = Rule::new(read_rule(node, action)?, origin(node));
                paths += rule.paths().len();
                if paths > MAX_PATHS {
                    let problem = node.problem(format!("the file has more than {MAX_PATHS} paths"));
                    return Err(problem.help("a repository counts as six; merge some with `*`"));
                }
                file.rules.push(rule);
            }
        }
        if let Some(node) = fields.get("credentials") {
            for [key, value] in node.pairs("credentials by name")? {
                file.credentials
                    .push((read_credential(key, value)?, origin(key)));
            }
        }
        if let Some(node) = fields.get("limits") {
            let limits = node.fields("`limits`", &["bandwidth", "connections", "lookups"])?;
            file.limits.bandwidth = limits.parse("bandwidth", parse_bandwidth)?;
            file.limits.connections = limits.parse("connections", parse_connections)?;
            file.limits.lookups = limits.parse("lookups", parse_lookups)?;
        }
        for node in fields.items("tests") {
            file.tests.push(read_test(node, origin(node))?);
        }
        Ok(file)
    }
}

pub(super) fn too_many_rules() -> Problem {
    Problem::new(format!("a policy holds at most {MAX_RULES} rules"))
        .help("merge rules into wildcards or ranges")
}

fn check_version(text: &str) -> Result<(), Problem> {
    if text.parse() == Ok(FORMAT_VERSION) {
        return Ok(());
    }
    let help = format!("this release of Postern reads version {FORMAT_VERSION}");
    Err(Problem::new(format!("unknown policy version {}", quoted(text))).help(help))
}

fn read_test(node: &Node, origin: Origin) -> Result<Test, Problem> {
    let fields = node.fields("a test", &["allow", "ask", "deny", "credential", "address"])?;
    let stated = Action::KEYWORDS
        .into_iter()
        .filter_map(|(key, action)| Some((action, fields.get(key)?)));
    let [(expected, subject)] = Vec::from_iter(stated)[..] else {
        let problem = node.problem("a test has one of `allow`, `ask` and `deny`");
        return Err(problem.help("start each test with its own `- `"));
    };
    let target: Target = subject.parse("one target", |text| text.parse().map_err(Problem::new))?;
    if expected == Action::Deny {
        fields.refuse(&["credential"], "has no meaning in a deny test")?;
    }
    if target.name().is_none() || target.port().is_none() {
        fields.refuse(&["address"], "needs a target with a name and a port")?;
    }
    let credential = |node: &Node| match node.value {
        Value::Null => Ok(None),
        _ => node.parse("a credential's name", |name| Ok(Some(name.into()))),
    };
    let address = |text: &str| {
        text.parse()
            .map_err(|_| Problem::about(text, "is not an address"))
    };
    Ok(Test {
        expected,
        text: subject.text("one target")?.into(),
        target,
        address: fields.parse("address", address)?,
        credential: fields.get("credential").map(credential).transpose()?,
        origin,
    })
}

impl StatedLimits {
    pub fn tighter(self, other: StatedLimits) -> StatedLimits {
        StatedLimits {
            bandwidth: self.bandwidth.into_iter().chain(other.bandwidth).min(),
            connections: self.connections.into_iter().chain(other.connections).min(),
            lookups: self.lookups.into_iter().chain(other.lookups).min(),
        }
    }
}
