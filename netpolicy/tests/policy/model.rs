//! Random policies, and a naive reading of the language that tries every rule in turn.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use postern_netpolicy::{NameSource, Protocol, Target};
use serde_json::{Value, json};

const NAMES: [&str; 5] = ["a.test", "x.a.test", "y.x.a.test", "b.test", "xa.test"];
const HOSTS: [&str; 15] = [
    "a.test",
    "x.a.test",
    "b.test",
    "*.a.test",
    "*.x.a.test",
    "*.test",
    "0.0.0.0/0",
    "192.0.2.0/24",
    "192.0.2.0/25",
    "192.0.2.64/26",
    "192.0.2.200/32",
    "10.0.0.0/8",
    "10.1.0.0/16",
    "2001:db8::/32",
    "::/0",
];
const INTERNAL_RANGES: [&str; 2] = ["10.0.0.0/8", "10.1.0.0/16"];
const PUBLIC: [&str; 6] = [
    "192.0.2.1",
    "192.0.2.65",
    "192.0.2.130",
    "192.0.2.200",
    "198.51.100.1",
    "2001:db8::1",
];
const LINK_LOCAL: &str = "169.254.0.1";
const INTERNAL: [&str; 4] = ["10.1.0.1", "10.2.0.1", "fd00::1", LINK_LOCAL];
const PORTS: [(u16, u16); 5] = [(443, 443), (80, 80), (22, 22), (20, 90), (400, 65535)];
const METHODS: [&str; 3] = ["GET", "POST", "DELETE"];
const PATTERNS: [&str; 7] = ["/**", "/a", "/a/*", "/a/**", "/a/b/**", "/*/b", "/**/c"];
const PATHS: [&str; 7] = ["/a", "/b", "/a/b", "/a/c", "/b/b", "/a/b/c", "/c/a/b"];

pub struct Model {
    default_allow: bool,
    observe: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone)]
pub struct Rule {
    allow: bool,
    host: &'static str,
    udp: bool,
    ports: Option<(u16, u16)>,
    method: Option<&'static str>,
    path: Option<&'static str>,
    internal: bool,
    /// `Some(true)` has passed, `Some(false)` is to come.
    expired: Option<bool>,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn sometimes<T: Copy>(random: &mut Rng, one_in: u8, choices: &[T]) -> Option<T> {
    (random.u8(..one_in) == 0).then(|| pick(random, choices))
}

pub fn random_target(random: &mut Rng) -> Target {
    let name = pick(random, &NAMES).parse().unwrap();
    let port = pick(random, &[22, 80, 80, 91, 443, 443, 443, 65535]);
    let ip: IpAddr = sometimes(random, 4, &INTERNAL)
        .unwrap_or(pick(random, &PUBLIC))
        .parse()
        .unwrap();
    let address = (random.u8(..4) > 0).then_some(ip.into());
    let protocol = pick(random, &[Protocol::Tcp, Protocol::Udp]);
    match random.u8(..8) {
        0 => Target::Lookup(name),
        1 => Target::Connection {
            protocol,
            name: None,
            address: Some(ip.into()),
            port,
            opaque: false,
        },
        2 | 3 => Target::Connection {
            protocol,
            name: Some((name, NameSource::Dns)),
            address,
            port,
            opaque: false,
        },
        4 => Target::Connection {
            protocol: Protocol::Tcp,
            name: Some((name, NameSource::Sni)),
            address,
            port,
            opaque: false,
        },
        _ => Target::Request {
            operation: None,
            tls: port != 80,
            host: postern_netpolicy::Host::Name(name),
            address,
            port,
            method: pick(random, &METHODS).into(),
            path: pick(random, &PATHS).into(),
        },
    }
}

impl Rule {
    fn random(random: &mut Rng, hosts: &[&'static str]) -> Rule {
        let (allow, udp) = (random.u8(..6) > 0, random.u8(..6) == 0);
        let http = !udp && random.u8(..3) == 0;
        Rule {
            allow,
            host: pick(random, hosts),
            udp,
            ports: sometimes(random, if udp { 1 } else { 2 }, &PORTS),
            method: sometimes(random, 2, &METHODS).filter(|_| http),
            path: Some(pick(random, &PATTERNS)).filter(|_| http && random.u8(..5) > 0),
            internal: allow && random.u8(..6) == 0,
            expired: sometimes(random, 4, &[true, false]),
        }
    }

    fn document(&self) -> Value {
        let mut rule = json!({
            "host": format!("{}{}", if self.udp { "udp://" } else { "" }, self.host),
            "ports": self.ports.map(|(first, last)| format!("{first}-{last}")),
            "methods": self.method,
            "paths": self.path,
            "internal": self.internal.then_some(true),
            "until": self.expired.map(|past| if past { "2020-01-01T00:00:00Z" } else { "2040-01-01T00:00:00Z" }),
        });
        rule.as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        rule
    }

    fn is_range(&self) -> bool {
        self.host.contains('/')
    }

    fn is_http(&self) -> bool {
        self.method.is_some() || self.path.is_some()
    }

    fn is_live(&self) -> bool {
        self.expired != Some(true)
    }

    fn has_host(&self, target: &Target) -> bool {
        match (self.host.parse::<IpNet>(), self.host.strip_prefix('*')) {
            (Ok(range), _) => target
                .destination()
                .is_some_and(|at| range.contains(&at.ip)),
            (_, Some(suffix)) => target
                .name()
                .is_some_and(|name| name.as_str().ends_with(suffix)),
            (_, None) => target.name().is_some_and(|name| name.as_str() == self.host),
        }
    }

    fn has_port(&self, port: u16) -> bool {
        match self.ports {
            Some((first, last)) => first <= port && port <= last,
            None => !self.allow || self.is_range() || port == 80 || port == 443,
        }
    }

    fn has_protocol(&self, protocol: Protocol) -> bool {
        self.udp == (protocol == Protocol::Udp) || (!self.allow && !self.udp)
    }

    fn has_request(&self, method: &str, path: &str) -> bool {
        let segments = |text: &'_ str| text.split('/').map(String::from).collect::<Vec<_>>();
        self.method.is_none_or(|own| own == method)
            && self
                .path
                .is_none_or(|own| glob(&segments(own), &segments(path)))
    }
}

fn glob(pattern: &[String], path: &[String]) -> bool {
    match pattern {
        [] => path.is_empty(),
        [first, rest @ ..] if first == "**" => {
            (0..=path.len()).any(|skip| glob(rest, &path[skip..]))
        }
        [first, rest @ ..] => {
            path.first().is_some_and(|own| first == "*" || first == own) && glob(rest, &path[1..])
        }
    }
}

impl Model {
    /// Some policies have few hosts and many rules, to reach the index's crowded buckets.
    pub fn random(random: &mut Rng) -> Model {
        let hosts: Vec<_> = (0..pick(random, &[1, 2, 4, 15]))
            .map(|_| pick(random, &HOSTS))
            .collect();
        Model {
            default_allow: random.u8(..3) == 0,
            observe: random.u8(..6) == 0,
            rules: (0..pick(random, &[1, 3, 8, 14, 30]))
                .map(|_| Rule::random(random, &hosts))
                .collect(),
        }
    }

