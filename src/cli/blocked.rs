//! The line that ends `exec`, `guard` and `run` when the policy blocked something.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use postern_netpolicy::{Host, Hostname, Record, peer_host};

use super::agent::Agent;
use super::client::Client;
use super::log;
use crate::terminal::notify;

const MAX_NAMED: usize = 3;
const MAX_READ: usize = 500;
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn report(client: &Client, agent: &Agent) {
    let has_peers = !agent.sandbox.networks.is_empty();
    let line = summary(client, &agent.sandbox.id, has_peers, agent.found_at).await;
    line.inspect(|it| notify(it));
}

/// Only a hint, so a gateway that cannot tell changes nothing about the command's outcome.
/// `since` is by the gateway's clock: a time before now would shift by the request's delay.
pub async fn summary(
    client: &Client,
    sandbox: &str,
    has_peers: bool,
    since: DateTime<Utc>,
) -> Option<String> {
    let since = since.to_rfc3339_opts(SecondsFormat::Nanos, true);
    let query = format!("sandbox={sandbox}&denied=true&since={since}&limit={MAX_READ}");
    let denials = tokio::time::timeout(TIMEOUT, log::fetch(client, &query)).await;
    summarise(sandbox, has_peers, &denials.ok()?.ok()?)
}

fn summarise(sandbox: &str, has_peers: bool, denials: &[Record]) -> Option<String> {
    let mut distinct: Vec<&Record> = Vec::new();
    for denial in denials {
        // An answer to a request is recorded for its connection too.
        let is_repeat = |seen: &&Record| {
            seen.target == denial.target
                || (&seen.rule, &seen.suggestion, seen.host())
                    == (&denial.rule, &denial.suggestion, denial.host())
        };
        if !distinct.iter().any(is_repeat) {
            distinct.push(denial);
        }
    }
    let describe = |denial: &&Record| match &denial.suggestion {
        Some(_) if has_peers && let Some(peer) = peer_meant(denial) => {
            format!("{} (a peer's name would be {peer})", denial.target)
        }
        Some(entry) => format!(
            "{} (to allow it, add `- {entry}` under `allow:`)",
            denial.target
        ),
        // Its rule allows the host, and so would explain nothing.
        None if let Some((_, cause)) = denial.login().zip(denial.outcome.as_ref()) => {
            format!("{} ({cause})", denial.target)
        }
        None => format!("{} (by rule {:?})", denial.target, denial.rule),
    };
    let mut named: Vec<_> = distinct.iter().take(MAX_NAMED).map(describe).collect();
    if distinct.len() > MAX_NAMED {
        let more = distinct.len() - MAX_NAMED;
        named.push(format!("{more} more: `postern log {sandbox} --denied`"));
    }
    (!named.is_empty()).then(|| format!("the policy blocked {}", named.join("; ")))
}

/// Allowing a short name, as Docker Compose has them, would not make it resolve.
fn peer_meant(denial: &Record) -> Option<Hostname> {
    match denial.host()? {
        Host::Name(name) => peer_host(name.as_str()),
        Host::Address(_) => None,
    }
}
