//! Raw TCP to a sandbox's port or its SSH server, as a WebSocket so that it passes load balancers and TLS.

pub mod relay;

use std::future::ready;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use postern_protocol::AGENT_PORT;
use postern_sandboxes::{Lease, Sandbox};
use tokio::net::TcpStream;

use crate::error::ApiError;
use crate::{Api, Caller, PathSandbox, Reply, Route, Scope, Shared};
use relay::{Cut, Frame, Socket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 1024 * 1024;

#[derive(Clone, Copy)]
enum End {
    Port(u16),
    Ssh,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/sandboxes/{id}/ports/{port}/tunnel", Scope::Exec, open)
            .about("Open a WebSocket that carries one TCP connection to a port")
            .wakes()
            .reply::<()>(101)
            .audited(),
        Route::get("/sandboxes/{id}/ssh", Scope::Exec, open_ssh)
            .about("Open a WebSocket that carries one SSH connection")
            .wakes()
            .reply::<()>(101)
            .audited(),
    ]
}

/// A port that a tunnel may lead to.
pub fn parse_port(text: &str) -> Result<u16, String> {
    match text.parse() {
        // The agent trusts whoever reaches it, and has routes that are for the gateway alone.
        Ok(AGENT_PORT) => Err(format!(
            "port {AGENT_PORT} belongs to the sandbox's agent and cannot be forwarded"
        )),
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("a port is a number from 1 to 65535, not {text:?}")),
    }
}

async fn open(
    State(api): Shared,
    caller: Caller,
    Path((id, port)): Path<(String, String)>,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    let sandbox = api.sandbox(&caller, &id)?;
    let port = parse_port(&port).map_err(ApiError::invalid)?;
    join(api, caller, sandbox, End::Port(port), upgrade).await
}

async fn open_ssh(
    State(api): Shared,
    caller: Caller,
    PathSandbox(sandbox): PathSandbox,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    if sandbox.settings().vm.is_none() {
        return Err(ApiError::conflict(
            "a guarded command has no VM to log in to",
        ));
    }
    join(api, caller, sandbox, End::Ssh, upgrade).await
}

async fn join(
    api: Arc<Api>,
    caller: Caller,
    sandbox: Arc<Sandbox>,
    end: End,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    let lease = sandbox.lease().await?;
    // Before the upgrade, so that a failure is an ordinary error reply.
    let mut guest = connect(&lease, end).await?;
    let upgrade = upgrade
        .protocols(["postern"])
        .max_message_size(MAX_MESSAGE)
        .max_frame_size(MAX_MESSAGE);
    Ok(upgrade.on_upgrade(move |socket| async move {
        let mut socket = framed(socket);
        let ended = lease.ended();
        let cut = |reason: &str| Err(Cut::Here(reason.into()));
        let (reader, writer) = guest.split();
        let outcome = tokio::select! {
            biased;
            () = ended.cancelled() => cut("the sandbox was frozen or killed"),
            () = api.closing.cancelled() => cut("the gateway is stopping"),
            () = api.shut_out(&caller, &sandbox) => cut("the API key is no longer valid"),
            outcome = relay::relay(&mut socket, reader, writer) => outcome,
        };
        if outcome.is_err() {
            // A reset, so that the server does not take half an upload for the whole.
            let _ = guest.set_zero_linger();
        }
        drop((guest, lease));
        relay::close(socket, &outcome).await;
    }))
}

async fn connect(lease: &Lease, end: End) -> Reply<TcpStream> {
    let ended = lease.ended();
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, async {
        match end {
            End::Port(port) => lease.connect(port).await,
            End::Ssh => lease.connect_to_ssh().await,
        }
    });
    let place = match end {
        End::Port(port) => format!("port {port}"),
        End::Ssh => "SSH".into(),
    };
    let failure = match ended.run_until_cancelled(connecting).await {
        Some(Ok(Ok(stream))) => {
            let _ = stream.set_nodelay(true);
            return Ok(stream);
        }
        Some(Ok(Err(error))) if error.kind() == ErrorKind::ConnectionRefused => {
            format!("nothing listens on {place} in the sandbox")
        }
        Some(Ok(Err(error))) => format!("cannot connect to {place} in the sandbox: {error}"),
        Some(Err(_)) => format!("{place} in the sandbox does not answer"),
        None => "the sandbox was frozen or killed".into(),
    };
    Err(ApiError::new(StatusCode::BAD_GATEWAY, failure))
}

fn framed(socket: WebSocket) -> impl Socket {
    let socket = socket.map(|message| match message {
        Ok(Message::Binary(bytes)) => Frame::Binary(bytes),
        Ok(Message::Text(text)) => Frame::Text(text.to_string()),
        Ok(Message::Ping(_) | Message::Pong(_)) => Frame::Ping,
        Ok(Message::Close(Some(close))) => Frame::Close(close.code, close.reason.to_string()),
        Ok(Message::Close(None)) => Frame::plain_close(),
        Err(error) => Frame::Failure(error.to_string()),
    });
    socket.with(|frame| {
        ready(Ok::<_, axum::Error>(match frame {
            Frame::Binary(bytes) => Message::Binary(bytes),
            Frame::Text(text) => Message::text(text),
            Frame::Ping => Message::Ping(Default::default()),
            Frame::Close(code, reason) => Message::Close(Some(CloseFrame {
                code,
                reason: reason.into(),
            })),
            Frame::Failure(_) => Message::Close(None),
        }))
    })
}
