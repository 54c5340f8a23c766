//! Routes for the requests that wait for a person, and for a sandbox's grants.

use std::num::NonZeroU32;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use chrono::{TimeDelta, Utc};
use postern_broker::Answer;
use postern_cluster::Need;
use postern_common::Error;
use postern_common::text::bounded_line;
use postern_netpolicy::{GrantEntry, Rules, Target, grant_obstacle, outcome_of};
use postern_sandboxes::Sandbox;
use postern_tenants::{ApprovalRequest, Approvals, Grant};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::audit::Detail;
use crate::caller::Owners;
use crate::error::parse_body;
use crate::{Api, ApiError, Caller, PathSandbox, Reply, Route, RouteTarget, Scope, Shared, wire};

const MAX_REASON: usize = 300;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// Only this one's.
    sandbox: Option<String>,
}

pub(crate) fn routes() -> Vec<Route> {
    let answering = |route: Route| {
        route
            .for_limited_keys()
            .at(RouteTarget::Sandbox(Need::Change))
    };
    vec![
        Route::get("/requests", Scope::Read, list)
            .about("List what waits for a person in the sandboxes that the key sees, oldest first")
            .or_has(Scope::Approve)
            .for_limited_keys()
            .query::<Parameters>()
            .reply::<Vec<wire::ApprovalRequest>>(200),
        answering(Route::post(
            "/requests/{request}/approve",
            Scope::Approve,
            approve,
        ))
        .about("Say yes to a request; returns once that is enforced")
        .body::<wire::Approve>()
        .reply::<wire::Grant>(200),
        answering(Route::post(
            "/requests/{request}/reject",
            Scope::Approve,
            reject,
        ))
        .about("Say no to a request")
        .body::<wire::Reject>(),
        Route::get("/sandboxes/{id}/grants", Scope::Read, list_grants)
            .about("List what a sandbox may reach on top of its policy")
            .or_has(Scope::Approve)
            .reply::<Vec<wire::Grant>>(200),
        Route::post("/sandboxes/{id}/grants", Scope::Policy, allow)
            .about("Let a sandbox reach more than its policy does; returns once that is enforced")
            .body::<wire::NewGrant>()
            .reply::<wire::Grant>(201),
        Route::delete("/sandboxes/{id}/grants/{grant}", Scope::Policy, revoke)
            .about("End a grant; returns once its connections are closed")
            .or_has(Scope::Approve),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    Query(asked): Query<Parameters>,
) -> Reply<Json<Vec<wire::ApprovalRequest>>> {
    let sandboxes = match &asked.sandbox {
        Some(reference) => vec![api.sandbox(&caller, reference)?],
        None => api.sandboxes_of(&caller, &Owners(None)),
    };
    let shows_content = caller.has(Scope::Approve) || caller.has(Scope::Exec);
    let mut requests = Vec::new();
    for sandbox in sandboxes {
        let approvals = sandbox.approvals();
        requests.extend(
            approvals
                .unanswered()
                .map(|it| wire::ApprovalRequest::of(&sandbox, it, shows_content)),
        );
    }
    requests.sort_by_key(|request| request.asked_at);
    Ok(Json(requests))
}

async fn approve(
    api: Shared,
    caller: Caller,
    Path(id): Path<String>,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let asked: wire::Approve = parse_body(&body)?;
    refuse_bound(&caller)?;
    let (sandbox, request) = api.request(&caller, &id)?;
    let question = request.question;
    let is_request = matches!(question.target.parse(), Ok(Target::Request { .. }));
    let grant = match (asked.once, &question.grant) {
        (true, _) if asked.seconds.is_some() => {
            return Err(ApiError::invalid(
                "a yes is either for one use or for a time",
            ));
        }
        (true, _) if is_request && question.content.is_none() => {
            return Err(ApiError::conflict(
                "it was asked ahead, so there is no one request to admit; approve it --for a short time",
            ));
        }
        (true, _)
            if question
                .content
                .as_ref()
                .is_some_and(|it| !it.is_repeatable)
                && !sandbox.is_waiting_for(&id) =>
        {
            return Err(ApiError::conflict(
                "it waits no longer, and its body was too long or slow to tell a retry by; approve the retry while that waits",
            ));
        }
        (true, _) => {
            let key = caller.id.clone();
            let approving = sandbox.change_approvals(move |it| it.approve_once(&request.id, &key));
            let approval = approving.await?;
            sandbox.answer(&id, &Answer::Approved);
            approval
        }
        (false, Some(entry)) => {
            api.grant(&caller, &sandbox, entry, asked.seconds, Some(id))
                .await?
        }
        (false, None) => {
            return Err(ApiError::conflict(
                "no entry can be written for this request alone; approve it --once",
            ));
        }
    };
    let grant = wire::Grant::of(&grant, asked.once);
    let detail = json!({"sandbox": sandbox.id, "target": question.target, "credential": question.credential, "grant": grant});
    Ok((Extension(Detail(detail)), Json(grant)))
}

async fn reject(
    api: Shared,
    caller: Caller,
    Path(id): Path<String>,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let wire::Reject { reason } = parse_body(&body)?;
    let reason = reason
        .filter(|it| !it.trim().is_empty())
        .map(|it| bounded_line(it, MAX_REASON));
    let (sandbox, request) = api.request(&caller, &id)?;
    let detail =
        json!({"sandbox": sandbox.id, "target": request.question.target, "reason": reason});
    sandbox
        .change_approvals(move |it| it.remove_request(&request.id))
        .await?;
    sandbox.answer(&id, &Answer::Rejected(reason));
    Ok((StatusCode::NO_CONTENT, Extension(Detail(detail))))
}

async fn list_grants(sandbox: PathSandbox) -> Json<Vec<wire::Grant>> {
    Json(wire::Grant::all_of(&sandbox.approvals()))
}

async fn allow(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let asked: wire::NewGrant = parse_body(&body)?;
    refuse_bound(&caller)?;
    if api.binding_of(&sandbox).is_some() {
        caller.require(Scope::Admin, "widening a sandbox that a bound key made")?;
    }
    let granted = api
        .grant(&caller, &sandbox, &asked.entry, asked.seconds, None)
        .await;
    let granted = granted.map(|it| wire::Grant::of(&it, false));
    let detail = match &granted {
        Ok(grant) => json!({"grant": grant}),
        Err(_) => json!({"entry": asked.entry}),
    };
    Ok((
        Extension(Detail(detail)),
        granted.map(|it| (StatusCode::CREATED, Json(it))),
    ))
}

async fn revoke(
    sandbox: PathSandbox,
    Path((_, id)): Path<(String, String)>,
) -> Reply<impl IntoResponse> {
    let grants = wire::Grant::all_of(&sandbox.approvals());
    let detail = json!({"grant": grants.iter().find(|it| it.id == id)});
    sandbox
        .change_grants(move |it| it.remove_grant(&id))
        .await?;
    Ok((StatusCode::NO_CONTENT, Extension(Detail(detail))))
}

fn refuse_bound(caller: &Caller) -> Reply<()> {
    match caller.policy {
        None => Ok(()),
        Some(_) => Err(ApiError::forbidden(
            "this key is bound to a policy, so it can open nothing beyond that; use a key that is not",
        )),
    }
}

impl Api {
    pub(crate) fn request(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Reply<(Arc<Sandbox>, ApprovalRequest)> {
        let find = |sandbox: Arc<Sandbox>| {
            let request = sandbox
                .approvals()
                .unanswered()
                .find(|it| it.id == id)?
                .clone();
            Some((sandbox, request))
        };
        let found = self
            .sandboxes_of(caller, &Owners(None))
            .into_iter()
            .find_map(find);
        Ok(found.ok_or_else(|| Approvals::no_request(id))?)
    }

    /// All that the sandbox's traffic is judged by.
    pub(crate) async fn rules_of(&self, sandbox: &Sandbox) -> Reply<Rules> {
        let rules = sandbox
            .settings()
            .rules(&self.policies, &sandbox.policy())
            .await?;
        Ok(rules.under(self.policies.ceiling()?))
    }

    /// Also answers `request`, which must still wait, and every other that the grant admits.
    async fn grant(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        entry: &str,
        seconds: Option<NonZeroU32>,
        request: Option<String>,
    ) -> Reply<Grant> {
        let mut entry = GrantEntry::parse(entry).map_err(Error::from)?;
        if !caller.has(Scope::Approve) && !caller.has(Scope::Secrets) {
            entry = entry.without_credentials();
        }
        let (rules, now) = (self.rules_of(sandbox).await?, Utc::now());
        if let Some(denial) = grant_obstacle(&rules, &entry, now) {
            return Err(ApiError::conflict(format!(
                "granting {entry} would open nothing: {denial}"
            )));
        }
        let lasts = seconds.map(|it| TimeDelta::seconds(it.get().into()));
        let grant = Grant::new(entry.to_string(), &caller.id, lasts);
        let rules = rules.granting([(&*grant.id, entry, None)]);
        let added = grant.clone();
        let add = move |approvals: &mut Approvals| {
            request
                .iter()
                .try_for_each(|id| approvals.remove_request(id))?;
            let admitted = approvals.remove_requests(|question| {
                let target = question.target.parse();
                target.is_ok_and(|target| outcome_of(&rules, &target, now).is_ok())
            });
            approvals.add_grant(added)?;
            Ok(request.into_iter().chain(admitted))
        };
        for id in sandbox.change_grants(add).await? {
            sandbox.answer(&id, &Answer::Approved);
        }
        Ok(grant)
    }
}

impl wire::ApprovalRequest {
    pub fn of(sandbox: &Sandbox, request: &ApprovalRequest, shows_content: bool) -> Self {
        let question = request.question.clone();
        let content = question.content.filter(|_| shows_content);
        wire::ApprovalRequest {
            id: request.id.clone(),
            asked_at: request.asked_at,
            sandbox: sandbox.id.to_string(),
            name: sandbox.name.clone(),
            owner: sandbox.owner.clone(),
            labels: sandbox.attribution().for_export().labels.clone(),
            target: question.target,
            rule: question.rule,
            credential: question.credential,
            grant: question.grant,
            reason: question.reason,
            truncated: content.as_ref().is_some_and(|it| !it.is_whole),
            query: content.as_ref().and_then(|it| it.query.clone()),
            headers: content
                .as_ref()
                .map(|it| it.headers.clone())
                .filter(|it| !it.is_empty()),
            body: content.map(|it| it.body).filter(|it| !it.is_empty()),
        }
    }
}

impl wire::Grant {
    pub(crate) fn all_of(approvals: &Approvals) -> Vec<wire::Grant> {
        let lasting = approvals.grants().map(|it| wire::Grant::of(it, false));
        lasting
            .chain(
                approvals
                    .single_approvals()
                    .map(|it| wire::Grant::of(it, true)),
            )
            .collect()
    }

    fn of(grant: &Grant, once: bool) -> wire::Grant {
        let Grant {
            id,
            entry,
            key,
            granted_at,
            until,
        } = grant.clone();
        wire::Grant {
            id,
            entry,
            once,
            key,
            granted_at,
            until,
        }
    }
}
