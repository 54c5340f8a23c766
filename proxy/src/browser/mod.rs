//! Private ports in a browser, which sends its cookie whichever page is asking.
//!
//! | Module | Job |
//! |---|---|
//! | `entry` | Turn a link into cookies |
//! | `cookies` | Read the gateway's cookies, and keep guests away from them and from each other's |
//! | `initiator` | Tell which page made the browser send a request |
//! | `isolation` | Tell the browser who may use a response |

pub(crate) mod cookies;
pub(crate) mod entry;
mod initiator;
pub(crate) mod isolation;

use std::time::SystemTime;

use http::HeaderMap;
use http::header::{ACCEPT, UPGRADE_INSECURE_REQUESTS};
use pingora_http::RequestHeader;

use crate::headers::text;
use crate::refusal::Refusal;
use crate::route::{Router, Target};
use crate::visitor::Visitor;
use crate::{FrameAncestor, Token};
use initiator::Initiator;

/// One sandbox's port URLs, as one visitor sees them.
#[derive(Clone, Copy)]
pub(crate) struct Site<'request> {
    pub router: &'request Router,
    pub frame_ancestors: &'request [FrameAncestor],
    pub visitor: &'request Visitor,
    pub target: &'request Target,
}

impl Site<'_> {
    pub fn host(&self, port: u16) -> String {
        let name = format!("{port}-{}{}", self.target.id, self.router.suffix());
        match self.visitor.port {
            Some(listener) => format!("{name}:{listener}"),
            None => name,
        }
    }

    pub fn origin(&self, port: u16) -> String {
        format!("{}://{}", self.visitor.scheme(), self.host(port))
    }

    /// Which of this sandbox's ports has that origin.
    pub fn port_at(&self, origin: &str) -> Option<u16> {
        let (port, _) = self.router.owner_of(origin)?;
        (self.origin(port) == origin).then_some(port)
    }

    /// Whether browsers send Fetch Metadata here, and take `Secure` cookies.
    fn is_secure(&self) -> bool {
        self.visitor.is_https || self.router.suffix().ends_with(".localhost")
    }
}

/// What a browser's cookies allow at one port.
#[derive(Clone)]
pub(crate) struct Pass {
    /// The cookie that let the request in.
    pub grant: cookies::Grant,
    /// The ports whose pages may call this one.
    callers: Vec<u16>,
    /// The other port whose page is asking, if one is.
    caller: Option<u16>,
}

pub(crate) fn admit(site: Site<'_>, request: &RequestHeader, key: &Token) -> Result<Pass, Refusal> {
    let mut grants = cookies::grants(&request.headers, site.target, key);
    let lack = match grants.is_empty() {
        true => Refusal::TrafficToken,
        false => Refusal::LinkExpired,
    };
    grants.retain(|grant| grant.expires > SystemTime::now());
    if grants.is_empty() {
        return Err(lack);
    }
    let caller = match Initiator::of(request, site) {
        Initiator::Welcome => None,
        Initiator::OtherPort(port) => Some(port),
        Initiator::Stranger => return Err(Refusal::OtherSite),
    };
    let fitting = grants
        .iter()
        .filter(|grant| caller.is_none_or(|port| port == grant.caller));
    let grant = fitting.max_by_key(|grant| grant.expires);
    Ok(Pass {
        grant: grant.ok_or(Refusal::OtherSite)?.clone(),
        callers: grants.iter().map(|grant| grant.caller).collect(),
        caller,
    })
}

/// Whether a browser will show the response as a page, in a window or a frame.
pub(crate) fn is_navigation(headers: &HeaderMap) -> bool {
    match text(headers, "sec-fetch-mode") {
        Some(mode) => mode == "navigate",
        None => headers.contains_key(UPGRADE_INSECURE_REQUESTS) || accepts_html(headers),
    }
}

pub(crate) fn accepts_html(headers: &HeaderMap) -> bool {
    text(headers, ACCEPT).is_some_and(|accept| accept.starts_with("text/html"))
}

pub(crate) fn is_framed(headers: &HeaderMap) -> bool {
    matches!(text(headers, "sec-fetch-dest"), Some("iframe" | "frame"))
}
