//! The guest's own keys. Beside ours, one could send data to someone else's account.

use http::header::SEC_WEBSOCKET_PROTOCOL;
use http::{HeaderMap, HeaderName, HeaderValue, request};
use postern_netpolicy::{Credential, CredentialKind, Hostname};

use super::query;
use crate::gate::Reason;

/// With `-`, `_` and `.` left out, as in the lists below.
const HEADERS: [&str; 6] = [
    "cookie",
    "xauthkey",
    "xfunctionskey",
    "xamzsecuritytoken",
    "xvaulttoken",
    "xconsultoken",
];
/// Of the names of headers and parameters.
const ENDINGS: [&str; 10] = [
    "authorization",
    "apikey",
    "apitoken",
    "accesstoken",
    "authtoken",
    "bearertoken",
    "privatetoken",
    "jobtoken",
    "deploytoken",
    "subscriptionkey",
];

/// A browser cannot set a WebSocket's headers, so these APIs take a key as a subprotocol.
const SUBPROTOCOLS: [&[u8]; 2] = [
    b"openai-insecure-api-key.",
    b"base64url.bearer.authorization.k8s.io.",
];

pub(super) struct OtherKeys {
    /// `key` and `token` are a key only where the service is known to take one there.
    parameters: Vec<String>,
    kept: Vec<String>,
    placeholder: String,
}

impl OtherKeys {
    pub fn new(credential: &Credential, host: &Hostname) -> OtherKeys {
        let is_google = host.as_str().ends_with(".googleapis.com")
            || matches!(&credential.kind, CredentialKind::Header { header, .. } if header == "x-goog-api-key");
        let mut parameters = Vec::from_iter(credential.form_field.as_deref().map(plain));
        parameters.extend(is_google.then(|| "key".into()));
        parameters.extend((host.as_str() == "slack.com").then(|| "token".into()));
        if let CredentialKind::Query { parameter } = &credential.kind {
            parameters.push(plain(parameter));
        }
        OtherKeys {
            parameters,
            kept: credential.keep.iter().map(|name| plain(name)).collect(),
            placeholder: credential.placeholder().into(),
        }
    }

    pub fn is_header(&self, name: &HeaderName) -> bool {
        holds_key(name) && !self.kept.contains(&plain(name.as_str()))
    }

    /// Of a query or a form, with its escapes decoded.
    pub fn is_parameter(&self, name: &str) -> bool {
        let name = plain(query::stem(name));
        (has_ending(&name) || self.parameters.contains(&name)) && !self.kept.contains(&name)
    }

    pub fn is_placeholder(&self, value: &[u8]) -> bool {
        value == self.placeholder.as_bytes()
    }

    /// Returns the names of those that were more than a placeholder.
    pub fn remove(&self, head: &mut request::Parts) -> Result<Vec<String>, Reason> {
        let is_real =
            |value: &[u8]| memchr::memmem::find(value, self.placeholder.as_bytes()).is_none();
        let mut removed = Vec::new();
        for name in Vec::from_iter(head.headers.keys().filter(|it| self.is_header(it)).cloned()) {
            if (head.headers.get_all(&name).iter()).any(|value| is_real(value.as_bytes())) {
                removed.push(name.to_string());
            }
            head.headers.remove(name);
        }
        if !self.kept.contains(&plain(SEC_WEBSOCKET_PROTOCOL.as_str()))
            && (remove_subprotocols(&mut head.headers).iter()).any(|key| is_real(key))
        {
            removed.push(SEC_WEBSOCKET_PROTOCOL.to_string());
        }
        let mut has_any = false;
        for (name, value) in query::pairs(head.uri.query().unwrap_or_default().as_bytes()) {
            if self.is_parameter(&name) {
                has_any = true;
                removed.extend(is_real(value.as_bytes()).then(|| name.into_owned()));
            }
        }
        if has_any {
            query::rewrite_where(&mut head.uri, |name| self.is_parameter(name), None)?;
        }
        Ok(removed)
    }
}

/// Returns those that held a key.
fn remove_subprotocols(headers: &mut HeaderMap) -> Vec<Vec<u8>> {
    let offered = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let offered = offered.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let (keys, others): (Vec<_>, Vec<_>) = (offered.map(|item| item.trim_ascii().to_vec()))
        .partition(|item| {
            let item = item.to_ascii_lowercase();
            SUBPROTOCOLS.iter().any(|start| item.starts_with(start))
        });
    if !keys.is_empty() {
        headers.remove(SEC_WEBSOCKET_PROTOCOL);
        let others = HeaderValue::from_bytes(&others.join(&b", "[..])).ok();
        let others = others.filter(|value| !value.is_empty());
        headers.extend(others.map(|value| (SEC_WEBSOCKET_PROTOCOL, value)));
    }
    keys
}

pub(crate) fn holds_key(header: &HeaderName) -> bool {
    let name = plain(header.as_str());
    HEADERS.contains(&&*name) || has_ending(&name)
}

/// Without case or separators, so that one list entry covers `X-Api-Key`, `api_key` and `apiKey`.
fn plain(name: &str) -> String {
    let letters = name.chars().filter(|c| !"-_. $".contains(*c));
    letters.flat_map(char::to_lowercase).collect()
}

fn has_ending(name: &str) -> bool {
    ENDINGS.iter().any(|ending| name.ends_with(ending))
}
