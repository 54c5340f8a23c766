//! An SSH server on a connection from the gateway.
//!
//! The gateway has checked the API key and knows which guest it has reached. So nobody logs in here,
//! and the host key is new each time.

mod forwarding;
mod session;

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;

use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, Error, Pty};
use tokio::net::TcpStream;

use crate::state::Agent;
use crate::{devices, sftp};
use forwarding::Listeners;

/// SSH must name a user, and this name stands for the template's.
const DEFAULT_USER: &str = "default";

struct Connection {
    agent: Arc<Agent>,
    user: Option<String>,
    listeners: Listeners,
}

pub(crate) async fn serve(agent: Arc<Agent>, gateway: &TcpStream) -> io::Result<()> {
    let mut seed = [0; 32];
    devices::RANDOM.file()?.read_exact(&mut seed)?;
    let mut config = Config::default();
    config.keys.push(Ed25519Keypair::from_seed(&seed).into());
    config.inactivity_timeout = None;
    let stream = TcpStream::from_std(gateway.as_fd().try_clone_to_owned()?.into())?;
    let connection = Connection {
        agent,
        user: None,
        listeners: Listeners::default(),
    };
    let starting = russh::server::start_stream(config.into(), stream, connection);
    let (_, running) = starting.await.map_err(io::Error::other)?;
    running.await.map_err(io::Error::other)
}

/// A session's requests also reach its task. They are answered here, since that must be in order.
impl Handler for Connection {
    type Error = Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Error> {
        self.user = (user != DEFAULT_USER).then(|| user.into());
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        reply.accept().await;
        tokio::spawn(session::serve(
            channel,
            self.agent.clone(),
            self.user.clone(),
        ));
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        match name {
            sftp::NAME => session.channel_success(channel),
            _ => session.channel_failure(channel),
        }
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_failure(channel)
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        tokio::spawn(forwarding::carry(
            channel,
            reply,
            forwarding::connect(host.into(), port),
        ));
        Ok(())
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        path: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        tokio::spawn(forwarding::carry(
            channel,
            reply,
            tokio::net::UnixStream::connect(std::path::PathBuf::from(path)),
        ));
        Ok(())
    }

    async fn tcpip_forward(
        &mut self,
        address: &str,
        port: &mut u32,
        session: &mut Session,
    ) -> Result<bool, Error> {
        let bound = self.listeners.add(address, *port, session.handle()).await;
        Ok(bound.map(|bound| *port = bound.into()).is_ok())
    }

    async fn cancel_tcpip_forward(
        &mut self,
        address: &str,
        port: u32,
        _: &mut Session,
    ) -> Result<bool, Error> {
        Ok(self.listeners.remove(address, port))
    }
}
