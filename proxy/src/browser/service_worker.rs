//! Keeping an application's service worker from answering for the gateway's own paths.
//!
//! One that answers every navigation from its cache would swallow each link after the first. Only
//! its own script can tell the browser otherwise, so the gateway adds a few lines to the end.

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::{Method, StatusCode};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

use crate::fields::text;

/// A static route serves Chromium. Other browsers run a capturing listener before the script's own.
const APPENDIX: &str = r#"
;// Added by Postern, so that links to this preview reach the gateway.
self.addEventListener("install", (event) => {
  event.addRoutes?.({ condition: { urlPattern: "/.postern/*" }, source: "network" })?.catch(() => {});
});
self.addEventListener("fetch", (event) => {
  if (event.request.url.startsWith(`${self.location.origin}/.postern/`)) event.stopImmediatePropagation();
}, true);
"#;

/// Browsers mark the request for a worker's main script.
pub(crate) fn is_asked_for(request: &RequestHeader) -> bool {
    request.method == Method::GET && request.headers.contains_key("service-worker")
}

pub(crate) fn ask_for_plain_text(request: &mut RequestHeader) {
    if is_asked_for(request) {
        request.remove_header(&ACCEPT_ENCODING);
    }
}

/// Returns what to add to the response's body, which its stated length now counts.
pub(crate) fn make_room(
    response: &mut ResponseHeader,
    request: &RequestHeader,
) -> Result<Option<&'static str>> {
    let is_plain = !response.headers.contains_key(CONTENT_ENCODING);
    if !is_asked_for(request) || response.status != StatusCode::OK || !is_plain {
        return Ok(None);
    }
    if let Some(stated) = text(&response.headers, CONTENT_LENGTH) {
        // An empty response has no last part to add to.
        let Ok(length @ 1..) = stated.parse::<u32>() else {
            return Ok(None);
        };
        response.insert_header(CONTENT_LENGTH, length as usize + APPENDIX.len())?;
    }
    Ok(Some(APPENDIX))
}
