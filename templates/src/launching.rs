//! Boots a template once for each worker and size, and saves it when its app is ready.

use std::time::Duration;

use postern_netpolicy::Rules;
use postern_sandboxes::{Command, Error, Machine, Result, VmSettings, Workbench, owner_and_name};
use serde::{Deserialize, Serialize};

use crate::catalog::{Definition, Template};
use crate::{Log, Templates, builtin};

const READY_WITHIN: Duration = Duration::from_secs(600);
const BETWEEN_CHECKS: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Readiness {
    /// It exits with 0.
    Command(Vec<String>),
    /// Something listens there.
    Port(u16),
}

impl Templates {
    /// The running version of the template in this shape.
    pub(crate) async fn variant(
        &self,
        owner: &str,
        template: &Template,
        vm: &VmSettings,
        log: &Log,
    ) -> Result<String> {
        let (worker, own) = (self.host.worker()?, &template.definition);
        let saver = self.host.memory_worker(&template.version);
        if saver == Some(worker) && (vm.machine, vm.disk_mib) == (own.machine, own.disk_mib) {
            return Ok(template.version.clone());
        }
        let Machine { cpus, memory_mib } = vm.machine;
        // Nodes with one worker can still differ in CPU or release.
        let member = self.host.membership();
        let platform = member.map_or(worker.to_string(), |it| it.platform.clone());
        let row = template.row(&format!("{platform}-{cpus}-{memory_mib}-{}", vm.disk_mib))?;
        if let Some(version) = self.version_of(&row).await? {
            return Ok(version);
        }
        let variant = format!("{} {} {}", row.name, row.fingerprint, row.variant);
        let _booting = self.turns.of(&variant).await;
        if let Some(version) = self.version_of(&row).await? {
            return Ok(version);
        }
        let step = |name| {
            format!(
                "Booting {name} once, with {} on the {worker} worker",
                vm.machine
            )
        };
        log.line(step(template.name.as_str())).await?;
        // Every key can read the progress, whoever owns the template.
        self.progress.report(&step(
            builtin::named(&template.name).unwrap_or("a template"),
        ));
        let boot = async {
            let mut disk = template.version.clone();
            if saver.is_some() || vm.disk_mib != own.disk_mib {
                let row = template.row(&format!("disk-{}", vm.disk_mib))?;
                disk = self
                    .host
                    .derive_disk(&row, &disk, u64::from(vm.disk_mib) << 20)
                    .await?;
            }
            // It may name a stored policy that has been removed since.
            let policies = &self.host.policies;
            let rules = match policies
                .rules(&own.policy, owner_and_name(&template.name).0)
                .await
            {
                Ok(rules) => rules,
                Err(_) => Rules::new(policies.named("none")?, None),
            };
            let mut bench =
                Workbench::open(&self.host, &disk, vm.machine, owner, rules, &own.defaults).await?;
            let saved = match start_app(&bench, own, log).await {
                Ok(()) => bench.save_running(&row).await,
                Err(error) => Err(error),
            };
            bench.close().await;
            saved
        };
        self.progress.during(boot).await
    }
}

async fn start_app(bench: &Workbench, definition: &Definition, log: &Log) -> Result<()> {
    let mut app = None;
    if let Some(words) = &definition.defaults.start {
        log.line(format!("Starting {}", words.join(" "))).await?;
        let mut events = bench.start(&command(words)).await?;
        if let postern_sandboxes::Event::Failed(failure) = bench.follow(&mut events).await? {
            return Err(Error::Invalid(format!(
                "the start command failed: {:?}",
                failure.message
            )));
        }
        app = Some(events);
    }
    let watching = async {
        // One that ends well may have left a daemon behind.
        if let Some(events) = app
            && let code @ 1.. = log.follow(bench, events).await?
        {
            return Err(Error::Invalid(format!(
                "the start command exited with {code}"
            )));
        }
        log.abandoned().await;
        Err(crate::log::cancelled())
    };
    let waiting = async {
        while !is_ready(bench, definition.ready.as_ref()).await? {
            tokio::time::sleep(BETWEEN_CHECKS).await;
        }
        Ok(())
    };
    tokio::select! {
        failed = watching => failed,
        ready = tokio::time::timeout(READY_WITHIN, waiting) => ready.unwrap_or_else(|_| {
            Err(Error::Invalid("it was not ready within 10 minutes; check --start and --ready".into()))
        }),
    }
}

async fn is_ready(bench: &Workbench, readiness: Option<&Readiness>) -> Result<bool> {
    match readiness {
        Some(Readiness::Command(words)) => Ok(Log::default()
            .follow(bench, bench.start(&command(words)).await?)
            .await?
            == 0),
        Some(Readiness::Port(port)) => Ok(bench.is_listening(*port).await),
        None => Ok(true),
    }
}

fn command(words: &[String]) -> Command {
    Command {
        words: words.to_vec(),
        ..Command::default()
    }
}
