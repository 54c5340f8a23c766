//! A guarded command's connection to the gateway, which is made anew when that restarts.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use postern_api::guard::{Answer, Request, Started, UNUSED, message};
use postern_api::wire::CreateSandbox;
use postern_netpolicy::Namespace;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::local_gateway::LocalGateway;
use crate::home;
use crate::terminal::notify;

const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
const REFUSAL_RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Session {
    pub started: Started,
    pub namespace: Namespace,
    /// The gateway's record of the sandbox, which it empties when that is killed.
    record: File,
    /// `None` while no gateway serves the command.
    gateway: Option<UnixStream>,
}

impl Session {
    /// `own` is the command's namespace, for a gateway of another user.
    pub async fn start(
        gateway: std::os::unix::net::UnixStream,
        own: Option<&Namespace>,
        sandbox: CreateSandbox,
    ) -> Result<Session> {
        let answered = ask(gateway, own.map(AsFd::as_fd).as_slice(), Some(sandbox)).await;
        let (gateway, answer, descriptors) = answered.context("the gateway did not answer")?;
        let started = answer.map_err(|refusal| anyhow!(refusal))?;
        let [namespace, record] = <[OwnedFd; 2]>::try_from(descriptors)
            .map_err(|_| anyhow!("the gateway sent no namespace and record"))?;
        Ok(Session {
            started,
            namespace: namespace.into(),
            record: record.into(),
            gateway: Some(gateway),
        })
    }

    /// Whether the gateway has logged nothing of the command lately. Ask once, at its end.
    pub async fn is_unused(&mut self) -> bool {
        let Some(gateway) = &mut self.gateway else {
            return false;
        };
        let asking = async { gateway.write_u8(0).await.and(gateway.read_u8().await) };
        matches!(timeout(TEARDOWN_TIMEOUT, asking).await, Ok(Ok(UNUSED)))
    }

    /// Has each next gateway serve the command, and tells the user when it has no network.
    pub async fn maintain(&mut self, local: &LocalGateway) -> Infallible {
        while let Some(gateway) = &mut self.gateway {
            let _ = gateway.read_u8().await;
            self.gateway = None;
            if self.record.metadata().is_ok_and(|record| record.len() == 0) {
                notify(&format!(
                    "sandbox {} was killed; the command has no network until it is run again",
                    self.started.id
                ));
                break;
            }
            notify("lost the gateway; the command has no network until it is back");
            self.gateway = Some(self.resume(local).await);
            notify("the gateway is back; the command has its network and port URLs again");
        }
        std::future::pending().await
    }

    /// Waiting for the teardown frees what the sandbox holds, and completes the log.
    pub async fn release(&mut self) {
        if let Some(mut gateway) = self.gateway.take()
            && gateway.shutdown().await.is_ok()
        {
            let _ = timeout(TEARDOWN_TIMEOUT, gateway.read_u8()).await;
        }
    }

    async fn resume(&self, local: &LocalGateway) -> UnixStream {
        let descriptors = [self.namespace.as_fd(), self.record.as_fd()];
        let mut last_refusal = None;
        loop {
            sleep(RECONNECT_INTERVAL).await;
            let Ok(gateway) = local.reconnect().await else {
                continue;
            };
            match ask(gateway, &descriptors, None).await {
                Ok((gateway, Ok(_), _)) => return gateway,
                Ok((_, Err(refusal), _)) => {
                    if last_refusal.as_ref() != Some(&refusal) {
                        notify(&format!("still no network, and trying on: {refusal}"));
                    }
                    last_refusal = Some(refusal);
                    sleep(REFUSAL_RETRY_INTERVAL).await;
                }
                // This gateway has ended too.
                Err(_) => {}
            }
        }
    }
}

async fn ask(
    gateway: std::os::unix::net::UnixStream,
    descriptors: &[BorrowedFd<'_>],
    sandbox: Option<CreateSandbox>,
) -> io::Result<(UnixStream, Answer, Vec<OwnedFd>)> {
    gateway.set_nonblocking(true)?;
    let mut gateway = UnixStream::from_std(gateway)?;
    let request = Request {
        key: home::variable("POSTERN_API_KEY"),
        sandbox: sandbox.map(Box::new),
    };
    message::send(&mut gateway, descriptors, &request).await?;
    let answer = message::receive(&mut gateway).await?;
    let parsed = serde_json::from_slice(&answer.line)?;
    Ok((gateway, parsed, answer.descriptors))
}
