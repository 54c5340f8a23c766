//! The gateway on this host that gives a confined command its network.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use postern_api::wire;

use crate::cli::client::Client;
use crate::cli::personal::{self, Start};
use crate::home::{self, Home};
use crate::rootless;

pub struct LocalGateway {
    /// `None` for the machine's gateway, whose home only root can read.
    home: Option<Home>,
    pub client: Client,
}

impl LocalGateway {
    /// Starts an ordinary user's own, unless `POSTERN_URL` names another.
    pub fn find() -> Result<LocalGateway> {
        let client = match rootless::is_ordinary_user() {
            true => Client::find(Start::Always)?,
            false => Client::local(Start::Never)?,
        };
        let home = client.is_local().then(Home::from_environment);
        Ok(LocalGateway { home, client })
    }

    /// Whether it runs as this user.
    pub fn is_own(&self) -> bool {
        self.home.is_some()
    }

    pub async fn connect(&self) -> Result<UnixStream> {
        if let Some(home) = &self.home {
            let unreached = "cannot reach a gateway on this host; is `postern up` running?";
            return home.connect().context(unreached);
        }
        let elsewhere = || {
            format!(
                "the gateway at {} is not root's on this host, so it cannot serve a command here; \
                 unset POSTERN_URL and POSTERN_API_KEY to use one of your own",
                self.client.endpoint.url
            )
        };
        let gateway: wire::Gateway = self.client.get("/gateway").await?;
        let address =
            SocketAddr::from_abstract_name(gateway.guard_socket.with_context(elsewhere)?)?;
        let socket = UnixStream::connect_addr(&address).with_context(elsewhere)?;
        // The key goes to whoever listens there.
        ensure!(
            getsockopt(&socket, PeerCredentials)?.uid() == 0,
            elsewhere()
        );
        Ok(socket)
    }

    /// Starts the user's own gateway again if that has crashed.
    pub async fn reconnect(&self) -> Result<UnixStream> {
        if self.home.is_some() {
            let restart = || personal::restart(&Home::from_environment());
            tokio::task::spawn_blocking(restart).await??;
        }
        self.connect().await
    }

    /// The process and home of an ordinary user's gateway, whose user namespace a command joins.
    pub fn to_join(&self, socket: &UnixStream) -> Result<Option<(u32, PathBuf)>> {
        match self.home.as_ref().filter(|_| rootless::is_ordinary_user()) {
            Some(home) => Ok(Some((home::gateway_pid(socket)?, home.path().into()))),
            None => Ok(None),
        }
    }
}
