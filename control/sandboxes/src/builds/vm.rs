//! A VM that belongs to a template's build, not to a sandbox.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http_body_util::BodyExt;
use postern_archive::{Mount, Placement};
use postern_broker::EgressState;
use postern_common::names::{SandboxId, VersionId, new_id};
use postern_common::text::one_line;
use postern_common::{Context, Error, Result};
use postern_netpolicy::{Attribution, Rules};
use postern_protocol::client::{self, Client, Events, body_of_file};
use postern_protocol::files::Unpack;
use postern_protocol::process::{Event, ProcessConfig, Start};
use postern_store::{Holder, TemplateRow};
use postern_tenants::ADMIN_KEY;
use postern_versions::Origin;
use postern_vmm_worker::Keep;

use super::{Build, BuildSpec};
use crate::run::{Afterwards, Plan, Run, Size, discard};
use crate::settings::Defaults;

/// How many bytes may be written before the room on the disk is checked again.
const BETWEEN_CHECKS: usize = 4 << 20;
const INIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A program for the agent to run. What is left out comes from the guest's defaults.
#[derive(Clone, Default)]
pub struct Command {
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// Call [`BuildVm::close`] when done. The end of its build clears one that was left open.
pub struct BuildVm {
    build: Arc<Build>,
    /// What the decision log calls it.
    pub id: SandboxId,
    run: Arc<Run>,
    defaults: Defaults,
    /// The build's revision when the guest last got its variables.
    initialised: AtomicU64,
    /// What it booted from, or last saved.
    version: VersionId,
}

impl Build {
    /// Boots `version`, which has only a disk. The start command is left to the caller.
    pub async fn boot(
        self: &Arc<Build>,
        version: &VersionId,
        defaults: &Defaults,
    ) -> Result<BuildVm> {
        self.check()?;
        let mut id = self.spec.id.clone();
        // A second VM, which a step copies from.
        if self.vms.lock().contains_key(&id) {
            id = BuildSpec::id_of(&new_id());
            self.remember(&id).await?;
        }
        let defaults = Defaults {
            start: None,
            ..defaults.clone()
        };
        let plan = self.plan(&id, self.services.policies.closed_rules()?, &defaults);
        let launching = Run::launch(
            &self.services,
            &plan,
            version,
            Size::new(self.spec.machine, self.spec.base),
        );
        let run = Box::pin(launching).await?;
        let vm = BuildVm {
            build: self.clone(),
            id,
            run: run.fenced(),
            defaults,
            initialised: AtomicU64::new(0),
            version: version.clone(),
        };
        if let Err(error) = self.adopt(&vm.id, &vm.run).await {
            vm.close().await;
            return Err(error);
        }
        Ok(vm)
    }

    fn plan<'a>(&'a self, id: &'a SandboxId, rules: Rules, defaults: &'a Defaults) -> Plan<'a> {
        static NO_VARIABLES: BTreeMap<String, String> = BTreeMap::new();
        Plan {
            id,
            attribution: Arc::new(Attribution {
                owner: self.spec.requester.owner.clone(),
                key: Some(self.spec.requester.key.clone().unwrap_or(ADMIN_KEY.into())),
                name: Some(self.spec.template.bare().into()),
                labels: BTreeMap::new(),
            }),
            approver: None,
            rules,
            egress: EgressState::default(),
            env: &NO_VARIABLES,
            volumes: &[],
            defaults,
        }
    }
}

impl BuildVm {
    pub async fn start(&self, command: &Command) -> Result<Events> {
        let (build, revision) = (&self.build, self.build.revision());
        // The placeholders for credentials follow the policy.
        if self.initialised.swap(revision, Ordering::Relaxed) != revision {
            let plan = build.plan(&self.id, build.rules(), &self.defaults);
            let init_request = self.run.send_init(&plan, false, INIT_TIMEOUT);
            build.unless_ended(init_request).await?;
        }
        if command.words.is_empty() {
            return Err(Error::Invalid("the command is empty".into()));
        }
        let start = Start {
            process: ProcessConfig {
                envs: command.env.clone(),
                cwd: command.workdir.clone(),
                ..ProcessConfig::new(&command.words)
            },
            stdin: Some(false),
            ..Start::default()
        };
        let mut agent = self.agent().await?.as_user(command.user.as_deref());
        Ok(self.ask(agent.start(&start, None)).await?.1)
    }

