//! Changing the policy of a sandbox, running or not.

use std::time::Duration;

use super::SandboxActor;
use crate::{Change, Error, Keep, PolicyChoice, Result};

const INIT_TIMEOUT: Duration = Duration::from_secs(5);

impl SandboxActor {
    pub(super) async fn narrow(&mut self, change: Change) -> Result<()> {
        self.change(change).await?;
        self.enforce(None).await
    }

    pub(super) async fn enforce(&mut self, choice: Option<PolicyChoice>) -> Result<()> {
        if let Some(choice) = choice {
            self.host.policies.resolve(&choice).await?;
            if self.version.is_some() || self.host.member.is_some() {
                let text = choice.encode();
                let store = &self.host.store;
                store.set_sandbox_policy(&self.sandbox.id, &text).await?;
            }
            self.sandbox.status.lock().policy = choice;
            self.save_record();
        }
        let Err(error) = self.enforce_on_run().await else {
            return Ok(());
        };
        // It must not go on under rules that are no longer its own.
        if self.freeze(Keep::Everything).await.is_err() {
            match self.version {
                Some(_) => self.worker_died().await,
                None => self.kill("since its policy failed").await?,
            }
        }
        Err(Error::Failed(format!(
            "the policy is stored, but sandbox {} was halted because it could not be enforced: \
             {error}",
            self.sandbox.id
        )))
    }

    async fn enforce_on_run(&self) -> Result<()> {
        let Some(run) = &self.run else {
            return Ok(());
        };
        let settings = self.sandbox.settings();
        let plan = self.plan(&settings).await?;
        let rules = self.host.policies.under_ceiling(plan.rules.clone())?;
        run.apply(rules).await?;
        if run.vm.is_some() && !run.is_halted() && run.held().is_none() {
            // Only the placeholders depend on this, so a guest that stalls fails nothing.
            let initialised = run.send_init(&self.host, &plan, false, INIT_TIMEOUT).await;
            self.warn("cannot update its variables", initialised);
        }
        Ok(())
    }

    /// For a guest that goes on running, whose connections stay as they are.
    pub(super) async fn resend_init(&self, time_limit: Duration) -> Result<()> {
        let settings = self.sandbox.settings();
        // A held guest gets its init request when it goes on.
        match self.run.as_ref().filter(|run| run.held().is_none()) {
            Some(run) => {
                run.send_init(&self.host, &self.plan(&settings).await?, false, time_limit)
                    .await
            }
            None => Ok(()),
        }
    }
}
