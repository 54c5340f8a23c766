//! A VM that belongs to a template's build, not to a sandbox.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use postern_archive::Placement;
use postern_broker::EgressState;
use postern_netpolicy::Rules;
use postern_store::{FormerSandbox, Holder, TemplateRow};
use postern_vmm_worker::{Keep, Machine};
use serde_json::json;

use crate::agent::{self, Command, Events};
use crate::imaging::of_template;
use crate::names::new_id;
use crate::run::{Plan, Run, discard};
use crate::saving::Afterwards;
use crate::{Context, Defaults, Error, Host, PolicyChoice, Result};

/// For a copy or a flush, which a guest could otherwise hold up for ever.
const PATIENCE: Duration = Duration::from_secs(3600);
const METER_EVERY: Duration = Duration::from_secs(5);

/// Call [`Workbench::close`] when done. A restart clears one that was left open.
pub struct Workbench {
    host: Arc<Host>,
    /// What the decision log calls it.
    pub id: String,
    run: Run,
    /// What it booted from, or last saved.
    version: String,
}

impl Workbench {
    /// Boots `version`, which has only a disk. The start command is left to the caller.
    pub async fn open(
        host: &Arc<Host>,
        version: &str,
        machine: Machine,
        owner: &str,
        rules: Rules,
        defaults: &Defaults,
    ) -> Result<Workbench> {
        let id = format!("build-{}", new_id());
        let defaults = Defaults {
            start: None,
            ..defaults.clone()
        };
        // So that its owner can read what it was denied.
        let former = FormerSandbox {
            id: id.clone(),
            name: None,
            policy: PolicyChoice::document(rules.policy()).encode(),
            owner: owner.into(),
        };
        host.store.delete_sandbox(&former).await?;
        let plan = Plan {
            id: &id,
            owner,
            rules,
            egress: EgressState::default(),
            env: &BTreeMap::new(),
            defaults: &defaults,
        };
        Ok(Workbench {
            run: Run::launch(host, &plan, version, machine).await?,
            host: host.clone(),
            id,
            version: version.to_owned(),
        })
    }

    pub async fn start(&self, command: &Command) -> Result<Events> {
        self.run
            .ask(
                &self.host,
                PATIENCE,
                agent::start(self.run.egress.network(), command),
            )
            .await
    }

    /// The next event of a command, unless the VM, the gateway or the budget ends first.
    pub async fn follow(&self, events: &mut Events) -> Result<crate::Event> {
        let next = async {
            loop {
                self.run.meter()?;
                if let Ok(event) = tokio::time::timeout(METER_EVERY, events.next()).await {
                    return event;
                }
            }
        };
        self.run.ask(&self.host, Duration::MAX, next).await
    }

    pub async fn is_listening(&self, port: u16) -> bool {
        let connecting = self.run.egress.network().connect(port);
        matches!(
            tokio::time::timeout(Duration::from_secs(5), connecting).await,
            Ok(Ok(_))
        )
    }

    /// `chown` is `USER[:GROUP]`, as the guest knows them.
    pub async fn unpack(
        &self,
        stream: File,
        placement: &Placement,
        chown: Option<&str>,
    ) -> Result<()> {
        let asked = json!({"placement": placement, "chown": chown}).to_string();
        let request = http::Request::post("/unpack").header("postern-unpack", asked.into_bytes());
        let sending = async {
            let connection = agent::connect(self.run.egress.network()).await;
            agent::send(connection, request, agent::upload_file(stream))
                .await
                .map(drop)
        };
        self.run.ask(&self.host, PATIENCE, sending).await
    }

    /// Writes at most `limit` bytes.
    pub async fn pack(&self, patterns: &[String], limit: u64, mut into: &File) -> Result<()> {
        let receiving = async {
            let mut body =
                agent::post_json(self.run.egress.network(), "/pack", &json!(patterns)).await?;
            let mut left = limit;
            while let Some(frame) = body.frame().await {
                let data = frame
                    .context("the guest's files were cut off")?
                    .into_data()
                    .unwrap_or_default();
                let too_large = || Error::Invalid("the files are larger than the disk".into());
                left = left.checked_sub(data.len() as u64).ok_or_else(too_large)?;
                into.write_all(&data)
                    .context("cannot store the guest's files")?;
            }
            Ok(())
        };
        self.run.ask(&self.host, PATIENCE, receiving).await
    }

    /// Ends whatever still runs, and names the disk `template`. The VM goes on.
    pub async fn save_step(&mut self, template: &TemplateRow) -> Result<String> {
        self.run
            .ask(
                &self.host,
                PATIENCE,
                agent::settle(self.run.egress.network(), true),
            )
            .await?;
        self.save(template, Keep::DiskOnly, Afterwards::Resume)
            .await
    }

    /// Names the whole running VM `template`.
    pub async fn save_running(&mut self, template: &TemplateRow) -> Result<String> {
        self.save(template, Keep::Everything, Afterwards::StayPaused)
            .await
    }

    async fn save(
        &mut self,
        template: &TemplateRow,
        keep: Keep,
        afterwards: Afterwards,
    ) -> Result<String> {
        self.host.admission.admit_bytes(0)?;
        let (origin, holder) = (of_template(Some(&self.version)), Holder::Template(template));
        self.version = self
            .host
            .save(&self.run, origin, holder, keep, afterwards)
            .await?;
        Ok(self.version.clone())
    }

    pub async fn close(self) {
        self.run.end().await;
        discard(self.host.runs.join(&self.id)).await;
    }
}
