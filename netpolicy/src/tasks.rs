//! The tasks of one sandbox's network, which end together.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker
            .spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    pub async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    pub fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
    }

    /// Waits, on a thread outside the runtime, until the stopped tasks have dropped what they held.
    pub fn wait_blocking(&self) {
        if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().build() {
            runtime.block_on(self.tracker.wait());
        }
    }
}
