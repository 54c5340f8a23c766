//! The agent's turn: its policy, its settings, installing it, and running it.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;
use postern_netpolicy::Policy;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::CodingAgent;
use super::place::{Launch, Outcome, Place};
use super::record::Record;
use super::session::Session;
use crate::cli::client::encode;
use crate::cli::endpoint::status_of;
use crate::cli::project::registries::{self, Registry};
use crate::cli::project::{self, remotes_of};
use crate::cli::{approvals, policy_source};
use crate::terminal::notify;

/// The installed program lands where `start.sh` looks for it. Its chatter is no result.
const INSTALL: &str =
    r#"cd && export NPM_CONFIG_PREFIX="$HOME/.agent" && exec sh -c "$0" </dev/null >&2"#;

impl Session<'_> {
    /// `None` for the one that needs no writing. Call it before anything is set up.
    pub(super) async fn choose_policy(
        &self,
        record: Option<&Record>,
    ) -> Result<Option<Box<RawValue>>> {
        let client = &self.gateway.client;
        let policy = match (
            &self.options.policy,
            record.and_then(|it| it.policy.as_ref()),
        ) {
            (Some(source), _) => Some(policy_source::for_api(source)?),
            (None, Some(last)) => {
                notify("it keeps the policy that --policy last gave it");
                Some(last.clone())
            }
            (None, None) => {
                let accepted = project::load_accepted(self.repository)?;
                accepted
                    .map(|it| to_raw_value(&it.document()))
                    .transpose()?
            }
        };
        if let Some(policy) = &policy {
            // A name is no document, and its secrets are its author's concern.
            if let Ok(document) = Policy::parse("the policy", policy.get().as_bytes()) {
                policy_source::warn_of_missing_secrets(client, &document).await;
            }
        } else if let Some(provider) = self.agent.as_ref().and_then(|it| it.provider.as_ref()) {
            // A key that may not list secrets passes.
            let path = format!("/secrets/{}", encode(provider));
            let found = client.get::<serde_json::Value>(&path).await;
            if found.is_err_and(|error| status_of(&error) == Some(StatusCode::NOT_FOUND)) {
                bail!("the gateway has no key for {provider}; run `postern secret set {provider}`");
            }
        }
        Ok(policy)
    }

    pub(super) async fn attend(
        &self,
        place: &Place<'_>,
        policy: Option<Box<RawValue>>,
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
        launch
            .files
            .insert(".gitconfig".into(), self.author.settings());
        if let Some(agent) = &self.agent {
            if !place.has_program(&agent.program).await {
                self.install(place, agent, launch.clone(), registries)
                    .await?;
            }
            launch.start(agent, &place.root());
        }
        launch.env.extend(self.options.env.clone());
        let policy = match policy {
            Some(policy) => policy,
            None => {
                let providers = self.agent.iter().flat_map(|it| it.provider.clone());
                let remotes = remotes_of(self.repository)?;
                document_of(&project::write(&providers.collect(), &remotes, registries))?
            }
        };
        if Policy::parse("the policy", policy.get().as_bytes()).is_ok_and(|it| it.asks()) {
            notify(
                "what its policy does not cover waits for you; answer in another terminal, with `postern requests`",
            );
        }
        tokio::select! {
            biased;
            outcome = place.attend(&launch, self.sandbox(policy)) => outcome,
            never = approvals::notify_of_requests(&self.gateway.client, &self.folder.name) => match never {},
        }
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
        let unknown = || format!("{program} is not installed, and its file does not say how to");
        let install = agent.install.as_ref().with_context(unknown)?;
        let tool = install.split_whitespace().next().unwrap_or_default();
        ensure!(
            place.has_program(tool).await,
            "{program} is not installed, and installing it needs {tool}; install either"
        );
        notify(&format!("installing {program} in the sandbox: {install}"));
        launch.command = ["sh", "-c", INSTALL, install].map(String::from).into();
        let text = project::write(&BTreeSet::new(), &[], registries);
        let mut policy = Policy::parse("the installer's policy", text.as_bytes())?.document();
        policy["default"] = "deny".into();
        let policy = to_raw_value(&policy)?;
        let (code, denied) = place.attend(&launch, self.sandbox(policy)).await?;
        let denied = denied.map(|it| format!("; {it}")).unwrap_or_default();
        ensure!(
            code == ExitCode::SUCCESS,
            "cannot install {program}{denied}"
        );
        Ok(())
    }
}

impl Launch {
    /// Puts the agent's program in place of its name. `root` is the copy's path.
    fn start(&mut self, agent: &CodingAgent, root: &str) {
        let arguments = self.command.split_off(1);
        if arguments.is_empty() {
            self.resuming = [agent.history.clone(), agent.resume.clone()];
        }
        self.command = [vec![agent.program.clone()], agent.args.clone(), arguments].concat();
        self.env = agent.env.clone();
        for (path, text) in &agent.files {
            let text = text.replace("${folder}", &json!(root).to_string());
            self.files.insert(path.clone(), text);
        }
    }
}

fn document_of(text: &str) -> Result<Box<RawValue>> {
    let policy = Policy::parse("the default policy", text.as_bytes())?;
    Ok(to_raw_value(&policy.document())?)
}
