//! Which sandboxes and stored policies can reach a target.

use axum::Json;
use axum::extract::Query;
use chrono::Utc;
use postern_netpolicy::{Permit, Rules, Ruling, Target, Verdict, outcome_of};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::caller::Owners;
use crate::{ApiError, Caller, Reply, Route, Scope, Shared, wire};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// As for `postern policy explain`.
    target: String,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/who-can", Scope::Read, search)
            .about("List the sandboxes, then the stored policies, that the key sees and that can reach a target")
            .query::<Parameters>()
            .reply::<Vec<wire::Reach>>(200),
    ]
}

async fn search(
    api: Shared,
    caller: Caller,
    Query(asked): Query<Parameters>,
) -> Reply<Json<Vec<wire::Reach>>> {
    let target: Target = asked
        .target
        .parse()
        .map_err(|error| ApiError::invalid(format!("{error}")))?;
    let _turn = api.quotas.review_permit(&caller.owner).await;
    let mut found = Vec::new();
    for sandbox in api.sandboxes_of(&caller, &Owners(None)) {
        found.extend(
            reach(&api.rules_of(&sandbox).await?, &target).map(|reach| wire::Reach {
                sandbox: Some(sandbox.id.to_string()),
                name: sandbox.name.clone(),
                owner: sandbox.owner.clone(),
                ..reach
            }),
        );
        tokio::task::coop::consume_budget().await;
    }
    for listing in api.policies.list() {
        let name = &listing.name;
        let is_seen = name.owner() == caller.owner || caller.has(Scope::Admin);
        // One that is damaged denies everything.
        if let (true, Some(_), Ok(policy)) = (is_seen, &listing.revision, api.policies.named(name))
        {
            let rules = Rules::new(policy, api.policies.ceiling()?);
            found.extend(reach(&rules, &target).map(|reach| wire::Reach {
                name: Some(name.bare().into()),
                owner: name.owner().into(),
                ..reach
            }));
        }
    }
    Ok(Json(found))
}

/// Says nothing yet of whose rules they are.
fn reach(rules: &Rules, target: &Target) -> Option<wire::Reach> {
    let outcome = outcome_of(rules, target, Utc::now());
    let Ruling {
        verdict,
        rule,
        credential,
    } = Ruling::of(&outcome);
    let is_request = matches!(target, Target::Request { .. });
    (verdict != Verdict::Deny).then(|| wire::Reach {
        sandbox: None,
        name: None,
        owner: String::new(),
        verdict: verdict.to_string(),
        rule,
        credential,
        partly: !is_request && outcome.as_ref().is_ok_and(Permit::restricts_requests),
    })
}
