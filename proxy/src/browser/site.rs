//! A sandbox's origins, and how a browser means to use a response from them.

use http::HeaderMap;
use http::header::{ACCEPT, UPGRADE_INSECURE_REQUESTS};
use pingora_http::RequestHeader;

use crate::FrameAncestor;
use crate::fields::text;
use crate::route::{Router, Target};
use crate::visitor::Visitor;

/// One sandbox's port URLs, as one visitor sees them.
#[derive(Clone, Copy)]
pub(crate) struct Site<'request> {
    pub router: &'request Router,
    pub frame_ancestors: &'request [FrameAncestor],
    pub visitor: &'request Visitor,
    pub target: &'request Target,
    /// The ports of the link that admitted the request, if one did.
    pub opened: Option<&'request [u16]>,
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

    pub fn url_of(&self, request: &RequestHeader) -> String {
        let path = request.uri.path_and_query().map_or("/", |it| it.as_str());
        self.origin(self.target.port) + path
    }

    /// Which of this sandbox's ports has that origin.
    pub fn port_at(&self, origin: &str) -> Option<u16> {
        let (port, _) = self.router.owner_of(origin)?;
        (self.origin(port) == origin).then_some(port)
    }

    /// Whether browsers send Fetch Metadata here, and take `Secure` cookies.
    pub(super) fn is_secure(&self) -> bool {
        self.visitor.is_https || self.router.suffix().ends_with(".localhost")
    }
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
