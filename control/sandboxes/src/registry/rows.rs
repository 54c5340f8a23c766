//! Sandboxes from their rows in the database, and back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use postern_broker::EgressState;
use postern_common::names::{Qualified, SandboxId, TemplateRef, VersionId, is_named_by_id};
use postern_common::{Context, Error, Result, Token};
use postern_store::{SandboxRow, StoreError, Tokens, UNNAMED_SANDBOX};
use postern_tenants::PolicyChoice;
use postern_vmm_worker::Machine;

use super::{Identity, NewSandbox, Sandboxes};
use crate::actor::Origin;
use crate::directory::name_taken;
use crate::metrics::Transition;
use crate::run::{discard, match_run, set_run_aside};
use crate::sandbox::{Location, Sandbox};
use crate::services::Services;
use crate::settings::{Settings, VmSettings};
use crate::state::State;
use crate::waiting::{WaitCause, Waiting};

/// The sandboxes of other gateways on the same database.
#[derive(Default)]
pub struct Elsewhere {
    pub ids: HashSet<String>,
    /// The ids and versions of those that may have left a VM here.
    pub stranded: Vec<(String, String)>,
}

impl Sandboxes {
    /// Gives each of `rows` its actor. Workers that outlived the last gateway are adopted in the
    /// background; requests for them wait for that.
    ///
    /// Only if the database surely has all that the home has committed to it is a folder that it
    /// does not know the debris of a crash.
    pub async fn load(
        self: &Arc<Self>,
        rows: Vec<SandboxRow>,
        elsewhere: Elsewhere,
        is_database_current: bool,
    ) -> Result<()> {
        let services = self.services.clone();
        let running = rows.iter().filter(|row| row.running);
        let mut running = Vec::from_iter(running.map(|row| (row.id.clone(), row.version.clone())));
        running.extend(elsewhere.stranded);
        let knows_all = !services.store.has_damage(UNNAMED_SANDBOX);
        self.sweep_runs(running, is_database_current, knows_all)
            .await?;
        // What a restore that was cut short had fetched.
        let mut stored = elsewhere.ids;
        stored.extend(rows.iter().map(|row| row.id.clone()));
        let has_ended = |id: &SandboxId| knows_all && !stored.contains(&**id);
        if let Err(error) = services.versions.unlist_sandboxes(has_ended).await {
            tracing::warn!("cannot delete what an unfinished restore fetched: {error}");
        }
        let keys = services.store.key_ids().await?.into_iter().collect();
        rows.into_iter().for_each(|row| self.install(row, &keys));
        let all = self.clone();
        let closing = services.closing.clone();
        tokio::spawn(closing.run_until_cancelled_owned(async move {
            tokio::join!(all.monitor_host(), services.accounts.keep_storing_usage())
        }));
        Ok(())
    }

    /// Clears the run folders of all but the sandboxes that are `running`, by id and version.
    async fn sweep_runs(
        &self,
        running: Vec<(String, String)>,
        is_database_current: bool,
        knows_all: bool,
    ) -> Result<()> {
        const STEP: &str = "cannot list the running VMs";
        let host = &self.services.host;
        let running = running.into_iter();
        let running = HashMap::<_, _>::from_iter(running.map(|(id, it)| (host.run_dir(&id), it)));
        for (run_dir, version) in &running {
            match_run(run_dir, version, is_database_current).await;
        }
        for entry in std::fs::read_dir(&host.runs).context(STEP)? {
            let entry = entry.context(STEP)?;
            let run_dir = entry.path();
            if running.contains_key(&run_dir) {
                continue;
            }
            let is_build = entry.file_name().as_encoded_bytes().starts_with(b"build-");
            if is_build || (is_database_current && knows_all && is_named_by_id(&run_dir)) {
                tracing::info!(
                    "deleting {}, left by a VM that is no longer needed",
                    run_dir.display()
                );
                discard(run_dir).await;
                continue;
            }
            set_run_aside(&run_dir, "the database does not know that it runs").await;
        }
        Ok(())
    }

    /// Gives a stored sandbox its actor. `keys` exist; others may have been deleted while it had none.
    pub fn install(&self, row: SandboxRow, keys: &HashSet<String>) {
        let (identity, mut new, egress) = self.decode(&row);
        let settings = &mut new.settings;
        settings.token_holders.retain(|key, _| keys.contains(key));
        let origin = Origin::Stored {
            first_start: Transition::Wake,
            sandbox_quota: self.services.accounts.of(&settings.owner).sandbox_quota(),
            version: VersionId::from_raw(&row.version),
            running: row.running,
            egress,
        };
        let (sandbox, inbox) = self.assemble_local(identity, new);
        self.hand_over((sandbox.clone(), inbox), origin);
        self.directory.replace(&sandbox);
    }

