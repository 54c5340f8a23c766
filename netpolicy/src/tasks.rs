//! The tasks of one sandbox's network, which end together.

use std::future::poll_fn;
use std::task::Poll;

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

    /// Like `spawn`, but work that never has to wait is done here, without the cost of a task.
    pub async fn start(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut work = Box::pin(work);
        let first_try = poll_fn(|context| Poll::Ready(work.as_mut().poll(context))).await;
        if first_try.is_pending() {
            self.spawn(work);
        }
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
