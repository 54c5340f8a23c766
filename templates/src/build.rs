//! From an image or a Dockerfile to a template.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use postern_archive::{Placement, confined, unpack};
use postern_netpolicy::Policy;
use postern_sandboxes::{Context, Defaults, Machine, PolicyChoice, Result, blocking, new_id};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::catalog::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Definition, Template, check_own_name};
use crate::launching::Readiness;
use crate::{Log, Shape, Templates};

pub struct Recipe {
    pub name: String,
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
    pub policy: Arc<Policy>,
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
        check_own_name(&recipe.name)?;
        self.host.worker()?;
        let choice = recipe
            .policy
            .clone()
            .unwrap_or_else(|| self.host.policies.default_choice());
        let scratch = self
            .host
            .scratch(upload.metadata().map_or(0, |file| file.len()))?;
        let build = Build {
            templates: self,
            recipe,
            policy: self.host.policies.resolve(&choice).await?,
            machine: recipe.shape.machine(DEFAULT_MACHINE)?,
            disk_mib: recipe.shape.disk_mib(DEFAULT_DISK_MIB)?,
            log,
            scratch: scratch.path(),
        };
        let folder = build.upload();
        let placement = Placement {
            destination: "/".into(),
            ..Placement::default()
        };
        let unpacking = move || {
            std::fs::create_dir(&folder)
                .and_then(|()| confined(&folder, || unpack(BufReader::new(upload), &placement)))
        };
        blocking(unpacking)
            .await?
            .context("cannot read the upload")?;

        let (stage, source) = match &recipe.source {
            Source::Image(reference) => (build.pull(reference).await?, reference.clone()),
            Source::Archive => (build.load_archive().await?, "an image archive".into()),
            Source::Dockerfile { text, target } => (
                build.run_dockerfile(text, target.as_deref()).await?,
                "a Dockerfile".into(),
            ),
        };
        self.host.flatten(&stage.version).await?;
        let template = Template {
            name: recipe.name.clone(),
            fingerprint: new_id(),
            version: stage.version,
            definition: build.define(source, stage.config, choice),
        };
        self.variant(&template, &Shape::default().settings(&template)?, log)
            .await?;
        self.host
            .name_version(&template.row("")?, &template.version)
            .await?;
        blocking(move || drop(scratch)).await
    }
}

impl Build<'_> {
    pub fn upload(&self) -> PathBuf {
        self.scratch.join("upload")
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
