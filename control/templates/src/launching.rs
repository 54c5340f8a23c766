//! Boots a template once for each worker and size, and saves it when its app is ready.

use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use postern_common::names::{TemplateRef, VersionId, new_id};
use postern_common::{Error, Result};
use postern_sandboxes::{Build, BuildSpec, BuildVm, Command, Requester, VmSettings};
use postern_store::TemplateRow;
use postern_tenants::{PolicyChoice, Restrictions};
use postern_vmm_worker::Machine;

use crate::cache::hold_row;
use crate::definition::{
    BootSize, DEFAULT_MACHINE, Definition, Readiness, Template, builtin_named,
};
use crate::variants::Note;
use crate::{Log, Shape, Templates};

const READY_WITHIN: Duration = Duration::from_secs(600);
const BETWEEN_CHECKS: Duration = Duration::from_millis(500);
/// Room for a boot that is tried twice, the wait for its app, and the save.
const BOOT_TIMEOUT: Duration = Duration::from_secs(1800);
/// In one create: for a boot that is stale, and for one that is pruned just then.
const MAX_REBOOTS: usize = 2;
/// How exact a boot's last use is. Most creates so write nothing.
const TOUCH_AFTER: TimeDelta = TimeDelta::seconds(60);

/// What a new sandbox starts from. For [`Templates::start_from`].
pub struct Prepared {
    pub version: VersionId,
    template: Template,
    size: BootSize,
    base: Option<Machine>,
    /// `None` if the version is the template's own, which makes it a snapshot with memory.
    boot: Option<Arc<TemplateRow>>,
    is_new: bool,
}

impl Templates {
    /// The running version of a template in this shape, its settings, and the restrictions that
    /// its sandboxes inherit. `requester` pays for the boot, if it needs one.
    pub async fn prepare(
        &self,
        requester: &Requester,
        name: &TemplateRef,
        shape: Shape,
    ) -> Result<(Prepared, VmSettings, Option<Restrictions>)> {
        self.services.host.worker()?;
        shape.machine(DEFAULT_MACHINE)?;
        let template = self.find(name).await?;
        let vm = shape.settings(&template)?;
        if vm.base.is_some() {
            self.services
                .accounts
                .of(&requester.owner)
                .admit_burst(vm.machine)?;
        }
        let restrictions = self.restrictions_of(&template);
        let size = BootSize {
            machine: vm.machine,
            disk_mib: vm.disk_mib,
        };
        let prepared = self
            .prepare_size(requester, template, size, vm.base)
            .await?;
        Ok((prepared, vm, restrictions))
    }

    /// Has `start` make a sandbox of the prepared version. A cached boot that is damaged, or that
    /// this host can no longer resume, is deleted and made again first.
    pub async fn start_from<T, F: Future<Output = Result<T>>>(
        &self,
        requester: &Requester,
        mut prepared: Prepared,
        start: impl Fn(VersionId) -> F,
    ) -> Result<T> {
        let (mut outcome, mut has_booted) =
            (start(prepared.version.clone()).await, prepared.is_new);
        for _ in 0..MAX_REBOOTS {
            let Err(error) = &outcome else { break };
            if !self.discard_if_stale(&prepared, error).await? {
                break;
            }
            // The caller has judged that one build of the template, and no other.
            let template = self.find(&prepared.template.name).await?;
            if template.fingerprint != prepared.template.fingerprint {
                return Err(Error::Unavailable(
                    "the template was replaced a moment ago; try again".into(),
                ));
            }
            prepared = self
                .prepare_size(requester, template, prepared.size, prepared.base)
                .await?;
            has_booted |= prepared.is_new;
            outcome = start(prepared.version.clone()).await;
        }
        let Prepared { template, boot, .. } = prepared;
        let is_snapshot = boot.is_none();
        // The sandbox holds what it needs by now, and the cache may let go of it.
        drop(boot);
        if has_booted {
            self.cache.tidy_or_warn().await;
        }
        let name = template.name.bare();
        outcome.map_err(|error| match error {
            Error::Incompatible(why) if is_snapshot => Error::Conflict(format!(
                "the memory of the snapshot {name:?} cannot be resumed here: {why}. It is kept; a \
                 sandbox with other --cpus or --memory boots its disk afresh"
            )),
            Error::Incompatible(why) => Error::Failed(format!(
                "this host cannot resume the VM that it has just saved: {why}"
            )),
            other => other,
        })
    }

    async fn prepare_size(
        &self,
        requester: &Requester,
        template: Template,
        size: BootSize,
        base: Option<Machine>,
    ) -> Result<Prepared> {
        if self.services.versions.memory_worker(&template.version)
            == Some(self.services.host.worker()?)
            && size == template.definition.size()
        {
            return Ok(Prepared {
                version: template.version.clone(),
                template,
                size,
                base,
                boot: None,
                is_new: false,
            });
        }
        let row = self.boot_row(&template, size, &requester.owner)?;
        let row = self.cache.pin(row);
        let prepared = |version, is_new| Prepared {
            version,
            template: template.clone(),
            size,
            base,
            boot: Some(row.clone()),
            is_new,
        };
        if let Some(version) = self.cached_boot(&row).await? {
            return Ok(prepared(version, false));
        }
        let variant = format!("{} {} {}", row.name, row.fingerprint, row.variant);
        let _booting = self.locks.lock(&variant).await;
        if let Some(version) = self.cached_boot(&row).await? {
            return Ok(prepared(version, false));
        }
        let template = self.verified(template.clone()).await?;
        let mut policy = template.definition.policy.clone();
        // It may name a stored policy that has been removed since.
        if self.services.policies.resolve(&policy).await.is_err() {
            policy = PolicyChoice::none();
        }
        let spec = BuildSpec {
            id: BuildSpec::id_of(&new_id()),
            template: template.name.clone(),
            is_boot: true,
            requester: requester.clone(),
            policy,
            machine: size.machine,
            base,
            timeout: BOOT_TIMEOUT,
        };
        let build = self.services.builds.begin(spec).await?;
        let booted = self.boot(&build, &template, size, &Log::default()).await;
        self.cache.release(&build).await;
        Ok(prepared(booted?, true))
    }

