//! The receiving end of a link.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::{Connection, SendResponse};
use http::{Request, Response, StatusCode};
use postern_proxy::Entrance;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::{
    LINK_WINDOW, LinkPool, OPEN_TIMEOUT, OPENING, Opening, PATH, Purpose, STREAM_WINDOW, Tunnel,
    falls_silent,
};
use crate::Cluster;

impl LinkPool {
    async fn accept(
        &self,
        mut socket: TcpStream,
    ) -> io::Result<Connection<TlsStream<TcpStream>, Bytes>> {
        let _preface = socket.read_u8().await?;
        let socket = self.identity.acceptor.accept(socket).await?;
        // The other node has proven itself, and its visitors may hang up as often as they like.
        let handshake = h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(LINK_WINDOW)
            .max_local_error_reset_streams(None)
            .max_pending_accept_reset_streams(usize::MAX)
            .handshake(socket);
        handshake.await.map_err(io::Error::other)
    }
}

impl Cluster {
    pub(crate) async fn serve_link(
        self: Arc<Self>,
        socket: TcpStream,
        entrance: Arc<dyn Entrance>,
    ) {
        let Ok(Ok(mut link)) = timeout(OPEN_TIMEOUT, self.links.accept(socket)).await else {
            return;
        };
        let silence = falls_silent(link.ping_pong(), self.links.max_silence);
        let closing = entrance.closes();
        tokio::pin!(silence, closing);
        let (mut visits, mut is_closing) = (JoinSet::new(), false);
        loop {
            let (request, response) = tokio::select! {
                accepted = link.accept() => match accepted {
                    Some(Ok(stream)) => stream,
                    _ => return,
                },
                Some(_) = visits.join_next() => continue,
                () = &mut silence => return,
                () = &mut closing, if !is_closing => {
                    is_closing = true;
                    link.graceful_shutdown();
                    continue;
                }
            };
            match self.admit(request, response, is_closing) {
                Some((Purpose::Ingress(arrival), tunnel, _)) => {
                    let entrance = entrance.clone();
                    visits.spawn(async move { entrance.admit(Box::new(tunnel), arrival).await });
                }
                Some((Purpose::Api, tunnel, _)) => {
                    let _on_main_runtime = self.runtime.enter();
                    if let Some(serve) = self.api.get() {
                        serve(tunnel);
                    }
                }
                Some((Purpose::Call, tunnel, _)) => {
                    drop(self.runtime.spawn(self.clone().take_call(tunnel)))
                }
                Some((Purpose::Peer(port), tunnel, Some(id))) => {
                    drop(self.runtime.spawn(self.clone().take_peer(id, port, tunnel)))
                }
                _ => {}
            }
        }
    }

    fn admit(
        &self,
        request: Request<RecvStream>,
        mut response: SendResponse<Bytes>,
        is_closing: bool,
    ) -> Option<(Purpose, Tunnel, Option<String>)> {
        let header = request.headers().get(OPENING);
        let opening = header.and_then(|it| serde_json::from_slice(it.as_bytes()).ok());
        let opening =
            opening.filter(|it| !is_closing && request.uri().path() == PATH && self.takes(it));
        let mut head = Response::new(());
        if opening.is_none() {
            *head.status_mut() = StatusCode::MISDIRECTED_REQUEST;
        }
        let outgoing = response.send_response(head, opening.is_none()).ok()?;
        let Opening {
            purpose, sandbox, ..
        } = opening?;
        Some((purpose, Tunnel::new(outgoing, request.into_body()), sandbox))
    }

    fn takes(&self, opening: &Opening) -> bool {
        let has = |id: &str| self.sandboxes.local(id).is_some();
        let is_serving = !self.leaving.is_cancelled() && self.lease.check().is_ok();
        opening.node == self.lease.id
            && opening.sandbox.as_deref().is_none_or(has)
            && (is_serving || matches!(opening.purpose, Purpose::Call))
    }
}