    pub fn edited(&self, random: &mut Rng) -> Model {
        let mut rules = self.rules.clone();
        rules.remove(random.usize(..rules.len()));
        rules.extend(random.bool().then(|| Rule::random(random, &HOSTS)));
        Model { rules, ..*self }
    }

    pub fn text(&self) -> String {
        let list = |allow| {
            self.rules
                .iter()
                .filter(|rule| rule.allow == allow)
                .map(Rule::document)
                .collect::<Vec<_>>()
        };
        json!({
            "default": if self.default_allow { "allow" } else { "deny" },
            "mode": if self.observe { "observe" } else { "enforce" },
            "allow": list(true),
            "deny": list(false),
        })
        .to_string()
    }

    pub fn allows(&self, target: &Target, as_ceiling: bool) -> bool {
        let open = self.default_allow || (self.observe && !as_ceiling);
        let mut rules: Vec<_> = self
            .rules
            .iter()
            .filter(|rule| rule.has_host(target))
            .collect();
        let Some((protocol, port)) = target.port() else {
            rules.retain(|rule| rule.is_live());
            let is_bare = |rule: &&Rule| !rule.udp && rule.ports.is_none() && !rule.is_http();
            return !rules.iter().any(|rule| !rule.allow && is_bare(rule))
                && (open || rules.iter().any(|rule| rule.allow));
        };
        rules.retain(|rule| rule.has_port(port));
        let opaque = protocol == Protocol::Udp
            || matches!(
                target,
                Target::Connection {
                    name: Some((_, NameSource::Dns)),
                    ..
                }
            );
        if opaque
            && rules
                .iter()
                .any(|rule| rule.is_http() && (rule.allow || rule.is_live()))
        {
            return false;
        }
        let narrowed = rules.iter().any(|rule| rule.allow && rule.is_http());
        rules.retain(|rule| rule.is_live() && rule.has_protocol(protocol));
        rules.retain(|rule| match target {
            Target::Request { method, path, .. } => rule.has_request(method, path),
            _ => rule.allow || !rule.is_http(),
        });
        if rules.iter().any(|rule| !rule.allow) {
            return false;
        }
        rules.retain(|rule| !opaque || rule.is_range() || rule.ports.is_some());
        if let Some(ip) = target
            .destination()
            .map(|at| at.ip.to_string())
            .filter(|ip| INTERNAL.contains(&&**ip))
            && !rules.iter().any(|rule| {
                INTERNAL_RANGES.contains(&rule.host) || (rule.internal && ip != LINK_LOCAL)
            })
        {
            return false;
        }
        if narrowed {
            return rules.iter().any(|rule| rule.is_http());
        }
        let restricts_names = self
            .rules
            .iter()
            .any(|rule| !rule.is_range() && (!rule.allow || rule.is_http()));
        !rules.is_empty()
            || (open && !(restricts_names && (protocol, port) == (Protocol::Udp, 443)))
    }
}
