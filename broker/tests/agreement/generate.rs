//! Random policies, zones and traffic, over so few hosts and ports that they often meet.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use fastrand::Rng;
use postern_netpolicy::{Policy, Rules};
use serde_json::{Value, json};

pub const NAMES: [&str; 4] = [
    "a.example.test",
    "cdn.example.test",
    "x.cdn.example.test",
    "y.x.cdn.example.test",
];
pub const PORTS: [u16; 3] = [80, 443, 5432];
pub const PRIVATE: &str = "10.1.2.3";
const WILDCARDS: [&str; 2] = ["*.example.test", "*.cdn.example.test"];
const RANGES: [&str; 9] = [
    "0.0.0.0/0",
    "192.0.2.0/24",
    "192.0.2.0/30",
    "192.0.2.1",
    "198.51.100.0/24",
    "10.1.2.0/24",
    "[2001:db8::/32]",
    "[2001:db8:1::/48]",
    "[2001:db8:1::1]",
];
const PATHS: [&str; 2] = ["/one/x", "/two/x"];
const METHODS: [&str; 2] = ["GET", "POST"];

/// Each name has a pair of addresses that it mostly keeps to; the last pair has no name of its own.
const HOMES: [[&str; 2]; 5] = [
    ["192.0.2.1", "2001:db8:1::1"],
    ["192.0.2.2", "2001:db8:1::2"],
    ["192.0.2.10", "2001:db8:2::1"],
    ["198.51.100.1", "2001:db8:2::2"],
    ["192.0.2.3", "2001:db8:1::3"],
];

pub fn addresses() -> Vec<IpAddr> {
    let all = HOMES.as_flattened().iter().chain([&PRIVATE]);
    all.map(|address| address.parse().unwrap()).collect()
}

/// One policy under one ceiling, and what DNS says meanwhile.
pub struct Case {
    pub rules: Arc<Rules>,
    pub zone: BTreeMap<&'static str, Answer>,
    documents: (Value, Option<Value>),
}

#[derive(Debug)]
pub struct Answer {
    pub addresses: Vec<IpAddr>,
    pub aliased: bool,
}

impl Case {
    pub fn random(random: &mut Rng) -> Result<Case> {
        let policy = policy(random);
        let ceiling = one_in(random, 4).then(|| ceiling(random));
        let parse = |document: &Value| {
            let parsed = Policy::parse("random", document.to_string().as_bytes());
            parsed.map(Arc::new).with_context(|| document.to_string())
        };
        let rules = Rules::new(parse(&policy)?, ceiling.as_ref().map(parse).transpose()?);
        let zone = NAMES
            .into_iter()
            .zip(HOMES)
            .map(|(name, home)| (name, answer(random, home)));
        Ok(Case {
            rules: Arc::new(rules),
            zone: zone.collect(),
            documents: (policy, ceiling),
        })
    }
}

impl Case {
    /// Adds an entry in YAML to the policy's `allow`.
    pub fn allow(&mut self, entry: &str) -> Result<()> {
        let alone = Policy::parse("suggested", format!("allow:\n- {entry}").as_bytes())?;
        let allowed = self.documents.0["allow"]
            .as_array_mut()
            .context("no list")?;
        allowed.push(alone.document()["allow"][0].clone());
        let policy = Policy::parse("random", self.documents.0.to_string().as_bytes())?;
        self.rules = Arc::new(Rules::new(policy.into(), self.rules.ceiling().cloned()));
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (policy, ceiling) = &self.documents;
        write!(
            f,
            "policy {policy}\nceiling {}\nzone {:?}",
            json!(ceiling),
            self.zone
        )
    }
}

fn answer(random: &mut Rng, home: [&str; 2]) -> Answer {
    let home = home.map(|address| address.parse().unwrap());
    Answer {
        addresses: match random.u8(..10) {
            0 => vec![PRIVATE.parse().unwrap()],
            1 => vec![pick(random, &addresses())],
            2 => vec![home[0], PRIVATE.parse().unwrap()],
            3 => home.to_vec(),
            _ => vec![pick(random, &home)],
        },
        aliased: one_in(random, 4),
    }
}

fn policy(random: &mut Rng) -> Value {
    let mut document = rule_lists(random, true);
    match random.u8(..6) {
        0 => document["default"] = json!("allow"),
        1 => document["mode"] = json!("observe"),
        _ => {}
    }
    document["credentials"] = json!({"key": {"secret": "key", "as": "bearer"}});
    document
}

fn ceiling(random: &mut Rng) -> Value {
    let mut document = rule_lists(random, false);
    document["default"] = json!(pick(random, &["allow", "allow", "deny"]));
    document
}

