//! The short way to a running application for a request that arrives whole, as most do.
//!
//! The same admission and the same header rules apply. Left out are pingora's phases, channels
//! and pool, which such a request has no use for. Every other request, every refusal and
//! every retry is handed to pingora, which starts it over.

mod http1;
mod http2;
mod round_trip;

use pingora_core::{Error, ErrorType};
use pingora_http::RequestHeader;

use super::{NOT_SENT, WRONG_HOST};
use crate::connection::Shared;
use crate::exchange::Exchange;
pub(crate) use http1::Direct;
pub(crate) use http2::{Outcome, try_direct_stream};

const STALE: ErrorType = ErrorType::Custom("the guest closed a kept connection");

fn admits(shared: &Shared, request: &RequestHeader, exchange: &mut Exchange) -> bool {
    // It is pingora that tells a client that this request is its last.
    if *shared.closing.borrow() {
        return false;
    }
    let hooks = &shared.hooks;
    exchange.permit = hooks.screen.admit_to_app(request, exchange);
    let (Some(target), Some(ingress)) = (&exchange.target, exchange.ingress()) else {
        return false;
    };
    !ingress.https_ports.contains(&target.port) && hooks.sandboxes.is_running(&target.id)
}

/// Leaves pingora to repeat a failed attempt, or to explain it.
fn note_failure(exchange: &mut Exchange, error: Box<Error>) {
    let may_retry = [NOT_SENT, STALE, WRONG_HOST].contains(&error.etype);
    exchange.avoids_pool = error.etype == STALE;
    exchange.failure = (!may_retry).then_some(error);
    exchange.client.mark_handling();
}
