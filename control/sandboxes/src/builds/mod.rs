//! The builds that are running on this gateway: those of templates, and cached boots.
//!
//! A build is registered before it reads its policy, and its VMs boot with no network at all. So a
//! change of policy, key or budget either finds the build or is read by it, and never waits for a boot.

mod pulls;
mod vm;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use futures_util::future::join_all;
use parking_lot::Mutex;
use postern_common::names::{Qualified, SandboxId, TemplateRef};
use postern_common::{Error, Result};
use postern_netpolicy::Rules;
use postern_store::FormerSandbox;
use postern_tenants::PolicyChoice;
use postern_vmm_worker::Machine;
use tokio_util::sync::CancellationToken;

use crate::Services;
use crate::ownership::shutting_down;
use crate::run::{Run, discard};
use pulls::Dialled;
pub use pulls::Pull;
pub use vm::{BuildVm, Command};

/// Leads a build's id. No sandbox's id has a `-`.
pub const BUILD_PREFIX: &str = "build-";
/// On one gateway.
const MAX_PER_OWNER: usize = 32;
const METER_EVERY: Duration = Duration::from_secs(1);
const REVIEW_EVERY: Duration = Duration::from_secs(2);

pub struct Builds {
    services: Arc<Services>,
    running: Mutex<BTreeMap<SandboxId, Arc<Build>>>,
}

/// Who pays for a build, and the key that it lasts no longer than.
#[derive(Clone)]
pub struct Requester {
    pub owner: String,
    /// `None` for the gateway's own.
    pub key: Option<String>,
    pub key_expires_at: Option<DateTime<Utc>>,
}

pub struct BuildSpec {
    /// What lists and the decision log call it.
    pub id: SandboxId,
    /// The secrets of a policy without an author are its owner's.
    pub template: TemplateRef,
    /// Whether it only boots the template, for a `create`.
    pub is_boot: bool,
    pub requester: Requester,
    pub policy: PolicyChoice,
    pub machine: Machine,
    /// As a sandbox's, when the boot is for one that bursts.
    pub base: Option<Machine>,
    pub timeout: Duration,
}

pub struct Build {
    pub spec: BuildSpec,
    pub started_at: DateTime<Utc>,
    services: Arc<Services>,
    /// Without the ceiling.
    rules: Mutex<Rules>,
    /// Counts the changes of policy and ceiling.
    revision: AtomicU64,
    /// Keeps the VMs' rules in the order of those changes.
    enforcing: tokio::sync::Mutex<()>,
    /// By the name of their folder.
    vms: Mutex<BTreeMap<SandboxId, Arc<Run>>>,
    dialled: Mutex<Vec<Dialled>>,
    /// Why it has ended. Set before `ended` is cancelled.
    outcome: OnceLock<Error>,
    ended: CancellationToken,
}

/// Dropping it ends the build, and any VM that was left open.
pub struct RunningBuild(Arc<Build>, Arc<Builds>);

impl Builds {
    pub fn new(services: Arc<Services>) -> Builds {
        let running = Mutex::default();
        Builds { services, running }
    }

    /// With those that were ended and have yet to notice.
    pub fn list(&self) -> Vec<Arc<Build>> {
        self.running.lock().values().cloned().collect()
    }

    /// Whether the owner could begin another.
    pub fn admit(&self, owner: &str) -> Result<()> {
        check_count(&self.running.lock(), owner)
    }

    /// Returns once the builds under this stored policy, or with `None` all, enforce what is
    /// stored now. One that cannot is ended.
    pub(crate) async fn enforce(&self, policy: Option<&Qualified>) {
        let mut affected = self.list();
        affected.retain(|build| policy.is_none() || build.spec.policy.name() == policy);
        let enforce = |build: Arc<Build>| async move {
            if let Err(error) = build.enforce().await {
                let cause = format!("its policy has changed: {error}");
                build.end(ended_since(&cause)).await;
            }
        };
        join_all(affected.into_iter().map(enforce)).await;
    }

    /// Returns once every build that has lost its key, its policy or its budget has ended.
    pub async fn review(&self) {
        join_all(self.list().iter().map(|build| build.review())).await;
    }

    pub async fn begin(self: &Arc<Builds>, spec: BuildSpec) -> Result<RunningBuild> {
        let build = Arc::new(Build {
            spec,
            started_at: Utc::now().trunc_subsecs(3),
            services: self.services.clone(),
            rules: Mutex::new(self.services.policies.closed_rules()?),
            revision: AtomicU64::new(0),
            enforcing: tokio::sync::Mutex::new(()),
            vms: Mutex::default(),
            dialled: Mutex::default(),
            outcome: OnceLock::new(),
            ended: CancellationToken::new(),
        });
        {
            let mut all = self.running.lock();
            check_count(&all, &build.spec.requester.owner)?;
            all.insert(build.spec.id.clone(), build.clone());
        }
        let running = RunningBuild(build.clone(), self.clone());
        tokio::spawn(build.supervise());
        running.enforce().await?;
        running.check_still_allowed().await?;
        running.remember(&running.spec.id).await?;
        Ok(running)
    }
}

impl BuildSpec {
    /// `fingerprint` is unique to the build.
    pub fn id_of(fingerprint: &str) -> SandboxId {
        SandboxId::from_raw(format!("{BUILD_PREFIX}{fingerprint}"))
    }
}

impl Build {
    /// Why it has ended, if it has.
    pub fn check(&self) -> Result<()> {
        self.outcome.get().cloned().map_or(Ok(()), Err)
    }

