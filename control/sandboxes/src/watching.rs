//! What a guest reports about itself. Asking neither wakes it nor keeps it awake.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use chrono::{DateTime, Utc};
use http_body_util::{BodyExt, Limited};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::run::Run;
use crate::{Error, Result, Sandbox, agent};

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
/// An hour of running.
const SAMPLES_KEPT: usize = 720;
/// Of one vCPU. The guest's own figure holds also on a host that has little time for it.
const BUSY_PERCENT: f32 = 50.0;
const MAX_ANSWER: usize = 256 << 10;
const MAX_LISTENERS: usize = 256;
const MAX_PROCESS_NAME: usize = 64;

/// Sizes are in bytes.
#[derive(Clone, Copy, Deserialize)]
pub struct Sample {
    /// By the gateway's clock.
    #[serde(skip, default = "Utc::now")]
    pub time: DateTime<Utc>,
    pub cpu_used_pct: f32,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Listener {
    pub port: u16,
    pub address: IpAddr,
    pub process: Option<String>,
}

pub(crate) type Samples = VecDeque<Sample>;

impl Run {
    pub async fn ports(&self) -> Result<Vec<Listener>> {
        let mut listeners: Vec<Listener> = self.report("/ports").await?;
        listeners.truncate(MAX_LISTENERS);
        for name in listeners
            .iter_mut()
            .filter_map(|listener| listener.process.as_mut())
        {
            name.truncate(name.floor_char_boundary(MAX_PROCESS_NAME));
        }
        Ok(listeners)
    }

    async fn report<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let asking = async {
            let connection = agent::connect(self.egress.network()).await;
            let body = agent::send(
                connection,
                http::Request::get(path),
                agent::upload_bytes(""),
            )
            .await
            .ok()?;
            let body = Limited::new(body, MAX_ANSWER).collect().await.ok()?;
            serde_json::from_slice(&body.to_bytes()).ok()
        };
        let answer = tokio::time::timeout(SAMPLE_EVERY, asking).await;
        answer.ok().flatten().ok_or_else(|| {
            Error::Unavailable("the guest's agent does not answer; try again shortly".into())
        })
    }
}

impl Sandbox {
    /// Oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        self.status.lock().samples.iter().copied().collect()
    }

    /// None unless its VM runs.
    pub async fn ports(&self) -> Result<Vec<Listener>> {
        match self.running_vm().filter(|run| run.held().is_none()) {
            Some(run) => run.ports().await,
            None => Ok(Vec::new()),
        }
    }

    /// Fails if its VM runs but the agent is silent.
    pub async fn check_health(&self) -> Result<()> {
        self.ports().await.map(drop)
    }

    fn running_vm(&self) -> Option<Arc<Run>> {
        self.status
            .lock()
            .open_run
            .clone()
            .filter(|run| run.vm.is_some())
    }
}

/// Samples for as long as the run lasts.
pub(crate) async fn keep_sampling(sandbox: Arc<Sandbox>, run: Weak<Run>) {
    let cpus = sandbox.settings().vm.map_or(1, |vm| vm.machine.cpus);
    let mut ticks = tokio::time::interval(SAMPLE_EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // Not at once, when the request that woke the guest is waiting.
    ticks.reset_after(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        let Some(run) = run.upgrade() else { return };
        let sample = tokio::select! {
            biased;
            () = run.worker_exited() => return,
            sample = run.report::<Sample>("/metrics") => sample,
        };
        if let Ok(sample) = sample {
            if sample.cpu_used_pct * cpus as f32 >= BUSY_PERCENT {
                run.note_work();
            }
            let samples = &mut sandbox.status.lock().samples;
            if samples.len() == SAMPLES_KEPT {
                samples.pop_front();
            }
            samples.push_back(Sample {
                cpu_used_pct: sample.cpu_used_pct.clamp(0.0, 100.0),
                ..sample
            });
        }
    }
}
