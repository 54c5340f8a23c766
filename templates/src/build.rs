//! From an image or a Dockerfile to a template.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use postern_archive::{Placement, confined, unpack};
use postern_netpolicy::Rules;
use postern_sandboxes::{Defaults, Error, Machine, PolicyChoice, Result, blocking, owner_and_name};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::catalog::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Definition, Template};
use crate::launching::Readiness;
use crate::oci::decompressed;
use crate::{Log, Shape, StepList, Templates, split_tag, with_tag};

pub struct Recipe {
    /// Qualified, perhaps with a tag.
    pub name: String,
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

pub(crate) struct Build<'a> {
    pub templates: &'a Templates,
    pub recipe: &'a Recipe,
    pub owner: &'a str,
    pub rules: Rules,
    pub machine: Machine,
    pub disk_mib: u32,
    pub log: &'a Log,
    /// Holds the unpacked upload in `upload`.
    pub scratch: &'a Path,
}

impl Templates {
    /// Replaces a template of the same name only once the new one is ready. `upload` is a tar file.
    pub async fn build(&self, recipe: &Recipe, upload: File, log: &Log) -> Result<()> {
        let building = self.building.read().await;
        let built = self.make(recipe, upload, log).await;
        drop(building);
        built.and(self.tidy_cache().await)
    }

    async fn make(&self, recipe: &Recipe, upload: File, log: &Log) -> Result<()> {
        self.admit(&recipe.name).await?;
        let (owner, _) = owner_and_name(&recipe.name);
        self.host.worker()?;
        let choice = recipe
            .policy
            .clone()
            .unwrap_or_else(|| self.host.policies.default_choice());
        let scratch = self
            .host
            .scratch(upload.metadata().map_or(0, |file| file.len()))?;
        let least_disk = match &recipe.source {
            Source::Steps(StepList {
                template: Some(name),
                ..
            }) => self.find(name).await?.definition.disk_mib,
            _ => DEFAULT_DISK_MIB,
        };
        let build = Build {
            templates: self,
            recipe,
            owner,
            rules: self.host.policies.rules(&choice, owner).await?,
            machine: recipe.shape.machine(DEFAULT_MACHINE)?,
            disk_mib: recipe.shape.disk_mib(least_disk)?,
            log,
            scratch: scratch.path(),
        };
        build.unpack_upload(upload).await?;

        let (stage, source) = match &recipe.source {
            Source::Image(reference) => (build.pull(reference).await?, reference.clone()),
            Source::Archive => (build.load_archive().await?, "an image archive".into()),
            Source::Dockerfile { text, target } => (
                build.run_dockerfile(text, target.as_deref()).await?,
                "a Dockerfile".into(),
            ),
            Source::Steps(list) => (build.run_steps(list).await?, "an SDK's steps".into()),
        };
        self.host.flatten(&stage.version).await?;
        let template = Template {
            name: with_tag(&recipe.name, split_tag(&recipe.name).1),
            fingerprint: recipe.fingerprint.clone(),
            version: stage.version,
            definition: build.define(source, stage.config, choice),
        };
        self.variant(
            owner,
            &template,
            &Shape::default().settings(&template)?,
            log,
        )
        .await?;
        if let Err(refusal) = self.publish(&template).await {
            self.host
                .delete_build(&template.name, &template.fingerprint)
                .await?;
            return Err(refusal);
        }
        blocking(move || drop(scratch)).await
    }
}

impl Build<'_> {
    pub fn upload(&self) -> PathBuf {
        self.scratch.join("upload")
    }

    /// Makes this tar file, which may be compressed, the content of [`Build::upload`].
    pub async fn unpack_upload(&self, upload: File) -> Result<()> {
        let (folder, room) = (self.upload(), self.templates.host.room()?);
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
                unpack(decompressed(upload)?.take(room), &placement)
            })
        };
        let unpacked = blocking(unpacking).await?;
        unpacked.map_err(|error| Error::Invalid(format!("cannot read the upload: {error}")))
    }

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    fn define(&self, source: String, config: Config, policy: PolicyChoice) -> Definition {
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
            machine: self.machine,
            disk_mib: self.disk_mib,
            ready: ready.or(config.ready.clone().filter(|_| start.is_some())),
            defaults: Defaults {
                env: config.variables(),
                user: config.user,
                workdir: config.working_dir,
                start,
            },
            made_under: policy.name().map(str::to_owned),
            policy,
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
