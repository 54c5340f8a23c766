//! Who may reach which port. Decided from memory, before any wake.

use http::{HeaderMap, StatusCode};
use pingora_http::RequestHeader;

use crate::browser::{self, Pass, Site, Verdict, detour, isolation};
use crate::link::OPEN_PATH;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::route::{AGENT_PORT, INTERPRETER_PORT};
use crate::signed_files::SignedFile;
use crate::{Access, Sandboxes, Token};

pub(crate) const TRAFFIC_TOKEN: [&str; 2] = ["postern-traffic-token", "e2b-traffic-access-token"];
pub(crate) const ACCESS_TOKEN: &str = "x-access-token";

const AGENT_SERVICES: [&str; 2] = ["/process.Process/", "/filesystem.Filesystem/"];
const AGENT_PAGES: [&str; 3] = ["/files", "/envs", "/metrics"];

pub(crate) enum Admission {
    Forward(Permit),
    /// The gateway answers by itself, and the sandbox neither wakes nor stays awake.
    Answer(Reply),
}

/// Proof of admission, which only this module can make.
pub(crate) struct Permit {
    access: Access,
    proof: Proof,
}

pub(crate) enum Proof {
    PublicPort,
    Token(Token),
    Signature(Token),
    Cookie(Pass),
}

impl Permit {
    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    pub fn is_token(&self, value: &[u8]) -> bool {
        self.access.traffic_token.matches(value) || self.access.access_token.matches(value)
    }
}

pub(crate) fn admit(
    sandboxes: &dyn Sandboxes,
    site: Site<'_>,
    request: &RequestHeader,
) -> Result<Admission, Refusal> {
    let (target, path, headers) = (site.target, request.uri.path(), &request.headers);
    let access = sandboxes.access(&target.id).ok_or(Refusal::NotFound)?;
    if asks_for_health(target.port, request) {
        return if sandboxes.is_reachable(&target.id) {
            Ok(Admission::Answer(Reply::new(StatusCode::NO_CONTENT)))
        } else {
            Err(Refusal::Paused)
        };
    }
    let is_for_browsers = !target.is_agent() && !target.on_api_host;
    if is_for_browsers && path == OPEN_PATH {
        return browser::entry::open(site, request, &access).map(Admission::Answer);
    }

    if is_for_browsers && path == detour::PATH {
        return detour::send_back(site, request).map(Admission::Answer);
    }
    // A preflight has no cookie to show a link by, and a public server may want to refuse it.
    let is_linked =
        |caller| !access.public || access.ingress.linked_ports.contains(&(caller, target.port));
    let preflight = isolation::preflight_origin(request).filter(|_| is_for_browsers);
    if let Some(origin) = preflight.filter(|origin| site.port_at(origin).is_some_and(is_linked))
        && offered(headers, &TRAFFIC_TOKEN, &access.traffic_token).is_none()
    {
        let grant = isolation::grant_preflight(request, origin);
        return Ok(Admission::Answer(grant));
    }

    // The SDKs send the traffic token with their calls on interpreter contexts, but no access token.
    let proof = if target.port == INTERPRETER_PORT && is_contexts(path) {
        let token = offered(headers, &TRAFFIC_TOKEN, &access.traffic_token)
            .or_else(|| offered(headers, &[ACCESS_TOKEN], &access.access_token));
        Proof::Token(token.ok_or(Refusal::ContextToken)?)
    } else if target.is_agent() {
        prove_for_agent(request, target.port, &access.access_token)?
    } else if access.public {
        let call = browser::admit_call(site, request, &access.traffic_token);
        call.filter(|_| is_for_browsers)
            .map_or(Proof::PublicPort, Proof::Cookie)
    } else if let Some(token) = offered(headers, &TRAFFIC_TOKEN, &access.traffic_token) {
        Proof::Token(token)
    } else if !is_for_browsers {
        return Err(Refusal::TrafficToken);
    } else if preflight.is_some() {
        return Err(Refusal::OtherSite);
    } else {
        match browser::admit(site, request, &access.traffic_token)? {
            Verdict::Pass(pass) => Proof::Cookie(pass),
            Verdict::Detour(reply) => return Ok(Admission::Answer(reply)),
        }
    };

    // A list of what may pass, so that no spelling of the gateway's own /init does.
    if target.port == AGENT_PORT && !AGENT_PAGES.contains(&path) && !is_agent_call(path) {
        return Err(Refusal::UnknownAgentPath);
    }
    Ok(Admission::Forward(Permit { access, proof }))
}

/// The gateway answers that itself, without waking the sandbox.
pub(crate) fn asks_for_health(port: u16, request: &RequestHeader) -> bool {
    port == AGENT_PORT && request.uri.path() == "/health"
}

fn prove_for_agent(request: &RequestHeader, port: u16, token: &Token) -> Result<Proof, Refusal> {
    if let Some(token) = offered(&request.headers, &[ACCESS_TOKEN], token) {
        return Ok(Proof::Token(token));
    }
    let signed = SignedFile::of(request)?.filter(|_| port == AGENT_PORT);
    let signer = signed.ok_or(Refusal::AccessToken)?.signer(token);
    Ok(Proof::Signature(signer.ok_or(Refusal::Signature)?.clone()))
}

/// Whether `path` is a method of one of the agent's Connect services.
pub(crate) fn is_agent_call(path: &str) -> bool {
    let mut methods = AGENT_SERVICES.iter().filter_map(|it| path.strip_prefix(it));
    methods.any(is_plain_segment)
}

/// Of the interpreter, whatever is not known to run no code.
pub(crate) fn starts_command(port: u16, path: &str) -> bool {
    match port {
        AGENT_PORT => path == "/process.Process/Start",
        INTERPRETER_PORT => !is_contexts(path) && path != "/health",
        _ => false,
    }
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

fn offered(headers: &HeaderMap, names: &[&str], token: &Token) -> Option<Token> {
    let mut values = names.iter().filter_map(|name| headers.get(*name));
    values.find_map(|value| token.matching(value.as_bytes()).cloned())
}