    /// Lists another gateway's sandbox, in place of whatever has its id or its name.
    pub fn show_remote(&self, row: SandboxRow, node: Option<String>) -> Arc<Sandbox> {
        let (identity, new, _) = self.decode(&row);
        let Services { host, versions, .. } = &*self.services;
        let own_worker = new.settings.vm.as_ref().and(host.worker().ok());
        let sandbox = self.assemble(identity, new, Location::Remote { node });
        let head = (!row.version.is_empty()).then(|| VersionId::from_raw(row.version));
        let saver = head.as_ref().and_then(|it| versions.memory_worker(it));
        let mut status = sandbox.status.lock();
        status.worker = saver.or(own_worker);
        status.state = match saver {
            _ if row.running => State::Running,
            Some(_) => State::Frozen,
            None => State::Stopped,
        };
        status.version = head;
        drop(status);
        self.directory.replace(&sandbox);
        sandbox
    }

    /// For a sandbox whose row another gateway has deleted.
    pub fn unlist(&self, id: &str) {
        self.services.store.clear_damage(Sandbox::ROW, id);
        if let Some(known) = self.by_id(id) {
            self.directory.remove(&known);
        }
    }

    /// A damaged row is reported, and gives a sandbox that nobody can reach or wake.
    fn decode(&self, row: &SandboxRow) -> (Identity, NewSandbox, EgressState) {
        let mut identity = Identity {
            id: SandboxId::from_raw(&row.id),
            created_at: row.created_at,
            traffic_token: Token::new(row.tokens.traffic.to_string()),
            access_token: Token::new(row.tokens.access.to_string()),
        };
        let store = &self.services.store;
        let (policy, settings, egress) = match read_documents(row) {
            Ok(documents) => {
                store.clear_damage(Sandbox::ROW, &row.id);
                documents
            }
            Err(error) => {
                store.report_damage(Sandbox::ROW, &row.id, error);
                identity.traffic_token = Token::random();
                identity.access_token = Token::random();
                let nothing = PolicyChoice::none();
                (nothing, settings_of_damaged(row), EgressState::default())
            }
        };
        let name = row.name.as_ref().map(Qualified::from_raw);
        let new = NewSandbox {
            name: name.map(|name| name.bare().to_owned()),
            policy: Some(policy),
            settings,
        };
        (identity, new, egress)
    }

    pub(super) async fn insert_row(
        &self,
        sandbox: &Sandbox,
        version: &VersionId,
        egress: &EgressState,
    ) -> Result<()> {
        let row = row_of(sandbox, version, egress)?;
        // In turn with changes to versions, one of which may be dropping this one's memory.
        let _writing = self.services.versions.writing.lock().await;
        match self.services.store.insert_sandbox(&row).await {
            Err(StoreError::NameTaken) => Err(name_taken(row.name.as_deref().unwrap_or(&row.id))),
            inserted => Ok(inserted?),
        }
    }
}

/// `version` is empty for a guarded command.
pub(super) fn row_of(sandbox: &Sandbox, version: &str, egress: &EgressState) -> Result<SandboxRow> {
    const STEP: &str = "cannot encode the sandbox";
    let access = sandbox.access();
    Ok(SandboxRow {
        id: sandbox.id.to_string(),
        name: sandbox.qualified_name().map(|it| it.to_string()),
        version: version.into(),
        running: false,
        settings: serde_json::to_string(&sandbox.settings()).context(STEP)?,
        policy: sandbox.policy().encode(),
        egress: serde_json::to_string(egress).context(STEP)?,
        tokens: Tokens {
            traffic: access.traffic_token.expose().to_owned().into(),
            access: access.access_token.expose().to_owned().into(),
        },
        created_at: sandbox.created_at,
    })
}

fn read_documents(row: &SandboxRow) -> Result<(PolicyChoice, Settings, EgressState)> {
    // The parser's own message could quote a variable's value.
    let unreadable = |what: &str| Error::Damaged(format!("its {what} cannot be read"));
    if row.tokens.traffic.is_empty() || row.tokens.access.is_empty() {
        return Err(unreadable("tokens"));
    }
    let is_guarded = row.version.is_empty();
    let egress = serde_json::from_str(&row.egress).ok();
    let egress = egress.or(is_guarded.then(EgressState::default));
    let settings = serde_json::from_str::<Settings>(&row.settings).ok();
    // Without a VM it would pass for a guarded command, whose row a stop of the gateway deletes.
    let settings = settings.filter(|it| it.vm.is_some() || is_guarded);
    Ok((
        serde_json::from_str(&row.policy).map_err(|_| unreadable("policy"))?,
        settings.ok_or_else(|| unreadable("settings"))?,
        egress.ok_or_else(|| unreadable("network state"))?,
    ))
}

/// Enough for its owner, or else an admin, to see it and kill it.
fn settings_of_damaged(row: &SandboxRow) -> Settings {
    let readable = serde_json::from_str::<Settings>(&row.settings).ok();
    let name = Qualified::from_raw(row.name.clone().unwrap_or_default());
    let mut settings = Settings {
        owner: readable.map_or_else(|| name.owner().into(), |it| it.owner),
        vm: Some(VmSettings {
            template: TemplateRef::from_raw(""),
            machine: Machine {
                cpus: 0,
                memory_mib: 0,
            },
            base: None,
            disk_mib: 0,
            defaults: Default::default(),
        }),
        ..Settings::default()
    };
    settings.lifecycle.waiting = Some(Waiting {
        cause: WaitCause::Damaged,
        since: row.created_at,
    });
    settings
}
