//! Routes for stored policies and for the policy of a sandbox, and who may choose which.
//!
//! A document may be YAML or JSON.

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use postern_common::names::Qualified;
use postern_netpolicy::Policy;
use postern_sandboxes::{Sandbox, Settings};
use postern_tenants::{Narrowing, Policies, PolicyChoice, PolicyWrite, no_policy};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::audit::Detail;
use crate::{
    Api, ApiError, Caller, PathSandbox, Reply, Route, RouteTarget, Scope, Shared, edit, wire,
};

/// A policy as a request gives it.
pub(crate) enum AskedPolicy {
    /// Not yet qualified.
    Name(String),
    Document(Arc<str>),
}

/// A policy, as far as the caller may choose it.
pub(crate) struct Chosen {
    pub policy: PolicyChoice,
    pub narrowing: Option<PolicyChoice>,
    /// What the caller asked for.
    parsed: Arc<Policy>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Precondition {
    /// Fail with 409 unless the policy is at this revision, or it is 0 and there is none.
    based_on: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Unchanged {
    /// Fail with 409 unless this is still the `revision` of its policy.
    based_on: Option<String>,
}

pub(crate) const JSON: [(header::HeaderName, &str); 1] =
    [(header::CONTENT_TYPE, "application/json")];

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/policies", Scope::Read, list)
            .about("List stored policies and presets")
            .query::<wire::OfOwner>()
            .reply::<Vec<wire::PolicyListing>>(200),
        Route::get("/policies/{name}", Scope::Read, show)
            .about("Show a stored policy or a preset")
            .reply::<Value>(200),
        Route::put("/policies/{name}", Scope::Policy, set)
            .about("Store a policy; returns once the sandboxes under it enforce it")
            .at(RouteTarget::Everywhere)
            .query::<Precondition>()
            .policy_body(),
        Route::delete("/policies/{name}", Scope::Policy, remove)
            .about("Delete a stored policy that nothing uses")
            .at(RouteTarget::Everywhere),
        Route::get("/ceiling", Scope::Read, show_ceiling)
            .about("Show the gateway's ceiling, which is null if it has none")
            .reply::<Value>(200),
        Route::get("/sandboxes/{id}/policy", Scope::Read, of_sandbox)
            .about("Show what a sandbox is under")
            .reply::<wire::PolicyInForce>(200),
        Route::put("/sandboxes/{id}/policy", Scope::Policy, apply)
            .about("Apply a policy, or one named by a JSON string; returns once it is enforced")
            .query::<Unchanged>()
            .policy_body(),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    Query(asked): Query<wire::OfOwner>,
) -> Reply<Json<Vec<wire::PolicyListing>>> {
    let owners = caller.owners(asked.owner.as_deref())?;
    let mut listings = api.policies.list();
    listings.retain(|listing| {
        owners.include(listing.name.owner()) || api.is_shared_with(&caller, &listing.name)
    });
    let listings = listings.into_iter().map(|listing| wire::PolicyListing {
        owner: listing
            .revision
            .as_ref()
            .map(|_| listing.name.owner().into()),
        name: caller.shown(&listing.name),
        preset: listing.revision.is_none(),
        updated_at: listing.revision.as_ref().map(|it| it.written_at),
        revision: listing.revision.map(|it| it.number),
    });
    Ok(Json(listings.collect()))
}

async fn show(api: Shared, caller: Caller, name: Path<String>) -> Reply<impl IntoResponse> {
    let name = api.policy_name(&caller, &name)?;
    let (policy, revision) = api.policies.named_with_revision(&name)?;
    Ok((JSON, revision.map(etag), text_of(&policy)))
}

fn etag(revision: i64) -> [(header::HeaderName, String); 1] {
    [(header::ETAG, format!("\"{revision}\""))]
}

async fn show_ceiling(api: Shared) -> Reply<impl IntoResponse> {
    Ok((JSON, ceiling_text(&api)?))
}

fn ceiling_text(api: &Api) -> Reply<Bytes> {
    let ceiling = api.policies.ceiling()?;
    Ok(ceiling.map_or(Bytes::from("null"), |ceiling| text_of(&ceiling)))
}

async fn set(
    api: Shared,
    caller: Caller,
    name: Path<String>,
    Query(precondition): Query<Precondition>,
    body: Bytes,
) -> Reply<Response> {
    let name = api.changeable(&caller, &name).await?;
    api.store_policy(&caller, &name, body, precondition).await
}

async fn remove(api: Shared, caller: Caller, name: Path<String>) -> Reply<StatusCode> {
    let name = api.changeable(&caller, &name).await?;
    if let Some(key) = api.key_bound_to(&name).await? {
        let problem = format!("the key {key} is bound to this policy; delete that first");
        return Err(ApiError::conflict(problem));
    }
    api.sandboxes.remove_policy(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn of_sandbox(api: Shared, caller: Caller, id: Path<String>) -> Reply<impl IntoResponse> {
    let (choice, settings) = match api.sandbox(&caller, &id) {
        Ok(sandbox) => (sandbox.policy(), sandbox.settings()),
        Err(_) => {
            let (_, owner, choice) = api.former(&caller, &id).await?;
            let settings = Settings {
                owner,
                ..Settings::default()
            };
            (choice, settings)
        }
    };

    let policy = api.policies.resolve_for(&settings.owner, &choice).await?;
    let rules = settings.rules(&api.policies, &choice).await?;
    let revision = revision_of(&choice, &policy, &settings.narrowing);
    let name = json!(choice.name().map(|name| caller.shown(name)));
    // A `wire::PolicyInForce`, from the texts that are in memory already: a tree of a large policy
    // would take many times its size for each request.
    let mut parts = vec![
        Bytes::from(format!(
            r#"{{"name":{name},"revision":"{revision}","policy":"#
        )),
        text_of(&policy),
        r#","narrowings":["#.into(),
    ];
    for (position, narrowing) in rules.narrowings().iter().enumerate() {
        parts.extend((position > 0).then(|| Bytes::from(",")));
        parts.push(text_of(narrowing));
    }
    let (inherited, grants) = (
        rules.inherited_count(),
        json!(wire::Grant::all_of(&settings.approvals)),
    );
    let rest = format!(r#"],"inherited":{inherited},"grants":{grants},"ceiling":"#);
    parts.extend([rest.into(), ceiling_text(&api)?, "}".into()]);
    let length: usize = parts.iter().map(Bytes::len).sum();
    let length = [(header::CONTENT_LENGTH, length)];
    let parts = futures_util::stream::iter(parts.into_iter().map(Ok::<_, Infallible>));
    Ok((JSON, length, Body::from_stream(parts)))
}

/// Covers all that applying a policy replaces.
fn revision_of(choice: &PolicyChoice, policy: &Policy, narrowing: &Narrowing) -> String {
    let mut hasher = DefaultHasher::new();
    (
        choice,
        policy.text(),
        &narrowing.policy,
        &narrowing.inherited,
    )
        .hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn text_of(policy: &Policy) -> Bytes {
    Bytes::from_owner(Arc::<[u8]>::from(policy.text().clone()))
}

async fn apply(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    Query(unchanged): Query<Unchanged>,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let asked = AskedPolicy::read(&caller.owner, body).await?;
    let name = match &asked {
        AskedPolicy::Name(name) => Some(api.policy_name(&caller, name)),
        AskedPolicy::Document(_) => None,
    };
    let chosen = api.choose_policy(&caller, asked).await?;
    let mut detail = summary(&chosen.parsed);
    detail.0["name"] = json!(name.transpose()?);

    let _turn = sandbox.policy_turn.lock().await;
    if let Some(expected) = unchanged.based_on {
        let choice = sandbox.policy();
        let current = api.policies.resolve_for(&sandbox.owner, &choice).await?;
        if revision_of(&choice, &current, &sandbox.settings().narrowing) != expected {
            return Err(ApiError::conflict(
                "someone has changed the sandbox's policy since that revision; read it again",
            ));
        }
    }
    let is_bound = caller.policy.is_some();
    // Whoever cuts a sandbox off means all of it.
    if chosen.policy.is_preset("none") && !sandbox.approvals().is_empty() {
        detail.0["revoked"] = json!(wire::Grant::all_of(&sandbox.approvals()));
        sandbox
            .change(edit(|settings| settings.approvals = Arc::default()))
            .await?;
    }
    let before = sandbox.settings().narrowing;
    let mut after = before.clone();
    after.policy = chosen.narrowing;
    let policy = if is_bound {
        sandbox.policy()
    } else {
        after.inherited.clear();
        // Only an admin can widen what a bound key reaches.
        after.binding = api
            .binding_of(&sandbox)
            .filter(|_| caller.has(Scope::Admin));
        chosen.policy
    };
    // An owner that has used up its room must not keep an admin from confining it.
    let _reservation = if caller.has(Scope::Admin) {
        None
    } else {
        let documents = after.policies_with(Some(&policy));
        let reserving =
            api.sandboxes
                .reserve_documents(&sandbox.owner, documents, 1, Some(&*sandbox.0));
        reserving.await?
    };
    if !is_bound {
        // First, so that a bound key never sees it under a policy that no admin gave it.
        if after.binding != before.binding {
            let binding = after.binding.clone();
            let replace = edit(|settings| settings.narrowing.binding = binding);
            sandbox.change(replace).await?;
        }
        // A failure can still leave the policy stored.
        let applied = sandbox.apply(policy).await;
        api.revoke_tokens_of_unbound(&sandbox).await?;
        applied?;
    }
    // Afterwards, so that the old policy is never in force without its narrowing.
    let current = sandbox.settings().narrowing;
    if after.policy != current.policy || after.inherited != current.inherited {
        let replace = edit(move |settings| {
            settings.narrowing.policy = after.policy;
            if !is_bound {
                settings.narrowing.inherited.clear();
            }
        });
        sandbox.narrow(replace).await?;
    }
    Ok((StatusCode::NO_CONTENT, Extension(detail)))
}

impl Api {
    pub(crate) async fn store_policy(
        &self,
        caller: &Caller,
        name: &Qualified,
        source: Bytes,
        precondition: Precondition,
    ) -> Reply<Response> {
        let policy = Policies::accept(&caller.owner, source).await?;
        check_rights(caller, &policy)?;
        let mut detail = summary(&policy);
        let write = PolicyWrite {
            policy,
            author: caller.id.clone(),
            based_on: precondition.based_on.map(i64::from),
        };
        let revision = self.sandboxes.set_policy(name, write).await?;
        detail.0["revision"] = json!(revision);
        if self.policies.is_ceiling(name) {
            detail.0["ceiling"] = json!(true);
        }
        Ok((StatusCode::NO_CONTENT, etag(revision), Extension(detail)).into_response())
    }

    /// What the caller's wish for a policy comes to. A bound key's can only narrow its own.
    pub(crate) async fn choose_policy(&self, caller: &Caller, asked: AskedPolicy) -> Reply<Chosen> {
        if caller.policy.is_none() {
            caller.require(Scope::Policy, "choosing a policy")?;
        }
        let asked = match asked {
            AskedPolicy::Name(name) => PolicyChoice::Named(self.policy_name(caller, &name)?),
            // An admin can act on another owner's sandbox, and names its own secrets there.
            AskedPolicy::Document(text) if caller.has(Scope::Admin) => {
                PolicyChoice::Authored(caller.owner.clone(), text)
            }
            AskedPolicy::Document(text) => PolicyChoice::Document(text),
        };
        let policies = &self.policies;
        let parsed = policies.resolve_for(&caller.owner, &asked).await?;
        let (policy, narrowing) = match caller.policy.clone().map(PolicyChoice::Named) {
            Some(bound) if bound == asked => (bound, None),
            Some(_) if parsed.credentials().next().is_some() => {
                return Err(ApiError::forbidden(
                    "this key is bound to a policy, which it can only narrow; leave out the credentials",
                ));
            }
            Some(bound) => (bound, Some(PolicyChoice::document(&parsed))),
            None => {
                // A stored policy carries its author's rights.
                if asked.name().is_none() {
                    check_rights(caller, &parsed)?;
                }
                (asked, None)
            }
        };
        Ok(Chosen {
            policy,
            narrowing,
            parsed,
        })
    }

    /// The policy of the bound key that made the sandbox. Where none is recorded, another owner's
    /// stored policy shows it too, since the sandbox's owner cannot have chosen that.
    pub(crate) fn binding_of(&self, sandbox: &Sandbox) -> Option<Qualified> {
        let is_foreign =
            |name: &&Qualified| name.owner() != sandbox.owner && !self.is_for_all(name);
        let implied = || sandbox.policy().name().filter(is_foreign).cloned();
        sandbox.settings().narrowing.binding.or_else(implied)
    }

    /// The stored name of a policy that the caller may use.
    pub(crate) fn policy_name(&self, caller: &Caller, name: &str) -> Reply<Qualified> {
        let own = caller.qualified(name).ok();
        let own = own.filter(|own| caller.sandboxes.is_none() && self.policies.exists(own));
        let shared = Some(Qualified::from_raw(name)).filter(|it| self.is_shared_with(caller, it));
        let bound = caller.policy.clone().filter(|it| caller.shown(it) == name);
        Ok(bound.or(own).or(shared).ok_or_else(|| no_policy(name))?)
    }

    fn is_shared_with(&self, caller: &Caller, name: &Qualified) -> bool {
        caller.policy.as_ref() == Some(name) || self.is_for_all(name)
    }

    /// Whether it is a preset or the default.
    fn is_for_all(&self, name: &Qualified) -> bool {
        Policy::preset_names().contains(&&**name)
            || self.policies.default_choice().name() == Some(name)
    }

    /// The stored name of a policy that the caller may replace or delete.
    pub(crate) async fn changeable(&self, caller: &Caller, name: &str) -> Reply<Qualified> {
        if caller.policy.is_some() {
            return Err(ApiError::forbidden(
                "this key is bound to a policy, so it cannot change stored ones",
            ));
        }
        let name = caller.qualified(name)?;
        let policies = &self.policies;
        let is_default = policies.default_choice().name() == Some(&name);
        if is_default || policies.is_ceiling(&name) || self.key_bound_to(&name).await?.is_some() {
            caller.require(
                Scope::Admin,
                "changing the default policy, the ceiling or one that a key is bound to",
            )?;
        }
        Ok(name)
    }

    async fn key_bound_to(&self, policy: &Qualified) -> Reply<Option<String>> {
        let mut keys = self.keys.readable().await?.into_iter();
        let bound = keys.find(|key| key.policy.as_ref() == Some(policy));
        Ok(bound.map(|key| key.id))
    }
}

fn check_rights(caller: &Caller, policy: &Policy) -> Reply<()> {
    if policy.credentials().next().is_some() {
        caller.require(Scope::Secrets, "a policy with credentials")?;
    }
    if policy.has_internal_rules() {
        caller.require(Scope::Admin, "a policy that opens internal addresses")?;
    }
    Ok(())
}

fn summary(policy: &Policy) -> Detail {
    Detail(json!({
        "default": policy.stated_default(),
        "rules": policy.rule_count(),
        "secrets": Vec::from_iter(policy.credentials().filter_map(|credential| credential.secret()).take(100)),
        "internal": policy.has_internal_rules(),
    }))
}

impl AskedPolicy {
    /// A JSON string names a policy; anything else is one.
    pub async fn read(owner: &str, body: Bytes) -> Reply<AskedPolicy> {
        if let Ok(name) = serde_json::from_slice(&body) {
            return Ok(AskedPolicy::Name(name));
        }
        let policy = Policies::accept(owner, body).await?;
        Ok(AskedPolicy::Document(policy.text().clone()))
    }
}
