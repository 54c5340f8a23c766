//! Who may reach which port. Decided from memory, before any wake.

use http::HeaderMap;
use pingora_http::RequestHeader;

use crate::refusal::Refusal;
use crate::route::{AGENT_PORT, INTERPRETER_PORT, Target};
use crate::signed_files::SignedFile;
use crate::{Access, Sandboxes, Token};

pub(crate) const TRAFFIC_TOKEN: [&str; 2] = ["postern-traffic-token", "e2b-traffic-access-token"];
pub(crate) const ACCESS_TOKEN: &str = "x-access-token";

const AGENT_SERVICES: [&str; 2] = ["/process.Process/", "/filesystem.Filesystem/"];
const AGENT_PAGES: [&str; 3] = ["/files", "/envs", "/metrics"];

pub(crate) enum Admission {
    Forward(Permit),
    /// The agent's health check, which must not wake the sandbox or keep it awake.
    Healthy,
}

/// Proof of admission, which only this module can make.
pub(crate) struct Permit(Access);

impl Permit {
    pub fn is_token(&self, value: &[u8]) -> bool {
        self.0.traffic_token.matches(value) || self.0.access_token.matches(value)
    }
}

pub(crate) fn admit(
    sandboxes: &dyn Sandboxes,
    target: &Target,
    request: &RequestHeader,
) -> Result<Admission, Refusal> {
    let (path, headers) = (request.uri.path(), &request.headers);
    let access = sandboxes.access(&target.id).ok_or(Refusal::NotFound)?;
    if target.port == AGENT_PORT && path == "/health" {
        let is_reachable = sandboxes.is_reachable(&target.id);
        return is_reachable
            .then_some(Admission::Healthy)
            .ok_or(Refusal::NotFound);
    }

    // The SDKs send no access token with their calls on interpreter contexts.
    let is_context_call = target.port == INTERPRETER_PORT && is_contexts(path);
    if target.is_agent() && !is_context_call {
        if !offers(headers, &[ACCESS_TOKEN], &access.access_token) {
            let signed = SignedFile::of(request)?.filter(|_| target.port == AGENT_PORT);
            let signed = signed.ok_or(Refusal::AccessToken)?;
            if !signed.is_signed_with(&access.access_token) {
                return Err(Refusal::Signature);
            }
        }
    } else if !access.public && !offers(headers, &TRAFFIC_TOKEN, &access.traffic_token) {
        return Err(Refusal::TrafficToken);
    }

    // A list of what may pass, so that no spelling of the gateway's own /init does.
    if target.port == AGENT_PORT && !AGENT_PAGES.contains(&path) && !is_agent_call(path) {
        return Err(Refusal::UnknownAgentPath);
    }
    Ok(Admission::Forward(Permit(access)))
}

/// Whether `path` is a method of one of the agent's Connect services.
pub(crate) fn is_agent_call(path: &str) -> bool {
    let mut methods = AGENT_SERVICES
        .iter()
        .filter_map(|service| path.strip_prefix(service));
    methods.any(is_plain_segment)
}

fn is_contexts(path: &str) -> bool {
    let below = path.strip_prefix("/contexts/");
    path == "/contexts" || below.is_some_and(|rest| rest.split('/').all(is_plain_segment))
}

/// No dots or escapes, which a server could resolve to another path.
fn is_plain_segment(segment: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    !segment.is_empty() && segment.bytes().all(is_plain)
}

fn offers(headers: &HeaderMap, names: &[&str], token: &Token) -> bool {
    let mut offered = names.iter().filter_map(|name| headers.get(*name));
    offered.any(|value| token.matches(value.as_bytes()))
}
