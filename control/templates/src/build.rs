//! From an image or a Dockerfile to a template.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use postern_archive::{Placement, confined, unpack};
use postern_sandboxes::{
    BUILD_PREFIX, BuildSpec, Defaults, Error, PolicyChoice, Requester, Restrictions, Result,
    RunningBuild, blocking, owner_and_name,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::catalog::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Definition, Template};
use crate::launching::Readiness;
use crate::metered::Metered;
use crate::oci::decompressed;
use crate::{Claim, Log, Shape, StepList, Templates, split_tag, with_tag};

pub const DEFAULT_BUILD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
pub const MAX_BUILD_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// Of an upload, once it is decompressed.
const MAX_CONTEXT_BYTES: u64 = 64 << 30;

pub struct Recipe {
    /// Qualified, perhaps with a tag.
    pub name: String,
    /// Further tags for the result.
    pub tags: Vec<String>,
    pub claim: Claim,
    pub timeout: Duration,
    /// Unique to this build.
    pub fingerprint: String,
    pub source: Source,
    pub shape: Shape,
    /// `None` takes the gateway's default.
    pub policy: Option<PolicyChoice>,
    /// For a shell, or a JSON list of words.
    pub start: Option<String>,
    pub ready: Option<String>,
    pub arguments: BTreeMap<String, String>,
    /// For `RUN --mount=type=secret`, by id.
    pub secrets: BTreeMap<String, Zeroizing<Vec<u8>>>,
    /// By the registry's host.
    pub logins: BTreeMap<String, Login>,
    pub use_cache: bool,
}

pub enum Source {
    Image(String),
    /// The upload is an OCI layout, or what `docker save` writes.
    Archive,
    /// The upload is its context.
    Dockerfile {
        text: String,
        target: Option<String>,
    },
    /// They bring their own uploads.
    Steps(StepList),
}

/// Deliberately lacks `Debug`.
pub struct Login {
    pub user: String,
    pub password: Zeroizing<String>,
}

/// A disk on its way to being a template.
#[derive(Clone)]
pub(crate) struct Stage {
    pub version: String,
    /// Stands for all that went into the disk.
    pub key: String,
    pub config: Config,
}

/// The part of an OCI image's configuration that matters here.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Config {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    /// Whether the Dockerfile itself said what to run. An image's own command is often a shell.
    #[serde(skip)]
    pub states_command: bool,
    /// Whether `cmd` is from the current stage, so that an `ENTRYPOINT` keeps it.
    #[serde(skip)]
    pub has_own_cmd: bool,
    /// The `ARG`s in scope, which a stage that builds on this one inherits.
    #[serde(skip)]
    pub arguments: BTreeMap<String, String>,
    /// From the Dockerfile's `HEALTHCHECK` or first `EXPOSE`.
    #[serde(skip)]
    pub ready: Option<Readiness>,
}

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
        self.host.worker()?;
        let wanted = recipe.policy.clone();
        let wanted = wanted.unwrap_or_else(|| self.host.policies.default_choice());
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
            id: format!("{BUILD_PREFIX}{}", recipe.fingerprint),
            template: recipe.name.clone(),
            is_boot: false,
            requester: Requester {
                owner: owner_and_name(&recipe.name).0.into(),
                ..requester
            },
            policy: confined.unwrap_or_else(|| wanted.clone()),
            machine: recipe.shape.machine(DEFAULT_MACHINE)?,
            timeout: recipe.timeout,
        };
        Ok(Begun {
            running: self.host.begin_build(spec).await?,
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
        let (owner, _) = owner_and_name(&recipe.name);
        if running.spec.policy != begun.wanted {
            log.line("Building with no network, because the snapshot ran under other rules than this build would").await?;
        }
        let scratch = self
            .host
            .scratch(upload.metadata().map_or(0, |file| file.len()))?;
        let least_disk = parent.map_or(DEFAULT_DISK_MIB, |it| it.definition.disk_mib);
        let build = Build {
            parent,
            templates: self,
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
        self.host.flatten(&stage.version).await?;
        let template = Template {
            name: with_tag(&recipe.name, split_tag(&recipe.name).1),
            fingerprint: recipe.fingerprint.clone(),
            version: stage.version,
            definition: Definition {
                made_under: begun.wanted.name().map(str::to_owned),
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

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    fn define(&self, source: String, config: Config) -> Definition {
        let BuildSpec {
            policy, machine, ..
        } = &self.running.spec;
        let words =
            |text: &String| serde_json::from_str(text).unwrap_or_else(|_| config.in_shell(text));
        let stated = [&config.entrypoint, &config.cmd]
            .into_iter()
            .flatten()
            .flatten()
            .cloned();
        let stated =
            Some(Vec::from_iter(stated)).filter(|words| config.states_command && !words.is_empty());
        let start = self.recipe.start.as_ref().map(words).or(stated);
        let ready = self
            .recipe
            .ready
            .as_ref()
            .map(words)
            .map(Readiness::Command);
        Definition {
            source,
            machine: *machine,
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
            policy: policy.clone(),
        }
    }
}

impl Config {
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self
            .env
            .iter()
            .flatten()
            .filter_map(|pair| pair.split_once('='));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub fn in_shell(&self, script: &str) -> Vec<String> {
        let shell = self
            .shell
            .clone()
            .unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        [shell, vec![script.into()]].concat()
    }
}
