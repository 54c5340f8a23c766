//! Private ports in a browser, which sends its cookie whichever page is asking.
//!
//! | Module | Job |
//! |---|---|
//! | `site` | Name a sandbox's origins |
//! | `entry` | Turn a link into cookies |
//! | `cookies` | Read the gateway's cookies, and keep guests away from them and from each other's |
//! | `initiator` | Tell which page made the browser send a request |
//! | `detour` | Have the browser prove that, where the page hides it |
//! | `isolation` | Tell the browser who may use a response |
//! | `service_worker` | Keep an application's worker from swallowing links |

pub(crate) mod cookies;
pub(crate) mod detour;
pub(crate) mod entry;
mod initiator;
pub(crate) mod isolation;
pub(crate) mod service_worker;
mod site;

use std::time::SystemTime;

use http::header::COOKIE;
use pingora_http::RequestHeader;

use crate::Token;
use crate::fields::text;
use crate::refusal::Refusal;
use crate::reply::Reply;
use initiator::Initiator;
pub(crate) use site::{Site, accepts_html, is_framed, is_navigation};

/// What a browser's cookies allow at one port.
#[derive(Clone)]
pub(crate) struct Pass {
    /// The cookie that let the request in.
    pub grant: cookies::Grant,
    /// The ports whose pages may call this one.
    callers: Box<[u16]>,
    /// The other port whose page is asking, if one is.
    caller: Option<u16>,
    /// The caller is another site to the browser, as under `localhost`.
    is_cross_site: bool,
    pub has_ticket: bool,
}

pub(crate) enum Verdict {
    Pass(Pass),
    Detour(Reply),
}

pub(crate) fn admit(
    site: Site<'_>,
    request: &RequestHeader,
    key: &Token,
) -> Result<Verdict, Refusal> {
    let mut grants = cookies::grants(&request.headers, site.target, key);
    if grants.is_empty() {
        return Err(Refusal::TrafficToken);
    }
    grants.retain(|grant| grant.expires > SystemTime::now());
    if grants.is_empty() {
        return Err(Refusal::LinkExpired);
    }
    let initiator = Initiator::of(request, site);
    let fitting = grants.iter().filter(|grant| match initiator {
        Initiator::Welcome => true,
        Initiator::OtherPort(port) => grant.caller == port,
        Initiator::Unnamed => grant.caller != site.target.port,
        Initiator::Stranger => false,
    });
    let grant = fitting.max_by_key(|grant| grant.expires);
    let grant = grant.ok_or(Refusal::OtherSite)?;
    let has_ticket = initiator == Initiator::Unnamed;
    if has_ticket && !detour::has_ticket(site, request, grant) {
        return Ok(Verdict::Detour(detour::start(site, request, grant)));
    }
    let caller = (initiator != Initiator::Welcome).then_some(grant.caller);
    Ok(Verdict::Pass(Pass {
        grant: grant.clone(),
        callers: grants.iter().map(|grant| grant.caller).collect(),
        caller,
        is_cross_site: caller.is_some()
            && text(&request.headers, "sec-fetch-site") == Some("cross-site"),
        has_ticket,
    }))
}

/// A public port needs a link only for calls from another port's pages.
pub(crate) fn admit_call(site: Site<'_>, request: &RequestHeader, key: &Token) -> Option<Pass> {
    request.headers.get(COOKIE)?;
    match admit(site, request, key) {
        Ok(Verdict::Pass(pass)) if pass.caller.is_some() => Some(pass),
        _ => None,
    }
}
