//! Sandboxes from their rows in the database, and back.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use postern_broker::EgressState;
use postern_store::{Keys, OwnedSandbox, SandboxRow, StoreError, Tokens, UNNAMED_SANDBOX};
use postern_vmm_worker::Machine;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use super::{Identity, NewSandbox, Sandboxes, Seed, new_tokens};
use crate::actor::Origin;
use crate::directory::name_taken;
use crate::names::{is_named_by_id, owner_and_name};
use crate::node::{Moves, NodePlacement, recovery_of};
use crate::pressure::{WaitCause, Waiting};
use crate::run::discard;
use crate::sandbox::QUEUE_LENGTH;
use crate::set_aside::{match_run, set_run_aside};
use crate::{Context, Error, Host, PolicyChoice, Result, Sandbox, Settings, VmSettings};

impl Sandboxes {
    /// Loads the stored sandboxes. Workers that outlived the last gateway are adopted in the
    /// background; requests for them wait for that.
    pub async fn open(host: Arc<Host>) -> Result<Arc<Sandboxes>> {
        let (rows, stranded) = match host.member {
            Some(_) => (
                host.store.owned_sandboxes(&Keys::All).await?,
                host.store.strandings().await?,
            ),
            None => {
                let on_its_own = |row| OwnedSandbox {
                    row,
                    node: None,
                    recovery: None,
                };
                (
                    host.store
                        .sandboxes()
                        .await?
                        .into_iter()
                        .map(on_its_own)
                        .collect(),
                    Vec::new(),
                )
            }
        };
        let progress = host
            .member
            .as_ref()
            .map(|it| (it.cursor.clone(), Instant::now()));
        let sandboxes = Arc::new(Sandboxes {
            host: host.clone(),
            directory: Arc::default(),
            progress: progress.into(),
            acts: TaskTracker::new(),
            moves: Moves::default(),
        });
        // It takes tasks all the same, and now says when there are none.
        sandboxes.acts.close();
        let running = rows
            .iter()
            .filter(|it| it.row.running && sandboxes.is_ours(it));
        let running = running
            .map(|it| (&it.row.id, &*it.row.version))
            .chain(stranded.iter().map(|it| (&it.sandbox, &*it.version)));
        let running = running.map(|(id, version)| (host.runs.join(id), version));
        let running = running.collect();
        sweep_runs(&host, &running).await?;
        sandboxes
            .moves
            .departed
            .lock()
            .extend(stranded.into_iter().map(|it| (it.sandbox, None)));
        // What a restore that was cut short had fetched.
        let stored: HashSet<_> = rows.iter().map(|it| it.row.id.as_str()).collect();
        let knows_all = !host.store.has_damage(UNNAMED_SANDBOX);
        let unlisted = (host.versions).unlist_sandboxes(|id| knows_all && !stored.contains(id));
        if let Err(error) = unlisted.await {
            tracing::warn!("cannot delete what an unfinished restore fetched: {error}");
        }
        let keys: HashSet<_> = host.store.key_ids().await?.into_iter().collect();
        for owned in rows {
            match sandboxes.is_ours(&owned) {
                true => sandboxes.install(owned, |key| keys.contains(key)),
                false => sandboxes.mirror(owned).await?,
            }
        }
        let uploader = host.clone();
        tokio::spawn(async move { uploader.versions.keep_uploading().await });
        let monitored = sandboxes.clone();
        let monitoring = async move { monitored.monitor_host().await };
        tokio::spawn(host.closing.clone().run_until_cancelled_owned(monitoring));
        tokio::spawn(async move {
            host.closing
                .run_until_cancelled(host.accounts.keep_storing_usage())
                .await
        });
        Ok(sandboxes)
    }