fn rule_lists(random: &mut Rng, credentials: bool) -> Value {
    let allow = Vec::from_iter((0..random.usize(1..9)).map(|_| rule(random, true, credentials)));
    let deny = Vec::from_iter((0..random.usize(0..3)).map(|_| rule(random, false, false)));
    json!({"allow": allow, "deny": deny})
}

fn rule(random: &mut Rng, allows: bool, credentials: bool) -> Value {
    let (host, named) = match random.u8(..5) {
        0 | 1 => (pick(random, &NAMES), true),
        2 => (pick(random, &WILDCARDS), true),
        _ => (pick(random, &RANGES), false),
    };
    let port = pick(random, &PORTS);
    let udp = one_in(random, 4);
    let mut rule = json!({"host": match random.u8(..5) {
        _ if udp => format!("udp://{host}:{port}"),
        0 | 1 => host.to_owned(),
        2 => format!("{host}:400-6000"),
        _ => format!("{host}:{port}"),
    }});
    if !udp && one_in(random, 6) {
        match random.bool() {
            true => rule["methods"] = json!([pick(random, &METHODS)]),
            false => rule["paths"] = json!(["/one/**"]),
        }
    }
    if allows && named && one_in(random, 4) {
        rule["internal"] = json!(true);
    }
    if credentials && named && !udp && !host.starts_with('*') && one_in(random, 8) {
        rule["credential"] = json!("key");
    }
    if one_in(random, 8) {
        rule["until"] = json!(pick(
            random,
            &["2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z"]
        ));
    }
    rule
}

#[derive(Clone, Debug)]
pub struct Probe {
    pub dial: Dial,
    pub port: u16,
    pub speech: Speech,
}

/// How the client comes by the address that it dials, and which name it speaks there.
#[derive(Clone, Copy, Debug)]
pub enum Dial {
    /// It asks DNS, hoping for this address.
    LookedUp(&'static str, IpAddr),
    /// It keeps the first answer that it ever got.
    Cached(&'static str),
    /// It dials an address of its own choice, as `curl --resolve` does.
    Claiming(&'static str, IpAddr),
    Literal(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Speech {
    /// TCP with no name in it.
    Raw,
    Udp,
    Web {
        tls: bool,
        method: &'static str,
        path: &'static str,
    },
}

impl Speech {
    pub const KINDS: usize = 4;
}

impl Probe {
    pub fn random(random: &mut Rng, case: &Case) -> Probe {
        let name = pick(random, &NAMES);
        let speech = match random.u8(..4) {
            0 => Speech::Raw,
            1 => Speech::Udp,
            kind => Speech::Web {
                tls: kind == 2,
                method: pick(random, &METHODS),
                path: pick(random, &PATHS),
            },
        };
        let dial = match random.u8(..10) {
            0..=4 => Dial::LookedUp(name, pick(random, &case.zone[name].addresses)),
            5 => Dial::Cached(name),
            6 if matches!(speech, Speech::Web { .. }) => {
                Dial::Claiming(name, pick(random, &addresses()))
            }
            6 | 7 => Dial::Literal(pick(random, &addresses())),
            _ => Dial::Literal(pick(random, &HOMES[4]).parse().unwrap()),
        };
        let port = pick(random, &PORTS);
        Probe { dial, port, speech }
    }

    pub fn name(&self) -> Option<&'static str> {
        match self.dial {
            Dial::LookedUp(name, _) | Dial::Cached(name) | Dial::Claiming(name, _) => Some(name),
            Dial::Literal(_) => None,
        }
    }

    /// The name, or else the address as a URL spells it.
    pub fn host(&self, address: IpAddr) -> String {
        self.name()
            .map_or_else(|| bracketed(address), str::to_owned)
    }

    pub fn kind(&self, address: IpAddr) -> String {
        let protocol = match self.speech {
            Speech::Raw => "tcp",
            Speech::Udp => "udp",
            Speech::Web { tls: false, .. } => "http",
            Speech::Web { tls: true, .. } => "https",
        };
        let host = self.name().map_or("address", |_| "name");
        format!(
            "{protocol} by {host}, IPv{}",
            if address.is_ipv4() { 4 } else { 6 }
        )
    }
}

pub fn bracketed(address: IpAddr) -> String {
    match address {
        IpAddr::V4(_) => address.to_string(),
        IpAddr::V6(_) => format!("[{address}]"),
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn one_in(random: &mut Rng, chances: u8) -> bool {
    random.u8(..chances) == 0
}
