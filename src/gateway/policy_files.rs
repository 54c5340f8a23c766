//! The default policy and the ceiling, which follow their files while the gateway runs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use postern_api::Api;
use postern_common::names::Qualified;
use postern_netpolicy::Policy;

use postern_tenants::GatewayPolicy;
use tokio::signal::unix::Signal;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// As given to `--default-policy` and `--ceiling`.
#[derive(Clone)]
pub struct PolicySources {
    pub default: String,
    pub ceiling: Option<String>,
}

/// Inode, size and change time of each source that is a file.
pub type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

impl PolicySources {
    pub fn load(&self) -> Result<(GatewayPolicy, Option<GatewayPolicy>)> {
        let default = load(&self.default).context("--default-policy")?;
        let ceiling = self.ceiling.as_deref().map(load).transpose();
        Ok((default, ceiling.context("--ceiling")?))
    }

    pub fn stamps(&self) -> Stamps {
        let stamp = |source: &String| {
            let file = std::fs::metadata(source)
                .ok()
                .filter(|file| file.is_file())?;
            Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        };
        std::iter::once(&self.default)
            .chain(&self.ceiling)
            .map(stamp)
            .collect()
    }

    /// Reloads on SIGHUP, and when a file has changed and then stayed as it is, so that a file
    /// half written is not enforced.
    pub async fn follow(self, mut loaded: Stamps, mut hangups: Signal, api: Arc<Api>) {
        let mut seen = loaded.clone();
        loop {
            let hung_up = tokio::time::timeout(LOOK_EVERY, hangups.recv())
                .await
                .is_ok();
            let before = std::mem::replace(&mut seen, self.stamps());
            if hung_up || (seen == before && seen != loaded) {
                loaded.clone_from(&seen);
                match self.reload(&api).await {
                    Ok(()) => tracing::info!("the default policy and the ceiling are reloaded"),
                    Err(error) => tracing::error!("cannot reload the policies: {error:#}"),
                }
            }
        }
    }

    async fn reload(&self, api: &Api) -> Result<()> {
        let sources = self.clone();
        let (default, ceiling) = tokio::task::spawn_blocking(move || sources.load()).await??;
        let enforced = api.sandboxes.configure_policies(default, ceiling).await;
        // Also if some sandbox could not take it.
        self.audit_ceiling(api).await;
        Ok(enforced?)
    }

    pub async fn audit_ceiling(&self, api: &Api) {
        let node = api.cluster().map(|it| it.lease().node());
        let ceiling = api.policies.configured_ceiling();
        api.audit
            .record_ceiling(node, self.ceiling.as_deref(), ceiling.as_ref())
            .await;
    }
}

fn load(source: &str) -> Result<GatewayPolicy> {
    if names_a_file(source, Path::new("")) {
        return Ok(GatewayPolicy::Loaded(Policy::load(source.as_ref())?.into()));
    }
    Ok(GatewayPolicy::Named(Qualified::from_raw(source)))
}

/// Whether `source` is a path below `folder`, as opposed to a name.
///
/// A preset's name is never a file, so a stray `./none` cannot open a sandbox up. What looks
/// like a path is one even if it is missing, so that a typo is reported as that.
pub fn names_a_file(source: &str, folder: &Path) -> bool {
    looks_like_a_path(source)
        || (!Policy::preset_names().contains(&source) && folder.join(source).is_file())
}

pub fn looks_like_a_path(source: &str) -> bool {
    let extensions = [".yaml", ".yml", ".json"];
    source.contains('/') || extensions.iter().any(|it| source.ends_with(it))
}
