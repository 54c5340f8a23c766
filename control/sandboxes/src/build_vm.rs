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
use postern_netpolicy::Rules;
use postern_store::{Holder, TemplateRow};
use postern_vmm_worker::{Keep, Machine};
use serde_json::json;

use crate::agent::{self, Command, Events};
use crate::imaging::of_template;
use crate::names::new_id;
use crate::run::{Plan, Run, discard};
use crate::saving::Afterwards;
use crate::{
    BUILD_PREFIX, Build, BuildSpec, Context, Defaults, Error, Host, PolicyChoice, Requester,
    Result, RunningBuild,
};

/// How many bytes may be written before the room on the disk is checked again.
const BETWEEN_CHECKS: usize = 4 << 20;
const INIT_TIMEOUT: Duration = Duration::from_secs(60);
/// For a build that its VM begins for itself.
const OWN_BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

/// Call [`BuildVm::close`] when done. The end of its build clears one that was left open.
pub struct BuildVm {
    build: Arc<Build>,
    /// What the decision log calls it.
    pub id: String,
    run: Arc<Run>,
    defaults: Defaults,
    /// The build's revision when the guest last got its variables.
    initialised: AtomicU64,
    /// What it booted from, or last saved.
    version: String,
    own_build: Option<RunningBuild>,
}

impl Build {
    /// Boots `version`, which has only a disk. The start command is left to the caller.
    pub async fn boot(self: &Arc<Build>, version: &str, defaults: &Defaults) -> Result<BuildVm> {
        self.check()?;
        let mut id = self.spec.id.clone();
        // A second VM, which a step copies from.
        if self.vms.lock().contains_key(&id) {
            id = format!("{BUILD_PREFIX}{}", new_id());
            self.remember(&id).await?;
        }
        let defaults = Defaults {
            start: None,
            ..defaults.clone()
        };
        let plan = self.plan(&id, self.host.closed_rules()?, &defaults);
        let run = Box::pin(Run::launch(&self.host, &plan, version, self.spec.machine)).await?;
        let bench = BuildVm {
            build: self.clone(),
            id,
            run: run.fenced(&self.host),
            defaults,
            initialised: AtomicU64::new(0),
            version: version.to_owned(),
            own_build: None,
        };
        if let Err(error) = self.adopt(&bench.id, &bench.run).await {
            bench.close().await;
            return Err(error);
        }
        Ok(bench)
    }

    fn plan<'a>(&'a self, id: &'a str, rules: Rules, defaults: &'a Defaults) -> Plan<'a> {
        static NO_VARIABLES: BTreeMap<String, String> = BTreeMap::new();
        Plan {
            id,
            owner: &self.spec.requester.owner,
            rules,
            egress: EgressState::default(),
            env: &NO_VARIABLES,
            defaults,
        }
    }
}

impl BuildVm {
    /// As [`Build::boot`], in a build of its own, for what the gateway installs in a built-in template.
    pub async fn open(
        host: &Arc<Host>,
        version: &str,
        machine: Machine,
        owner: &str,
        rules: Rules,
        defaults: &Defaults,
    ) -> Result<BuildVm> {
        let spec = BuildSpec {
            id: format!("{BUILD_PREFIX}{}", new_id()),
            template: "(built in)".into(),
            is_boot: false,
            requester: Requester {
                owner: owner.into(),
                key: None,
                key_expires_at: None,
            },
            policy: PolicyChoice::document(rules.policy()),
            machine,
            timeout: OWN_BUILD_TIMEOUT,
        };
        let build = host.begin_build(spec).await?;
        let mut bench = build.boot(version, defaults).await?;
        bench.own_build = Some(build);
        Ok(bench)
    }

    pub async fn start(&self, command: &Command) -> Result<Events> {
        let (build, revision) = (&self.build, self.build.revision());
        // The placeholders for credentials follow the policy.
        if self.initialised.swap(revision, Ordering::Relaxed) != revision {
            let plan = build.plan(&self.id, build.rules(), &self.defaults);
            let init_request = self.run.send_init(&build.host, &plan, false, INIT_TIMEOUT);
            build.unless_ended(init_request).await?;
        }
        self.ask(agent::start(self.run.egress.network(), command))
            .await
    }

    /// The next event of a command, unless the VM or the build ends first.
    pub async fn follow(&self, events: &mut Events) -> Result<crate::Event> {
        self.ask(events.next()).await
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
        self.ask(sending).await
    }

    /// Their sources must have been unpacked.
    pub async fn mount(&self, mounts: &[Mount]) -> Result<()> {
        let asked = json!(mounts);
        let mounting = agent::post_json(self.run.egress.network(), "/mount", &asked);
        self.ask(mounting).await.map(drop)
    }

    /// Also removes their sources, and the mount points that were made for them.
    pub async fn unmount(&self) -> Result<()> {
        let asked = json!({});
        let unmounting = agent::post_json(self.run.egress.network(), "/unmount", &asked);
        self.ask(unmounting).await.map(drop)
    }

    /// Writes at most `limit` bytes.
    pub async fn pack(&self, patterns: &[String], limit: u64, mut into: &File) -> Result<()> {
        let receiving = async {
            let mut body =
                agent::post_json(self.run.egress.network(), "/pack", &json!(patterns)).await?;
            let mut left = limit;
            let mut unchecked = 0;
            while let Some(frame) = body.frame().await {
                let data = frame
                    .context("the guest's files were cut off")?
                    .into_data()
                    .unwrap_or_default();
                let too_large = || Error::Invalid("the files are larger than the disk".into());
                left = left.checked_sub(data.len() as u64).ok_or_else(too_large)?;
                unchecked += data.len();
                if unchecked >= BETWEEN_CHECKS {
                    self.build.host.admission.admit_bytes(unchecked as u64)?;
                    unchecked = 0;
                }
                into.write_all(&data)
                    .context("cannot store the guest's files")?;
            }
            Ok(())
        };
        self.ask(receiving).await
    }

    /// Ends whatever still runs, and names the disk `template`. The VM goes on.
    pub async fn save_step(&mut self, template: &TemplateRow) -> Result<String> {
        self.ask(agent::settle(self.run.egress.network(), true))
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
        let host = &self.build.host;
        self.build.check()?;
        host.admission.admit_bytes(0)?;
        let (origin, holder) = (of_template(Some(&self.version)), Holder::Template(template));
        let saved = host.save(&self.run, origin, holder, keep, afterwards).await;
        self.version = saved.or_else(|error| self.build.check().and(Err(error)))?;
        Ok(self.version.clone())
    }

    /// The build's deadline bounds the wait.
    async fn ask<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let asking = self.run.ask(&self.build.host, Duration::MAX, call);
        self.build.unless_ended(asking).await
    }

    pub async fn close(self) {
        self.run.end().await;
        self.build.vms.lock().remove(&self.id);
        discard(self.build.host.runs.join(&self.id)).await;
    }
}
