//! Which sandbox and port a request is for.

use http::HeaderMap;
use http::header::HOST;
pub(crate) use postern_protocol::{AGENT_PORT, INTERPRETER_PORT};

use crate::browser::accepts_html;
use crate::refusal::Refusal;

pub(crate) const SANDBOX_ID: &str = "e2b-sandbox-id";
pub(crate) const SANDBOX_PORT: &str = "e2b-sandbox-port";

/// What is left of a DNS label after `65535-`.
const MAX_ID: usize = 57;

/// An id has 20 characters.
const LONGER_THAN_WORDS: usize = 18;

/// The host name at which a sandbox's port is served.
pub fn port_host(port: u16, id: &str, domain: &str) -> String {
    format!("{port}-{id}.{domain}")
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub id: String,
    pub port: u16,
    /// Named by headers, so to a browser the guest speaks with the API's origin.
    pub on_api_host: bool,
}

impl Target {
    pub fn is_agent(&self) -> bool {
        matches!(self.port, AGENT_PORT | INTERPRETER_PORT)
    }
}

pub(crate) struct Router {
    /// The domain with a leading dot.
    suffix: String,
}

impl Router {
    pub fn new(domain: &str) -> Self {
        let suffix = format!(".{}", bare_name(domain));
        Self { suffix }
    }

    /// `None` is the API. The host name wins, so a page cannot steer its origin elsewhere.
    pub fn target(&self, headers: &HeaderMap) -> Result<Option<Target>, Refusal> {
        let host = bare_name(single(headers, HOST.as_str())?.unwrap_or_default());
        if let Some((port, id)) = self.port_and_id(&host) {
            return target(id, port, false).map(Some);
        }
        match (single(headers, SANDBOX_ID)?, single(headers, SANDBOX_PORT)?) {
            (Some(id), Some(port)) => target(id, port, true).map(Some),
            (None, None) if accepts_html(headers) && self.resembles_port_host(&host) => {
                Err(Refusal::Mistyped)
            }
            (None, None) => Ok(None),
            _ => Err(Refusal::Malformed(
                "send both E2b-Sandbox-Id and E2b-Sandbox-Port, or neither",
            )),
        }
    }

    /// With its leading dot.
    pub fn suffix(&self) -> &str {
        &self.suffix
    }

    /// The port and sandbox that an origin belongs to, whatever its scheme and TCP port.
    pub fn owner_of(&self, origin: &str) -> Option<(u16, String)> {
        let host = bare_name(origin.split_once("://")?.1);
        let (port, id) = self.port_and_id(&host)?;
        Some((port.parse().ok()?, id.to_owned()))
    }

    /// The API may have any other name under the domain.
    fn resembles_port_host(&self, host: &str) -> bool {
        let name = host.strip_suffix(&self.suffix).unwrap_or_default();
        name.starts_with(|c: char| c.is_ascii_digit())
            || name
                .split(['-', '.', '_'])
                .any(|word| word.len() >= LONGER_THAN_WORDS)
    }

    fn port_and_id<'host>(&self, host: &'host str) -> Option<(&'host str, &'host str)> {
        let (port, id) = host.strip_suffix(&self.suffix)?.split_once('-')?;
        is_number(port).then_some((port, id))
    }
}

fn target(id: &str, port: &str, on_api_host: bool) -> Result<Target, Refusal> {
    // One spelling per port, so one origin per port.
    let is_plain = is_number(port) && !port.starts_with('0');
    let port = port.parse().ok().filter(|_| is_plain);
    let port = port.ok_or(Refusal::Malformed(
        "the sandbox port must be a number from 1 to 65535",
    ))?;
    if id.is_empty() || id.len() > MAX_ID {
        return Err(Refusal::Malformed(
            "the sandbox id must have 1 to 57 characters",
        ));
    }
    Ok(Target {
        id: id.to_owned(),
        port,
        on_api_host,
    })
}

fn single<'map>(headers: &'map HeaderMap, name: &str) -> Result<Option<&'map str>, Refusal> {
    let mut values = headers.get_all(name).iter().map(|value| value.to_str());
    match (values.next(), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value)),
        _ => Err(Refusal::Malformed(
            "Host, E2b-Sandbox-Id and E2b-Sandbox-Port may each appear once, in ASCII",
        )),
    }
}

/// In lower case, without port or trailing dot.
fn bare_name(host: &str) -> String {
    let name = host.split_once(':').map_or(host, |(name, _)| name);
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(host: &str) -> Result<Option<(u16, String)>, Refusal> {
        let headers = HeaderMap::from_iter([(HOST, host.parse().unwrap())]);
        let target = Router::new("Sandboxes.Test:7070").target(&headers)?;
        Ok(target.map(|target| (target.port, target.id)))
    }

    #[test]
    fn the_longest_port_host_is_one_label_and_parses_back() {
        let id = "z9".repeat(10);
        let host = port_host(u16::MAX, &id, "sandboxes.test");
        let label = host.split('.').next().unwrap();
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        assert!(label.len() <= 63 && label.bytes().all(is_allowed));
        assert_eq!(route(&host), Ok(Some((u16::MAX, id))));
    }

    #[test]
    fn case_port_and_trailing_dot_do_not_matter() {
        for host in ["80-ABC.SANDBOXES.test", "80-abc.sandboxes.test.:443"] {
            assert_eq!(route(host), Ok(Some((80, "abc".into()))), "{host}");
        }
    }

    #[test]
    fn other_hosts_are_the_api() {
        for host in [
            "sandboxes.test",
            "api.sandboxes.test",
            "my-gateway.sandboxes.test",
            "80-abc.othersandboxes.test",
            "80-abc.sandboxes.test.example.test",
            "[::1]:7070",
            "",
        ] {
            assert_eq!(route(host), Ok(None), "{host}");
        }
    }

    #[test]
    fn impossible_ports_and_ids_are_refused() {
        let long = format!("80-{}", "a".repeat(58));
        for label in ["0-abc", "65536-abc", "080-abc", "80-", &long] {
            let outcome = route(&format!("{label}.sandboxes.test"));
            assert!(matches!(outcome, Err(Refusal::Malformed(_))), "{label}");
        }
    }
}
