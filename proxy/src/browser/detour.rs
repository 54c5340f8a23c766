//! Learning whose image, script or style sheet a request is for, when its page does not say.
//!
//! The request is redirected to the link's first port, and from there back with a ticket. Browsers
//! let only that port's own pages follow the second redirect, and no page read either of them.

use http::header::{HeaderName, LOCATION};
use http::{StatusCode, Uri};
use pingora_core::Result;
use pingora_http::RequestHeader;

use super::Site;
use super::cookies::Grant;
use super::initiator::{is_embedded, origin_of};
use super::isolation::RESOURCE_POLICY;
use crate::link::{is_signature, signature, unix_seconds};
use crate::refusal::Refusal;
use crate::reply::Reply;

pub(crate) const PATH: &str = "/.postern/detour";
/// The query's last parameter.
const TICKET: &str = "postern-ticket=";

pub(super) fn start(site: Site<'_>, request: &RequestHeader, grant: &Grant) -> Reply {
    let claims = claims(site, grant, path_and_query(request));
    let ticket = signature(&grant.key, "ticket", &site.target.id, &claims);
    let separator = request.uri.query().map_or('?', |_| '&');
    let back = format!("{}{separator}{TICKET}{ticket}", site.url_of(request));
    let back = String::from_iter(form_urlencoded::byte_serialize(back.as_bytes()));
    let url = format!("{}{PATH}?to={back}", site.origin(grant.caller));
    Reply::new(StatusCode::FOUND).with(LOCATION, url)
}

pub(crate) fn send_back(site: Site<'_>, request: &RequestHeader) -> Result<Reply, Refusal> {
    let query = request.uri.query().unwrap_or_default();
    let (_, url) = (form_urlencoded::parse(query.as_bytes()).next()).ok_or(Refusal::OtherSite)?;
    let is_own = url.parse::<Uri>().is_ok() && site.port_at(origin_of(&url)).is_some();
    if !is_own || !is_embedded(request) {
        return Err(Refusal::OtherSite);
    }
    Ok(Reply::new(StatusCode::FOUND)
        .with(LOCATION, url)
        .with(HeaderName::from_static(RESOURCE_POLICY), "same-origin"))
}

/// Whether the request has made the detour for `grant`. A ticket is good for one URL.
pub(super) fn has_ticket(site: Site<'_>, request: &RequestHeader, grant: &Grant) -> bool {
    split(request).is_some_and(|(path, ticket)| {
        let claims = claims(site, grant, path);
        is_signature(ticket, &grant.key, "ticket", &site.target.id, &claims)
    })
}

pub(crate) fn remove_ticket(request: &mut RequestHeader) -> Result<()> {
    match split(request).map(|(path, _)| path.to_owned()) {
        Some(path) => request.set_raw_path(path.as_bytes()),
        None => Ok(()),
    }
}

/// The path and query as the page wrote them, and the ticket.
fn split(request: &RequestHeader) -> Option<(&str, &str)> {
    let (path, ticket) = path_and_query(request).rsplit_once(TICKET)?;
    Some((path.strip_suffix(['?', '&'])?, ticket))
}

fn path_and_query(request: &RequestHeader) -> &str {
    request.uri.path_and_query().map_or("/", |it| it.as_str())
}

fn claims(site: Site<'_>, grant: &Grant, path: &str) -> String {
    let expires = unix_seconds(grant.expires);
    format!("{}.{}.{expires}.{path}", site.target.port, grant.caller)
}
