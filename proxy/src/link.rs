//! Signed links, which let a browser into a private port.
//!
//! Nothing is stored: the traffic token is the key, so rotating it revokes every link.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::Token;
use crate::route::{AGENT_PORT, INTERPRETER_PORT};

pub(crate) const OPEN_PATH: &str = "/.postern/open";
/// Each is a redirect, and browsers follow only 20.
const MAX_OTHER_PORTS: usize = 8;
const MAX_PATH: usize = 2048;
const NOT_IN_LOCATION: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'\\')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'`');

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub port: u16,
    /// Further ports of the sandbox, which the pages of `port` may call.
    pub also: Vec<u16>,
    /// Where the browser ends up, with any query and fragment. Empty means `/`.
    pub path: String,
    pub expires: SystemTime,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    #[error("a link's port must be a number from 1 to 65535")]
    NoPort,
    #[error("port {0} belongs to the sandbox's agent, which links do not open")]
    AgentPort(u16),
    #[error("a link can open at most {MAX_OTHER_PORTS} further ports")]
    TooManyPorts,
    #[error("a link's path must start with a single /, like /docs?page=2")]
    NotAPath,
    #[error("a link's path can have at most {MAX_PATH} bytes once it is escaped")]
    PathTooLong,
}

impl Link {
    pub(crate) const MAX_PORTS: usize = 1 + MAX_OTHER_PORTS;
    /// The path and query to put after `SCHEME://PORT-ID.DOMAIN`.
    pub fn sign(&self, sandbox_id: &str, traffic_token: &Token) -> Result<String, LinkError> {
        let mut ports = vec![self.port];
        for &port in &self.also {
            if !ports.contains(&port) {
                ports.push(port);
            }
            if ports.len() > Link::MAX_PORTS {
                return Err(LinkError::TooManyPorts);
            }
        }
        for &port in &ports {
            match port {
                0 => return Err(LinkError::NoPort),
                AGENT_PORT | INTERPRETER_PORT => return Err(LinkError::AgentPort(port)),
                _ => {}
            }
        }
        let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
        let path = URL_SAFE_NO_PAD.encode(local_path(&self.path)?);
        let claims = format!("{}.{}.{path}", ports.join("-"), unix_seconds(self.expires));
        let signature = signature(traffic_token, "link", sandbox_id, &claims);
        Ok(format!("{OPEN_PATH}?link={claims}.{signature}"))
    }

    /// Reads the `link` parameter of a URL from [`sign`](Self::sign), expired or not.
    pub(crate) fn verify(text: &str, sandbox_id: &str, traffic_token: &Token) -> Option<Link> {
        let (claims, offered) = text.rsplit_once('.')?;
        if !is_signature(offered, traffic_token, "link", sandbox_id, claims) {
            return None;
        }
        let (ports, rest) = claims.split_once('.')?;
        let (expires, path) = rest.split_once('.')?;
        let mut ports = ports.split('-').map(|port| port.parse().ok());
        let path = String::from_utf8(URL_SAFE_NO_PAD.decode(path).ok()?).ok()?;
        Some(Link {
            port: ports.next()??,
            also: ports.collect::<Option<_>>()?,
            path: local_path(&path).ok()?,
            expires: UNIX_EPOCH.checked_add(Duration::from_secs(expires.parse().ok()?))?,
        })
    }
}

/// Escapes `path` for a `Location` header, in which no browser can take it for another host.
fn local_path(path: &str) -> Result<String, LinkError> {
    if path.is_empty() {
        return Ok("/".into());
    }
    if !path.starts_with('/') || path.starts_with("//") {
        return Err(LinkError::NotAPath);
    }
    let escaped = utf8_percent_encode(path, NOT_IN_LOCATION).to_string();
    let fits = escaped.len() <= MAX_PATH;
    fits.then_some(escaped).ok_or(LinkError::PathTooLong)
}

/// `purpose` keeps a signature of one kind from passing for another.
pub(crate) fn signature(token: &Token, purpose: &str, sandbox_id: &str, claims: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, token.expose().as_bytes());
    let message = format!("postern {purpose}\n{sandbox_id}\n{claims}");
    // Hex, because chat programs drop a final `-` or `_` from a URL. 128 bits are plenty.
    hex::encode(&hmac::sign(&key, message.as_bytes()).as_ref()[..16])
}

pub(crate) fn is_signature(
    offered: &str,
    token: &Token,
    purpose: &str,
    sandbox_id: &str,
    claims: &str,
) -> bool {
    let expected = signature(token, purpose, sandbox_id, claims);
    expected.as_bytes().ct_eq(offered.as_bytes()).into()
}

pub(crate) fn unix_seconds(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH);
    since.map_or(0, |since| since.as_secs())
}
