//! A search among any number of sandboxes, with their counts.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Query;
use postern_sandboxes::{Direction, Sandbox, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::caller::Owners;
use crate::{Api, Caller, Shared, wire};

const USUAL_LIMIT: usize = 200;
const MAX_WORDS: usize = 16;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Filter {
    /// Words that must each be part of its name, id, owner, template, policy, node or a label.
    search: String,
    /// `running`, `frozen` or `stopped`.
    phase: Option<String>,
    /// The stored policy or preset that it follows.
    policy: Option<String>,
    /// At most 200, as without it.
    limit: Option<usize>,
}

#[derive(Default, Serialize, JsonSchema)]
pub(super) struct Overview {
    /// This, `running` and `followers` count all that the key sees.
    total: usize,
    running: usize,
    /// By the policy's name.
    followers: BTreeMap<String, usize>,
    matching: usize,
    /// The newest of those that match.
    sandboxes: Vec<wire::Sandbox>,
}

pub(super) async fn search(
    api: Shared,
    caller: Caller,
    Query(filter): Query<Filter>,
) -> Json<Overview> {
    let search = filter.search.to_lowercase();
    let words = Vec::from_iter(search.split_whitespace().take(MAX_WORDS));
    let limit = filter.limit.unwrap_or(USUAL_LIMIT).min(USUAL_LIMIT);
    let mut overview = Overview::default();
    let all = api.sandboxes.walk(None, Direction::NewestFirst);
    for sandbox in all.filter(|it| caller.lists(it, &Owners(None))) {
        let state = sandbox.state();
        let policy = sandbox.policy().name().map(|name| caller.shown(name));
        let has_words = || {
            let text = searchable(&api, &caller, &sandbox);
            words.iter().all(|word| text.contains(word))
        };
        if filter.phase.as_ref().is_none_or(|it| it == state.as_str())
            && (filter.policy.is_none() || filter.policy == policy)
            && (words.is_empty() || has_words())
        {
            overview.matching += 1;
            if overview.sandboxes.len() < limit {
                overview.sandboxes.push(api.describe(&caller, &sandbox));
            }
        }
        overview.total += 1;
        overview.running += usize::from(state == State::Running);
        if let Some(policy) = policy {
            *overview.followers.entry(policy).or_default() += 1;
        }
        tokio::task::coop::consume_budget().await;
    }
    Json(overview)
}

fn searchable(api: &Api, caller: &Caller, sandbox: &Sandbox) -> String {
    let settings = sandbox.settings();
    let facts = [
        Some(format!("{} {}", sandbox.id, sandbox.owner)),
        sandbox.name.clone(),
        settings.vm.map(|vm| caller.shown(&vm.template)),
        sandbox.policy().name().map(|name| caller.shown(name)),
        api.placement(sandbox).and_then(|it| it.node),
    ];
    let labels = settings
        .labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    Vec::from_iter(facts.into_iter().flatten().chain(labels))
        .join(" ")
        .to_lowercase()
}
