//! One session of a run: setting it up or resuming it, the agent's turn, and bringing back its work.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use postern_api::wire::{self, CreateSandbox, Limit};
use postern_netpolicy::Policy;
use postern_vmm_worker::WorkerKind;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::native::Native;
use super::place::{Launch, Outcome, Place};
use super::record::{Folder, Record, remove_tree};
use super::vm::Vm;
use super::{CodingAgent, Run, copy, delivery};
use crate::cli::guard::LocalGateway;
use crate::cli::policy_source;
use crate::cli::project::registries::{self, Registry};
use crate::cli::project::{self, remotes_of};
use crate::git::{Repository, identity_settings};
use crate::home::make_private_folder;
use crate::terminal::notify;

/// The installed program lands where `start.sh` looks for it. Its chatter is no result.
const INSTALL: &str =
    r#"cd && export NPM_CONFIG_PREFIX="$HOME/.agent" && exec sh -c "$0" </dev/null >&2"#;

pub struct Session<'a> {
    pub options: &'a Run,
    pub repository: &'a Repository,
    pub gateway: &'a LocalGateway,
    pub folder: &'a Folder,
    pub agent: Option<CodingAgent>,
    /// `None` for the one that needs no writing.
    pub policy: Option<Box<RawValue>>,
}

/// The user's name and address in git.
struct Author {
    name: String,
    email: String,
}

impl<'a> Session<'a> {
    pub async fn run(&self) -> Result<ExitCode> {
        let author = Author::of(self.repository)?;
        let has_command = !self.options.words.is_empty();
        let mut registries = if has_command {
            registries::of_host()
        } else {
            Vec::new()
        };
        let (mut record, place) = match self.resumable().await? {
            Some(record) => self.resume(record, &author).await?,
            None if has_command => self.set_up(&author, &registries).await?,
            None if self.options.rm => return Ok(ExitCode::SUCCESS),
            None => bail!(
                "there is no run {}; `postern runs` lists them",
                self.folder.name
            ),
        };
        registries.extend(record.vm.iter().flat_map(|vm| vm.registries.clone()));

        let outcome = match has_command {
            true => self.attend(&place, &author, &registries).await,
            false => Ok((ExitCode::SUCCESS, None)),
        };
        // Also after a failure, since the agent may have worked until then.
        let delivered = self.deliver(&place, &mut record).await;
        if let Ok((_, Some(denied))) = &outcome {
            notify(denied);
        }
        let ended = self.end(&place, delivered.is_ok()).await;
        if let (Err(error), Err(_)) = (&outcome, &delivered) {
            notify(&format!("{error:#}"));
        }
        delivered?;
        outcome.and_then(|(code, _)| ended.map(|()| code))
    }

    async fn resumable(&self) -> Result<Option<Record>> {
        let name = &self.folder.name;
        let Some(record) = Record::read(name)? else {
            return Ok(None);
        };
        let is_only_deleting = self.options.rm && self.options.words.is_empty();
        if is_only_deleting && !record.repository.exists() {
            if let Some(vm) = record.vm
                && let Ok(vm) =
                    Vm::find(&self.gateway.client, self.folder, vm, BTreeMap::new()).await
            {
                vm.kill().await?;
            }
            return self.folder.empty().map(|()| None);
        }
        ensure!(
            record.repository == self.repository.root,
            "the run {name} belongs to {}; go there, or choose another --name",
            record.repository.display()
        );
        if let Some(vm) = &record.vm
            && Vm::is_gone(&self.gateway.client, vm).await
        {
            notify(&format!("this gateway no longer has the VM of {name}"));
            return self.folder.empty().map(|()| None);
        }
        let is_vm = record.vm.is_some();
        ensure!(
            if is_vm {
                !self.options.native
            } else {
                !self.asks_for_vm()
            },
            "the run {name} is {}, and stays so; choose another --name",
            if is_vm { "in a VM" } else { "native" }
        );
        Ok(Some(record))
    }

