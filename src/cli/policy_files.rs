//! The policy commands that need no gateway and no root.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use chrono::Utc;
use postern_netpolicy::{Policy, Rules, diff, explain, replay, run_tests};
use serde::Serialize;
use serde_json::json;

use super::client::{Client, encode};
use super::output::{self, Format};
use super::{log, policy_source};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Report a policy's errors and warnings. Exits 0 if it is valid, 2 if not
    Check {
        #[command(flatten)]
        subject: Subject,
        /// Exit 1 if there are warnings
        #[arg(long)]
        strict: bool,
    },
    /// Run a policy's `tests`. Exits 0 if all pass, 1 if not
    Test(Subject),
    /// Say what a policy does with a target, and why. Exits 0 if allowed, 1 if denied
    Explain {
        #[command(flatten)]
        subject: Subject,
        /// host:port, ip:port, tcp://host:port, udp://host:port, a URL, METHOD URL or PUSH URL BRANCH
        #[arg(required = true, num_args = 1..=3)]
        target: Vec<String>,
    },
    /// Show what a change of policy opens and closes
    Diff {
        old: String,
        new: String,
        /// Also list this sandbox's recorded traffic whose verdict would change
        #[arg(long, value_name = "SB")]
        replay: Option<String>,
        #[command(flatten)]
        setting: Setting,
    },
}

#[derive(clap::Args)]
pub struct Subject {
    #[arg(value_name = "FILE")]
    policy: String,
    #[command(flatten)]
    setting: Setting,
}

#[derive(clap::Args)]
pub struct Setting {
    /// Judge under this ceiling
    #[arg(long, value_name = "FILE")]
    ceiling: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        let now = Utc::now();
        let succeeded = match self {
            Command::Check { subject, strict } => check(subject).await? || !strict,
            Command::Test(Subject { policy, setting }) => {
                let report = run_tests(&setting.rules(&policy).await?, now);
                setting.print(&report)?;
                report.failed == 0
            }
            Command::Explain { subject, target } => {
                let rules = subject.setting.rules(&subject.policy).await?;
                let explanation = explain(&rules, &target.join(" "), now)?;
                subject.setting.print(&explanation)?;
                explanation.allowed
            }
            Command::Diff {
                old,
                new,
                replay,
                setting,
            } => {
                let (old, new) = (setting.rules(&old).await?, setting.rules(&new).await?);
                compare(&old, &new, replay, &setting).await?;
                true
            }
        };
        Ok(if succeeded {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

/// Returns whether the policy is free of warnings.
async fn check(
    Subject {
        policy: source,
        setting,
    }: Subject,
) -> Result<bool> {
    let rules = setting.rules(&source).await?;
    let (count, warnings) = (rules.policy().rule_count(), rules.policy().warnings());
    if setting.format.json {
        output::print_json(&json!({"valid": true, "rules": count, "warnings": warnings}))?;
    } else {
        warnings.iter().try_for_each(output::print)?;
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (rules, warnings) = (counted(count, "rule"), counted(warnings.len(), "warning"));
        output::print(format!("{source} is valid: {rules}, {warnings}"))?;
    }
    Ok(warnings.is_empty())
}

async fn compare(
    old: &Rules,
    new: &Rules,
    sandbox: Option<String>,
    setting: &Setting,
) -> Result<()> {
    let now = Utc::now();
    let changes = diff(old, new, now);
    let Some(sandbox) = sandbox else {
        return setting.print(&changes);
    };
    let query = format!("sandbox={}", encode(&sandbox));
    let records = log::fetch(&Client::from_environment()?, &query).await?;
    let replayed = replay(old, new, &records, now);
    match setting.format.json {
        true => output::print_json(&json!({"diff": changes, "replay": replayed})),
        false => output::print(format!("{}\n\n{replayed}", changes.to_string().trim_end())),
    }
}

impl Setting {
    async fn rules(&self, source: &str) -> Result<Rules> {
        let policy = Arc::new(policy_source::load(source).await?);
        let ceiling = match &self.ceiling {
            Some(source) => Some(policy_source::load(source).await?),
            None => None,
        };
        ceiling.as_ref().map(Policy::check_as_ceiling).transpose()?;
        Ok(Rules::new(policy, ceiling.map(Arc::new)))
    }

    fn print(&self, result: &(impl Serialize + std::fmt::Display)) -> Result<()> {
        match self.format.json {
            true => output::print_json(result),
            false => output::print(result),
        }
    }
}
