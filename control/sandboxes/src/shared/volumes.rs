//! Makes and deletes volumes, and charges their owners for them.
//!
//! A volume's size counts against the cap on stored bytes, so that it can always be filled. Only what
//! it holds is metered.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_common::names::Qualified;
use postern_common::{Error, Result, blocking};
use postern_tenants::{Accounts, Charge};
use postern_volumes::{Files, Volume, Volumes};
use tokio::sync::Mutex;

use super::Nodes;
use crate::{Sandbox, Sandboxes};

const USUAL_SIZE: u64 = 10 << 30;
const MIN_SIZE: u64 = 1 << 20;
const MAX_SIZE: u64 = 1 << 50;
const MAX_VOLUMES_OF_OWNER: usize = 1000;
const COUNT_EVERY: Duration = Duration::from_secs(15);

pub struct SharedVolumes {
    pub catalog: Arc<Volumes>,
    accounts: Arc<Accounts>,
    /// For the sizes of all volumes. Held to count them, and to delete one or begin to mount it.
    charges: Mutex<Vec<Charge>>,
}

impl SharedVolumes {
    pub fn new(catalog: Volumes, accounts: Arc<Accounts>) -> SharedVolumes {
        SharedVolumes {
            catalog: catalog.into(),
            accounts,
            charges: Mutex::default(),
        }
    }

    /// Runs `work` where it may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Volumes) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let catalog = self.catalog.clone();
        blocking(move || work(&catalog)).await?
    }

    /// Without a `size`, it leaves its owner at least half of the room that they have.
    pub async fn create(
        &self,
        name: Qualified,
        size: Option<u64>,
        binding: Option<Qualified>,
        fill: impl FnOnce(&Files) -> io::Result<()> + Send + 'static,
    ) -> Result<Volume> {
        let (volume, _charge) = self.admit(name, size, binding).await?;
        let made = self
            .with(move |all| all.create(&volume, fill).map(|()| volume))
            .await?;
        self.count().await.map(|_| made)
    }

    async fn admit(
        &self,
        name: Qualified,
        size: Option<u64>,
        binding: Option<Qualified>,
    ) -> Result<(Volume, Charge)> {
        let owner = name.owner();
        let mut charges = self.charges.lock().await;
        let all = self.recharge(&mut charges).await?;
        if all.iter().filter(|it| it.name.owner() == owner).count() >= MAX_VOLUMES_OF_OWNER {
            return Err(Error::CapReached(format!(
                "{owner} has {MAX_VOLUMES_OF_OWNER} volumes already; delete some"
            )));
        }
        self.accounts.admit_storage(owner)?;
        let room = self.accounts.room_of(owner).unwrap_or(u64::MAX);
        let size = size.unwrap_or((room / 2).clamp(MIN_SIZE, USUAL_SIZE));
        if !(MIN_SIZE..=MAX_SIZE).contains(&size) {
            return Err(Error::Invalid("a volume's size is from 1M to 1024T".into()));
        }
        if size > room {
            return Err(Error::CapReached(format!(
                "{owner} may store {room} more bytes, which is less than this volume's {size}; ask for a smaller one, or ask an admin to raise the cap with `postern limit {owner}`"
            )));
        }
        let charge = self.accounts.charge(owner, size);
        Ok((Volume::new(name, size, binding), charge))
    }

    /// For a sandbox that is listed, so that none of its volumes can be deleted afterwards.
    pub(crate) async fn check_mounts_of(&self, sandbox: &Sandbox) -> Result<()> {
        for mount in sandbox.mounts() {
            let name = Qualified::new(&sandbox.owner, &mount.name);
            let _no_deletion = self.charges.lock().await;
            self.with(move |all| all.get(&name)).await?;
        }
        Ok(())
    }

    /// Charges for the volumes as they are now, which other nodes change too, and returns them.
    pub(super) async fn count(&self) -> Result<Vec<Volume>> {
        self.recharge(&mut *self.charges.lock().await).await
    }

    async fn recharge(&self, charges: &mut Vec<Charge>) -> Result<Vec<Volume>> {
        let all = self.with(|all| all.list(None)).await?;
        charges.clear();
        charges.extend(
            all.iter()
                .map(|it| self.accounts.charge(it.name.owner(), it.size)),
        );
        Ok(all)
    }
}

impl Sandboxes {
    /// Refuses while a sandbox has it, even a frozen one.
    pub async fn remove_volume(&self, volume: Volume) -> Result<()> {
        let volumes = &self.services.volumes;
        let mut charges = volumes.charges.lock().await;
        let (owner, name) = (volume.name.owner(), volume.name.bare());
        let mut own = self.list().into_iter().filter(|it| it.owner == owner);
        if own.any(|it| it.mounts().iter().any(|mount| mount.name == name)) {
            return Err(Error::Conflict(format!(
                "volume {name:?} is mounted; kill its sandboxes first, which `postern volume ls` names"
            )));
        }
        let remains = volumes.with(move |all| all.remove(&volume)).await?;
        volumes.recharge(&mut charges).await?;
        drop(charges);
        // The sweep finishes what this leaves.
        blocking(move || drop(std::fs::remove_dir_all(remains))).await
    }

    pub(super) async fn keep_volumes(self: Arc<Self>, nodes: Option<Arc<dyn Nodes>>) {
        let services = &self.services;
        let mut metered = Instant::now();
        loop {
            tokio::time::sleep(COUNT_EVERY).await;
            let time = std::mem::replace(&mut metered, Instant::now()).elapsed();
            // A node that is cut off does not know which sandboxes exist.
            if services.ownership.check().is_err() {
                continue;
            }
            let Ok(used) = self.sweep_volumes().await else {
                continue;
            };
            if nodes.as_ref().is_none_or(|it| it.is_first()) {
                used.iter()
                    .for_each(|(owner, bytes)| services.accounts.meter_stored(owner, *bytes, time));
            }
        }
    }

    /// Returns what each owner's volumes hold.
    async fn sweep_volumes(self: &Arc<Self>) -> Result<HashMap<String, u64>> {
        let (volumes, sandboxes) = (self.services.volumes.count().await?, self.clone());
        let sweep = move |all: &Volumes| {
            all.sweep(&volumes, &|id| sandboxes.by_id(id).is_some())?;
            let mut used = HashMap::<String, u64>::new();
            for volume in &volumes {
                *used.entry(volume.name.owner().into()).or_default() += all.used_bytes(volume);
            }
            Ok(used)
        };
        self.services.volumes.with(sweep).await
    }
}
