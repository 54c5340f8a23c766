//! One request and its response, or one WebSocket.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::CONTENT_LENGTH;
use pingora_core::Error;
use pingora_proxy::Session;
use tokio::time::timeout;

use crate::admission::{Permit, Proof};
use crate::client::{Check, Client};
use crate::dial::{GuestDialer, HandshakeLocks, Transport};
use crate::fields::text;
use crate::host_check::OriginForm;
use crate::refusal::Refusal;
use crate::route::{AGENT_PORT, INTERPRETER_PORT, Target};
use crate::visitor::Visitor;
use crate::{Ingress, Lease, Listener, Sandboxes, framing};

/// A body up to this size fits in socket buffers, so writing it cannot hold up the response.
pub(crate) const MAX_POOLED_BODY: u64 = 32 * 1024;
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LISTED: usize = 50;

tokio::task_local! {
    /// Pingora has no way to hand its hooks a value for each HTTP/2 stream.
    pub(crate) static CURRENT: (Arc<Client>, Cell<Option<Exchange>>);
}

/// Dropping it releases the lease.
pub(crate) struct Exchange {
    pub client: Arc<Client>,
    pub visitor: Option<Visitor>,
    /// `None` for the API.
    pub target: Option<Target>,
    pub permit: Option<Permit>,
    /// Holds the lease.
    pub dialer: Option<GuestDialer>,
    /// Why the request failed, where pingora's error cannot say.
    pub refusal: Option<Refusal>,
    /// How the direct path failed, for pingora's hooks to explain.
    pub failure: Option<Box<Error>>,
    /// The `Host` that the guest got, if not the client's.
    pub given_host: Option<String>,
    pub given_origin: OriginForm,
    /// What the gateway adds to the end of the response's body.
    pub appendix: Option<&'static str>,
    pub avoids_pool: bool,
    /// Another node has the sandbox, and rewrites the request and response heads.
    pub is_passed_on: bool,
    /// The response has no length, so a guest that stops looks like one that has finished.
    pub ends_at_close: bool,
}

impl Exchange {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            visitor: None,
            target: None,
            permit: None,
            dialer: None,
            refusal: None,
            failure: None,
            given_host: None,
            given_origin: OriginForm::Public,
            appendix: None,
            avoids_pool: false,
            is_passed_on: false,
            ends_at_close: false,
        }
    }

    pub fn run_has_ended(&self) -> bool {
        let dialer = self.dialer.as_ref();
        dialer.is_some_and(|dialer| dialer.lease.ended().is_cancelled())
    }

    /// `None` unless the request is for an application's port.
    pub fn ingress(&self) -> Option<&Ingress> {
        let permit = self.permit.as_ref()?;
        (!self.target.as_ref()?.is_agent()).then(|| &*permit.access().ingress)
    }

    /// Limits the time of an admitted request. Streams may be silent for as long as they like.
    pub fn set_timeouts(&self, session: &mut Session, sandboxes: &Arc<dyn Sandboxes>) {
        let is_stream = self.ingress().is_none()
            || framing::is_websocket(session)
            || framing::is_grpc(session.req_header());
        if self.permit.is_some() {
            if is_stream {
                session.set_write_timeout(None);
            }
            session.set_read_timeout(None);
        }
        let owes_body = !is_stream && body_length(session).is_some_and(|length| length > 0);
        self.arm_watchdog(owes_body, sandboxes);
    }

    /// Sets what the client's watchdog enforces.
    pub fn arm_watchdog(&self, owes_body: bool, sandboxes: &Arc<dyn Sandboxes>) {
        let check = self.proof_check(sandboxes);
        self.client.arm(owes_body, check);
    }

    /// A stream ends with the link or the derived token that opened it.
    fn proof_check(&self, sandboxes: &Arc<dyn Sandboxes>) -> Option<Check> {
        let (key, expires) = match self.permit.as_ref()?.proof() {
            Proof::Cookie(pass) => (pass.grant.key.clone(), Some(pass.grant.expires)),
            Proof::Token(key) | Proof::Signature(key) if key.is_derived() => (key.clone(), None),
            _ => return None,
        };
        let (sandboxes, id) = (sandboxes.clone(), self.target.as_ref()?.id.clone());
        Some(Arc::new(move || {
            let key = key.expose().as_bytes();
            // The end of a sandbox has its own way of closing streams.
            let is_accepted = sandboxes.access(&id).is_none_or(|access| {
                access.traffic_token.matches(key) || access.access_token.matches(key)
            });
            is_accepted && expires.is_none_or(|expires| SystemTime::now() < expires)
        }))
    }

    /// For a plain request.
    pub fn dialer(
        &self,
        lease: Arc<dyn Lease>,
        port: u16,
        handshakes: Arc<HandshakeLocks>,
    ) -> GuestDialer {
        let ingress = self.ingress();
        GuestDialer {
            lease,
            port,
            transport: Transport::Pooled,
            speaks_tls: ingress.is_some_and(|ingress| ingress.https_ports.contains(&port)),
            speaks_http2: false,
            hides_loopback: ingress.is_some_and(|ingress| ingress.hides_loopback),
            client: self.client.clone(),
            handshakes,
        }
    }

    /// Picks the kind of connection that the session's request needs. `None` for the API.
    pub fn fit_dialer(&mut self, session: &mut Session) -> Option<GuestDialer> {
        let speaks_http2 = self.ingress().is_some() && framing::is_grpc(session.req_header());
        let is_short = body_length(session).is_some_and(|length| length <= MAX_POOLED_BODY);
        let can_share = speaks_http2 || is_short || session.is_body_empty();
        let dialer = self.dialer.as_mut()?;
        dialer.speaks_http2 = speaks_http2;
        dialer.transport = if framing::is_websocket(session) {
            Transport::WebSocket
        } else if can_share && !self.avoids_pool && !dialer.speaks_tls {
            Transport::Pooled
        } else {
            Transport::Dedicated
        };
        Some(dialer.clone())
    }

    /// The application's ports that a visitor could try instead.
    pub async fn open_ports(&self) -> Option<Vec<Listener>> {
        let (ingress, dialer) = (self.ingress()?, self.dialer.as_ref()?);
        let listed = timeout(LISTING_TIMEOUT, dialer.lease.listeners()).await;
        let mut listeners = listed.ok()??;
        listeners.retain(|listener| {
            let is_hidden = ingress.hides_loopback && listener.address.to_canonical().is_loopback();
            !is_hidden && !matches!(listener.port, AGENT_PORT | INTERPRETER_PORT)
        });
        listeners.sort_by_key(|listener| (listener.port, listener.address));
        listeners.dedup_by_key(|listener| listener.port);
        listeners.truncate(MAX_LISTED);
        Some(listeners)
    }
}

fn body_length(session: &Session) -> Option<u64> {
    let stated = text(&session.req_header().headers, CONTENT_LENGTH)?;
    stated.parse().ok()
}