    /// Whether the cached boot is why a sandbox did not start. If so it is gone afterwards.
    async fn discard_if_stale(&self, prepared: &Prepared, error: &Error) -> Result<bool> {
        let Some(row) = &prepared.boot else {
            return Ok(false);
        };
        let stored = self.services.store.template_variant(row).await?;
        // Otherwise it was pruned a moment ago, or another create has found it stale.
        let Some(stored) = stored.filter(|it| it.version == prepared.version) else {
            return Ok(true);
        };
        let (Error::Incompatible(cause) | Error::Damaged(cause)) = error else {
            return Ok(false);
        };
        self.services.versions.delete_variants(&[stored]).await?;
        tracing::warn!(
            "deleted the cached boot {} of {}, to boot it again: {cause}",
            row.variant,
            row.name
        );
        Ok(true)
    }

    async fn cached_boot(&self, row: &TemplateRow) -> Result<Option<VersionId>> {
        let Some(found) = self.lookup(row).await? else {
            return Ok(None);
        };
        if (Utc::now() - found.created_at).abs() > TOUCH_AFTER {
            self.services.store.touch_variant(row).await?;
        }
        Ok(Some(found.version))
    }

    fn boot_row(&self, template: &Template, size: BootSize, owner: &str) -> Result<TemplateRow> {
        let payer = (size != template.definition.size()).then_some(owner);
        Ok(TemplateRow {
            name: template.name.to_string(),
            fingerprint: template.fingerprint.clone(),
            variant: size.variant(&self.services)?,
            definition: Note::encode(&self.services, payer),
        })
    }

    /// Boots the template's disk, and stores the VM as its cached boot in this size.
    pub(crate) async fn boot(
        &self,
        build: &Arc<Build>,
        template: &Template,
        size: BootSize,
        log: &Log,
    ) -> Result<VersionId> {
        let (services, own) = (&self.services, &template.definition);
        let row = self.boot_row(template, size, &build.spec.requester.owner)?;
        let worker = services.host.worker()?;
        let machine = size.machine;
        let step = |name| format!("Booting {name} once, with {machine} on the {worker} worker");
        log.line(step(&*template.name)).await?;
        // Every key can read the progress, whoever owns the template.
        let public_name = builtin_named(&template.name).unwrap_or("a template");
        self.progress.report(&step(public_name));
        let boot = async {
            let (mut disk, hold) = (template.version.clone(), hold_row(services, build));
            if services.versions.memory_worker(&disk).is_some() || size.disk_mib != own.disk_mib {
                let bytes = u64::from(size.disk_mib) << 20;
                disk = services.versions.derive_disk(&hold, &disk, bytes).await?;
            } else {
                services.versions.name_version(&hold, &disk).await?;
            }
            let mut vm = build.boot(&disk, &own.defaults).await?;
            let saved = match build.unless_ended(start_app(&vm, own, log)).await {
                Ok(()) => vm.save_running(&row).await,
                Err(error) => Err(error),
            };
            vm.close().await;
            saved
        };
        self.progress.during(Box::pin(boot)).await
    }
}

async fn start_app(vm: &BuildVm, definition: &Definition, log: &Log) -> Result<()> {
    let mut app = None;
    if let Some(words) = &definition.defaults.start {
        log.line(format!("Starting {}", words.join(" "))).await?;
        let explain = |error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("the start command failed: {cause}")),
            other => other,
        };
        app = Some(vm.start(&command(words)).await.map_err(explain)?);
    }
    let watching = async {
        // One that ends well may have left a daemon behind.
        if let Some(events) = app
            && let code @ 1.. = log.follow(vm, events).await?
        {
            return Err(Error::Invalid(format!(
                "the start command exited with {code}"
            )));
        }
        log.abandoned().await;
        Err(crate::log::cancelled())
    };
    let waiting = async {
        while !is_ready(vm, definition.ready.as_ref()).await? {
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

async fn is_ready(vm: &BuildVm, readiness: Option<&Readiness>) -> Result<bool> {
    match readiness {
        Some(Readiness::Command(words)) => {
            let events = vm.start(&command(words)).await?;
            Ok(Log::default().follow(vm, events).await? == 0)
        }
        Some(Readiness::Port(port)) => Ok(vm.is_listening(*port).await),
        None => Ok(true),
    }
}

fn command(words: &[String]) -> Command {
    Command {
        words: words.to_vec(),
        ..Command::default()
    }
}
