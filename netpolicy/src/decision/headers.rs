//! Headers that are set on HTTPS requests to a host. Unlike a credential's rule, they admit nothing.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use crate::host::Hostname;
use crate::language::RESERVED_HEADERS;
use crate::target::{NameSource, Protocol, Target};

const HTTPS: u16 = 443;
const MAX_HOSTS: usize = 100;
const MAX_HEADERS: usize = 32;
const MAX_VALUE: usize = 8192;
const PLACEHOLDER: &str = "${e2b.";
const SECRET: &str = "secrets.";
const IDENTITY: &str = "identity.tokens.";
/// Leads the name of a secret that is known only by a random placeholder.
const RANDOMIZED: &str = "v2.";

/// By a name, or by `.` and a suffix.
#[derive(Debug, Default)]
pub struct HeaderRules(HashMap<String, Arc<HeaderRule>>);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct HeaderRule(pub Vec<HeaderTemplate>);

#[derive(PartialEq, Eq)]
pub struct HeaderTemplate {
    /// In lower case.
    pub name: String,
    pub pieces: Vec<Piece>,
    /// It is set only if the guest sent exactly this, and removed otherwise.
    pub only_replacing: Option<String>,
}

#[derive(PartialEq, Eq)]
pub enum Piece {
    Text(String),
    /// By its name in the store.
    Secret(String),
    /// An identity token for this audience.
    Identity(String),
}

impl HeaderRules {
    /// Sets `name` for `host`, which may start with `*.`. No error quotes `value`.
    /// `audiences` are those of the sandbox's identity tokens, by their names.
    pub fn add(
        &mut self,
        host: &str,
        name: &str,
        value: &str,
        audiences: &BTreeMap<String, String>,
        stored_as: impl Fn(&str) -> String,
    ) -> Result<(), String> {
        let (dot, bare) = host
            .strip_prefix("*.")
            .map_or(("", host), |suffix| (".", suffix));
        let Ok(bare) = bare.parse::<Hostname>() else {
            return Err(format!(
                "{host:?} is not a host name; write it like api.example.com or *.example.com"
            ));
        };
        let template = HeaderTemplate::parse(name, value, audiences, stored_as)?;
        let rule = self.0.entry(format!("{dot}{bare}")).or_default();
        let Some(HeaderRule(headers)) = Arc::get_mut(rule) else {
            return Err("the rules are already in use".into());
        };
        headers.retain(|earlier| earlier.name != template.name);
        headers.push(template);
        if headers.len() > MAX_HEADERS || self.0.len() > MAX_HOSTS {
            return Err(format!(
                "there can be at most {MAX_HOSTS} hosts with {MAX_HEADERS} headers each"
            ));
        }
        Ok(())
    }

    pub fn name_secrets(&self) -> bool {
        self.0.values().any(|rule| rule.is_secret())
    }

    /// The rule for the exact name, else for its longest suffix.
    pub(super) fn for_target(&self, target: &Target) -> Option<&Arc<HeaderRule>> {
        let is_https = matches!(
            target,
            Target::Request {
                tls: true,
                port: HTTPS,
                ..
            } | Target::Connection {
                protocol: Protocol::Tcp,
                name: Some((_, NameSource::Sni)),
                port: HTTPS,
                opaque: false,
                ..
            }
        );
        let name = target.name().filter(|_| is_https && !self.0.is_empty())?;
        let name = name.as_str();
        let suffixes = name.match_indices('.').map(|(at, _)| &name[at..]);
        let mut keys = [name].into_iter().chain(suffixes);
        keys.find_map(|key| self.0.get(key))
    }
}

impl HeaderRule {
    /// Whether it holds what the guest must not learn.
    pub fn is_secret(&self) -> bool {
        let mut pieces = self.0.iter().flat_map(|header| &header.pieces);
        pieces.any(|piece| !matches!(piece, Piece::Text(_)))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let pieces = self.0.iter().flat_map(|header| &header.pieces);
        pieces.filter_map(|piece| match piece {
            Piece::Secret(name) => Some(name.as_str()),
            Piece::Text(_) | Piece::Identity(_) => None,
        })
    }
}

impl HeaderTemplate {
    fn parse(
        name: &str,
        value: &str,
        audiences: &BTreeMap<String, String>,
        stored_as: impl Fn(&str) -> String,
    ) -> Result<HeaderTemplate, String> {
        let is_plain = |text: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
            (1..=128).contains(&text.len()) && text.bytes().all(is_allowed)
        };
        let name = name.to_ascii_lowercase();
        let as_servers_read_it = name.replace(['_', '.'], "-");
        // Masking needs every encoding that is asked for to be one that it can read.
        if !is_plain(&name)
            || RESERVED_HEADERS.contains(&as_servers_read_it.as_str())
            || as_servers_read_it.ends_with("accept-encoding")
        {
            return Err(format!("the header {name:?} cannot be set"));
        }
        if value.len() > MAX_VALUE || value.contains(|c: char| c.is_control() && c != '\t') {
            return Err(format!(
                "the value of {name} must be one line of up to {MAX_VALUE} bytes"
            ));
        }
        let (mut pieces, mut rest, mut only_replacing) = (Vec::new(), value, None);
        while let Some((text, placeholder)) = rest.split_once(PLACEHOLDER) {
            let identity = placeholder.strip_prefix(IDENTITY);
            if let Some((token, after)) = identity.and_then(|it| it.split_once('}')) {
                let audience = audiences.get(token).ok_or_else(|| {
                    format!("{name} asks for an identity token that `iam.tokens` did not name when the sandbox was created")
                })?;
                pieces.extend([Piece::Text(text.into()), Piece::Identity(audience.clone())]);
                rest = after;
                continue;
            }
            let secret = placeholder
                .strip_prefix(SECRET)
                .and_then(|secret| secret.split_once('}'));
            let Some((secret, after)) = secret.filter(|(secret, _)| is_plain(secret)) else {
                return Err(format!(
                    "the placeholder in {name} must read ${{e2b.secrets.NAME}} or ${{e2b.identity.tokens.NAME}}"
                ));
            };
            if secret.starts_with(RANDOMIZED) {
                only_replacing = Some(value.to_owned());
            }
            pieces.extend([Piece::Text(text.into()), Piece::Secret(stored_as(secret))]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(HeaderTemplate {
            name,
            pieces,
            only_replacing,
        })
    }
}

/// Shows only the name, since the value may hold an API key.
impl fmt::Debug for HeaderTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
