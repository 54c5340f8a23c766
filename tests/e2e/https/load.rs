//! Requests to a sandbox's port, without pause or retry, while something changes.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use hyper_util::rt::TokioIo;
use postern_harness::{World, within_deadline};
use rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;

use super::client::{Client, Protocol};
use crate::support::wait_until;

/// HTTP/1.1 and HTTP/2, each on one kept connection and on a new one for every request.
const WAYS: [(Protocol, bool); 4] = [
    (Protocol::Http1, true),
    (Protocol::Http2, true),
    (Protocol::Http1, false),
    (Protocol::Http2, false),
];
const MAX_LOAD: Duration = Duration::from_secs(300);
/// Leaves the other tests some CPU.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
struct Tally {
    requests: usize,
    certificates: Vec<CertificateDer<'static>>,
}

#[derive(Default)]
pub struct Load {
    tallies: [Mutex<Tally>; 4],
    stop: CancellationToken,
}

impl Load {
    /// Serves `listener` and asks `host` for it throughout `change`. Panics if a request fails.
    pub fn during(
        world: &World,
        root: &Path,
        host: &str,
        listener: TcpListener,
        change: impl FnOnce(&Load),
    ) {
        let load = Load::default();
        let run = async {
            tokio::spawn(serve(listener));
            let ways = WAYS
                .iter()
                .zip(&load.tallies)
                .map(|(&(protocol, keep), tally)| {
                    let asking = load.ask(Client::new(root, host, protocol), keep, tally);
                    async move {
                        asking
                            .await
                            .with_context(|| format!("{protocol:?}, kept: {keep}"))
                    }
                });
            let _stop = load.stop.drop_guard_ref();
            tokio::time::timeout(MAX_LOAD, try_join_all(ways))
                .await
                .unwrap()
                .unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| world.run(run));
            let _stop = load.stop.drop_guard_ref();
            load.proceed();
            change(&load);
            load.proceed();
        });
        let requests = load.tallies().map(|tally| tally.requests);
        eprintln!("requests without a failure: {requests:?} for (protocol, kept) {WAYS:?}");
    }

    /// Waits for some more requests in every way.
    pub fn proceed(&self) {
        let before = self.tallies();
        self.wait("more requests", |now| {
            now.iter()
                .zip(&before)
                .all(|(now, before)| now.requests >= before.requests + 10)
        });
    }

    /// Waits until new connections have met this many certificates, and returns the last.
    pub fn meets_certificate(&self, count: usize) -> CertificateDer<'static> {
        let has_met = |[_, _, http1, http2]: [Tally; 4]| {
            http1.certificates.len() >= count && http2.certificates.len() >= count
        };
        // The load's own time limit ends this.
        while !has_met(self.tallies()) {
            self.proceed();
        }
        let [_, _, http1, _] = self.tallies();
        assert_eq!(http1.certificates.len(), count);
        http1.certificates[count - 1].clone()
    }

    fn wait(&self, what: &str, condition: impl Fn(&[Tally; 4]) -> bool) {
        wait_until(what, || {
            assert!(!self.stop.is_cancelled(), "a request failed");
            condition(&self.tallies())
        });
    }

    fn tallies(&self) -> [Tally; 4] {
        self.tallies
            .each_ref()
            .map(|tally| tally.lock().unwrap().clone())
    }

    async fn ask(&self, client: Client, keep: bool, tally: &Mutex<Tally>) -> Result<()> {
        let mut connection = within_deadline("a handshake", client.connect()).await??;
        while !self.stop.is_cancelled() {
            let path = format!("/{}", fastrand::u64(..));
            let body = within_deadline("a reply", connection.get(&path)).await??;
            ensure!(body == path, "{path} got {body}");
            {
                let mut tally = tally.lock().unwrap();
                tally.requests += 1;
                if tally.certificates.last() != Some(&connection.certificate) {
                    tally.certificates.push(connection.certificate.clone());
                }
            }
            tokio::time::sleep(PAUSE).await;
            if !keep {
                connection = within_deadline("a handshake", client.connect()).await??;
            }
        }
        Ok(())
    }
}

/// Answers each request with its path.
async fn serve(listener: TcpListener) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    let echo = hyper::service::service_fn(|request: http::Request<hyper::body::Incoming>| {
        let response = http::Response::new(request.uri().path().to_owned());
        std::future::ready(Ok::<_, Infallible>(response))
    });
    while let Ok((stream, _)) = listener.accept().await {
        let http = hyper::server::conn::http1::Builder::new();
        tokio::spawn(http.serve_connection(TokioIo::new(stream), echo));
    }
}
