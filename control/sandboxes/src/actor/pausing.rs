//! Deadlines, E2B's pause, and other changes to a sandbox's settings.

use chrono::Utc;
use postern_common::{Context, Result};
use postern_vmm_worker::Keep;

use super::SandboxActor;
use crate::{Change, Pausing, Settings};

impl SandboxActor {
    /// False if it was paused already.
    pub(super) async fn pause(&mut self, pausing: Pausing) -> Result<bool> {
        self.head()?;
        let before = self.sandbox.settings();
        if before.lifecycle.paused_at.is_some() {
            return Ok(false);
        }
        // First, so that a client whose stream breaks already finds the sandbox paused.
        let mut paused = before.clone();
        paused.lifecycle.paused_at = Some(Utc::now());
        self.recover().await?;
        self.store_settings(paused).await?;
        let keep = match pausing {
            Pausing::Full => Keep::Everything,
            Pausing::Filesystem => Keep::DiskOnly,
        };
        let frozen = self.freeze(keep).await;
        if frozen.is_err() {
            self.store_settings(before).await?;
        }
        frozen.map(|()| true)
    }

    pub(super) async fn freeze_at_deadline(&mut self) -> Result<()> {
        let mut settings = self.sandbox.settings();
        if let Some(pausing) = settings.lifecycle.auto_pause {
            return self.pause(pausing).await.map(drop);
        }
        self.freeze(Keep::Everything).await?;
        settings.set_timeout(None);
        self.store_settings(settings).await
    }

    pub(super) async fn change(&mut self, change: Change) -> Result<()> {
        let mut settings = self.sandbox.settings();
        change(&mut settings)?;
        settings.validate()?;
        self.store_settings(settings).await
    }

    pub(super) async fn store_settings(&mut self, settings: Settings) -> Result<()> {
        let text = serde_json::to_string(&settings).context("cannot encode the settings")?;
        let store = &self.services.store;
        store.set_sandbox_settings(&self.sandbox.id, &text).await?;
        let mut status = self.sandbox.status.lock();
        status.access.traffic_token = settings.with_derived(&status.access.traffic_token);
        status.access.access_token = settings.with_derived(&status.access.access_token);
        status.access.ingress = settings.ingress.clone().into();
        status.settings = settings;
        drop(status);
        self.save_record();
        Ok(())
    }
}
