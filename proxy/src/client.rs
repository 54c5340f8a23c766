//! One HTTP/1 connection or HTTP/2 stream: runs its requests, and cuts them short when it must.

use std::future::pending;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pingora_core::apps::{HttpServerApp, ReusedHttpStream};
use pingora_core::protocols::http::ServerSession;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::connection::{Peer, Shared};
use crate::duplex::Backlog;
use crate::lock;

/// Time to tell the client that the run has ended, if it is reading.
const FAREWELL: Duration = Duration::from_secs(1);
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

tokio::task_local! {
    /// Pingora has no way to hand its hooks a value for each HTTP/2 stream.
    static CURRENT: Arc<Client>;
}

/// Whether what let a request in still holds.
pub(crate) type Check = Arc<dyn Fn() -> bool + Send + Sync>;

/// What pingora's hooks know of a client, and tell its watchdog.
pub(crate) struct Client {
    pub peer: Peer,
    pub backlog: Arc<Backlog>,
    /// Notified at each read from an HTTP/1 connection.
    pub spoke: Notify,
    sent_body: Notify,
    owes_body: AtomicBool,
    check: Mutex<Option<Check>>,
    stage: watch::Sender<Stage>,
}

#[derive(Clone)]
enum Stage {
    AwaitingHead,
    Handling,
    /// The request is with a guest. `socket` duplicates the connection to it.
    Relaying {
        socket: Option<Arc<TcpStream>>,
        ended: CancellationToken,
    },
}

impl Client {
    pub fn new(peer: Peer) -> Arc<Self> {
        Arc::new(Self {
            peer,
            backlog: Arc::default(),
            spoke: Notify::new(),
            sent_body: Notify::new(),
            owes_body: AtomicBool::new(false),
            check: Mutex::default(),
            stage: watch::Sender::new(Stage::AwaitingHead),
        })
    }

    /// Only for pingora's hooks, which run within [`serve`](Self::serve).
    pub fn current() -> Arc<Self> {
        CURRENT.get()
    }

    /// Serves one request.
    pub async fn serve(
        self: &Arc<Self>,
        shared: &Shared,
        session: ServerSession,
    ) -> Option<ReusedHttpStream> {
        let request = shared.proxy.process_new_http(session, &shared.closing);
        let reusable = tokio::select! {
            // The watchdog must be listening before the first byte is read.
            biased;
            () = self.must_be_cut(shared) => None,
            reusable = CURRENT.scope(self.clone(), request) => reusable,
        };
        self.stage.send_replace(Stage::AwaitingHead);
        reusable
    }

    /// Sets what a request that is about to go to a guest must keep to.
    pub fn set_terms(&self, owes_body: bool, check: Option<Check>) {
        self.owes_body.store(owes_body, SeqCst);
        *lock(&self.check) = check;
    }

    /// The request's head has arrived, and no guest has the request.
    pub fn mark_handling(&self) {
        self.stage.send_replace(Stage::Handling);
    }

    /// The request is about to go out on `socket`, which is shut down once the run has `ended`.
    pub fn mark_relaying(&self, socket: Option<TcpStream>, ended: CancellationToken) {
        let socket = socket.map(Arc::new);
        self.stage.send_replace(Stage::Relaying { socket, ended });
    }

    pub fn mark_body_sent(&self, is_all: bool) {
        self.owes_body.fetch_and(!is_all, SeqCst);
        self.sent_body.notify_waiters();
    }

    async fn must_be_cut(&self, shared: &Shared) {
        let mut stages = self.stage.subscribe();
        loop {
            let stage = stages.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = stages.changed() => {}
                () = self.outstays(stage, shared) => return,
            }
        }
    }

    async fn outstays(&self, stage: Stage, shared: &Shared) {
        let timeouts = shared.timeouts;
        match stage {
            Stage::AwaitingHead => {
                if timeout(timeouts.idle, self.spoke.notified()).await.is_ok() {
                    sleep(timeouts.head).await;
                }
            }
            Stage::Handling => pending().await,
            Stage::Relaying { socket, ended } => {
                tokio::select! {
                    biased;
                    () = ended.cancelled() => {}
                    () = self.withholds_body(shared.settings.limits.stall) => return,
                    () = self.fails_check() => return,
                }
                // A frozen guest closes nothing, so make pingora see the end of the stream.
                if let Some(socket) = socket {
                    let _ = socket.shutdown(Shutdown::Both);
                    sleep(FAREWELL).await;
                }
            }
        }
    }

    async fn withholds_body(&self, patience: Duration) {
        while self.owes_body.load(SeqCst) {
            // Without room, it is the guest that is slow.
            let had_room = self.backlog.has_room();
            let is_silent = timeout(patience, self.sent_body.notified()).await.is_err();
            if is_silent && had_room && self.backlog.has_room() {
                return;
            }
        }
        pending().await
    }

    async fn fails_check(&self) {
        let Some(holds) = lock(&self.check).clone() else {
            return pending().await;
        };
        sleep(BETWEEN_CHECKS).await;
        while holds() {
            sleep(BETWEEN_CHECKS).await;
        }
    }
}
