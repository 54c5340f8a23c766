//! From an image or a Dockerfile to a template.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use postern_archive::{Placement, confined, unpack};
use postern_common::{Error, Result, blocking};
use postern_sandboxes::{BuildSpec, Defaults, Requester, RunningBuild};
use postern_tenants::{PolicyChoice, Restrictions};

use crate::compression::decompressed;
use crate::definition::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Definition, Readiness, Template};
use crate::metered::{Meter, Metered};
use crate::stage::Config;
use crate::{Log, Recipe, Services, Source, StepList, Templates};

/// Of an upload, once it is decompressed.
const MAX_CONTEXT_BYTES: u64 = 64 << 30;

/// A build that is listed, and under its policy.
pub struct Begun {
    running: RunningBuild,
    /// The policy that was asked for, which `restrictions` may have ruled out.
    wanted: PolicyChoice,
    /// The template that an SDK's steps start from.
    parent: Option<Template>,
    restrictions: Option<Restrictions>,
}

pub(crate) struct Build<'a> {
    pub parent: Option<&'a Template>,
    pub templates: &'a Templates,
    pub services: &'a Services,
    pub recipe: &'a Recipe,
    pub owner: &'a str,
    pub running: &'a Arc<postern_sandboxes::Build>,
    pub disk_mib: u32,
    pub log: &'a Log,
    /// Holds the unpacked upload in `upload`.
    pub scratch: &'a Path,
}

impl Templates {
    /// Lists the build and starts its clock. The template's owner pays, whoever holds the key.
    pub async fn begin(&self, recipe: &Recipe, requester: Requester) -> Result<Begun> {
        self.admit(&recipe.name).await?;
        self.services.host.worker()?;
        let wanted = recipe.policy.clone();
        let wanted = wanted.unwrap_or_else(|| self.services.policies.default_choice());
        let parent = match &recipe.source {
            Source::Steps(StepList {
                template: Some(name),
                ..
            }) => Some(self.find(name).await?),
            _ => None,
        };
        let restrictions = parent.as_ref().and_then(|it| self.restrictions_of(it));
        let confined = restrictions.as_ref().map(|it| it.confine(wanted.clone()));
        let spec = BuildSpec {
            id: BuildSpec::id_of(&recipe.fingerprint),
            template: recipe.name.clone(),
            is_boot: false,
            requester: Requester {
                owner: recipe.name.owner().into(),
                ..requester
            },
            policy: confined.unwrap_or_else(|| wanted.clone()),
            machine: recipe.shape.machine(DEFAULT_MACHINE)?,
            base: None,
            timeout: recipe.timeout,
        };
        Ok(Begun {
            running: self.services.builds.begin(spec).await?,
            wanted,
            parent,
            restrictions,
        })
    }

    /// Replaces a template of the same name only once the new one is ready. `upload` is a tar file.
    pub async fn build(
        &self,
        begun: Begun,
        recipe: &Recipe,
        upload: File,
        log: &Log,
    ) -> Result<()> {
        // These futures are too large for a thread's stack.
        let built = Box::pin(self.make(&begun, recipe, upload, log)).await;
        let running = begun.running;
        // Whatever a step then reports follows from that.
        let built = built.or_else(|error| running.check().and(Err(error)));
        self.cache.release(&running).await;
        drop(running);
        self.cache.tidy_or_warn().await;
        built
    }

    async fn make(&self, begun: &Begun, recipe: &Recipe, upload: File, log: &Log) -> Result<()> {
        let (running, parent) = (&begun.running, begun.parent.as_ref());
        let owner = recipe.name.owner();
        if running.spec.policy != begun.wanted {
            log.line("Building with no network, because the snapshot ran under other rules than this build would").await?;
        }
        let upload_bytes = upload.metadata().map_or(0, |file| file.len());
        let scratch = self.services.host.scratch(upload_bytes)?;
        let least_disk = parent.map_or(DEFAULT_DISK_MIB, |it| it.definition.disk_mib);
        let build = Build {
            parent,
            templates: self,
            services: &self.services,
            recipe,
            owner,
            running,
            disk_mib: recipe.shape.disk_mib(least_disk)?,
            log,
            scratch: scratch.path(),
        };
        build.unpack_upload(upload).await?;

        let (stage, source) = match &recipe.source {
            Source::Image(reference) => (Box::pin(build.pull(reference)).await?, reference.clone()),
            Source::Archive => (
                Box::pin(build.load_archive()).await?,
                "an image archive".into(),
            ),
            Source::Dockerfile { text, target } => (
                Box::pin(build.run_dockerfile(text, target.as_deref())).await?,
                "a Dockerfile".into(),
            ),
            Source::Steps(list) => (
                Box::pin(build.run_steps(list)).await?,
                "an SDK's steps".into(),
            ),
        };
        self.services.versions.flatten(&stage.version).await?;
        let template = Template {
            name: recipe.name.as_stored(),
            fingerprint: recipe.fingerprint.clone(),
            version: stage.version,
            definition: Definition {
                made_under: begun.wanted.name().cloned(),
                restrictions: begun.restrictions.clone(),
                ..build.define(source, stage.config)
            },
        };
        self.boot(running, &template, template.definition.size(), log)
            .await?;
        running.check()?;
        self.publish(&template, &recipe.tags, &recipe.claim).await?;
        self.share_boots(&template, &recipe.tags).await?;
        blocking(move || drop(scratch)).await
    }
}

impl Build<'_> {
    pub fn upload(&self) -> PathBuf {
        self.scratch.join("upload")
    }

    /// Makes this tar file, which may be compressed, the content of [`Build::upload`].
    pub async fn unpack_upload(&self, upload: File) -> Result<()> {
        self.running.check()?;
        let folder = self.upload();
        let mut meter = self.meter(MAX_CONTEXT_BYTES)?;
        let placement = Placement {
            destination: "/".into(),
            ..Placement::default()
        };
        let unpacking = move || {
            if folder.exists() {
                std::fs::remove_dir_all(&folder)?;
            }
            std::fs::create_dir(&folder)?;
            confined(&folder, || {
                unpack(Metered(decompressed(upload)?, &mut meter), &placement)
            })
            .map_err(|error| meter.explain(error))
        };
        let unpacked = blocking(unpacking).await?;
        unpacked.map_err(|error| Error::Invalid(format!("cannot read the upload: {error}")))
    }

    pub fn meter(&self, limit: u64) -> Result<Meter> {
        Meter::new(self.services, self.running, self.scratch, limit)
    }

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    fn define(&self, source: String, config: Config) -> Definition {
        let words =
            |text: &String| serde_json::from_str(text).unwrap_or_else(|_| config.in_shell(text));
        let stated = config.entrypoint.iter().chain(&config.cmd);
        let stated = Vec::from_iter(stated.flatten().cloned());
        let stated = (config.states_command && !stated.is_empty()).then_some(stated);
        let start = self.recipe.start.as_ref().map(words).or(stated);
        let ready = self.recipe.ready.as_ref();
        let ready = ready.map(words).map(Readiness::Command);
        Definition {
            source,
            machine: self.running.spec.machine,
            disk_mib: self.disk_mib,
            ready: ready.or(config.ready.clone().filter(|_| start.is_some())),
            defaults: Defaults {
                env: config.variables(),
                user: config.user,
                workdir: config.working_dir,
                start,
            },
            made_under: None,
            restrictions: None,
            policy: self.running.spec.policy.clone(),
        }
    }
}
