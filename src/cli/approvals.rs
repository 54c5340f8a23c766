//! `postern requests`, `approve` and `reject`, and the `policy` commands for grants.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io::IsTerminal;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use postern_api::wire::{self, ApprovalRequest};
use postern_common::text::one_line;
use postern_netpolicy::{Depth, GrantEntry, Target};

use super::client::{Client, encode, sandbox_path};
use super::output::{self, Format};
use crate::terminal::notify;
use crate::units;

const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List what waits for a person
    Requests {
        /// Only this sandbox's
        #[arg(value_name = "SB")]
        sandbox: Option<String>,
        /// Go on printing requests as they come
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Say yes to a request, by default for as long as its sandbox lasts
    Approve {
        id: String,
        /// Admit only the very request that was shown, now or when it is sent again
        #[arg(long, conflicts_with = "seconds")]
        once: bool,
        #[command(flatten)]
        term: Term,
    },
    /// Say no to a request
    Reject {
        id: String,
        /// The sandbox reads it
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

#[derive(clap::Subcommand)]
pub enum GrantCommand {
    /// Let a sandbox reach more, on top of the policy that it goes on following; prints the grant's id
    Allow {
        #[arg(value_name = "SB")]
        sandbox: String,
        /// As under `allow`: example.com, or '{host: example.com, methods: [GET]}'. Or one request, as the log has it
        entry: String,
        #[command(flatten)]
        term: Term,
    },
    /// List a sandbox's grants
    Grants {
        #[arg(value_name = "SB")]
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// End a grant; returns once its connections are closed
    Revoke {
        #[arg(value_name = "SB")]
        sandbox: String,
        grant: String,
    },
}

#[derive(clap::Args)]
pub struct Term {
    /// How long the grant lasts
    #[arg(long = "for", value_name = "DUR", value_parser = units::seconds)]
    seconds: Option<u32>,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let path = |id: &str, answer| format!("/requests/{}/{answer}", encode(id));
        match self {
            Command::Requests {
                sandbox,
                follow: true,
                format,
            } => follow(&client, sandbox.as_deref(), format).await,
            Command::Requests {
                sandbox, format, ..
            } => {
                let requests = list(&client, sandbox.as_deref()).await?;
                if format.json {
                    return output::print_listing(&requests);
                }
                if requests.is_empty() {
                    eprintln!("Nothing waits for an answer.");
                }
                requests.iter().map(describe).try_for_each(output::print)
            }
            Command::Approve { id, once, term } => {
                let seconds = term.seconds.and_then(NonZeroU32::new);
                let reply = client
                    .post(&path(&id, "approve"), &wire::Approve { once, seconds })
                    .await?;
                announce(&reply.json()?)
            }
            Command::Reject { id, reason } => client
                .post(&path(&id, "reject"), &wire::Reject { reason })
                .await
                .map(drop),
        }
    }
}

impl GrantCommand {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment;
        match self {
            GrantCommand::Allow {
                sandbox,
                entry,
                term,
            } => {
                let request = entry.parse().ok().filter(|_| entry.contains(' '));
                let of_request = request.and_then(|it: Target| it.grant_entry(Depth::Operation));
                let entry = GrantEntry::parse(&of_request.unwrap_or(entry))?.to_string();
                let grant = wire::NewGrant {
                    entry,
                    seconds: term.seconds.and_then(NonZeroU32::new),
                };
                announce(
                    &client()?
                        .post(&sandbox_path(&sandbox, "/grants"), &grant)
                        .await?
                        .json()?,
                )
            }
            GrantCommand::Grants { sandbox, format } => {
                let grants: Vec<wire::Grant> =
                    client()?.get(&sandbox_path(&sandbox, "/grants")).await?;
                if format.json {
                    return output::print_listing(&grants);
                }
                output::print_table(["ID", "GRANTED", "BY", "UNTIL", "ENTRY"], grants, |grant| {
                    let entry = if grant.once {
                        format!("once: {}", grant.entry)
                    } else {
                        grant.entry
                    };
                    [
                        grant.id,
                        output::time(grant.granted_at),
                        grant.key,
                        output::or_dash(grant.until.map(output::time)),
                        entry,
                    ]
                })
            }
            GrantCommand::Revoke { sandbox, grant } => {
                let path = sandbox_path(&sandbox, &format!("/grants/{}", encode(&grant)));
                client()?.delete(&path).await.map(drop)
            }
        }
    }
}

/// Tells the user of a run what it begins to wait for. The answer is never read from this terminal,
/// whose screen the agent draws.
pub async fn notify_of_requests(client: &Client, sandbox: &str) -> Infallible {
    let mut seen = HashSet::new();
    loop {
        tokio::time::sleep(2 * LOOK_EVERY).await;
        // Only a hint, and the sandbox may not be there yet.
        let Ok(requests) = list(client, Some(sandbox)).await else {
            continue;
        };
        for request in news(&mut seen, requests) {
            notify(&format!(
                "{} waits for you; see `postern requests` in another terminal",
                request.target
            ));
            // The agent may draw over that line.
            if std::io::stderr().is_terminal() {
                eprint!("\x07");
            }
        }
    }
}

async fn list(client: &Client, sandbox: Option<&str>) -> Result<Vec<ApprovalRequest>> {
    let query = sandbox.map(|it| format!("?sandbox={}", encode(it)));
    client
        .get(&format!("/requests{}", query.unwrap_or_default()))
        .await
}

async fn follow(client: &Client, sandbox: Option<&str>, format: Format) -> Result<()> {
    let mut seen = HashSet::new();
    loop {
        for request in news(&mut seen, list(client, sandbox).await?) {
            if format.json {
                output::print_listed_line(&request)?;
            } else {
                output::print(describe(&request))?;
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

fn news(seen: &mut HashSet<String>, mut requests: Vec<ApprovalRequest>) -> Vec<ApprovalRequest> {
    let earlier = std::mem::replace(seen, requests.iter().map(|it| it.id.clone()).collect());
    requests.retain(|it| !earlier.contains(&it.id));
    requests
}

/// The guest's text stays within its line, so that it cannot pass for another request.
fn describe(request: &ApprovalRequest) -> String {
    let sandbox = match &request.name {
        Some(name) => format!("{name} ({})", request.sandbox),
        None => request.sandbox.clone(),
    };
    let facts = [
        (
            "sandbox",
            Some(format!(
                "{sandbox} of {}, at {}",
                request.owner,
                output::time(request.asked_at)
            )),
        ),
        ("it says", request.reason.clone()),
        ("query", request.query.clone()),
        (
            "headers",
            request.headers.as_ref().map(|it| it.replace('\n', "; ")),
        ),
        ("body", request.body.clone()),
        (
            "note",
            request
                .truncated
                .then(|| "it has more than is shown here".into()),
        ),
        ("credential", request.credential.clone()),
        (
            "a yes grants",
            request
                .grant
                .clone()
                .or(Some("nothing lasting; use --once".into())),
        ),
    ];
    let facts = facts
        .into_iter()
        .filter_map(|(name, text)| Some(format!("\n  {name:12}  {}", one_line(&text?))));
    format!(
        "{}  {}{}",
        request.id,
        one_line(&request.target),
        String::from_iter(facts)
    )
}

fn announce(grant: &wire::Grant) -> Result<()> {
    let term = match grant.until {
        _ if grant.once => "once".into(),
        Some(until) => format!("until {}", output::time(until)),
        None => "for as long as the sandbox lasts".into(),
    };
    eprintln!("Allowed {} {term}.", one_line(&grant.entry));
    output::print(&grant.id)
}
