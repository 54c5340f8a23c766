//! The disks that builds have made, by a key that stands for all that went into them.

use chrono::{DateTime, TimeDelta, Utc};
use postern_sandboxes::Result;
use postern_store::{TemplateRow, hex};
use ring::digest::{SHA256, digest};

use crate::Templates;
use crate::build::Build;

// No template can have these names.
const CACHED: &str = ".steps";
/// What running builds use, since another build may replace it in the cache.
const IN_USE: &str = ".building";
/// Since its last use.
const CACHED_FOR: TimeDelta = TimeDelta::days(7);

impl Templates {
    /// Deletes the steps that have long gone unused, and what ended builds held.
    pub async fn tidy_cache(&self) -> Result<()> {
        if let Ok(_no_build_runs) = self.building.try_write() {
            self.host
                .delete_templates(IN_USE, DateTime::<Utc>::MAX_UTC)
                .await?;
        }
        self.host
            .delete_templates(CACHED, Utc::now() - CACHED_FOR)
            .await
    }

    pub async fn clear_cache(&self) -> Result<()> {
        self.host
            .delete_templates(CACHED, DateTime::<Utc>::MAX_UTC)
            .await
    }
}

impl Build<'_> {
    /// The disk that an earlier build made for this key.
    pub async fn cached(&self, key: &str) -> Result<Option<String>> {
        let row = cache_row(key);
        let found = self
            .templates
            .version_of(&row)
            .await?
            .filter(|_| self.recipe.use_cache);
        if let Some(version) = &found {
            self.hold(version).await?;
            self.templates.host.name_version(&row, version).await?;
        }
        Ok(found)
    }

    /// Keeps a version for as long as this build runs.
    pub async fn hold(&self, version: &str) -> Result<()> {
        let row = TemplateRow {
            name: IN_USE.into(),
            ..cache_row(version)
        };
        self.templates.host.name_version(&row, version).await
    }
}

pub(crate) fn cache_row(key: &str) -> TemplateRow {
    TemplateRow {
        name: CACHED.into(),
        fingerprint: key.into(),
        variant: "disk".into(),
        definition: String::new(),
    }
}

pub(crate) fn key_of(parts: serde_json::Value) -> String {
    hex(digest(&SHA256, parts.to_string().as_bytes()).as_ref())
}