    /// The next event of a command, unless the VM or the build ends first.
    pub async fn follow(&self, events: &mut Events) -> Result<Event> {
        self.ask(events.next()).await
    }

    pub async fn is_listening(&self, port: u16) -> bool {
        let connecting = self.run.egress.network().connect(port);
        let connected = tokio::time::timeout(Duration::from_secs(5), connecting).await;
        matches!(connected, Ok(Ok(_)))
    }

    /// `chown` is `USER[:GROUP]`, as the guest knows them.
    pub async fn unpack(
        &self,
        stream: File,
        placement: &Placement,
        chown: Option<&str>,
    ) -> Result<()> {
        let unpack = Unpack {
            placement: placement.clone(),
            chown: chown.map(str::to_owned),
        };
        let mut agent = self.agent().await?;
        self.ask(agent.unpack(&unpack, body_of_file(stream))).await
    }

    /// Their sources must have been unpacked.
    pub async fn mount(&self, mounts: &[Mount]) -> Result<()> {
        self.ask(self.agent().await?.mount(mounts)).await
    }

    /// Also removes their sources, and the mount points that were made for them.
    pub async fn unmount(&self) -> Result<()> {
        self.ask(self.agent().await?.unmount()).await
    }

    /// Writes at most `limit` bytes.
    pub async fn pack(&self, patterns: &[String], limit: u64, mut into: &File) -> Result<()> {
        let receiving = async {
            let mut body = self.run.agent().await?.pack(patterns).await?;
            let mut left = limit;
            let mut unchecked = 0;
            while let Some(frame) = body.frame().await {
                let frame = frame.context("the guest's files were cut off")?;
                let data = frame.into_data().unwrap_or_default();
                let too_large = || Error::Invalid("the files are larger than the disk".into());
                left = left.checked_sub(data.len() as u64).ok_or_else(too_large)?;
                unchecked += data.len();
                if unchecked >= BETWEEN_CHECKS {
                    self.build.services.host.admit_bytes(unchecked as u64)?;
                    unchecked = 0;
                }
                into.write_all(&data)
                    .context("cannot store the guest's files")?;
            }
            Ok(())
        };
        self.wait_for(receiving).await
    }

    /// Ends whatever still runs, and names the disk `template`. The VM goes on.
    pub async fn save_step(&mut self, template: &TemplateRow) -> Result<VersionId> {
        self.ask(self.agent().await?.flush(true)).await?;
        self.save(template, Keep::DiskOnly, Afterwards::Resume)
            .await
    }

    /// Names the whole running VM `template`.
    pub async fn save_running(&mut self, template: &TemplateRow) -> Result<VersionId> {
        self.save(template, Keep::Everything, Afterwards::StayPaused)
            .await
    }

    async fn save(
        &mut self,
        template: &TemplateRow,
        keep: Keep,
        afterwards: Afterwards,
    ) -> Result<VersionId> {
        self.build.check()?;
        self.build.services.host.admit_bytes(0)?;
        let origin = Origin::of_template(Some(&self.version));
        let holder = Holder::Template(template);
        let saved = self.run.save(origin, holder, keep, afterwards).await;
        self.version = saved.or_else(|error| self.build.check().and(Err(error)))?;
        Ok(self.version.clone())
    }

    async fn agent(&self) -> Result<Client> {
        self.ask(self.run.agent()).await
    }

    /// A command that the guest cannot run is the fault of whoever wrote it.
    async fn ask<T>(&self, call: impl Future<Output = client::Result<T>>) -> Result<T> {
        let blame = |error| match error {
            client::Error::Failed(failure) => Error::Invalid(one_line(&failure.message)),
            other => other.into(),
        };
        self.wait_for(async { call.await.map_err(blame) }).await
    }

    /// The build's deadline bounds the wait.
    async fn wait_for<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let asking = self.run.ask(Duration::MAX, call);
        self.build.unless_ended(asking).await
    }

    pub async fn close(self) {
        self.run.end().await;
        self.build.vms.lock().remove(&self.id);
        discard(self.build.services.host.run_dir(&self.id)).await;
    }
}
