//! The line that ends `exec`, `guard` and `run` when the policy blocked something.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use postern_netpolicy::Record;

use super::agent::Agent;
use super::client::Client;
use super::log;
use crate::terminal::notify;

const MAX_NAMED: usize = 3;
const MAX_READ: usize = 500;
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn report(client: &Client, agent: &Agent) {
    let line = summary(client, &agent.sandbox.id, agent.found_at).await;
    line.inspect(|it| notify(it));
}

/// Only a hint, so a gateway that cannot tell changes nothing about the command's outcome.
/// `since` is by the gateway's clock: a time before now would shift by the request's delay.
pub async fn summary(client: &Client, sandbox: &str, since: DateTime<Utc>) -> Option<String> {
    let since = since.to_rfc3339_opts(SecondsFormat::Nanos, true);
    let query = format!("sandbox={sandbox}&denied=true&since={since}&limit={MAX_READ}");
    let denials = tokio::time::timeout(TIMEOUT, log::fetch(client, &query)).await;
    summarise(sandbox, &denials.ok()?.ok()?)
}

fn summarise(sandbox: &str, denials: &[Record]) -> Option<String> {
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