    async fn resume(&self, mut record: Record, author: &Author) -> Result<(Record, Place<'a>)> {
        let (place, how) = match record.vm.clone() {
            Some(vm) => {
                let vm =
                    Vm::find(&self.gateway.client, self.folder, vm, author.variables()).await?;
                (Place::Vm(vm), "in its VM")
            }
            None => (self.native(author), "confined on this host"),
        };
        if let Some(part) = record
            .parts
            .last_mut()
            .filter(|_| !self.options.words.is_empty())
        {
            notify(&format!("{} goes on {how}", self.folder.name));
            delivery::catch_up(&place, self.folder, self.repository, part).await?;
        }
        Ok((record, place))
    }

    async fn set_up(
        &self,
        author: &Author,
        registries: &[Registry],
    ) -> Result<(Record, Place<'a>)> {
        let is_vm = self.choose_place().await?;
        self.folder.empty()?;
        let parts = copy::make(self.repository, self.folder)?;
        let mut record = Record::new(self.repository.root.clone(), parts);
        if !is_vm {
            make_private_folder(&self.folder.home())?;
            self.folder.write(&record)?;
            return Ok((record, self.native(author)));
        }
        let options = self.options;
        let request = CreateSandbox {
            template: Some(
                options
                    .template
                    .clone()
                    .unwrap_or(postern_templates::AGENT.into()),
            ),
            cpu_count: options.size.cpus,
            memory_mib: options.size.memory,
            disk_mib: options.size.disk,
            timeout: Some(Limit::NEVER),
            ..self.sandbox(to_raw_value("none")?)
        };
        let mut vm = Vm::create(
            &self.gateway.client,
            self.folder,
            &request,
            author.variables(),
        )
        .await?;
        if let Err(error) = vm.fill(&self.repository.root, registries).await {
            let _ = vm.kill().await;
            return Err(error);
        }
        record.vm = Some(vm.record.clone());
        self.folder.write(&record)?;
        remove_tree(&self.folder.copy())?;
        Ok((record, Place::Vm(vm)))
    }

