//! Template names into versions. The built-in `base` is built the first time it is needed.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use postern_sandboxes::{BootFiles, Context, Error, Host, Machine, Result};
use postern_store::{TemplateRow, hex};
use ring::digest::{SHA256, digest};
use tokio::sync::OnceCell;

use crate::BaseImage;

pub const BASE: &str = "base";

pub struct Templates {
    host: Arc<Host>,
    cache: PathBuf,
    root: OnceCell<Root>,
    booting: tokio::sync::Mutex<()>,
    progress: Progress,
}

/// The unbooted disk that every machine size of `base` starts from.
struct Root {
    version: String,
    fingerprint: String,
}

/// The step that a build has reached, while one runs.
#[derive(Clone, Default)]
struct Progress(Arc<Mutex<Option<String>>>);

impl Templates {
    pub fn new(host: Arc<Host>, cache: PathBuf) -> Templates {
        Templates {
            host,
            cache,
            root: OnceCell::new(),
            booting: tokio::sync::Mutex::new(()),
            progress: Progress::default(),
        }
    }

    /// The version that a sandbox of this template and size starts from.
    pub async fn version(&self, name: &str, machine: Machine) -> Result<String> {
        if name != BASE {
            return Err(Error::NotFound(format!(
                "template {name:?} was not found; the only one is {BASE:?}"
            )));
        }
        let worker = self.host.worker()?;
        let import = || self.progress.during(self.import_root());
        let root = self.root.get_or_try_init(import).await?;
        let Machine { cpus, memory_mib } = machine;
        let template = TemplateRow {
            name: BASE.into(),
            variant: format!("{worker}-{cpus}-{memory_mib}"),
            fingerprint: root.fingerprint.clone(),
        };
        if let Some(version) = self.host.store.template_version(&template).await? {
            return Ok(version);
        }
        let _booting = self.booting.lock().await;
        if let Some(version) = self.host.store.template_version(&template).await? {
            return Ok(version);
        }
        self.progress.report(&format!(
            "Booting the template once, with {cpus} vCPUs and {memory_mib} MiB on the {worker} worker"
        ));
        let boot = self.host.boot_and_save(&template, &root.version, machine);
        self.progress.during(boot).await
    }

    /// What a build is doing now, if one runs.
    pub fn progress(&self) -> Option<String> {
        self.progress.step().clone()
    }

    async fn import_root(&self) -> Result<Root> {
        let (cache, progress) = (self.cache.clone(), self.progress.clone());
        let prepare = move || -> Result<_> {
            const STEP: &str = "cannot build the base image";
            let image = BaseImage::ensure(&cache, &|step| progress.report(step)).context(STEP)?;
            let initramfs = image.initramfs().context(STEP)?;
            Ok((image, initramfs))
        };
        let prepared = tokio::task::spawn_blocking(prepare).await;
        let (image, initramfs) = prepared.context("the image builder failed")??;
        // The initramfs holds the agent, so a release with another agent builds anew.
        let agent = hex(&digest(&SHA256, &initramfs).as_ref()[..8]);
        let template = TemplateRow {
            name: BASE.into(),
            variant: "disk".into(),
            fingerprint: format!("{}-{agent}", image.id),
        };
        let version = match self.host.store.template_version(&template).await? {
            Some(version) => version,
            None => {
                self.progress.report("Importing the base image");
                let files = BootFiles {
                    disk: image.disk,
                    vmlinux: image.vmlinux,
                    vmlinuz: image.vmlinuz,
                    initramfs,
                };
                self.host.import_root(&template, files).await?
            }
        };
        Ok(Root {
            version,
            fingerprint: template.fingerprint,
        })
    }
}

impl Progress {
    fn report(&self, step: &str) {
        tracing::info!("template {BASE}: {step}");
        *self.step() = Some(step.to_owned());
    }

    async fn during<T>(&self, build: impl Future<Output = T>) -> T {
        let built = build.await;
        *self.step() = None;
        built
    }

    fn step(&self) -> std::sync::MutexGuard<'_, Option<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
