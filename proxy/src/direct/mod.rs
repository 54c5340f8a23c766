//! The direct path: a fast path to a running application for a request that arrives whole.
//!
//! A `GET` or `HEAD` for another node's sandbox takes it too, over a tunnel that is kept.
//!
//! It shares admission (`screen`), the retry rule (`retry`) and the header rules (`hooks`) with
//! pingora's path, and leaves out pingora's phases, channels and pool. Every other request, every
//! refusal and every retry is handed to pingora, which starts it over. Never widen what it takes.

mod http1;
mod http2;
mod pool;
mod round_trip;
pub(crate) mod wire;

use pingora_http::RequestHeader;

use crate::browser::service_worker;
use crate::exchange::Exchange;
use crate::shared::Shared;
pub(crate) use http1::Direct;
pub(crate) use http2::{Outcome, try_direct_stream};
pub(crate) use pool::{Pool, Tunnel};

fn admits(shared: &Shared, request: &RequestHeader, exchange: &mut Exchange) -> bool {
    // It is pingora that tells a client that this request is its last.
    if *shared.closing.borrow() || service_worker::is_asked_for(request) {
        return false;
    }
    let hooks = &shared.hooks;
    exchange.permit = hooks.screen.admit_to_app(request, exchange);
    let (Some(target), Some(ingress)) = (&exchange.target, exchange.ingress()) else {
        return false;
    };
    if ingress.https_ports.contains(&target.port) {
        return false;
    }
    if hooks.sandboxes.is_running(&target.id) {
        return true;
    }
    // A kept tunnel may lead to a node that is lost, so it takes only what can be sent again.
    exchange.is_passed_on =
        request.method.is_safe() && exchange.client.peer.hops == 0 && hooks.is_elsewhere(exchange);
    exchange.is_passed_on
}
