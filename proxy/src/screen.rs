//! Takes a request from its head to a verdict, with no waiting.

use std::sync::Arc;

use http::header::{HOST, LOCATION, ORIGIN};
use http::uri::Authority;
use http::{Method, StatusCode};
use pingora_http::RequestHeader;
use pingora_proxy::Session;

use crate::admission::{Admission, Permit, Proof, admit};
use crate::browser::{self, Site, isolation};
use crate::exchange::Exchange;
use crate::fields::text;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::route::{AGENT_PORT, Router, Target};
use crate::signed_files::{Search, SignedFile};
use crate::visitor::Visitor;
use crate::{Sandboxes, Settings, framing};

pub(crate) struct Screen {
    router: Router,
    settings: Arc<Settings>,
    sandboxes: Arc<dyn Sandboxes>,
    search: Search,
}

impl Screen {
    pub fn new(domain: &str, settings: Arc<Settings>, sandboxes: Arc<dyn Sandboxes>) -> Self {
        Self {
            router: Router::new(domain),
            settings,
            sandboxes,
            search: Search::new(),
        }
    }

    /// `None` for the API, which checks its own keys.
    pub fn screen(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Option<Admission>, Refusal> {
        framing::check(session)?;
        let request = session.req_header();
        self.judge(request, self.router.target(&request.headers), exchange)
    }

    /// The same verdict for the direct path, which takes only an application's own host.
    /// Changes nothing outside `exchange`, so a request that gets `None` can be screened again.
    pub fn admit_to_app(&self, request: &RequestHeader, exchange: &mut Exchange) -> Option<Permit> {
        let target = self.router.target(&request.headers).ok()??;
        if target.on_api_host || target.is_agent() {
            return None;
        }
        match self.judge(request, Ok(Some(target)), exchange).ok()?? {
            Admission::Forward(permit) => Some(permit),
            Admission::Answer(_) => None,
        }
    }

    fn judge(
        &self,
        request: &RequestHeader,
        routed: Result<Option<Target>, Refusal>,
        exchange: &mut Exchange,
    ) -> Result<Option<Admission>, Refusal> {
        let peer = exchange.client.peer;
        if self.settings.certificates.is_some() && !peer.uses_tls && !peer.is_trusted() {
            let redirect = redirect_to_https(request).ok_or(Refusal::NeedsTls)?;
            return Ok(Some(Admission::Answer(redirect)));
        }
        let visitor = Visitor::of(peer, &request.headers, &self.settings);
        let address = exchange.visitor.insert(visitor).address;
        exchange.target = routed?;

        let target = exchange.target.as_ref();
        // A signed URL is its own credential, so any page that holds one may use it.
        if target.is_none_or(|target| target.port == AGENT_PORT)
            && request.uri.path() == "/files"
            && isolation::preflight_origin(request).is_some()
        {
            let grant = isolation::grant_preflight(request, "*");
            return Ok(Some(Admission::Answer(grant)));
        }
        if target.is_none()
            && let Some(signed) = SignedFile::of(request)?
        {
            exchange.target = Some(self.search.find(&*self.sandboxes, &signed, address)?);
        } else if target.is_none_or(|target| target.on_api_host) && self.is_from_preview(request) {
            return Err(Refusal::OtherSite);
        }
        let site = self.site(exchange);
        site.map(|site| admit(&*self.sandboxes, site, request))
            .transpose()
    }

    /// `None` for the API.
    pub fn site<'request>(&'request self, exchange: &'request Exchange) -> Option<Site<'request>> {
        Some(Site {
            router: &self.router,
            frame_ancestors: &self.settings.frame_ancestors,
            visitor: exchange.visitor.as_ref()?,
            target: exchange.target.as_ref()?,
            opened: exchange
                .permit
                .as_ref()
                .and_then(|permit| match permit.proof() {
                    Proof::Cookie(pass) => Some(&*pass.grant.opened),
                    _ => None,
                }),
        })
    }

    fn is_from_preview(&self, request: &RequestHeader) -> bool {
        let origin = text(&request.headers, ORIGIN);
        origin.is_some_and(|origin| self.router.owner_of(origin).is_some())
    }
}

/// Only for people. A program that followed it would go on sending its key in the clear.
fn redirect_to_https(request: &RequestHeader) -> Option<Reply> {
    if request.method != Method::GET || !browser::is_navigation(&request.headers) {
        return None;
    }
    let host: Authority = text(&request.headers, HOST)?.parse().ok()?;
    let url = format!("https://{host}{}", request.uri.path_and_query()?);
    Some(Reply::new(StatusCode::TEMPORARY_REDIRECT).with(LOCATION, url))
}
