//! The templates that every gateway has. Each is built the first time it is needed.

use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use postern_common::names::{DEFAULT_TAG, TemplateRef, VersionId};
use postern_common::{Context, Error, Result, blocking};
use postern_versions::BootFiles;
use tokio::sync::OnceCell;

use crate::catalog::no_template;
use crate::definition::{
    AGENT, AGENT_ALIAS, BASE, CODE_INTERPRETER, Definition, Template, builtin_named,
};
use crate::hashing::sha256;
use crate::image::{CachedImage, DISK, Derived};
use crate::{BaseImage, Templates};

/// What this process has prepared of them.
pub(crate) struct Builtins {
    cache: PathBuf,
    base: OnceCell<Base>,
    interpreter: OnceCell<()>,
    agent: OnceCell<()>,
}

/// The kernel and agent that every template boots, and the disk of `base`.
pub(crate) struct Base {
    pub image: BaseImage,
    pub initramfs: Vec<u8>,
    pub fingerprint: String,
}

/// Whoever asks for it, but under no other tag.
pub(crate) fn meant_by(name: &TemplateRef) -> Option<&'static str> {
    builtin_named(name.stem()).filter(|_| name.tag() == DEFAULT_TAG)
}

/// Builds the image of a built-in template, unless `cache` has it, and returns the image's id.
/// It blocks for minutes, and needs Debian's archive but no gateway.
pub fn prepare_image(name: &str, cache: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<String> {
    let aliased = (name == AGENT_ALIAS).then_some(AGENT);
    let name = builtin_named(name).or(aliased).ok_or_else(|| {
        Error::Invalid(format!(
            "{name:?} is not a built-in template; those are {BASE}, {CODE_INTERPRETER} and {AGENT_ALIAS}"
        ))
    })?;
    let base = BaseImage::ensure(cache, progress).context("cannot build the base image")?;
    match derived_named(name) {
        Some(image) => Ok(image.ensure(cache, &base, progress)?.id),
        None => Ok(base.id),
    }
}

fn derived_named(name: &str) -> Option<&'static Derived> {
    match name {
        CODE_INTERPRETER => Some(&Derived::INTERPRETER),
        AGENT => Some(&Derived::AGENT),
        _ => None,
    }
}

impl Builtins {
    pub fn new(cache: PathBuf) -> Builtins {
        Builtins {
            cache,
            base: OnceCell::new(),
            interpreter: OnceCell::new(),
            agent: OnceCell::new(),
        }
    }
}

impl Templates {
    /// `name` itself, unless it is `agent` and its owner has no such template.
    pub async fn unaliased(&self, name: TemplateRef) -> Result<TemplateRef> {
        let is_alias = name.stem() == AGENT_ALIAS && name.tag() == DEFAULT_TAG;
        if is_alias && self.tags(&name).await?.is_empty() {
            return Ok(TemplateRef::from_raw(AGENT));
        }
        Ok(name)
    }

    /// The built-in template under `name`, which is as [`builtin_named`] spells it.
    pub(crate) async fn builtin(&self, name: &str) -> Result<Template> {
        let base = self.base().await?;
        let import = || Box::pin(self.import(name, base));
        match name {
            CODE_INTERPRETER => self.builtins.interpreter.get_or_try_init(import).await?,
            AGENT => self.builtins.agent.get_or_try_init(import).await?,
            _ => &(),
        };
        match self.stored(&TemplateRef::from_raw(name)).await {
            Ok(Some(it)) if self.services.versions.is_within_reach(&it.version).await? => Ok(it),
            // Its row is damaged, or the node that imported it was lost before it had uploaded it.
            Ok(_) | Err(Error::Damaged(_)) => Box::pin(self.import_again(name, None)).await,
            Err(error) => Err(error),
        }
    }

    /// The template once its files are checked. A damaged built-in one is imported again.
    pub(crate) async fn verified(&self, template: Template) -> Result<Template> {
        let Err(Error::Damaged(cause)) = self.services.versions.chain(&template.version).await
        else {
            return Ok(template);
        };
        let Some(name) = builtin_named(&template.name) else {
            tracing::warn!("template {}: {cause}", template.name);
            return Err(Error::Damaged(format!(
                "the files of the template {:?} are damaged, and are kept; build it again, or take \
                 another snapshot",
                template.name.bare()
            )));
        };
        let base = self.base().await?;
        let disk = match derived_named(name) {
            None => base.image.disk.clone(),
            Some(image) => {
                let image = self.derived_image(image, base, |_| ()).await?;
                image.folder.join(DISK)
            }
        };
        let versions = &self.services.versions;
        if versions.shares_damage(&template.version, &disk).await? {
            return Err(Error::Damaged(format!(
                "the image of the template {name:?} is damaged; delete the folder that holds {}, \
                 and restart the gateway",
                disk.display()
            )));
        }
        tracing::warn!("importing the template {name} again: {cause}");
        Box::pin(self.import_again(name, Some(&template.version))).await
    }

