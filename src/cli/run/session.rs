//! One session of a run: setting it up or resuming it, the agent's turn, and bringing back its work.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use postern_api::wire::{self, CreateSandbox, Limit};
use postern_vmm_worker::WorkerKind;
use serde_json::value::{RawValue, to_raw_value};

use super::author::Author;
use super::delivery::{Delivered, Delivery};
use super::native::Native;
use super::place::Place;
use super::record::{Folder, Record, remove_tree};
use super::summary::some_of;
use super::vm::{self, Vm};
use super::{CodingAgent, Run, copy};
use crate::cli::guard::LocalGateway;
use crate::cli::project::registries::{self, Registry};
use crate::git::Repository;
use crate::home::make_private_folder;
use crate::terminal::notify;

pub struct Session<'a> {
    pub options: &'a Run,
    pub repository: &'a Repository,
    pub gateway: &'a LocalGateway,
    pub folder: &'a Folder,
    pub agent: Option<CodingAgent>,
    pub author: Author,
}

impl<'a> Session<'a> {
    pub async fn run(&self) -> Result<ExitCode> {
        let resumed = self.resumable().await?;
        let (mut record, place, outcome);
        if self.options.words.is_empty() {
            let Some(resumed) = resumed else {
                bail!(
                    "there is no run {}; `postern runs` lists them",
                    self.folder.name
                );
            };
            place = self.place_of(&resumed).await?;
            (record, outcome) = (resumed, Ok((ExitCode::SUCCESS, None)));
        } else {
            let policy = self.choose_policy(resumed.as_ref()).await?;
            let mut registries = registries::of_host();
            (record, place) = match resumed {
                Some(record) => self.resume(record).await?,
                None => self.set_up(&registries).await?,
            };
            if self.options.policy.is_some() {
                record.policy = policy.clone();
            }
            self.folder.write(&record)?;
            registries.extend(record.vm.iter().flat_map(|vm| vm.registries.clone()));
            outcome = self.attend(&place, policy, &registries).await;
        }

        // Also after a failure, since the agent may have worked until then.
        let delivered = self.deliver(&place, &mut record).await;
        match &outcome {
            Ok((_, Some(denied))) => notify(denied),
            Err(error) if delivered.is_err() => notify(&format!("{error:#}")),
            _ => {}
        }
        let ended = self.end(&place, matches!(delivered, Ok(true))).await;
        delivered?;
        outcome.and_then(|(code, _)| ended.map(|()| code))
    }

    pub(super) fn sandbox(&self, policy: Box<RawValue>) -> CreateSandbox {
        CreateSandbox {
            name: Some(self.folder.name.clone()),
            policy: Some(policy),
            network: Some(wire::Network {
                allow_public_traffic: Some(false),
                ..wire::Network::default()
            }),
            ..CreateSandbox::default()
        }
    }

    async fn resumable(&self) -> Result<Option<Record>> {
        let (name, client) = (&self.folder.name, &self.gateway.client);
        let Some(mut record) = Record::read(name)? else {
            return Ok(None);
        };
        if record.repository != self.repository.root {
            let start = record.parts.last().and_then(|it| it.start_commit.as_ref());
            let has_start = start.is_none_or(|it| self.repository.commit(it).is_some());
            ensure!(
                !record.repository.exists() && has_start,
                "the run {name} belongs to {}; go to that repository, choose another --name, or \
                 delete the run with --discard",
                record.repository.display()
            );
            record.repository = self.repository.root.clone();
        }
        if let Some(vm) = &record.vm {
            let is_there = vm::exists(client, vm).await?;
            // Without a folder, it was interrupted before it had its copy.
            if !is_there || vm.folder.is_empty() {
                notify(&format!("the VM of {name} is gone"));
                vm::discard(client, vm).await?;
                return self.folder.empty().map(|()| None);
            }
        }
        let (is_otherwise, place) = match record.vm {
            Some(_) => (self.options.native, "in a VM"),
            None => (self.asks_for_vm(), "native"),
        };
        ensure!(
            !is_otherwise,
            "the run {name} is {place}, and stays so; choose another --name"
        );
        Ok(Some(record))
    }

    async fn resume(&self, mut record: Record) -> Result<(Record, Place<'a>)> {
        let how = if record.vm.is_some() {
            "in its VM"
        } else {
            "confined on this host"
        };
        notify(&format!("{} goes on {how}", self.folder.name));
        let place = self.place_of(&record).await?;
        if let Some(part) = record.parts.last_mut() {
            self.delivery(&place, self.repository)
                .catch_up(part)
                .await?;
        }
        Ok((record, place))
    }

