//! What a sandbox asks for, and its one-line text form.

use std::fmt::{self, Write};
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::address::is_internal;
use crate::git::{InvalidRef, RECEIVE_PACK, RefUpdate};
use crate::host::{Host, HostError, Hostname};
use crate::operation::{Call, CallKind, Dialect, InvalidCall, Operation};
use crate::text::quoted;

const MAX_SHOWN_METHOD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

/// How the gateway knows the name of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NameSource {
    Sni,
    HostHeader,
    /// Not spoken by the client: the address was handed out for this name.
    Dns,
}

/// The address that is, or would be, dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub ip: IpAddr,
    /// The host's own addresses are internal, whatever range they lie in.
    pub host_owned: bool,
}

/// `address` is `None` until the name is resolved. Ask again with the address before dialling it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Lookup(Hostname),
    Connection {
        protocol: Protocol,
        name: Option<(Hostname, NameSource)>,
        address: Option<Destination>,
        port: u16,
        /// Known to be neither TLS nor HTTP. [`NameSource::Dns`] says the same of a name.
        opaque: bool,
    },
    Request {
        tls: bool,
        host: Host,
        address: Option<Destination>,
        port: u16,
        method: String,
        /// As sent, without the query.
        path: String,
        /// One of those in its body.
        operation: Option<Operation>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error("{0} is not a port: ports run from 1 to 65535")]
    Port(String),
    #[error(transparent)]
    Ref(#[from] InvalidRef),
    #[error("a push is written like `PUSH https://github.com/acme/app main`")]
    Push,
    #[error(transparent)]
    Name(#[from] InvalidCall),
    #[error(
        "a call is written like `MCP URL TOOL`, `MCP URL method resources/read` or `GRAPHQL URL mutation FIELD`"
    )]
    Call,
    #[error(
        "{0} is not a target: write a name, `host:port`, `udp://host:port`, a URL, `METHOD URL`, `PUSH URL BRANCH`, `MCP URL TOOL` or `GRAPHQL URL query FIELD`"
    )]
    Shape(String),
}

impl Destination {
    pub fn is_internal(&self) -> bool {
        self.host_owned || is_internal(self.ip)
    }
}

impl From<IpAddr> for Destination {
    /// An address that is not one of the host's own.
    fn from(ip: IpAddr) -> Self {
        Self {
            ip,
            host_owned: false,
        }
    }
}

impl Target {
    /// Longer paths are cut in the text form, which bounds a log record.
    pub const MAX_SHOWN_PATH: usize = 2048;

    pub fn name(&self) -> Option<&Hostname> {
        match self {
            Target::Lookup(name) => Some(name),
            Target::Connection { name, .. } => name.as_ref().map(|(name, _)| name),
            Target::Request { host, .. } => match host {
                Host::Name(name) => Some(name),
                Host::Address(_) => None,
            },
        }
    }

    /// The address to be dialled, else the one that a request has for its host.
    pub fn destination(&self) -> Option<Destination> {
        let destination = match self {
            Target::Lookup(_) => None,
            Target::Request {
                address: None,
                host: Host::Address(ip),
                ..
            } => Some((*ip).into()),
            Target::Connection { address, .. } | Target::Request { address, .. } => *address,
        }?;
        Some(Destination {
            ip: destination.ip.to_canonical(),
            ..destination
        })
    }

    /// The protocol and port, which a lookup lacks.
    pub fn port(&self) -> Option<(Protocol, u16)> {
        match self {
            Target::Lookup(_) => None,
            Target::Connection { protocol, port, .. } => Some((*protocol, *port)),
            Target::Request { port, .. } => Some((Protocol::Tcp, *port)),
        }
    }

    /// The same target once its address is known.
    pub fn at(mut self, destination: Destination) -> Target {
        if let Target::Connection { address, .. } | Target::Request { address, .. } = &mut self {
            *address = Some(destination);
        }
        self
    }

    /// The same request, with this in its body.
    pub fn performing(mut self, performed: Operation) -> Target {
        if let Target::Request { operation, .. } = &mut self {
            *operation = Some(performed);
        }
        self
    }

    pub fn operation(&self) -> Option<&Operation> {
        match self {
            Target::Request { operation, .. } => operation.as_ref(),
            _ => None,
        }
    }

