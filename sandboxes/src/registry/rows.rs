//! Sandboxes from their rows in the database, and back.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use postern_broker::EgressState;
use postern_store::{Keys, OwnedSandbox, SandboxRow, StoreError, Tokens};
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use super::{Identity, NewSandbox, Sandboxes, Seed};
use crate::directory::name_taken;
use crate::names::owner_and_name;
use crate::node::{Moves, Whereabouts, recovery_of};
use crate::owner::Origin;
use crate::run::discard;
use crate::sandbox::QUEUE_LENGTH;
use crate::{Context, Host, Result, Sandbox, lock};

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
            .map(|it| &it.row.id)
            .chain(stranded.iter().map(|it| &it.sandbox));
        let running: HashSet<_> = running.map(|id| host.runs.join(id)).collect();
        const STEP: &str = "cannot list the running VMs";
        for entry in std::fs::read_dir(&host.runs).context(STEP)? {
            let run_dir = entry.context(STEP)?.path();
            if !running.contains(&run_dir) {
                discard(run_dir).await;
            }
        }
        lock(&sandboxes.moves.departed).extend(stranded.into_iter().map(|it| (it.sandbox, None)));
        // What a restore that was cut short had fetched.
        let stored: HashSet<_> = rows.iter().map(|it| it.row.id.as_str()).collect();
        host.versions
            .unlist_sandboxes(|id| !stored.contains(id))
            .await?;
        let keys: HashSet<_> = host.store.key_ids().await?.into_iter().collect();
        for owned in rows {
            match sandboxes.is_ours(&owned) {
                true => sandboxes.install(owned, |key| keys.contains(key))?,
                false => sandboxes.mirror(owned).await?,
            }
        }
        let uploader = host.clone();
        tokio::spawn(async move { uploader.versions.keep_uploading().await });
        tokio::spawn(async move {
            host.closing
                .run_until_cancelled(host.accounts.keep_storing_usage())
                .await
        });
        Ok(sandboxes)
    }

    /// Gives a stored sandbox its owner. Keys may have been deleted while it had none.
    pub(crate) fn install(&self, owned: OwnedSandbox, is_key: impl Fn(&str) -> bool) -> Result<()> {
        let (row, mut new) = (&owned.row, decode(&owned.row)?);
        new.settings.borrowers.retain(|key, _| is_key(key));
        let origin = Origin::Stored {
            holding: self.host.accounts.of(&new.settings.owner).hold(),
            version: row.version.clone(),
            running: row.running,
            egress: serde_json::from_str(&row.egress).context(&damaged(row))?,
        };
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let whereabouts = Whereabouts::here(&self.host, recovery_of(&owned)?);
        let sandbox = self.assemble(row.into(), new, whereabouts, sender);
        self.hand_over((sandbox.clone(), requests), origin);
        self.directory.replace(&sandbox);
        Ok(())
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

pub(crate) fn decode(row: &SandboxRow) -> Result<NewSandbox> {
    Ok(NewSandbox {
        name: row
            .name
            .as_ref()
            .map(|name| owner_and_name(name).1.to_owned()),
        policy: Some(serde_json::from_str(&row.policy).context(&damaged(row))?),
        settings: serde_json::from_str(&row.settings).context(&damaged(row))?,
    })
}

fn damaged(row: &SandboxRow) -> String {
    format!("the stored sandbox {} is damaged", row.id)
}
