//! What a browser may do with a private port's responses.

use std::fmt::Write;

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, CACHE_CONTROL,
    CONTENT_SECURITY_POLICY, ORIGIN, REFERRER_POLICY, VARY, X_FRAME_OPTIONS,
};
use http::{Method, StatusCode};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

use super::{Pass, Site, cookies};
use crate::fields::text;
use crate::reply::Reply;

pub(super) const RESOURCE_POLICY: &str = "cross-origin-resource-policy";

/// The origin that a CORS preflight asks for, if the request is one.
pub(crate) fn preflight_origin(request: &RequestHeader) -> Option<&str> {
    let asks = request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    text(&request.headers, ORIGIN).filter(|_| asks && request.method == Method::OPTIONS)
}

/// Allows all that is asked. A preflight has no credentials; the request after it is judged.
pub(crate) fn grant_preflight(request: &RequestHeader, origin: &str) -> Reply {
    let asked = |name| text(&request.headers, name).unwrap_or_default();
    let method = asked(ACCESS_CONTROL_REQUEST_METHOD);
    let headers = asked(ACCESS_CONTROL_REQUEST_HEADERS);
    Reply::new(StatusCode::NO_CONTENT)
        .with(ACCESS_CONTROL_ALLOW_ORIGIN, origin)
        .with(ACCESS_CONTROL_ALLOW_CREDENTIALS, "true")
        .with(ACCESS_CONTROL_ALLOW_METHODS, method)
        .with(ACCESS_CONTROL_ALLOW_HEADERS, headers)
        .with(ACCESS_CONTROL_MAX_AGE, "600")
}

/// Lets a page read why the gateway refused its call to another port of its own sandbox.
pub(crate) fn show_to_own_pages(
    reply: Reply,
    request: &RequestHeader,
    site: Option<Site<'_>>,
) -> Reply {
    let is_own = |origin: &&str| site.is_some_and(|site| site.port_at(origin).is_some());
    match text(&request.headers, ORIGIN).filter(is_own) {
        Some(origin) => reply
            .with(ACCESS_CONTROL_ALLOW_ORIGIN, origin)
            .with(ACCESS_CONTROL_ALLOW_CREDENTIALS, "true"),
        None => reply,
    }
}

/// For a response that a cookie has earned.
pub(crate) fn protect(response: &mut ResponseHeader, site: Site<'_>, pass: &Pass) -> Result<()> {
    // Sandboxes share the browser's cache, where a stranger's request would never be judged.
    response.append_header(CACHE_CONTROL, "private")?;
    match pass.caller {
        Some(port) => {
            response.append_header(VARY, "Origin, Referer")?;
            response.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, site.origin(port))?;
            response.insert_header(ACCESS_CONTROL_ALLOW_CREDENTIALS, "true")?;
            // With credentials, a `*` would stand for itself.
            let names =
                Vec::from_iter(response.headers.keys().map(|name| name.as_str())).join(", ");
            response.insert_header(ACCESS_CONTROL_EXPOSE_HEADERS, names)?;
        }
        None => {
            response.append_header(VARY, "Origin, Sec-Fetch-Site")?;
            // Browsers apply it to frames only under an embedder policy.
            if site.frame_ancestors.is_empty() || !response.headers.contains_key(RESOURCE_POLICY) {
                response.insert_header(RESOURCE_POLICY, "same-origin")?;
            }
        }
    }
    if pass.is_cross_site {
        cookies::partition(response)?;
    }
    let policy = text(&response.headers, REFERRER_POLICY);
    if !site.is_secure() && policy == Some("no-referrer") {
        // Here only `Referer` shows that a request comes from the application's own page.
        response.insert_header(REFERRER_POLICY, "same-origin")?;
    }
    limit_framing(response, site, pass)
}

fn limit_framing(response: &mut ResponseHeader, site: Site<'_>, pass: &Pass) -> Result<()> {
    let mut others = String::new();
    for ancestor in site.frame_ancestors {
        let _ = write!(others, " {ancestor}");
    }
    for &port in pass.callers.iter().filter(|it| **it != site.target.port) {
        let _ = write!(others, " {}", site.origin(port));
    }
    // Browsers would ignore this stricter header beside ours.
    let own_rule = text(&response.headers, X_FRAME_OPTIONS);
    if others.is_empty() && own_rule.is_some_and(|rule| rule.eq_ignore_ascii_case("deny")) {
        return Ok(());
    }
    let policy = format!("frame-ancestors 'self'{others}");
    response.append_header(CONTENT_SECURITY_POLICY, policy)?;
    Ok(())
}
