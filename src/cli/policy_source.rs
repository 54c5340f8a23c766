//! `POLICY` on the command line: a file, a stored policy or a preset.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use http::StatusCode;
use postern_api::wire;
use postern_common::text::one_line;
use postern_netpolicy::{GrantEntry, NamePattern, Policy, Rules};
use serde_json::value::{RawValue, to_raw_value};

use super::client::{Client, encode, sandbox_path};
use super::endpoint::status_of;
use crate::gateway::policy_files::{looks_like_a_path, names_a_file};

/// As the API takes it: a file becomes its document, with includes inlined; a name stays one.
pub fn for_api(source: &str) -> Result<Box<RawValue>> {
    if names_a_file(source, Path::new("")) {
        // A cloned repository or a guarded command could have put it there.
        ensure!(
            looks_like_a_path(source),
            "{source} may be a stored policy, and is also a file here; write ./{source} for the \
             file, or else move that away"
        );
        return Ok(to_raw_value(&Policy::load(source.as_ref())?.document())?);
    }
    Ok(to_raw_value(source)?)
}

pub fn optional_for_api(source: Option<&str>) -> Result<Option<Box<RawValue>>> {
    source.map(for_api).transpose()
}

/// Asks the gateway only for a stored policy.
pub async fn load(source: &str) -> Result<Policy> {
    if let Some((name, revision)) = as_revision(source) {
        let path = format!("/policies/{}/revisions/{revision}", encode(name));
        let document: Box<RawValue> = Client::from_environment()?.get(&path).await?;
        return Ok(Policy::restore(source, document.get().into())?);
    }
    if names_a_file(source, Path::new("")) {
        return Ok(Policy::load(source.as_ref())?);
    }
    if let Some(preset) = Policy::preset(source) {
        return Ok(preset);
    }
    let Ok(client) = Client::from_environment() else {
        // Without a gateway it can only be a missing file.
        return Ok(Policy::load(source.as_ref())?);
    };
    let document: Box<RawValue> = client.get(&format!("/policies/{}", encode(source))).await?;
    Ok(Policy::restore(source, document.get().into())?)
}

/// `NAME@REVISION`, unless there is such a file.
fn as_revision(source: &str) -> Option<(&str, u32)> {
    let (name, revision) = source
        .rsplit_once('@')
        .filter(|_| !Path::new(source).exists())?;
    Some((name, revision.parse().ok()?))
}

/// Whether `source` is the name of a policy that only a gateway has.
pub fn is_stored(source: &str) -> bool {
    !names_a_file(source, Path::new("")) && !Policy::preset_names().contains(&source)
}

pub async fn gateways_ceiling(client: &Client) -> Result<Option<Policy>> {
    let document: Option<Box<RawValue>> = client.get("/ceiling").await?;
    let ceiling = document.map(|it| Policy::restore("the gateway's ceiling", it.get().into()));
    Ok(ceiling.transpose()?)
}

pub async fn in_force(client: &Client, sandbox: &str) -> Result<wire::PolicyInForce> {
    client.get(&sandbox_path(sandbox, "/policy")).await
}

/// All that a sandbox's traffic is judged by.
pub async fn rules_of(client: &Client, sandbox: &str) -> Result<Rules> {
    let in_force = in_force(client, sandbox).await?;
    let restore = |name, document: &serde_json::Value| {
        Policy::restore(name, document.to_string().into()).map(Arc::new)
    };
    let ceiling = in_force
        .ceiling
        .map(|it| restore("the gateway's ceiling", &it));
    let mut rules = Rules::new(
        restore("the sandbox's policy", &in_force.policy)?,
        ceiling.transpose()?,
    );
    for (position, narrowing) in in_force.narrowings.iter().enumerate() {
        let narrowing = restore("a narrowing", narrowing)?;
        rules = if position < in_force.inherited {
            rules.inheriting(narrowing)
        } else {
            rules.narrowed_by(narrowing)
        };
    }
    let lasting = in_force.grants.iter().filter(|it| !it.once);
    let grants = lasting.map(|it| Ok((&*it.id, GrantEntry::parse(&it.entry)?, it.until)));
    Ok(rules.granting(grants.collect::<Result<Vec<_>>>()?))
}

/// Only a hint, since a secret may be set later, and not every key can list them.
pub async fn warn_of_missing_secrets(client: &Client, policy: &Policy) {
    for (name, hosts) in policy.hosts_by_secret() {
        let path = format!("/secrets/{}", encode(&name));
        let found = client.get::<wire::SecretListing>(&path);
        let (fault, known) = match found.await {
            Ok(secret) => (
                "is not set for every host that the policy sends it to",
                secret.hosts,
            ),
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => {
                ("is not set", Vec::new())
            }
            Err(_) => return,
        };
        let is_covered = |host: &String| {
            let wanted = NamePattern::parse(host);
            let mut patterns = known.iter().filter_map(|it| NamePattern::parse(it));
            patterns.any(|it| wanted.as_ref().is_some_and(|wanted| it.covers(wanted)))
        };
        if !hosts.iter().all(is_covered) {
            let all = BTreeSet::from_iter(hosts.iter().chain(&known));
            let all = Vec::from_iter(all.iter().map(|host| format!("'{host}'"))).join(" ");
            let warning =
                format!("the secret {name} {fault}; run: postern secret set {name} --host {all}");
            eprintln!("Warning: {}", one_line(&warning));
        }
    }
}

/// As [`warn_of_missing_secrets`], if `source` is a file.
pub async fn warn_of_files_secrets(client: &Client, source: Option<&str>) {
    let file = source.filter(|it| names_a_file(it, Path::new("")) && Path::new(it).is_file());
    if let Some(Ok(policy)) = file.map(|it| Policy::load(it.as_ref())) {
        warn_of_missing_secrets(client, &policy).await;
    }
}