    /// Gives a stored sandbox its actor. Keys may have been deleted while it had none.
    pub(crate) fn install(&self, mut owned: OwnedSandbox, is_key: impl Fn(&str) -> bool) {
        let (mut new, egress) = self.decode(&mut owned.row);
        let row = &owned.row;
        new.settings.borrowers.retain(|key, _| is_key(key));
        let origin = Origin::Stored {
            sandbox_quota: self.host.accounts.of(&new.settings.owner).sandbox_quota(),
            version: row.version.clone(),
            running: row.running,
            egress,
        };
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let placement = NodePlacement::here(&self.host, recovery_of(&owned));
        let sandbox = self.assemble(row.into(), new, placement, sender);
        self.hand_over((sandbox.clone(), requests), origin);
        self.directory.replace(&sandbox);
    }

    /// A damaged row is reported, and gives a sandbox that nobody can reach or wake.
    pub(crate) fn decode(&self, row: &mut SandboxRow) -> (NewSandbox, EgressState) {
        let store = &self.host.store;
        let (policy, settings, egress) = match read_documents(row) {
            Ok(documents) => {
                store.clear_damage(Sandbox::ROW, &row.id);
                documents
            }
            Err(error) => {
                store.report_damage(Sandbox::ROW, &row.id, error);
                row.tokens = new_tokens();
                let nothing = PolicyChoice::Named("none".into());
                (nothing, settings_of_damaged(row), EgressState::default())
            }
        };
        let name = row
            .name
            .as_ref()
            .map(|name| owner_and_name(name).1.to_owned());
        let new = NewSandbox {
            name,
            policy: Some(policy),
            settings,
        };
        (new, egress)
    }

    pub(super) async fn insert_row(
        &self,
        sandbox: &Sandbox,
        seed: &Seed,
        tokens: Tokens,
    ) -> Result<()> {
        let row = row_of(sandbox, seed.version.clone(), &seed.egress, tokens)?;
        // In turn with changes to versions, one of which may be dropping this one's memory.
        let _writing = self.host.versions.writing.lock().await;
        match self.host.store.insert_sandbox(&row).await {
            Err(StoreError::NameTaken) => Err(name_taken(row.name.as_deref().unwrap_or(&row.id))),
            inserted => Ok(inserted?),
        }
    }
}

impl<'a> From<&'a SandboxRow> for Identity<'a> {
    fn from(row: &'a SandboxRow) -> Identity<'a> {
        Identity {
            id: &row.id,
            created_at: row.created_at,
            tokens: &row.tokens,
        }
    }
}

pub(super) fn row_of(
    sandbox: &Sandbox,
    version: String,
    egress: &EgressState,
    tokens: Tokens,
) -> Result<SandboxRow> {
    const STEP: &str = "cannot encode the sandbox";
    Ok(SandboxRow {
        id: sandbox.id.clone(),
        name: sandbox.qualified_name(),
        version,
        running: false,
        settings: serde_json::to_string(&sandbox.settings()).context(STEP)?,
        policy: sandbox.policy().encode(),
        egress: serde_json::to_string(egress).context(STEP)?,
        tokens,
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
    let by_name = || {
        owner_and_name(row.name.as_deref().unwrap_or_default())
            .0
            .to_owned()
    };
    let mut settings = Settings {
        owner: readable.map_or_else(by_name, |it| it.owner),
        vm: Some(VmSettings {
            template: String::new(),
            machine: Machine {
                cpus: 0,
                memory_mib: 0,
            },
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

/// Clears the folders of `runs` in which the database says that nothing is `running`, which
/// has each run's version.
async fn sweep_runs(host: &Host, running: &HashMap<PathBuf, &str>) -> Result<()> {
    const STEP: &str = "cannot list the running VMs";
    for (run_dir, version) in running {
        match_run(run_dir, version, host.is_database_current).await;
    }
    let knows_all = host.is_database_current && !host.store.has_damage(UNNAMED_SANDBOX);
    for entry in std::fs::read_dir(&host.runs).context(STEP)? {
        let entry = entry.context(STEP)?;
        let run_dir = entry.path();
        if running.contains_key(&run_dir) {
            continue;
        }
        let is_build = entry.file_name().as_encoded_bytes().starts_with(b"build-");
        if is_build || (knows_all && is_named_by_id(&run_dir)) {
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
