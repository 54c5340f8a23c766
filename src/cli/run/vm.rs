//! A run in a VM, which is frozen between its sessions.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{IsTerminal, Read, Seek, Write, stdin, stdout};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{Method, StatusCode};
use postern_api::wire::{CreateSandbox, Freeze};
use postern_protocol::process::{Event, ProcessConfig, Start};

use super::place::{Launch, MAX_OUTPUT_BYTES, Outcome};
use super::record::{Folder, VmRecord};
use crate::cli::agent::{Agent, explain};
use crate::cli::client::{Client, sandbox_path};
use crate::cli::endpoint::status_of;
use crate::cli::project::registries::{PackageClient, Registry};
use crate::cli::{blocked, cp, create, exec};
use crate::git::file_of;
use crate::home::Home;

const FIND_PROGRAM: &str = r#"PATH=$HOME/.agent/bin:$PATH command -v "$0""#;
const FIND_HOME: &str = r#"command -v git >/dev/null && printf %s "$HOME""#;
/// Marks the agent's processes, unlike those that its template started.
const MARK: &str = "POSTERN_RUN";
const END_PROCESSES: &str = r#"for _ in 1 2 3 4 5; do
    marked=$(grep -lsz "^$0=" /proc/[0-9]*/environ | cut -d / -f 3)
    [ -n "$marked" ] || break
    kill -KILL $marked
done"#;
const MAX_ANSWER_BYTES: u64 = 1 << 20;
const END_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Vm<'a> {
    pub record: VmRecord,
    client: &'a Client,
    folder: &'a Folder,
    agent: Agent,
    /// For Postern's own commits.
    identity: BTreeMap<String, String>,
}

/// It holds no copy yet.
pub async fn create(client: &Client, request: &CreateSandbox) -> Result<VmRecord> {
    Ok(VmRecord {
        id: create::with_progress(client, request).await?.id,
        gateway: name_of_gateway(client),
        folder: String::new(),
        registries: Vec::new(),
    })
}

/// Fails if another gateway has it, whose answer alone could show that it is gone.
pub async fn exists(client: &Client, vm: &VmRecord) -> Result<bool> {
    match client.sandbox(&vm.id).await {
        Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {
            ensure!(
                vm.gateway == name_of_gateway(client),
                "its VM is on the gateway of {}; set or unset POSTERN_URL to use that",
                vm.gateway
            );
            Ok(false)
        }
        found => found.map(|_| true),
    }
}

pub async fn discard(client: &Client, vm: &VmRecord) -> Result<()> {
    if exists(client, vm).await? {
        client.delete(&sandbox_path(&vm.id, "")).await?;
    }
    Ok(())
}

/// A personal gateway may change its port.
fn name_of_gateway(client: &Client) -> String {
    match client.is_local() {
        true => Home::from_environment().path().display().to_string(),
        false => client.endpoint.url.to_string(),
    }
}

