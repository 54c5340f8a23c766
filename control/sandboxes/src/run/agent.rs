//! The calls that the gateway itself makes to a guest's agent.

use std::time::{Duration, SystemTime};

use chrono::Utc;
use postern_common::names::random_bytes;
use postern_common::{Error, Result};
use postern_protocol::AGENT_PORT;
use postern_protocol::client::{self, Client, Connection};
use postern_protocol::connect::Base64;
use postern_protocol::machine::{Init, Listener, Metrics};
use tokio::time::{sleep, timeout};

use super::{Plan, Run};
use crate::ownership::shutting_down;

/// A booting guest drops packets, and TCP would wait ever longer between its own retries.
const CONNECT_ATTEMPT: Duration = Duration::from_millis(500);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(20);
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// A guest's clock that is closer than this to the host's is left alone.
const CLOCK_TOLERANCE_MICROS: u64 = 5000;

impl Run {
    /// Tries until the agent listens; the caller bounds the wait.
    pub async fn agent(&self) -> client::Result<Client> {
        loop {
            let connecting = self.egress.network().connect(AGENT_PORT);
            if let Ok(Ok(stream)) = timeout(CONNECT_ATTEMPT, connecting).await {
                return Ok(Client::new(Connection::over(stream).await?));
            }
            sleep(BETWEEN_ATTEMPTS).await;
        }
    }

    /// Waits for a call to the agent, for as long as an answer can come and is of use.
    pub async fn ask<T>(
        &self,
        time_limit: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silent = |_| {
            Error::Failed(format!(
                "the guest's agent did not answer within {} s",
                time_limit.as_secs()
            ))
        };
        tokio::select! {
            answer = timeout(time_limit, call) => answer.map_err(silent)?,
            () = self.worker_exited() => Err(Error::VmEnded(String::new())),
            () = self.services.closing.cancelled() => Err(shutting_down()),
            lapsed = self.services.ownership.lapses() => Err(lapsed),
        }
    }

    /// Tells the guest what it must know before it serves anyone, the time and fresh randomness too.
    pub async fn send_init(
        &self,
        plan: &Plan<'_>,
        drop_connections: bool,
        time_limit: Duration,
    ) -> Result<()> {
        let id = plan.id;
        let sending = async {
            let mut agent = self.agent().await?;
            // Only now, since a boot takes a while.
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let init = Init {
                time: now.as_nanos().to_string(),
                entropy: Base64(random_bytes::<64>().into()),
                // A template's name is then as long as its sandboxes', which can write theirs over it.
                hostname: id.trim_start_matches("build-").into(),
                env: plan.environment(),
                user: plan.defaults.user.clone(),
                workdir: plan.defaults.workdir.clone(),
                trusted_pem: self.services.broker.trusted_pem().into(),
                drop_connections,
                volumes: plan.volumes.into(),
            };
            match agent.init(&init).await {
                Err(cause) if is_about_a_file(&cause) => tracing::warn!(
                    "sandbox {id}: it runs without the gateway's current certificates, since \
                     {cause}; `postern reset {id}` mends that"
                ),
                answer => answer?,
            }
            if !plan.volumes.is_empty() && is_earlier_release(&mut agent).await {
                return Err(Error::Conflict("its saved memory holds an agent from before volumes; start from a version that was saved after `postern reset`".into()));
            }
            Ok(())
        };
        self.ask(time_limit, sending).await
    }

    pub async fn ports(&self) -> Result<Vec<Listener>> {
        report(async { self.agent().await?.ports().await }).await
    }

    /// The guest read its clock between the question and the answer. It is moved only as far as
    /// that proves it wrong, so a slow answer never makes it worse.
    pub async fn correct_clock(&self) {
        let correcting = async {
            let mut agent = self.agent().await?;
            let asked = Utc::now().timestamp_micros();
            let read = agent.clock().await?.unix_micros;
            let answered = Utc::now().timestamp_micros();
            let error = read.min(answered).max(asked).saturating_sub(read);
            if error.unsigned_abs() > CLOCK_TOLERANCE_MICROS {
                agent.correct_clock(error).await?;
            }
            Ok(())
        };
        // The next round tries again.
        let _ = report(correcting).await;
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        report(async { self.agent().await?.metrics().await }).await
    }
}

/// Whether the agent, which may be in saved memory, is from before volumes and SSH.
pub(super) async fn is_earlier_release(agent: &mut Client) -> bool {
    matches!(
        agent.volumes().await,
        Err(client::Error::Refused { .. } | client::Error::Failed(_))
    )
}

async fn report<T>(asking: impl Future<Output = client::Result<T>>) -> Result<T> {
    match timeout(REPORT_TIMEOUT, asking).await {
        Ok(Ok(answer)) => Ok(answer),
        _ => Err(Error::Unavailable(
            "the guest's agent does not answer; try again shortly".into(),
        )),
    }
}

/// The released agent, in saved memory, refuses when it cannot store the certificates, as on a full
/// disk, and only its text says so. It has done all else by then, and serves commands.
fn is_about_a_file(error: &client::Error) -> bool {
    matches!(error, client::Error::Refused { message, .. }
        if message.starts_with("cannot write /") || message.starts_with("cannot read /"))
}