    pub fn push(&self) -> Option<&RefUpdate> {
        self.operation()?.push()
    }

    /// Its name, else its address.
    pub fn host(&self) -> Option<Host> {
        let name = self.name().cloned().map(Host::Name);
        name.or_else(|| Some(Host::Address(self.destination()?.ip)))
    }

    /// Host, protocol and port in the syntax of a rule.
    pub(crate) fn endpoint(&self) -> Option<String> {
        let host = match self.host()? {
            Host::Name(name) => name.in_rule().to_owned(),
            address => address.to_string(),
        };
        match self.port() {
            None => Some(host),
            Some((_, 0)) => None,
            Some((Protocol::Tcp, port)) => Some(format!("{host}:{port}")),
            Some((Protocol::Udp, port)) => Some(format!("udp://{host}:{port}")),
        }
    }

    pub(crate) fn connection(protocol: Protocol, host: Host, port: u16) -> Target {
        let source = match (protocol, port) {
            (Protocol::Udp, _) => NameSource::Dns,
            (Protocol::Tcp, 80) => NameSource::HostHeader,
            (Protocol::Tcp, _) => NameSource::Sni,
        };
        let (name, address) = match host {
            Host::Name(name) => (Some((name, source)), None),
            Host::Address(ip) => (None, Some(ip.into())),
        };
        Target::Connection {
            protocol,
            name,
            address,
            port,
            opaque: false,
        }
    }

    pub(crate) fn request(tls: bool, host: Host, port: u16, method: &str, path: String) -> Target {
        Target::Request {
            tls,
            host,
            address: None,
            port,
            method: method.into(),
            path,
            operation: None,
        }
    }

    /// The same connection from a client that speaks neither TLS nor HTTP.
    pub(crate) fn into_opaque(mut self) -> Target {
        match &mut self {
            Target::Connection {
                name: Some((_, source)),
                ..
            } => *source = NameSource::Dns,
            Target::Connection {
                protocol: Protocol::Tcp,
                opaque,
                ..
            } => *opaque = true,
            _ => {}
        }
        self
    }
}

/// `host:port` is a client that names the host by TLS or HTTP; `tcp://host:port` is one that
/// does not, such as SSH. A URL alone is a GET.
impl FromStr for Target {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let shape = || TargetError::Shape(quoted(text));
        let words: Vec<&str> = text.split_whitespace().take(5).collect();
        let first = words.first().unwrap_or(&"");
        if let Some(dialect) = Dialect::ALL
            .into_iter()
            .find(|it| first.eq_ignore_ascii_case(it.key()))
            && words.len() > 1
        {
            return parse_call(dialect, &words[1..]);
        }
        let (method, location) = match words[..] {
            [push, url, update] if push.eq_ignore_ascii_case("PUSH") => {
                return parse_push(url, update);
            }
            [push, _] if push.eq_ignore_ascii_case("PUSH") => return Err(TargetError::Push),
            [method, url] if method.bytes().all(is_method_byte) => (Some(method), url),
            [location] => (None, location),
            _ => return Err(shape()),
        };
        let (scheme, rest) = location.split_once("://").unwrap_or(("", location));
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // A user and password play no part, and must not be quoted in an error.
        let (host, port) = host_and_port(authority.rsplit('@').next().unwrap_or(authority))?;
        let scheme = scheme.to_ascii_lowercase();
        if let "http" | "https" | "ws" | "wss" = scheme.as_str() {
            let tls = matches!(scheme.as_str(), "https" | "wss");
            let path = path.split(['?', '#']).next().unwrap_or_default();
            let path = if path.is_empty() { "/" } else { path };
            let port = port.unwrap_or(if tls { 443 } else { 80 });
            let method = method.unwrap_or("GET").to_ascii_uppercase();
            return Ok(Target::request(tls, host, port, &method, path.into()));
        }
        match (scheme.as_str(), host, port) {
            ("postgres" | "postgresql", host, port) if method.is_none() => {
                Ok(Target::connection(Protocol::Tcp, host, port.unwrap_or(5432)).into_opaque())
            }
            _ if method.is_some() || !path.is_empty() => Err(shape()),
            ("", Host::Name(name), None) => Ok(Target::Lookup(name)),
            ("", host, Some(port)) => Ok(Target::connection(Protocol::Tcp, host, port)),
            ("tcp", host, Some(port)) => {
                Ok(Target::connection(Protocol::Tcp, host, port).into_opaque())
            }
            ("udp", host, Some(port)) => Ok(Target::connection(Protocol::Udp, host, port)),
            _ => Err(shape()),
        }
    }
}

