//! The gateway's cookies, which no guest sees or sets, and guests' own, which stay on their host.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

use super::site::Site;
use crate::link::{is_signature, signature, unix_seconds};
use crate::route::Target;
use crate::{Link, Token};

/// Followed by the link's port, so that links for several ports do not replace each other.
const NAME: &str = "postern-link-";
/// Browsers let no other host set a cookie whose name starts so.
const HOST_PREFIX: &str = "__Host-";
const PARTITIONED: &str = "Secure; SameSite=None; Partitioned";
const CLEAR_SITE_DATA: &str = "clear-site-data";
/// Other sandboxes can add cookies of our name, but no browser keeps this many.
const MAX_CANDIDATES: usize = 256;

/// So that a page can say that the link has expired, and not that the cookie is missing.
const KEPT_EXPIRED: Duration = Duration::from_secs(7 * 86_400);

/// What one cookie allows: the use of one port, also by the pages of `caller`.
#[derive(Clone)]
pub(crate) struct Grant {
    pub caller: u16,
    pub expires: SystemTime,
    /// The token that signed its link, with which it ends.
    pub key: Token,
    /// Its link's ports. Unsigned, since they only decide which a page offers.
    pub opened: Vec<u16>,
}

impl Grant {
    fn claims(&self, target: &Target) -> String {
        let expires = unix_seconds(self.expires);
        format!("{}.{}.{expires}", target.port, self.caller)
    }

    /// Values for `Set-Cookie`.
    pub(super) fn cookies(&self, site: Site<'_>) -> Vec<String> {
        let (target, key, expires) = (site.target, &self.key, unix_seconds(self.expires));
        let signature = signature(key, "cookie", &target.id, &self.claims(target));
        let age = expires.saturating_sub(unix_seconds(SystemTime::now())) + KEPT_EXPIRED.as_secs();
        let opened = String::from_iter(self.opened.iter().map(|port| format!(".{port}")));
        let (caller, label) = (self.caller, key.label());
        let cookie = format!(
            "{NAME}{caller}={expires}.{label}.{signature}{opened}; Path=/; Max-Age={age}; HttpOnly"
        );
        let mut cookies = Vec::new();
        // Safari and most programs take no `Secure` cookie from http://….localhost.
        if !site.visitor.is_https {
            cookies.push(format!("{cookie}; SameSite=Lax"));
        }
        if site.is_secure() {
            cookies.push(format!("{HOST_PREFIX}{cookie}; {PARTITIONED}"));
        }
        cookies
    }
}

/// Every well-signed cookie, expired or not. Stale ones and forgeries beside them do no harm.
pub(super) fn grants(headers: &HeaderMap, target: &Target, token: &Token) -> Vec<Grant> {
    let keys: Vec<_> = token.accepted().collect();
    let read = |ours: &[u8]| {
        let (caller, value) = str::from_utf8(ours).ok()?.split_once('=')?;
        let (expires, rest) = value.split_once('.')?;
        let mut rest = rest.split('.');
        let (label, offered) = rest.next().zip(rest.next())?;
        // The label spares a signature for every derived token.
        let label: u32 = label.parse().ok()?;
        let key = keys.iter().copied().find(|key| key.label() == label)?;
        let grant = Grant {
            key: key.clone(),
            opened: rest.take(Link::MAX_PORTS).flat_map(str::parse).collect(),
            caller: caller.parse().ok()?,
            expires: UNIX_EPOCH.checked_add(Duration::from_secs(expires.parse().ok()?))?,
        };
        is_signature(offered, key, "cookie", &target.id, &grant.claims(target)).then_some(grant)
    };
    let candidates = pairs(headers).filter_map(after_our_name);
    candidates.take(MAX_CANDIDATES).filter_map(read).collect()
}

/// Leaves the application's cookies in one header, which HTTP/1 needs and HTTP/2 does not give.
pub(crate) fn hide_from_guest(request: &mut RequestHeader) -> Result<()> {
    let headers = &request.headers;
    let is_split = headers.get_all(COOKIE).iter().nth(1).is_some();
    if !is_split && !pairs(headers).any(|pair| after_our_name(pair).is_some()) {
        return Ok(());
    }
    let theirs: Vec<_> = pairs(headers)
        .filter(|pair| after_our_name(pair).is_none())
        .collect();
    let joined = theirs.join(&b"; "[..]);
    request.remove_header(&COOKIE);
    match HeaderValue::from_bytes(&joined) {
        Ok(value) if !value.is_empty() => request.insert_header(COOKIE, value),
        _ => Ok(()),
    }
}

/// Keeps a guest from setting or clearing the cookies of any host but its own, or ours there.
pub(crate) fn keep_on_host(response: &mut ResponseHeader) -> Result<()> {
    rewrite(response, SET_COOKIE.as_str(), |line| {
        let pair = line.split(|&byte| byte == b';').next()?;
        // A browser sends a cookie without a name as its bare value.
        let named = pair.trim_ascii().strip_prefix(b"=").unwrap_or(pair);
        if after_our_name(named.trim_ascii()).is_some() {
            return None;
        }
        Some(without_attributes(line, &["domain"]))
    })?;
    // Its "cookies" and "*" reach every host of the site.
    rewrite(response, CLEAR_SITE_DATA, |line| {
        let kinds = line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        let kept = kinds.filter_map(|kind| match kind {
            b"\"*\"" => Some(&b"\"cache\", \"storage\""[..]),
            b"\"cache\"" | b"\"storage\"" | b"\"executionContexts\"" => Some(kind),
            _ => None,
        });
        Some(kept.collect::<Vec<_>>().join(&b", "[..])).filter(|line| !line.is_empty())
    })
}

/// Has the browser keep an application's cookies for the calling site's pages, and for them alone.
pub(super) fn partition(response: &mut ResponseHeader) -> Result<()> {
    rewrite(response, SET_COOKIE.as_str(), |line| {
        let line = without_attributes(line, &["partitioned", "samesite", "secure"]);
        Some([&line, &b"; "[..], PARTITIONED.as_bytes()].concat())
    })
}

fn without_attributes(line: &[u8], names: &[&str]) -> Vec<u8> {
    let is_kept = |(index, part): &(usize, &[u8])| {
        let name = part.split(|&byte| byte == b'=').next().unwrap_or_default();
        let is_named = |it: &&str| name.trim_ascii().eq_ignore_ascii_case(it.as_bytes());
        *index == 0 || !names.iter().any(is_named)
    };
    let parts = line.split(|&byte| byte == b';').enumerate().filter(is_kept);
    Vec::from_iter(parts.map(|(_, part)| part)).join(&b';')
}

fn rewrite(
    response: &mut ResponseHeader,
    name: &'static str,
    change: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Result<()> {
    if !response.headers.contains_key(name) {
        return Ok(());
    }
    let lines = response.headers.get_all(name).iter();
    let lines = lines.filter_map(|line| HeaderValue::from_bytes(&change(line.as_bytes())?).ok());
    let lines: Vec<_> = lines.collect();
    response.remove_header(name);
    for line in lines {
        response.append_header(name, line)?;
    }
    Ok(())
}

fn pairs(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty())
}

fn after_our_name(pair: &[u8]) -> Option<&[u8]> {
    let pair = pair.strip_prefix(HOST_PREFIX.as_bytes()).unwrap_or(pair);
    pair.strip_prefix(NAME.as_bytes())
}
