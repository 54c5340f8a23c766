//! The policy commands that need no gateway and no root. Where there is a gateway, they judge under
//! its ceiling.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::Utc;
use postern_netpolicy::{Policy, Rules, diff, explain, replay, run_tests};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::client::{Client, encode};
use super::output::{self, Format};
use super::{log, policy_source};

const CEILING_TIMEOUT: Duration = Duration::from_secs(3);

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
    /// Run a policy's `tests`. Exits 0 if all pass, 1 if not or if it has none
    Test(Subject),
    /// Say what a policy does with a target, and why. Exits 0 if allowed, 1 if denied or asked about
    #[command(
        override_usage = "postern policy explain [OPTIONS] <FILE> <TARGET>...\n       \
                                postern policy explain [OPTIONS] --sandbox <SB> <TARGET>..."
    )]
    Explain {
        /// The policy, then host:port, ip:port, tcp://host:port, udp://host:port, a URL, METHOD URL, PUSH URL BRANCH, MCP URL TOOL or GRAPHQL URL query|mutation FIELD
        #[arg(required = true, num_args = 1..=5, value_name = "FILE TARGET")]
        words: Vec<String>,
        /// Judge as the gateway does for this sandbox, with its narrowings, in place of FILE
        #[arg(long, value_name = "SB", conflicts_with_all = ["ceiling", "no_ceiling"])]
        sandbox: Option<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Show what a change of policy opens and closes
    Diff {
        old: String,
        new: String,
        /// Also list this sandbox's recorded traffic whose verdict would change
        #[arg(long, value_name = "SB")]
        replay: Option<String>,
        /// Exit 1 if the change opens anything
        #[arg(long)]
        fail_on_open: bool,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(clap::Args)]
pub struct Subject {
    #[arg(value_name = "FILE")]
    policy: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Options {
    /// Judge under this ceiling [default: the gateway's, if one can be reached]
    #[arg(long, value_name = "FILE")]
    ceiling: Option<String>,
    /// Judge under no ceiling
    #[arg(long, conflicts_with = "ceiling")]
    no_ceiling: bool,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        let now = Utc::now();
        let succeeded = match self {
            Command::Check { subject, strict } => {
                check(&subject.policy, &subject.options).await? || !strict
            }
            Command::Test(Subject { policy, options }) => {
                let report = run_tests(&options.rules(&policy).await?, now);
                options.print(&report)?;
                ensure!(
                    !report.tests.is_empty(),
                    "{policy} has no tests; add `tests: [{{allow: TARGET}}, {{deny: TARGET}}]`"
                );
                report.failed == 0
            }
            Command::Explain {
                words,
                sandbox,
                options,
            } => {
                let (rules, target) = match sandbox {
                    Some(sandbox) => {
                        let client = Client::from_environment()?;
                        let rules = policy_source::rules_of(&client, &sandbox).await?;
                        (rules, &words[..])
                    }
                    None => (options.rules(&words[0]).await?, &words[1..]),
                };
                let explanation = explain(&rules, &target.join(" "), now)?;
                options.print(&explanation)?;
                explanation.allowed
            }
            Command::Diff {
                old,
                new,
                replay,
                fail_on_open,
                options,
            } => !(compare(&old, &new, replay, &options).await? && fail_on_open),
        };
        Ok(u8::from(!succeeded).into())
    }
}

/// Returns whether the policy is free of warnings.
async fn check(source: &str, options: &Options) -> Result<bool> {
    let rules = options.rules(source).await?;
    let (count, warnings) = (rules.policy().rule_count(), rules.policy().warnings());
    if options.format.json {
        output::print_json(&json!({"valid": true, "rules": count, "warnings": warnings}))?;
    } else {
        warnings.iter().try_for_each(output::print)?;
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (rules, warnings) = (counted(count, "rule"), counted(warnings.len(), "warning"));
        output::print(format!("{source} is valid: {rules}, {warnings}"))?;
    }
    Ok(warnings.is_empty())
}

/// Returns whether the change opens anything.
async fn compare(old: &str, new: &str, sandbox: Option<String>, options: &Options) -> Result<bool> {
    let mut old = options.rules(old).await?;
    if let Some(sandbox) = &sandbox {
        let own = policy_source::rules_of(&Client::from_environment()?, sandbox).await?;
        old = own
            .with_policy(old.policy().clone())
            .under(old.ceiling().cloned());
    }
    let new = policy_source::load(new).await?;
    let new = old.clone().with_policy(new.into());
    let now = Utc::now();
    let changes = diff(&old, &new, now);
    let Some(sandbox) = sandbox else {
        return options.print(&changes).map(|()| changes.opens);
    };
    let query = format!("sandbox={}", encode(&sandbox));
    let records = log::fetch(&Client::from_environment()?, &query).await?;
    let replayed = replay(&old, &new, &records, now);
    if options.format.json {
        output::print_json(&json!({"diff": changes, "replay": replayed}))?;
    } else {
        output::print(format!("{}\n\n{replayed}", changes.to_string().trim_end()))?;
    }
    Ok(changes.opens)
}

/// A file or a preset is judged without one if no gateway answers.
async fn default_ceiling(source: &str) -> Result<Option<Policy>> {
    let asking = async { policy_source::gateways_ceiling(&Client::from_environment()?).await };
    if policy_source::is_stored(source) {
        return asking.await;
    }
    let ceiling = timeout(CEILING_TIMEOUT, asking).await;
    Ok(ceiling.ok().and_then(Result::ok).flatten())
}

impl Options {
    async fn rules(&self, source: &str) -> Result<Rules> {
        let policy = Arc::new(policy_source::load(source).await?);
        let ceiling = match &self.ceiling {
            Some(source) => Some(policy_source::load(source).await?),
            None if self.no_ceiling => None,
            None => default_ceiling(source).await?,
        };
        ceiling.as_ref().map(Policy::check_as_ceiling).transpose()?;
        Ok(Rules::new(policy, ceiling.map(Arc::new)))
    }

    fn print(&self, result: &(impl Serialize + std::fmt::Display)) -> Result<()> {
        if self.format.json {
            return output::print_json(result);
        }
        output::print(result)
    }
}
