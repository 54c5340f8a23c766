//! Waiting for conditions, never for a fixed time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// How long a test waits. Generous, since some tests run under emulation.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls `condition` until it holds, or fails naming `what` after [`TIMEOUT`].
pub async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    within_deadline(what, async {
        while !condition() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    })
    .await
}

/// [`wait_until`] for tests without a runtime.
pub fn wait_until_blocking(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    // A nested guest on a busy machine takes minutes to start a program.
    let slowness = if crate::lab::is_inside() { 5 } else { 1 };
    let deadline = Instant::now() + slowness * TIMEOUT;
    while !condition() {
        ensure!(Instant::now() < deadline, "gave up waiting for: {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Awaits `future`, or fails naming `what` after [`TIMEOUT`].
pub async fn within_deadline<F: Future>(what: &str, future: F) -> Result<F::Output> {
    let outcome = tokio::time::timeout(TIMEOUT, future).await;
    outcome.with_context(|| format!("gave up waiting for: {what}"))
}