    fn asks_for_vm(&self) -> bool {
        let Run {
            vm, template, size, ..
        } = self.options;
        *vm || template.is_some()
            || [size.cpus, size.memory, size.disk]
                .iter()
                .any(Option::is_some)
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
            Some(_) if self.asks_for_vm() => (
                true,
                "in an emulated VM, which is slow and no hardened boundary",
            ),
            None if self.asks_for_vm() => bail!("the gateway can run no VM: {reason}"),
            _ => (false, "confined on this host, not in a VM"),
        };
        notify(&format!("{name} runs {how}: {reason}"));
        Ok(is_vm)
    }

    fn native(&self, author: &Author) -> Place<'a> {
        Place::Native(Native {
            gateway: self.gateway,
            folder: self.folder,
            repository: &self.repository.root,
            identity: author.variables(),
        })
    }

    fn sandbox(&self, policy: Box<RawValue>) -> CreateSandbox {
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

    async fn attend(
        &self,
        place: &Place<'_>,
        author: &Author,
        registries: &[Registry],
    ) -> Result<Outcome> {
        let here = std::env::current_dir()?;
        let below_root = here
            .strip_prefix(&self.repository.root)
            .unwrap_or("".as_ref());
        let mut launch = Launch {
            command: self.options.words.clone(),
            files: registries::settings_files(registries),
            folder: below_root.to_string_lossy().into(),
            ..Launch::default()
        };
        launch.files.insert(
            ".gitconfig".into(),
            identity_settings(Some(&author.name), Some(&author.email)),
        );
        if let Some(agent) = &self.agent {
            if !place.has_program(&agent.program).await {
                self.install(place, agent, launch.clone(), registries)
                    .await?;
            }
            if launch.command.len() == 1 {
                launch.resuming = [agent.history.clone(), agent.resume.clone()];
            }
            launch.command.splice(
                ..1,
                [agent.program.clone()]
                    .into_iter()
                    .chain(agent.args.clone()),
            );
            launch.env = agent.env.clone();
            let root = json!(place.root()).to_string();
            let files = agent.files.iter();
            launch
                .files
                .extend(files.map(|(path, text)| (path.clone(), text.replace("${folder}", &root))));
        }
        launch.env.extend(self.options.env.clone());

        let client = &self.gateway.client;
        let policy = match &self.policy {
            Some(policy) => {
                if let Ok(document) = Policy::parse("the policy", policy.get().as_bytes()) {
                    policy_source::warn_of_missing_secrets(client, &document).await;
                }
                policy.clone()
            }
            None => {
                let providers = self
                    .agent
                    .iter()
                    .flat_map(|it| it.provider.clone())
                    .collect();
                document_of(&project::write(
                    &providers,
                    &remotes_of(self.repository)?,
                    registries,
                ))?
            }
        };
        place.attend(&launch, self.sandbox(policy)).await
    }

    /// It may reach the registries and nothing else, whatever the run's own policy says.
    async fn install(
        &self,
        place: &Place<'_>,
        agent: &CodingAgent,
        mut launch: Launch,
        registries: &[Registry],
    ) -> Result<()> {
        let program = &agent.program;
        let install = agent.install.as_ref();
        let install = install.with_context(|| {
            format!("{program} is not installed, and its file does not say how to")
        })?;
        let tool = install.split_whitespace().next().unwrap_or_default();
        ensure!(
            place.has_program(tool).await,
            "{program} is not installed, and installing it needs {tool}; install either"
        );
        notify(&format!("installing {program} in the sandbox: {install}"));
        launch.command = ["sh", "-c", INSTALL, install].map(String::from).into();
        let policy = document_of(&project::write(&BTreeSet::new(), &[], registries))?;
        let (code, denied) = place.attend(&launch, self.sandbox(policy)).await?;
        let denied = denied.map(|it| format!("; {it}")).unwrap_or_default();
        ensure!(
            code == ExitCode::SUCCESS,
            "cannot install {program}{denied}"
        );
        Ok(())
    }

    async fn deliver(&self, place: &Place<'_>, record: &mut Record) -> Result<()> {
        let (mut is_new, mut failure) = (false, None);
        for part in &mut record.parts {
            let root = self.repository.root.join(&part.path);
            let is_submodule = !part.path.is_empty();
            let delivering = async {
                let own = is_submodule
                    .then(|| Repository::around(&root))
                    .transpose()?;
                let repository = own.as_ref().unwrap_or(self.repository);
                ensure!(repository.root == root, "it is no longer a repository");
                delivery::deliver(place, self.folder, repository, part).await
            };
            match delivering.await {
                Ok(has_arrived) => is_new |= has_arrived,
                Err(error) => {
                    failure = Some(
                        error.context(format!("cannot bring back the work on {}", root.display())),
                    )
                }
            }
        }
        if is_new {
            self.folder.write(record)?;
        } else if failure.is_none() {
            notify("it has changed nothing");
        }
        failure.map_or(Ok(()), Err)
    }

    async fn end(&self, place: &Place<'_>, has_delivered: bool) -> Result<()> {
        let is_deleted = self.options.rm && has_delivered;
        match place {
            Place::Vm(vm) if is_deleted => vm.kill().await?,
            Place::Vm(vm) => vm.freeze().await?,
            Place::Native(_) => {}
        }
        if is_deleted {
            return self.folder.empty();
        }
        let name = &self.folder.name;
        let next = match self.options.agent_name() {
            Some(agent) if has_delivered => agent,
            _ => "-- sh",
        };
        notify(&format!(
            "resume it with `postern run --name {name} {next}`, or delete it with `postern run --name {name} --rm`"
        ));
        Ok(())
    }
}

impl Author {
    /// Git would refuse to commit for a user who has not told it theirs.
    fn of(repository: &Repository) -> Result<Author> {
        let settings = repository.settings()?;
        Ok(Author {
            name: settings.get("user.name").unwrap_or("Postern").into(),
            email: settings
                .get("user.email")
                .unwrap_or("postern@localhost")
                .into(),
        })
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let of_role = |role| {
            [
                (format!("GIT_{role}_NAME"), self.name.clone()),
                (format!("GIT_{role}_EMAIL"), self.email.clone()),
            ]
        };
        ["AUTHOR", "COMMITTER"]
            .into_iter()
            .flat_map(of_role)
            .collect()
    }
}

fn document_of(text: &str) -> Result<Box<RawValue>> {
    Ok(to_raw_value(
        &Policy::parse("the default policy", text.as_bytes())?.document(),
    )?)
}
