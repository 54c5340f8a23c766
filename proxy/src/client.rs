//! One HTTP/1 connection or HTTP/2 stream: runs its requests, and cuts them short when it must.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::net::{Shutdown, TcpStream};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use pingora_core::apps::{HttpServerApp, ReusedHttpStream};
use pingora_core::protocols::http::ServerSession;
use tokio::sync::Notify;
use tokio::task::unconstrained;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::connection::{Peer, Shared};
use crate::duplex::Backlog;
use crate::exchange::Exchange;

/// Time to tell the client that the run has ended, if it is reading.
const FAREWELL: Duration = Duration::from_secs(1);
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

tokio::task_local! {
    /// Pingora has no way to hand its hooks a value for each HTTP/2 stream.
    static CURRENT: (Arc<Client>, Cell<Option<Exchange>>);
}

/// Whether what let a request in still holds.
pub(crate) type Check = Arc<dyn Fn() -> bool + Send + Sync>;

/// What pingora's hooks know of a client, and tell its watchdog.
pub(crate) struct Client {
    pub peer: Peer,
    pub backlog: Arc<Backlog>,
    /// Bytes read from an HTTP/1 connection. It wraps.
    heard: AtomicUsize,
    sent_body: Notify,
    owes_body: AtomicBool,
    check: Mutex<Option<Check>>,
    stage: Mutex<Stage>,
    /// Set only from the task that serves the client, which therefore needs no waking.
    has_new_stage: AtomicBool,
}

#[derive(Clone)]
enum Stage {
    AwaitingHead,
    ReadingHead,
    Handling,
    /// The request is with a guest, whose run may have `ended`.
    Relaying {
        ended: CancellationToken,
        ending: Ending,
    },
}

/// How a request comes to know that its run has ended. A frozen guest closes nothing.
#[derive(Clone)]
pub(crate) enum Ending {
    /// This duplicate of its connection to the guest is shut down.
    Shutdown(Arc<TcpStream>),
    /// It watches for that itself.
    Noticed,
    /// It does not, and is dropped.
    Dropped,
}

impl Client {
    pub fn new(peer: Peer) -> Arc<Self> {
        Arc::new(Self {
            peer,
            backlog: Arc::default(),
            heard: AtomicUsize::new(0),
            sent_body: Notify::new(),
            owes_body: AtomicBool::new(false),
            check: Mutex::default(),
            stage: Mutex::new(Stage::AwaitingHead),
            has_new_stage: AtomicBool::new(false),
        })
    }

    /// Only for pingora's hooks, which run within [`serve`](Self::serve).
    pub fn current_exchange() -> Exchange {
        CURRENT.with(|(client, begun)| {
            begun
                .take()
                .unwrap_or_else(|| Exchange::new(client.clone()))
        })
    }

    /// Has pingora serve one request, which the direct way may have `begun`.
    pub async fn serve(
        self: &Arc<Self>,
        shared: &Shared,
        session: ServerSession,
        begun: Option<Exchange>,
    ) -> Option<ReusedHttpStream> {
        let request = shared.proxy.process_new_http(session, &shared.closing);
        let request = CURRENT.scope((self.clone(), Cell::new(begun)), request);
        let reusable = self.watch(shared, request).await;
        self.mark_answered();
        reusable
    }

    /// Runs `work` until it ends, or the client outstays the stage that it is in.
    pub async fn watch<T>(
        &self,
        shared: &Shared,
        work: impl Future<Output = Option<T>>,
    ) -> Option<T> {
        let mut work = pin!(work);
        // A busy stream uses up the task's budget, and must still be watched.
        let watch = || unconstrained(self.outstays(shared));
        let mut watchdog = pin!(watch());
        poll_fn(|context| {
            if let Poll::Ready(outcome) = work.as_mut().poll(context) {
                return Poll::Ready(outcome);
            }
            if self.has_new_stage.swap(false, SeqCst) {
                watchdog.set(watch());
            }
            watchdog.as_mut().poll(context).map(|()| None)
        })
        .await
    }

    /// Sets what a request that is about to go to a guest must keep to.
    pub fn set_terms(&self, owes_body: bool, check: Option<Check>) {
        self.owes_body.store(owes_body, SeqCst);
        *self.check.lock() = check;
    }

    /// Something was read from an HTTP/1 connection.
    pub fn mark_heard(&self, bytes: usize) {
        self.heard.fetch_add(bytes, SeqCst);
        if matches!(*self.stage.lock(), Stage::AwaitingHead) {
            self.enter(Stage::ReadingHead);
        }
    }

    pub fn heard(&self) -> usize {
        self.heard.load(SeqCst)
    }

    /// The request's head has arrived, and no guest has the request.
    pub fn mark_handling(&self) {
        self.enter(Stage::Handling);
    }

    /// The request is about to go out.
    pub fn mark_relaying(&self, ending: Ending, ended: CancellationToken) {
        self.enter(Stage::Relaying { ended, ending });
    }

    /// The next request may come.
    pub fn mark_answered(&self) {
        self.enter(Stage::AwaitingHead);
    }

    pub fn mark_body_sent(&self, is_all: bool) {
        self.owes_body.fetch_and(!is_all, SeqCst);
        self.sent_body.notify_waiters();
    }

    fn enter(&self, stage: Stage) {
        *self.stage.lock() = stage;
        self.has_new_stage.store(true, SeqCst);
    }

    async fn outstays(&self, shared: &Shared) {
        let stage = self.stage.lock().clone();
        match stage {
            Stage::AwaitingHead => sleep(shared.timeouts.idle).await,
            Stage::ReadingHead => sleep(shared.timeouts.head).await,
            Stage::Handling => pending().await,
            Stage::Relaying { ended, ending } => {
                tokio::select! {
                    biased;
                    () = ended.cancelled() => {}
                    () = self.withholds_body(shared.settings.limits.stall) => return,
                    () = self.fails_check() => return,
                }
                match ending {
                    Ending::Shutdown(socket) => drop(socket.shutdown(Shutdown::Both)),
                    Ending::Noticed => {}
                    Ending::Dropped => return,
                }
                sleep(FAREWELL).await;
            }
        }
    }

    async fn withholds_body(&self, time_limit: Duration) {
        while self.owes_body.load(SeqCst) {
            // Without room, it is the guest that is slow.
            let had_room = self.backlog.has_room();
            let is_silent = timeout(time_limit, self.sent_body.notified())
                .await
                .is_err();
            if is_silent && had_room && self.backlog.has_room() {
                return;
            }
        }
        pending().await
    }

    async fn fails_check(&self) {
        let Some(holds) = self.check.lock().clone() else {
            return pending().await;
        };
        sleep(BETWEEN_CHECKS).await;
        while holds() {
            sleep(BETWEEN_CHECKS).await;
        }
    }
}