    async fn set_up(&self, registries: &[Registry]) -> Result<(Record, Place<'a>)> {
        let is_vm = self.choose_place().await?;
        self.folder.empty()?;
        let parts = copy::make(self.repository, self.folder)?;
        let mut record = Record::new(self.repository.root.clone(), parts);
        if is_vm {
            let Run { template, size, .. } = self.options;
            let request = CreateSandbox {
                template: template.clone().or(Some(postern_templates::AGENT.into())),
                cpu_count: size.cpus,
                memory_mib: size.memory,
                disk_mib: size.disk,
                timeout: Some(Limit::NEVER),
                ..self.sandbox(to_raw_value("none")?)
            };
            record.vm = Some(vm::create(&self.gateway.client, &request).await?);
            self.folder.write(&record)?;
        } else {
            make_private_folder(&self.folder.home())?;
        }
        let mut place = self.place_of(&record).await?;
        if let Place::Vm(vm) = &mut place {
            if let Err(error) = vm.fill(&self.repository.root, registries).await {
                vm::discard(&self.gateway.client, &vm.record).await?;
                return self.folder.empty().and(Err(error));
            }
            record.vm = Some(vm.record.clone());
            remove_tree(&self.folder.copy())?;
        }
        Ok((record, place))
    }

    fn asks_for_vm(&self) -> bool {
        let Run { template, size, .. } = self.options;
        let has_size = size.cpus.or(size.memory).or(size.disk).is_some();
        self.options.vm || template.is_some() || has_size
    }

    /// Says whether it is a VM, and tells the user why.
    async fn choose_place(&self) -> Result<bool> {
        let name = &self.folder.name;
        if self.options.native {
            notify(&format!("{name} runs confined on this host"));
            return Ok(false);
        }
        let gateway: wire::Gateway = self.gateway.client.get("/gateway").await?;
        let reason = gateway.worker_reason;
        let (is_vm, how) = match gateway.worker.and_then(|it| it.parse().ok()) {
            Some(WorkerKind::Kvm) => (true, "in a VM"),
            Some(_) if self.asks_for_vm() => {
                (true, "in an emulated VM, which is no hardened boundary")
            }
            None if self.asks_for_vm() => bail!("the gateway can run no VM: {reason}"),
            _ => (false, "confined on this host, not in a VM"),
        };
        notify(&format!("{name} runs {how}: {reason}"));
        if let Some(lack) = gateway.worker_lacks.filter(|_| is_vm) {
            notify(&lack);
        }
        Ok(is_vm)
    }

    async fn place_of(&self, record: &Record) -> Result<Place<'a>> {
        let (folder, identity) = (self.folder, self.author.variables());
        Ok(match record.vm.clone() {
            Some(vm) => Place::Vm(
                Vm::find(&self.gateway.client, folder, vm, identity)
                    .await?
                    .into(),
            ),
            None => Place::Native(Native {
                gateway: self.gateway,
                repository: &self.repository.root,
                folder,
                identity,
            }),
        })
    }

    fn delivery<'b>(&'b self, place: &'b Place<'b>, repository: &'b Repository) -> Delivery<'b> {
        Delivery {
            place,
            folder: self.folder,
            repository,
        }
    }

    /// Says whether all of its work has arrived.
    async fn deliver(&self, place: &Place<'_>, record: &mut Record) -> Result<bool> {
        if let Place::Vm(vm) = place {
            vm.end_processes().await;
        }
        let (mut all, mut failure) = (Delivered::default(), None);
        for part in &mut record.parts {
            let root = self.repository.root.join(&part.path);
            let is_submodule = !part.path.is_empty();
            let delivering = async {
                let own = is_submodule
                    .then(|| Repository::around(&root))
                    .transpose()?;
                let repository = own.as_ref().unwrap_or(self.repository);
                ensure!(repository.root == root, "it is no longer a repository");
                self.delivery(place, repository).deliver(part).await
            };
            match delivering.await {
                Ok(mut delivered) => {
                    all.is_new |= delivered.is_new;
                    all.left.append(&mut delivered.left);
                }
                Err(error) => {
                    let step = format!("cannot bring back the work on {}", root.display());
                    failure = Some(error.context(step));
                }
            }
        }
        if all.is_new {
            self.folder.write(record)?;
        }
        if let Some(paths) = some_of(all.left.iter().map(String::as_str)) {
            notify(&format!(
                "the work in {paths} has no place in your repository, and stays in the sandbox"
            ));
        } else if !all.is_new && failure.is_none() {
            notify("it has no new work");
        }
        failure.map_or(Ok(all.left.is_empty()), Err)
    }

    async fn end(&self, place: &Place<'_>, has_delivered: bool) -> Result<()> {
        let is_deleted = self.options.rm && has_delivered;
        match place {
            Place::Vm(vm) if is_deleted => vm::discard(&self.gateway.client, &vm.record).await?,
            Place::Vm(vm) => vm.freeze().await?,
            Place::Native(_) => {}
        }
        if is_deleted {
            return self.folder.empty();
        }
        let run = format!("postern run --name {}", self.folder.name);
        let agent = self
            .options
            .agent_name()
            .filter(|_| has_delivered)
            .unwrap_or("-- sh");
        let deleting = if has_delivered { "--rm" } else { "--discard" };
        notify(&format!(
            "resume it with `{run} {agent}`, or delete it with `{run} {deleting}`"
        ));
        Ok(())
    }
}
