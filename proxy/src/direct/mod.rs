//! The direct path: a fast path to a running application for a request that arrives whole.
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
pub(crate) use pool::Pool;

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
    !ingress.https_ports.contains(&target.port) && hooks.sandboxes.is_running(&target.id)
}
