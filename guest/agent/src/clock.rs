//! Lets the gateway keep the wall clock on time between two wakes.

use std::time::{Duration, SystemTime};

use postern_protocol::machine::{ClockCorrection, ClockReading};

use crate::rpc::{self, Error, Messages, Request, Response};
use crate::wake::Kernel;

/// A smaller error is worked off at half a millisecond a second, so that time never runs backwards.
const MIN_STEP_MICROS: u64 = 20_000;

pub(crate) fn read() -> Response {
    rpc::unary(ClockReading {
        unix_micros: now_micros(),
    })
}

pub(crate) async fn correct(kernel: &dyn Kernel, request: Request) -> Result<Response, Error> {
    let ClockCorrection { add_micros } = Messages::new(request.into_body()).whole().await?;
    let corrected = if add_micros.unsigned_abs() < MIN_STEP_MICROS {
        kernel.slew_clock(add_micros)
    } else {
        let time = now_micros().saturating_add(add_micros).try_into();
        kernel.set_clock(Duration::from_micros(time.map_err(Error::invalid)?))
    };
    corrected.map_err(Error::internal)?;
    Ok(rpc::no_content())
}

fn now_micros() -> i64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.as_micros() as i64
}