    async fn import_again(&self, name: &str, damaged: Option<&VersionId>) -> Result<Template> {
        let base = self.base().await?;
        let _importing = self.locks.lock(name).await;
        let reference = TemplateRef::from_raw(name);
        let is_damaged = match self.stored(&reference).await {
            Err(Error::Damaged(_)) => true,
            stored => stored?.is_some_and(|it| Some(&it.version) == damaged),
        };
        if is_damaged {
            let all = DateTime::<Utc>::MAX_UTC;
            self.services.versions.delete_templates(name, all).await?;
        }
        self.import(name, base).await?;
        let imported = self.stored(&reference).await?;
        imported.ok_or_else(|| no_template(&reference))
    }

    async fn import(&self, name: &str, base: &Base) -> Result<()> {
        let importing = async {
            match name {
                CODE_INTERPRETER => self.import_interpreter(base).await,
                AGENT => self.import_agent(base).await,
                _ => self.import_base(base).await,
            }
        };
        self.progress.during(importing).await
    }

    pub(crate) async fn derived_image(
        &self,
        image: &'static Derived,
        base: &Base,
        progress: impl Fn(&str) + Send + 'static,
    ) -> Result<CachedImage> {
        let (cache, from) = (self.builtins.cache.clone(), base.image.clone());
        blocking(move || image.ensure(&cache, &from, &progress)).await?
    }

    pub(crate) async fn base(&self) -> Result<&Base> {
        let prepare = || self.progress.during(self.prepare_base());
        self.builtins.base.get_or_try_init(prepare).await
    }

    async fn prepare_base(&self) -> Result<Base> {
        let (cache, progress) = (self.builtins.cache.clone(), self.progress.clone());
        let prepare = move || -> Result<_> {
            const STEP: &str = "cannot build the base image";
            let image = BaseImage::ensure(&cache, &|step| progress.report(step)).context(STEP)?;
            let initramfs = image.initramfs().context(STEP)?;
            Ok((image, initramfs))
        };
        let (image, initramfs) = blocking(prepare).await??;
        // The initramfs holds the agent, so a release with another agent builds anew.
        let fingerprint = format!("{}-{}", image.id, &sha256(&initramfs)[..16]);
        let base = Base {
            image,
            initramfs,
            fingerprint,
        };
        self.import_base(&base).await?;
        Ok(base)
    }

    async fn import_base(&self, base: &Base) -> Result<()> {
        let template = Template {
            name: TemplateRef::from_raw(BASE),
            fingerprint: base.fingerprint.clone(),
            version: VersionId::from_raw(""),
            definition: Definition::of_base(),
        };
        let files = base.boot_files(base.image.disk.clone());
        self.import_image(&template, files).await
    }

    async fn import_agent(&self, base: &Base) -> Result<()> {
        let progress = self.progress.clone();
        let report = move |step: &str| progress.report(step);
        let image = self.derived_image(&Derived::AGENT, base, report).await?;
        let template = Template {
            name: TemplateRef::from_raw(AGENT),
            fingerprint: format!("{}-{}", base.fingerprint, image.id),
            version: VersionId::from_raw(""),
            definition: Definition::of_agent(),
        };
        let files = base.boot_files(image.folder.join(DISK));
        self.import_image(&template, files).await
    }

    async fn import_image(&self, template: &Template, files: BootFiles) -> Result<()> {
        let row = template.row("")?;
        if self.version_of(&row).await?.is_none() {
            let name = template.name.trim_start_matches('_');
            self.progress.report(&format!("Importing the {name} image"));
            self.services.versions.import_root(&row, files).await?;
        }
        Ok(())
    }
}

impl Base {
    pub fn boot_files(&self, disk: PathBuf) -> BootFiles {
        BootFiles {
            disk,
            vmlinux: self.image.vmlinux.clone(),
            vmlinuz: self.image.vmlinuz.clone(),
            initramfs: self.initramfs.clone(),
        }
    }
}
