//! The short way for a plain `GET` or `HEAD` to a running sandbox, which is most of the traffic.
//!
//! Pingora's sessions still parse and frame both sides, and the same hooks see both heads. Left
//! out are its channels between the two sides, which a request without a body has no use for, and
//! its pool, which starts a task for each connection put back. Retries take the usual way.

use futures_util::FutureExt;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Method, Version};
use pingora_core::protocols::http::HttpTask;
use pingora_core::protocols::http::v1::client::HttpSession as Guest;
use pingora_core::{Error, Result};
use pingora_proxy::{ProxyHttp, Session};
use tokio::task::unconstrained;
use tokio_util::sync::CancellationToken;

use super::{Hooks, RUN_ENDED, may_retry};
use crate::client::Ending;
use crate::exchange::Exchange;

/// Headers that frame a body or concern one hop, which pingora has rules for.
const NOT_PLAIN: [&str; 11] = [
    "content-length",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

impl Hooks {
    pub(super) fn can_go_directly(&self, session: &Session, exchange: &Exchange) -> bool {
        let (Some(target), Some(ingress)) = (&exchange.target, exchange.ingress()) else {
            return false;
        };
        let request = session.req_header();
        request.version == Version::HTTP_11
            && matches!(request.method, Method::GET | Method::HEAD)
            && request.headers.iter().all(|(name, value)| match *name {
                CONNECTION => value.as_bytes().eq_ignore_ascii_case(b"keep-alive"),
                _ => !NOT_PLAIN.contains(&name.as_str()),
            })
            && !target.on_api_host
            && !ingress.https_ports.contains(&target.port)
            && self.sandboxes.is_running(&target.id)
    }

    /// False if the request is still to be answered, and may be sent.
    pub(super) async fn go_directly(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<bool> {
        let Some(dialer) = self.lease(session, exchange).await? else {
            return Ok(false);
        };
        let (key, ended) = ((dialer.group(), dialer.port), dialer.lease.ended());
        let (stream, is_reused) = match self.pool.take(key) {
            Some(stream) => (Ok(stream), true),
            None => (
                Box::pin(dialer.dial()).await.map(|it| Box::new(it) as _),
                false,
            ),
        };
        if ended.is_cancelled() {
            return Ok(false);
        }
        let mut guest = Guest::new(stream?);
        exchange
            .client
            .mark_relaying(Ending::Noticed, ended.clone());
        match self.converse(session, exchange, &mut guest, &ended).await {
            Ok(()) => {}
            Err(error) if may_retry(session, &error, exchange, is_reused) => return Ok(false),
            Err(error) => return Err(error),
        }
        guest.respect_keepalive();
        if let Some(stream) = guest.reuse().await {
            self.pool.put(key, stream);
        }
        Ok(true)
    }

    async fn converse(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
        guest: &mut Guest,
        ended: &CancellationToken,
    ) -> Result<()> {
        let mut request = Box::new(session.req_header().clone());
        request.remove_header(&CONNECTION);
        self.upstream_request_filter(session, &mut request, exchange)
            .await?;
        let sent = ended.run_until_cancelled(guest.write_request_header(request));
        let sent = sent.await.ok_or_else(|| Error::new_up(RUN_ENDED))?;
        sent.map_err(Error::into_up)?;
        loop {
            let first = tokio::select! {
                biased;
                task = guest.read_response_task() => task.map_err(Error::into_up)?,
                () = ended.cancelled() => return Err(Error::new_up(RUN_ENDED)),
                Err(error) = session.read_body_or_idle(true) => return Err(error.into_down()),
            };
            // A short response leaves in one write.
            let second = (!first.is_end()).then(|| guest.read_response_task());
            let second = second.and_then(|reading| unconstrained(reading).now_or_never());
            let second =
                second.map(|task| task.unwrap_or_else(|it| HttpTask::Failed(it.into_up())));
            let mut tasks = Vec::from_iter([first].into_iter().chain(second));
            for task in &mut tasks {
                self.filter(session, exchange, task).await?;
            }
            if session.write_response_tasks(tasks).await? {
                return Ok(());
            }
        }
    }

    async fn filter(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
        task: &mut HttpTask,
    ) -> Result<()> {
        match task {
            HttpTask::Header(head, is_all) => {
                self.upstream_response_filter(session, head, exchange)
                    .await?;
                let is_framed = [CONTENT_LENGTH, TRANSFER_ENCODING]
                    .iter()
                    .any(|name| head.headers.contains_key(name));
                if !is_framed && !*is_all && !head.status.is_informational() {
                    head.insert_header(TRANSFER_ENCODING, "chunked")?;
                }
                self.response_filter(session, head, exchange).await
            }
            HttpTask::Body(part, is_last) => self
                .response_body_filter(session, part, *is_last, exchange)
                .map(drop),
            _ => Ok(()),
        }
    }
}
