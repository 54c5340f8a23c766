//! `postern policy`: the commands that act on a gateway.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use http::Method;
use postern_api::wire;
use postern_netpolicy::{Target, learn_from};

use super::client::{Client, encode, sandbox_path};
use super::output::{self, Format};
use super::owners::ListOptions;
use super::revisions::{self, Precondition};
use super::{approvals, log, policy_files, policy_source, project};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Project(project::Command),
    #[command(flatten)]
    Offline(policy_files::Command),
    #[command(flatten)]
    Online(Online),
    #[command(flatten)]
    Grant(approvals::GrantCommand),
    #[command(flatten)]
    Revision(revisions::Command),
}

#[derive(clap::Subcommand)]
pub enum Online {
    /// Change a sandbox's policy; returns once it is enforced
    Apply {
        #[arg(value_name = "SB")]
        sandbox: String,
        policy: String,
    },
    /// Print the tightest policy that allows what a sandbox did
    Learn {
        #[arg(value_name = "SB")]
        sandbox: String,
    },
    /// Store a policy under a name; returns once the sandboxes under that name enforce it
    Set {
        name: String,
        file: String,
        #[command(flatten)]
        precondition: Precondition,
    },
    /// List the sandboxes and stored policies that can reach a target
    WhoCan {
        /// As for `explain`
        #[arg(required = true, num_args = 1..=4, value_name = "TARGET")]
        words: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List stored policies and presets
    Ls(ListOptions),
    /// Print a stored policy or a preset, with its includes inlined
    Show {
        #[arg(required_unless_present = "sandbox")]
        name: Option<String>,
        /// The policy of this sandbox instead
        #[arg(long, value_name = "SB", conflicts_with = "name")]
        sandbox: Option<String>,
        // A document is printed as JSON, which is also YAML, with or without the flag.
        #[command(flatten)]
        _format: Format,
    },
    /// Delete a stored policy that no sandbox uses
    Rm { name: String },
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Command::Project(command) => command.run().map(|()| ExitCode::SUCCESS),
            Command::Offline(command) => command.run().await,
            Command::Grant(command) => command.run().await.map(|()| ExitCode::SUCCESS),
            Command::Revision(command) => command.run().await.map(|()| ExitCode::SUCCESS),
            Command::Online(command) => command.run().await.map(|()| ExitCode::SUCCESS),
        }
    }
}

impl Online {
    async fn run(self) -> Result<()> {
        let client = Client::from_environment;
        let stored = |name: &str| format!("/policies/{}", encode(name));
        match self {
            Online::Apply { sandbox, policy } => {
                let document = policy_source::for_api(&policy)?;
                let client = client()?;
                let path = sandbox_path(&sandbox, "/policy");
                client.submit(Method::PUT, &path, &document).await?;
                policy_source::warn_of_files_secrets(&client, Some(&policy)).await;
                Ok(())
            }
            Online::Learn { sandbox } => learn(&client()?, &sandbox).await,
            Online::WhoCan { words, format } => who_can(&words.join(" "), format).await,
            Online::Set {
                name,
                file,
                precondition,
            } => {
                let is_file_name = [".yaml", ".yml", ".json"]
                    .iter()
                    .any(|it| name.ends_with(it));
                anyhow::ensure!(
                    !is_file_name,
                    "{name:?} would be taken for a file; the name comes first: postern policy set NAME FILE"
                );
                let policy = policy_source::load(&file).await?;
                let client = client()?;
                client
                    .submit(
                        Method::PUT,
                        &precondition.added_to(&stored(&name)),
                        &policy.document(),
                    )
                    .await?;
                // Another owner's policy names that owner's secrets.
                if !name.contains('/') {
                    policy_source::warn_of_missing_secrets(&client, &policy).await;
                }
                Ok(())
            }
            Online::Ls(ListOptions { owners, format }) => {
                list(client()?.get(&owners.added_to("/policies")).await?, format)
            }
            Online::Show {
                sandbox: Some(sandbox),
                ..
            } => output::print_json(&policy_source::in_force(&client()?, &sandbox).await?.policy),
            Online::Show { name, .. } => {
                let policy = policy_source::load(&name.unwrap_or_default()).await?;
                output::print_json(&policy.document())
            }
            Online::Rm { name } => client()?.delete(&stored(&name)).await.map(drop),
        }
    }
}

async fn learn(client: &Client, sandbox: &str) -> Result<()> {
    let records = log::fetch(client, &format!("sandbox={}", encode(sandbox))).await?;
    ensure!(
        !records.is_empty(),
        "the log has no traffic of {sandbox}; run something in it first"
    );
    let current = policy_source::rules_of(client, sandbox).await?;
    output::print(learn_from(&records, Some(&current)))
}

async fn who_can(target: &str, format: Format) -> Result<()> {
    target.parse::<Target>()?;
    let path = format!("/who-can?target={}", encode(target));
    let found: Vec<wire::Reach> = Client::from_environment()?.get(&path).await?;
    if format.json {
        return output::print_listing(&found);
    }
    let header = ["SANDBOX", "NAME", "OWNER", "VERDICT", "CREDENTIAL", "RULE"];
    output::print_table(header, found, |it| {
        let verdict = if it.partly {
            "some requests".into()
        } else {
            it.verdict
        };
        [
            it.sandbox.unwrap_or("(stored policy)".into()),
            output::or_dash(it.name),
            it.owner,
            verdict,
            output::or_dash(it.credential),
            it.rule,
        ]
    })
}

fn list(policies: Vec<wire::PolicyListing>, format: Format) -> Result<()> {
    if format.json {
        return output::print_listing(&policies);
    }
    let row = |policy: wire::PolicyListing| {
        let kind = if policy.preset { "preset" } else { "stored" };
        let updated = output::or_dash(policy.updated_at.map(output::time));
        [
            policy.name,
            kind.into(),
            updated,
            output::or_dash(policy.revision),
        ]
    };
    let header = ["NAME", "KIND", "UPDATED", "REVISION"];
    output::print_table(header, policies, row)
}