fn parse_push(url: &str, update: &str) -> Result<Target, TargetError> {
    let mut target = url.parse()?;
    let Target::Request { method, path, .. } = &mut target else {
        return Err(TargetError::Push);
    };
    *method = "POST".into();
    *path = format!("{}/{RECEIVE_PACK}", path.trim_end_matches('/'));
    Ok(target.performing(Operation::Push(update.parse()?)))
}

fn parse_call(dialect: Dialect, words: &[&str]) -> Result<Target, TargetError> {
    let (url, kind, name) = match (dialect, words) {
        (Dialect::Mcp, [url, name]) => (url, Some(CallKind::Tool), name),
        (Dialect::Mcp, [url, "method", name]) => (url, Some(CallKind::Method), name),
        (Dialect::GraphQl, [url, kind, name]) => (
            url,
            dialect.kinds().iter().copied().find(|it| it.key() == *kind),
            name,
        ),
        _ => return Err(TargetError::Call),
    };
    let mut target = url.parse()?;
    let (Target::Request { method, .. }, Some(kind)) = (&mut target, kind) else {
        return Err(TargetError::Call);
    };
    *method = "POST".into();
    Ok(target.performing(Operation::Call(Call::new(kind, name)?)))
}

fn host_and_port(authority: &str) -> Result<(Host, Option<u16>), TargetError> {
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let number = port.parse().ok().filter(|&number| number != 0);
            let number = number.ok_or_else(|| TargetError::Port(quoted(port)))?;
            Ok((host.parse()?, Some(number)))
        }
        _ => Ok((authority.parse()?, None)),
    }
}

fn is_method_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_".contains(&byte)
}

/// The path without its query, in printable ASCII and of bounded length.
pub(crate) fn shown_path(path: &str) -> String {
    let mut shown = String::from(if path.starts_with('/') { "" } else { "/" });
    let before_query = path.bytes().take_while(|byte| !b"?#".contains(byte));
    for byte in before_query {
        if shown.len() >= Target::MAX_SHOWN_PATH {
            break;
        } else if byte.is_ascii_graphic() {
            shown.push(byte.into());
        } else {
            shown += percent_encoding::percent_encode_byte(byte);
        }
    }
    shown
}

/// Printable text of bounded length, whatever the guest sent.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Lookup(name) => name.fmt(f),
            Target::Connection { protocol, port, .. } => {
                let scheme = match protocol {
                    Protocol::Tcp => "",
                    Protocol::Udp => "udp://",
                };
                match self.host() {
                    Some(host) => write!(f, "{scheme}{host}:{port}"),
                    None => write!(f, "{scheme}?:{port}"),
                }
            }
            Target::Request {
                tls,
                host,
                port,
                method,
                path,
                operation,
                ..
            } => {
                let (method, path) = match (operation, path.rsplit_once('/')) {
                    (Some(Operation::Push(_)), Some((repository, _))) => ("PUSH", repository),
                    (Some(Operation::Call(call)), _) if call.kind().dialect() == Dialect::Mcp => {
                        ("MCP", path.as_str())
                    }
                    (Some(Operation::Call(_)), _) => ("GRAPHQL", path.as_str()),
                    _ => (method.as_str(), path.as_str()),
                };
                for byte in method.bytes().take(MAX_SHOWN_METHOD) {
                    let shown = if is_method_byte(byte) { byte } else { b'_' };
                    f.write_char(shown.into())?;
                }
                let (scheme, usual_port) = if *tls { ("https", 443) } else { ("http", 80) };
                write!(f, " {scheme}://{host}")?;
                if *port != usual_port {
                    write!(f, ":{port}")?;
                }
                f.write_str(&shown_path(path))?;
                match operation {
                    Some(Operation::Push(update)) => write!(f, " {update}"),
                    Some(Operation::Call(call)) => write!(f, " {}", call.words()),
                    None => Ok(()),
                }
            }
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Protocol::Tcp => "tcp",
            Protocol::Udp => "udp",
        })
    }
}
