//! Which page made a browser send a request, by the headers that pages cannot set.
//!
//! `SameSite` does not help: sandboxes under one domain are all the same site.

use http::header::{ORIGIN, REFERER, UPGRADE_INSECURE_REQUESTS, USER_AGENT};
use http::{HeaderMap, Method};
use pingora_http::RequestHeader;

use super::site::{Site, is_framed};
use crate::fields::text;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Initiator {
    /// The port's own page, the person, a site that may frame it, or no browser at all.
    Welcome,
    /// A page on another port of the same sandbox.
    OtherPort(u16),
    /// A page that embeds the response and is not named, which a `detour` can tell.
    Unnamed,
    Stranger,
}

impl Initiator {
    pub fn of(request: &RequestHeader, site: Site<'_>) -> Self {
        let headers = &request.headers;
        let relation = text(headers, "sec-fetch-site");
        let origin = headers.get(ORIGIN).map(|it| it.to_str().unwrap_or(""));
        // A form sends `null` to its own origin under some referrer policies.
        if let Some(origin) = origin.filter(|o| *o != "null" || relation != Some("same-origin")) {
            return Self::at(origin, site);
        }
        match relation {
            Some("same-origin") => return Self::Welcome,
            // A page's speculative loads can pass for the person's own.
            Some("none") if !headers.contains_key("sec-purpose") => return Self::Welcome,
            _ => {}
        }
        let referrer = referrer(headers);
        let is_navigation = match relation {
            Some(_) => text(headers, "sec-fetch-mode") == Some("navigate"),
            None => headers.contains_key(UPGRADE_INSECURE_REQUESTS),
        };
        if is_navigation && matches!(request.method, Method::GET | Method::HEAD) {
            return Self::of_navigation(headers, referrer, site);
        }
        match referrer.map(|referrer| Self::at(referrer, site)) {
            // A style sheet is the referrer of its images, whichever page uses it.
            Some(Self::Welcome) | None if is_embedded(request) => Self::Unnamed,
            // Its own page asked, but another site redirected the request here.
            Some(Self::Welcome) if relation.is_some() => Self::Stranger,
            Some(initiator) => initiator,
            None if relation.is_some() => Self::Stranger,
            // Without TLS a browser sends no Fetch Metadata, and a page can hide its `Referer`.
            None if !site.is_secure() && is_browser(headers) => Self::Stranger,
            None => Self::Welcome,
        }
    }

    fn of_navigation(headers: &HeaderMap, referrer: Option<&str>, site: Site<'_>) -> Self {
        let is_window = matches!(text(headers, "sec-fetch-dest"), None | Some("document"))
            && !headers.contains_key("sec-purpose");
        let welcome_if = |is_welcome| {
            if is_welcome {
                Self::Welcome
            } else {
                Self::Stranger
            }
        };
        let Some(referrer) = referrer else {
            let may_be_a_click =
                headers.contains_key("sec-fetch-user") || !headers.contains_key("sec-fetch-site");
            return welcome_if(is_window && may_be_a_click);
        };
        let is_sandbox = site.router.owner_of(referrer).is_some();
        match Self::at(referrer, site) {
            // Links from elsewhere and the returns of sign-in flows must work.
            Self::Stranger if is_window => welcome_if(!is_sandbox),
            Self::Stranger => welcome_if(is_framed(headers) && may_frame(referrer, site)),
            _ if is_window => Self::Welcome,
            initiator => initiator,
        }
    }

    fn at(origin: &str, site: Site<'_>) -> Self {
        match site.port_at(origin) {
            Some(port) if port == site.target.port => Self::Welcome,
            Some(port) => Self::OtherPort(port),
            None => Self::Stranger,
        }
    }
}

/// The origin in `Referer`; empty if that cannot be read.
pub(super) fn referrer(headers: &HeaderMap) -> Option<&str> {
    Some(origin_of(
        headers.get(REFERER)?.to_str().unwrap_or_default(),
    ))
}

pub(super) fn origin_of(url: &str) -> &str {
    let path = url.match_indices('/').nth(2);
    path.map_or(url, |(start, _)| &url[..start])
}

/// Whether it is a load to which browsers apply `Cross-Origin-Resource-Policy`.
pub(super) fn is_embedded(request: &RequestHeader) -> bool {
    let headers = &request.headers;
    let kind = text(headers, "sec-fetch-dest");
    request.method == Method::GET
        && text(headers, "sec-fetch-mode") == Some("no-cors")
        && matches!(kind, Some("audio" | "image" | "script" | "style" | "video"))
        && !headers.contains_key("sec-purpose")
}

/// A wildcard that happens to cover the sandboxes' domain does not let them frame each other.
pub(super) fn may_frame(origin: &str, site: Site<'_>) -> bool {
    let mut ancestors = site.frame_ancestors.iter();
    let is_sandbox = site.router.owner_of(origin).is_some();
    ancestors.any(|ancestor| {
        if is_sandbox {
            ancestor.to_string() == origin
        } else {
            ancestor.covers(origin)
        }
    })
}

fn is_browser(headers: &HeaderMap) -> bool {
    text(headers, USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/"))
}
