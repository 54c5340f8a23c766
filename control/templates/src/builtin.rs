//! The templates that every gateway has. Each is built the first time it is needed.

use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use postern_sandboxes::{
    BootFiles, Context, Defaults, Error, PolicyChoice, Result, blocking, owner_and_name,
};
use ring::digest::{SHA256, digest};
use tokio::sync::OnceCell;

use crate::catalog::{DEFAULT_DISK_MIB, DEFAULT_MACHINE, Definition, Template, no_template};
use crate::image::InterpreterImage;
use crate::{BaseImage, Templates};

pub const BASE: &str = "base";
pub const CODE_INTERPRETER: &str = "code-interpreter";

/// What this process has prepared of them.
pub(crate) struct Builtins {
    pub cache: PathBuf,
    base: OnceCell<Base>,
    interpreter: OnceCell<()>,
}

/// The kernel and agent that every template boots, and the disk of `base`.
pub(crate) struct Base {
    pub image: BaseImage,
    pub initramfs: Vec<u8>,
    pub fingerprint: String,
}

/// The built-in template that `name` means, if any.
pub(crate) fn named(name: &str) -> Option<&'static str> {
    match name {
        BASE => Some(BASE),
        // The E2B SDKs ask for the second.
        CODE_INTERPRETER | "code-interpreter-v1" => Some(CODE_INTERPRETER),
        _ => None,
    }
}

pub(crate) fn definitions() -> Vec<(&'static str, Definition)> {
    vec![
        (BASE, Definition::of_base()),
        (CODE_INTERPRETER, Definition::of_interpreter()),
    ]
}

/// Builds the image of a built-in template, unless `cache` has it, and returns the image's id.
/// It blocks for minutes, and needs root and Debian's archive but no gateway.
pub fn prepare_image(name: &str, cache: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<String> {
    let name = named(name).ok_or_else(|| {
        Error::Invalid(format!(
            "{name:?} is not a built-in template; those are {BASE} and {CODE_INTERPRETER}"
        ))
    })?;
    let base = BaseImage::ensure(cache, progress).context("cannot build the base image")?;
    if name == BASE {
        return Ok(base.id);
    }
    let image = InterpreterImage::ensure(cache, &base, progress);
    Ok(image.context("cannot build the code-interpreter image")?.id)
}

impl Builtins {
    pub fn new(cache: PathBuf) -> Builtins {
        Builtins {
            cache,
            base: OnceCell::new(),
            interpreter: OnceCell::new(),
        }
    }
}

impl Templates {
    /// The built-in template under `name`, which is as [`named`] spells it.
    pub(crate) async fn builtin(&self, name: &str) -> Result<Template> {
        let base = self.base().await?;
        if name == CODE_INTERPRETER {
            let import = || {
                self.progress
                    .during(Box::pin(self.import_interpreter(base)))
            };
            self.builtins.interpreter.get_or_try_init(import).await?;
        }
        match self.stored(name).await {
            Ok(Some(it)) if self.host.is_within_reach(&it.version).await? => Ok(it),
            // Its row is damaged, or the node that imported it was lost before it had uploaded it.
            Ok(_) | Err(Error::Damaged(_)) => Box::pin(self.import_again(name, None)).await,
            Err(error) => Err(error),
        }
    }

    /// The template once its files are checked. A damaged built-in one is imported again.
    pub(crate) async fn verified(&self, template: Template) -> Result<Template> {
        let Err(Error::Damaged(cause)) = self.host.fetch(&template.version).await else {
            return Ok(template);
        };
        let Some(name) = named(&template.name) else {
            tracing::warn!("template {}: {cause}", template.name);
            return Err(Error::Damaged(format!(
                "the files of the template {:?} are damaged, and are kept; build it again, or take \
                 another snapshot",
                owner_and_name(&template.name).1
            )));
        };
        let (cache, from) = (
            self.builtins.cache.clone(),
            self.base().await?.image.clone(),
        );
        let disk = if name == BASE {
            from.disk
        } else {
            let image = blocking(move || InterpreterImage::ensure(&cache, &from, &|_| ())).await?;
            image
                .context("cannot build the code-interpreter image")?
                .disk
        };
        if self.host.shares_damage(&template.version, &disk).await? {
            return Err(Error::Damaged(format!(
                "the image of the template {name:?} is damaged; delete the folder that holds {}, \
                 and restart the gateway",
                disk.display()
            )));
        }
        tracing::warn!("importing the template {name} again: {cause}");
        Box::pin(self.import_again(name, Some(&template.version))).await
    }

    async fn import_again(&self, name: &str, damaged: Option<&str>) -> Result<Template> {
        let base = self.base().await?;
        let _importing = self.locks.lock(name).await;
        let is_damaged = match self.stored(name).await {
            Err(Error::Damaged(_)) => true,
            stored => stored?.is_some_and(|it| Some(&*it.version) == damaged),
        };
        if is_damaged {
            let all = DateTime::<Utc>::MAX_UTC;
            self.host.delete_templates(name, all).await?;
        }
        match name {
            BASE => self.progress.during(self.import_base(base)).await?,
            _ => self.progress.during(self.import_interpreter(base)).await?,
        }
        self.stored(name).await?.ok_or_else(|| no_template(name))
    }

    pub(crate) async fn base(&self) -> Result<&Base> {
        self.builtins
            .base
            .get_or_try_init(|| self.progress.during(self.prepare_base()))
            .await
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
        let fingerprint = format!(
            "{}-{}",
            image.id,
            hex::encode(&digest(&SHA256, &initramfs).as_ref()[..8])
        );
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
            name: BASE.into(),
            fingerprint: base.fingerprint.clone(),
            version: String::new(),
            definition: Definition::of_base(),
        };
        let row = template.row("")?;
        if self.version_of(&row).await?.is_none() {
            self.progress.report("Importing the base image");
            self.host
                .import_root(&row, base.boot_files(base.image.disk.clone()))
                .await?;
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

impl Definition {
    pub(crate) fn of_base() -> Definition {
        Definition {
            source: "built in".into(),
            machine: DEFAULT_MACHINE,
            disk_mib: DEFAULT_DISK_MIB,
            defaults: Defaults::default(),
            ready: None,
            policy: PolicyChoice::Named("none".into()),
            made_under: None,
            restrictions: None,
        }
    }
}