impl<'a> Vm<'a> {
    pub async fn find(
        client: &'a Client,
        folder: &'a Folder,
        record: VmRecord,
        identity: BTreeMap<String, String>,
    ) -> Result<Vm<'a>> {
        Ok(Vm {
            agent: Agent::of(client, &record.id, None).await?,
            record,
            client,
            folder,
            identity,
        })
    }

    /// Gives it the copy, and asks those of its clients for their registries that the host lacks.
    pub async fn fill(&mut self, repository: &Path, hosts: &[Registry]) -> Result<()> {
        let home = self.ask(&["sh", "-c", FIND_HOME]).await;
        let home =
            home.context("its template has no git; install that there, or leave out --template")?;
        for client in PackageClient::IN_GUEST {
            if hosts.iter().all(|registry| registry.client != client) {
                let answer = self.ask(client.question()).await.unwrap_or_default();
                self.record.registries.extend(client.registries_in(&answer));
            }
        }
        let name = repository
            .file_name()
            .unwrap_or("repository".as_ref())
            .to_string_lossy();
        self.record.folder = format!("{home}/{name}");
        cp::upload(&self.agent, self.folder.copy(), &format!("{home}/"), &name).await
    }

    pub async fn has_program(&self, program: &str) -> bool {
        self.ask(&["sh", "-c", FIND_PROGRAM, program])
            .await
            .is_some()
    }

    pub async fn attend(&self, launch: &Launch, sandbox: CreateSandbox) -> Result<Outcome> {
        let (_, started) = self.client.sandbox_and_time(&self.record.id).await?;
        self.client
            .submit(Method::PUT, &self.path("/policy"), &sandbox.policy)
            .await?;
        let mark = (MARK.to_owned(), self.folder.name.clone());
        let process = ProcessConfig {
            envs: launch.env.clone().into_iter().chain([mark]).collect(),
            cwd: Some(self.record.folder.clone()),
            ..ProcessConfig::new(&launch.words())
        };
        let code = match stdin().is_terminal() && stdout().is_terminal() {
            true => exec::shell::on_terminal(&self.agent, process).await?,
            false => exec::follow(&self.agent, process, None).await?,
        };
        Ok((
            code,
            blocked::summary(self.client, &self.record.id, false, started).await,
        ))
    }

    /// Returns the exit code, stdout and stderr.
    pub async fn capture(
        &self,
        words: &[String],
        folder: Option<&str>,
        input: File,
    ) -> Result<(u8, [File; 2])> {
        let start = Start {
            process: ProcessConfig {
                envs: self.identity.clone().into_iter().collect(),
                cwd: folder.map(str::to_owned),
                ..ProcessConfig::new(words)
            },
            stdin: Some(true),
            ..Start::default()
        };
        let (pid, mut events) = self
            .agent
            .client()
            .start(&start, None)
            .await
            .map_err(explain)?;
        let scratch = || tempfile::tempfile_in(self.folder.path());
        let (mut output, mut errors) = (scratch()?, scratch()?);
        let collecting = async {
            let mut total = 0;
            loop {
                match events.next().await.map_err(explain)? {
                    Event::Data { stdout, stderr } => {
                        total += (stdout.0.len() + stderr.0.len()) as u64;
                        ensure!(
                            total <= MAX_OUTPUT_BYTES,
                            "it sends more than {} GiB",
                            MAX_OUTPUT_BYTES >> 30
                        );
                        output.write_all(&stdout.0)?;
                        errors.write_all(&stderr.0)?;
                    }
                    Event::End { exit_code } => {
                        return Ok(u8::try_from(exit_code).unwrap_or(u8::MAX));
                    }
                    Event::Start { .. } | Event::Keepalive {} => {}
                }
            }
        };
        let code = tokio::select! {
            code = collecting => code?,
            Err(error) = exec::forward_input(&self.agent, pid, tokio::fs::File::from(input)) => return Err(error),
        };
        Ok((code, [output, errors]))
    }

    /// So that nothing writes to the copy after its work has been taken.
    pub async fn end_processes(&self) {
        let ending = self.ask(&["sh", "-c", END_PROCESSES, MARK]);
        let _ = tokio::time::timeout(END_TIMEOUT, ending).await;
    }

    pub async fn freeze(&self) -> Result<()> {
        let whole = Freeze { disk_only: false };
        self.client
            .post(&self.path("/freeze"), &whole)
            .await
            .map(drop)
    }

    fn path(&self, rest: &str) -> String {
        sandbox_path(&self.record.id, rest)
    }

    /// What a command prints, if it succeeds.
    async fn ask(&self, command: &[&str]) -> Option<String> {
        let words = Vec::from_iter(command.iter().copied().map(String::from));
        let (code, [mut output, _]) = self.capture(&words, None, file_of(b"").ok()?).await.ok()?;
        let mut answer = String::new();
        output.rewind().ok()?;
        output
            .take(MAX_ANSWER_BYTES)
            .read_to_string(&mut answer)
            .ok()?;
        (code == 0).then_some(answer)
    }
}
