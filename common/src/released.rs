//! Taking a port or a lock that its holder has just given up.
//!
//! A child has a copy of every descriptor from `fork` until `exec`, and closing some of them takes
//! tens of milliseconds each. So what a gateway held can outlast its crash or upgrade by a moment.

use std::thread::sleep;
use std::time::Duration;

/// Counted, since a stall of the host holds up the holder too.
const RETRIES: u32 = 200;
const INTERVAL: Duration = Duration::from_millis(10);

/// Blocks until `take` succeeds, or returns its error once it has failed for two seconds.
pub fn once_released<T, E>(mut take: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    for _ in 0..RETRIES {
        match take() {
            Err(_) => sleep(INTERVAL),
            taken => return taken,
        }
    }
    take()
}
