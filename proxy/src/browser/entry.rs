//! Opening a link: a cookie on each of its ports, and then the clean URL.
//!
//! A cookie can be set only by its own host, so a link with further ports visits each in turn
//! and comes back to the first.

use std::time::SystemTime;

use http::StatusCode;
use http::header::{LOCATION, SET_COOKIE, UPGRADE_INSECURE_REQUESTS};
use pingora_http::RequestHeader;

use super::cookies::{self, Grant};
use super::initiator::{Initiator, may_frame, referrer};
use super::{Site, is_framed, is_navigation};
use crate::link::OPEN_PATH;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::{Access, Link, page};

/// The `step` of a link that has been to all its ports.
const LAST: &str = "last";
/// The `step` that sets a cookie and goes nowhere.
const COOKIE_ONLY: &str = "cookie";

pub(crate) fn open(
    site: Site<'_>,
    request: &RequestHeader,
    access: &Access,
) -> Result<Reply, Refusal> {
    let target = site.target;
    let parameter = |wanted| {
        let mut pairs = form_urlencoded::parse(request.uri.query()?.as_bytes());
        pairs.find_map(|(name, value)| (name == wanted).then_some(value))
    };
    let text = parameter("link").unwrap_or_default();
    let mut keys = access.traffic_token.accepted();
    let link = keys.find_map(|key| Some((Link::verify(&text, &target.id, key)?, key)));
    let link =
        link.filter(|(link, _)| link.port == target.port || link.also.contains(&target.port));
    let opens_calls = |link: &Link| !link.also.is_empty() && link.expires > SystemTime::now();
    if access.public && !link.as_ref().is_some_and(|(link, _)| opens_calls(link)) {
        let path = link.as_ref().map_or("/", |(link, _)| &link.path);
        return Ok(redirect(site.origin(target.port) + path));
    }
    let (link, key) = link.ok_or(Refusal::BadLink)?;
    if link.expires <= SystemTime::now() {
        return Err(Refusal::LinkExpired);
    }
    let is_stranger = |origin| site.port_at(origin).is_none() && !may_frame(origin, site);
    let is_strangers_frame =
        is_framed(&request.headers) && referrer(&request.headers).is_some_and(is_stranger);
    if is_strangers_frame && !access.public {
        return Err(Refusal::OtherSite);
    }

    let hop = |port, step| format!("{}{OPEN_PATH}?link={text}{step}", site.origin(port));
    let visited = link.also.iter().position(|port| *port == target.port);
    let next = link.also.get(visited.map_or(0, |index| index + 1));
    let mut reply = match (parameter("step").as_deref(), next, visited) {
        (Some(COOKIE_ONLY), ..) => Reply::new(StatusCode::NO_CONTENT),
        (Some(LAST), _, None) | (_, None, None) => {
            let cookie_only = |&port| hop(port, format!("&step={COOKIE_ONLY}"));
            let images: Vec<_> = link.also.iter().map(cookie_only).collect();
            let framers = if access.public {
                " *".into()
            } else {
                framers(site, request)
            };
            arrive(site, request, &link, &images, &framers)
        }
        (_, Some(&port), _) => redirect(hop(port, String::new())),
        (_, None, Some(_)) => redirect(hop(link.port, format!("&step={LAST}"))),
    };
    let grant = Grant {
        caller: link.port,
        expires: link.expires,
        key: key.clone(),
        opened: [link.port].into_iter().chain(link.also).collect(),
    };
    // It would replace a cookie of the same name, and so cut a longer link short.
    let held = cookies::grants(&request.headers, target, &access.traffic_token).into_iter();
    let longer = held.filter(|it| it.caller == grant.caller && it.expires > grant.expires);
    let grant = match longer.max_by_key(|it| it.expires) {
        Some(mut longer) => {
            longer.opened.retain(|port| !grant.opened.contains(port));
            longer.opened.splice(..0, grant.opened);
            longer.opened.truncate(Link::MAX_PORTS);
            longer
        }
        None => grant,
    };
    for cookie in grant.cookies(site) {
        reply = reply.with(SET_COOKIE, cookie);
    }
    Ok(reply)
}

/// A page takes the redirect's place in two cases. Where each port is a site of its own, as under
/// `localhost`, only `images` put the other ports' cookies in this page's partition. And a
/// redirect would keep an initiator that the cookie does not admit.
fn arrive(
    site: Site<'_>,
    request: &RequestHeader,
    link: &Link,
    images: &[String],
    framers: &str,
) -> Reply {
    let url = site.origin(link.port) + &link.path;
    let is_browser = request.headers.contains_key("sec-fetch-site")
        || request.headers.contains_key(UPGRADE_INSECURE_REQUESTS);
    let is_enough = images.is_empty() && Initiator::of(request, site) == Initiator::Welcome;
    if is_browser && is_navigation(&request.headers) && !is_enough {
        page::arrival(&url, images, framers)
    } else {
        redirect(url)
    }
}

/// As sources for a content security policy, each after a space.
fn framers(site: Site<'_>, request: &RequestHeader) -> String {
    let own = referrer(&request.headers).filter(|it| site.port_at(it).is_some());
    let named = site.frame_ancestors.iter().map(|it| format!(" {it}"));
    named.chain(own.map(|it| format!(" {it}"))).collect()
}

fn redirect(url: String) -> Reply {
    Reply::new(StatusCode::FOUND).with(LOCATION, url)
}
