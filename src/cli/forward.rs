//! `postern forward`: a local port, or stdin and stdout, joined to a sandbox's port.

use std::fs::File;
use std::future::{pending, ready};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use postern_api::tunnel::parse_port;
use postern_api::tunnel::relay::{self, Cut, Frame, Socket};
use postern_common::text::multi_line;
use tokio::io::AsyncWrite;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::{self, Message};

use super::client::{Client, sandbox_path};
use super::endpoint::status_of;
use super::output;

/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Forward {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// LOCAL is a port on loopback: by default the same as PORT; 0 picks a free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
    ports: Ports,
    /// Carry one connection on stdin and stdout, as ssh's ProxyCommand
    #[arg(long)]
    stdio: bool,
}

#[derive(Clone, Copy)]
pub struct Ports {
    local: Option<u16>,
    remote: u16,
}

struct Target {
    client: Client,
    sandbox: String,
    port: u16,
}

impl Forward {
    pub async fn run(self) -> Result<()> {
        let Ports { local, remote } = self.ports;
        ensure!(
            !self.stdio || local.is_none(),
            "--stdio opens no local port; give only the sandbox's"
        );
        let mut target = Target {
            client: Client::from_environment()?,
            sandbox: self.sandbox,
            port: remote,
        };
        if self.stdio {
            return carry_stdio(&target.client, &target.path()).await;
        }
        // Its name could pass to another sandbox while we listen.
        if let Some(id) = target.look_up().await? {
            target.sandbox = id;
        }
        Arc::new(target).listen(local.unwrap_or(remote)).await
    }
}

impl Target {
    async fn listen(self: Arc<Self>, local: u16) -> Result<()> {
        let v4 = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
        let v4 = v4.with_context(|| taken(local, self.port))?;
        let address = v4.local_addr()?;
        let v6 = match TcpListener::bind((Ipv6Addr::LOCALHOST, address.port())).await {
            // Clients of `localhost` would reach the other program.
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return Err(error).context(taken(address.port(), self.port));
            }
            v6 => v6.ok(),
        };
        output::print(address)?;
        eprintln!(
            "Forwarding to port {} of {}; Ctrl-C ends it.",
            self.port, self.sandbox
        );

        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = accept(Some(&v4)) => accepted,
                accepted = accept(v6.as_ref()) => accepted,
                Some(ended) = connections.join_next() => {
                    ended??;
                    continue;
                }
            };
            match accepted {
                Ok(local) => drop(connections.spawn(self.clone().serve(local))),
                Err(error) => {
                    eprintln!("postern: cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Fails only if no later connection could succeed.
    async fn serve(self: Arc<Self>, local: TcpStream) -> Result<()> {
        let Err(error) = self.carry(local).await else {
            return Ok(());
        };
        if is_final(&error) {
            return Err(error);
        }
        eprintln!("postern: {}", multi_line(&format!("{error:#}")));
        match self.look_up().await {
            Err(error) if is_final(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// The sandbox's id; `None` for a key without the scope `read`, which tunnels do not need.
    async fn look_up(&self) -> Result<Option<String>> {
        match self.client.sandbox(&self.sandbox).await {
            Err(error) if status_of(&error) == Some(StatusCode::FORBIDDEN) => Ok(None),
            found => Ok(Some(found?.id)),
        }
    }

    async fn carry(&self, mut local: TcpStream) -> Result<()> {
        local.set_nodelay(true)?;
        // A failure resets the connection: a cut stream must not look complete.
        let reset = |local: &TcpStream| drop(local.set_zero_linger());
        let mut socket = open(&self.client, &self.path())
            .await
            .inspect_err(|_| reset(&local))?;
        let (reader, writer) = local.split();
        let outcome = relay::relay(&mut socket, reader, writer).await;
        if outcome.is_err() {
            reset(&local);
        }
        drop(local);
        relay::close(socket, &outcome).await;
        match outcome {
            Err(Cut::There(reason)) => bail!("{reason}"),
            // The local program knows that it hung up.
            Ok(()) | Err(Cut::Here(_)) => Ok(()),
        }
    }

    fn path(&self) -> String {
        sandbox_path(&self.sandbox, &format!("/ports/{}/tunnel", self.port))
    }
}

/// Joins stdin and stdout to the tunnel that the API has at `path`.
pub async fn carry_stdio(client: &Client, path: &str) -> Result<()> {
    let mut socket = open(client, path).await?;
    let outcome = relay::relay(&mut socket, tokio::io::stdin(), Stdout::open()?).await;
    relay::close(socket, &outcome).await;
    outcome.map_err(|(Cut::Here(reason) | Cut::There(reason))| anyhow!(reason))
}

async fn open(client: &Client, path: &str) -> Result<impl Socket + use<>> {
    let socket = client.websocket(path).await?;
    let socket = socket.map(|message| match message {
        Ok(Message::Binary(bytes)) => Frame::Binary(bytes),
        Ok(Message::Text(text)) => Frame::Text(text.to_string()),
        Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_)) => Frame::Ping,
        Ok(Message::Close(Some(close))) => {
            Frame::Close(close.code.into(), close.reason.to_string())
        }
        Ok(Message::Close(None)) => Frame::plain_close(),
        Err(error) => Frame::Failure(error.to_string()),
    });
    Ok(socket.with(|frame| {
        ready(Ok::<_, tungstenite::Error>(match frame {
            Frame::Binary(bytes) => Message::Binary(bytes),
            Frame::Text(text) => Message::text(text),
            Frame::Ping => Message::Ping(Default::default()),
            Frame::Close(code, reason) => Message::Close(Some(CloseFrame {
                code: code.into(),
                reason: reason.into(),
            })),
            Frame::Failure(_) => Message::Close(None),
        }))
    }))
}

fn parse_ports(text: &str) -> Result<Ports, String> {
    let (local, remote) = match text.split_once(':') {
        Some((local, remote)) => {
            let wrong = |_| format!("LOCAL is a port on loopback, from 0 to 65535, not {local:?}");
            (Some(local.parse().map_err(wrong)?), remote)
        }
        None => (None, text),
    };
    let remote = parse_port(remote)?;
    Ok(Ports { local, remote })
}

fn taken(local: u16, remote: u16) -> String {
    format!(
        "cannot listen on local port {local}; choose another, or give 0:{remote} for a free one"
    )
}

async fn accept(listener: Option<&TcpListener>) -> io::Result<TcpStream> {
    match listener {
        Some(listener) => Ok(listener.accept().await?.0),
        None => pending().await,
    }
}

/// The sandbox is gone, or the key does not open it.
fn is_final(error: &anyhow::Error) -> bool {
    matches!(
        status_of(error),
        Some(StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    )
}

/// Its reader gets the end of file at a shutdown. After a cut that waits until this process has said
/// why, since ssh ends it then.
struct Stdout(tokio::fs::File);

impl Stdout {
    fn open() -> io::Result<Stdout> {
        Ok(Stdout(
            File::from(io::stdout().as_fd().try_clone_to_owned()?).into(),
        ))
    }
}

impl AsyncWrite for Stdout {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
    ) -> Poll<io::Result<()>> {
        task::ready!(self.poll_flush(context))?;
        Poll::Ready(Ok(nix::unistd::dup2_stdout(
            File::options().write(true).open("/dev/null")?,
        )?))
    }
}