    /// Drops `work` if the build ends first, so it must not be a change to versions.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let done = self.ended.run_until_cancelled(work).await;
        self.check()?;
        done.unwrap_or_else(|| Err(cancelled()))
    }

    /// Returns once its VMs and their networks are gone.
    pub async fn cancel(&self) {
        self.end(cancelled()).await;
    }

    /// As they are now, without the ceiling.
    pub fn rules(&self) -> Rules {
        self.rules.lock().clone()
    }

    /// Differs once its policy or the ceiling has been changed.
    pub fn revision(&self) -> u64 {
        self.revision.load(Ordering::SeqCst)
    }

    /// Opens the network of a VM that has booted, unless the build has ended meanwhile.
    async fn adopt(&self, id: &SandboxId, run: &Arc<Run>) -> Result<()> {
        let _in_order = self.enforcing.lock().await;
        self.vms.lock().insert(id.clone(), run.clone());
        self.check()?;
        run.apply(self.services.policies.under_ceiling(self.rules())?)
            .await
    }

    /// So that its owner can read what was denied under this id.
    async fn remember(&self, id: &str) -> Result<()> {
        let former = FormerSandbox {
            id: id.into(),
            name: None,
            policy: self.spec.policy.encode(),
            owner: self.spec.requester.owner.clone(),
        };
        self.services.store.delete_sandbox(&former).await?;
        Ok(())
    }

    async fn enforce(&self) -> Result<()> {
        let _in_order = self.enforcing.lock().await;
        let policies = &self.services.policies;
        let author = self.spec.template.owner();
        let rules = policies.rules(&self.spec.policy, author).await?;
        *self.rules.lock() = rules.clone();
        self.revision.fetch_add(1, Ordering::SeqCst);
        let rules = policies.under_ceiling(rules)?;
        for run in self.runs() {
            run.apply(rules.clone()).await?;
        }
        self.check_pull(&rules)
    }

    async fn supervise(self: Arc<Build>) {
        let metering = async {
            loop {
                tokio::time::sleep(METER_EVERY).await;
                if let Err(refusal) = self.runs().iter().try_for_each(|run| run.meter()) {
                    return refusal;
                }
            }
        };
        // For keys that expire, and for changes after which nobody calls `review`.
        let reviewing = async {
            loop {
                tokio::time::sleep(REVIEW_EVERY).await;
                if let Err(refusal) = self.check_still_allowed().await {
                    return refusal;
                }
            }
        };
        let overdue = || {
            Error::Invalid(format!(
                "the build did not finish within its {} s; `template build --timeout` allows more",
                self.spec.timeout.as_secs()
            ))
        };
        let reason = tokio::select! {
            () = self.ended.cancelled() => cancelled(),
            refusal = metering => refusal,
            refusal = reviewing => refusal,
            () = tokio::time::sleep(self.spec.timeout) => overdue(),
            () = self.services.closing.cancelled() => shutting_down(),
            lapsed = self.services.ownership.lapses() => lapsed,
        };
        self.end(reason).await;
    }

    async fn review(&self) {
        if let Err(refusal) = self.check_still_allowed().await {
            self.end(refusal).await;
        }
    }

    async fn check_still_allowed(&self) -> Result<()> {
        let (services, requester) = (&self.services, &self.spec.requester);
        services.accounts.admit_storage(&requester.owner)?;
        if let Some(name) = self.spec.policy.name()
            && services.policies.named(name).is_err()
        {
            return Err(ended_since("its policy was removed, or cannot be read"));
        }
        if requester.key_expires_at.is_some_and(|at| at <= Utc::now()) {
            return Err(ended_since("the key that started it has expired"));
        }
        // While the database fails no key can be deleted here, and a node loses its lease.
        if let Some(key) = &requester.key
            && matches!(services.store.has_key(key).await, Ok(false))
        {
            return Err(ended_since("the key that started it was deleted"));
        }
        Ok(())
    }

    async fn end(&self, reason: Error) {
        if self.outcome.set(reason.clone()).is_ok() {
            tracing::info!("{}: {reason}", self.spec.id);
        }
        self.ended.cancel();
        join_all(self.runs().iter().map(|run| run.end())).await;
    }

    fn runs(&self) -> Vec<Arc<Run>> {
        self.vms.lock().values().cloned().collect()
    }
}

impl Deref for RunningBuild {
    type Target = Arc<Build>;

    fn deref(&self) -> &Arc<Build> {
        &self.0
    }
}

impl Drop for RunningBuild {
    fn drop(&mut self) {
        let build = &self.0;
        self.1.running.lock().remove(&build.spec.id);
        let _ = build.outcome.set(cancelled());
        build.ended.cancel();
        for (id, run) in std::mem::take(&mut *build.vms.lock()) {
            let folder = build.services.host.run_dir(&id);
            tokio::spawn(async move {
                run.end().await;
                discard(folder).await;
            });
        }
    }
}

fn check_count(all: &BTreeMap<SandboxId, Arc<Build>>, owner: &str) -> Result<()> {
    let own = all.values().filter(|it| it.spec.requester.owner == owner);
    if own.count() < MAX_PER_OWNER {
        return Ok(());
    }
    Err(Error::CapReached(format!(
        "{owner} has {MAX_PER_OWNER} builds running, which is the most; wait, or end one that \
             `postern ls` shows with `postern kill`"
    )))
}

fn ended_since(cause: &str) -> Error {
    Error::Conflict(format!("the build was ended, since {cause}"))
}

fn cancelled() -> Error {
    Error::Conflict("the build was cancelled".into())
}
