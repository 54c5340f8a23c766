//! Routes for stored policies and for the policy of a sandbox, and who may choose which.
//!
//! A document may be YAML or JSON.

use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use postern_netpolicy::{Policy, Rules};
use postern_sandboxes::{Error, PolicyChoice, Settings, owner_and_name};
use serde_json::{Value, json};

use crate::audit::Detail;
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, Venue, wire};

/// A policy, as far as the caller may choose it.
pub(crate) struct Chosen {
    pub policy: PolicyChoice,
    pub narrowing: Option<PolicyChoice>,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/policies",
            Scope::Read,
            "List stored policies and presets",
            list,
        )
        .query::<wire::OfOwner>()
        .reply::<Vec<wire::PolicyListing>>(200),
        Route::get(
            "/policies/{name}",
            Scope::Read,
            "Show a stored policy or a preset",
            show,
        )
        .reply::<Value>(200),
        Route::put(
            "/policies/{name}",
            Scope::Policy,
            "Store a policy; returns once the sandboxes under it enforce it",
            set,
        )
        .at(Venue::Everywhere)
        .body::<Value>(),
        Route::delete(
            "/policies/{name}",
            Scope::Policy,
            "Delete a stored policy that nothing uses",
            remove,
        )
        .at(Venue::Everywhere),
        Route::get(
            "/sandboxes/{id}/policy",
            Scope::Read,
            "Show what a sandbox is under",
            of_sandbox,
        )
        .reply::<wire::PolicyInForce>(200),
        Route::put(
            "/sandboxes/{id}/policy",
            Scope::Policy,
            "Apply a policy, or one named by a JSON string; returns once it is enforced",
            apply,
        )
        .body::<Value>(),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    Query(asked): Query<wire::OfOwner>,
) -> Reply<Json<Vec<wire::PolicyListing>>> {
    let owners = caller.owners(asked.owner.as_deref())?;
    let mut listings = api.sandboxes.host.policies.list();
    listings.retain(|listing| {
        owners.include(owner_and_name(&listing.name).0)
            || api.is_shared_with(&caller, &listing.name)
    });
    let listings = listings.into_iter().map(|listing| wire::PolicyListing {
        owner: listing
            .updated_at
            .map(|_| owner_and_name(&listing.name).0.into()),
        name: caller.shown(&listing.name),
        preset: listing.updated_at.is_none(),
        updated_at: listing.updated_at,
    });
    Ok(Json(listings.collect()))
}

async fn show(api: Shared, caller: Caller, name: Path<String>) -> Reply<Json<Value>> {
    let name = api.policy_name(&caller, &name)?;
    Ok(Json(api.sandboxes.host.policies.named(&name)?.document()))
}

async fn set(
    api: Shared,
    caller: Caller,
    name: Path<String>,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let name = api.changeable(&caller, &name).await?;
    let policy = parse(body).await?;
    check_rights(&caller, &policy)?;
    let detail = summary(&policy);
    api.sandboxes.set_policy(&name, policy).await?;
    Ok((StatusCode::NO_CONTENT, Extension(detail)))
}

async fn remove(api: Shared, caller: Caller, name: Path<String>) -> Reply<StatusCode> {
    let name = api.changeable(&caller, &name).await?;
    if let Some(key) = api.key_bound_to(&name).await? {
        return Err(Error::Conflict(format!(
            "the key {key} is bound to this policy; delete that first"
        ))
        .into());
    }
    api.sandboxes.remove_policy(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn of_sandbox(
    api: Shared,
    caller: Caller,
    id: Path<String>,
) -> Reply<Json<wire::PolicyInForce>> {
    let (choice, settings) = match api.sandbox(&caller, &id) {
        Ok(sandbox) => (sandbox.policy(), sandbox.settings()),
        Err(_) => (api.former(&caller, &id).await?.2, Settings::default()),
    };
    let host = &api.sandboxes.host;
    let rules: Rules = host.rules_of(&choice, &settings).await?;
    Ok(Json(wire::PolicyInForce {
        name: choice.name().map(|name| caller.shown(name)),
        policy: rules.policy().document(),
        narrowings: rules
            .narrowings()
            .iter()
            .map(|policy| policy.document())
            .collect(),
        ceiling: host.policies.ceiling()?.map(|ceiling| ceiling.document()),
    }))
}

async fn apply(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Reply<impl IntoResponse> {
    let sandbox = api.sandbox(&caller, &id)?;
    let Chosen { policy, narrowing } = api.choose_policy(&caller, choice_from(body).await?).await?;
    let applied = narrowing.as_ref().unwrap_or(&policy);
    let mut detail = summary(&*api.sandboxes.host.policies.resolve(applied).await?);
    detail.0["name"] = json!(applied.name());
    if caller.policy.is_none() {
        // A failure can still leave the policy stored.
        let applied = sandbox.apply(policy).await;
        api.recall_tokens_of_unbound(&sandbox).await?;
        applied?;
    }
    // Afterwards, so that the old policy is never in force without its narrowing.
    if narrowing != sandbox.settings().narrowing.policy {
        let replace = |settings: &mut Settings| {
            settings.narrowing.policy = narrowing;
            Ok(())
        };
        sandbox.narrow(Box::new(replace)).await?;
    }
    Ok((StatusCode::NO_CONTENT, Extension(detail)))
}

impl Api {
    /// What the caller's wish for a policy comes to. A bound key's can only narrow its own.
    pub(crate) async fn choose_policy(
        &self,
        caller: &Caller,
        asked: PolicyChoice,
    ) -> Reply<Chosen> {
        if caller.policy.is_none() {
            caller.require(Scope::Policy, "choosing a policy")?;
        }
        let asked = match asked {
            PolicyChoice::Named(name) => PolicyChoice::Named(self.policy_name(caller, &name)?),
            document => document,
        };
        let policy = self.sandboxes.host.policies.resolve(&asked).await?;
        match caller.policy.clone().map(PolicyChoice::Named) {
            Some(bound) if bound == asked => Ok(Chosen {
                policy: bound,
                narrowing: None,
            }),
            Some(_) if policy.credentials().next().is_some() => Err(ApiError::forbidden(
                "this key is bound to a policy, which it can only narrow; leave out the credentials",
            )),
            Some(bound) => Ok(Chosen {
                policy: bound,
                narrowing: Some(PolicyChoice::document(&policy)),
            }),
            None => {
                // A stored policy carries its author's rights.
                if asked.name().is_none() {
                    check_rights(caller, &policy)?;
                }
                Ok(Chosen {
                    policy: asked,
                    narrowing: None,
                })
            }
        }
    }

    /// The stored name of a policy that the caller may use.
    pub(crate) fn policy_name(&self, caller: &Caller, name: &str) -> Reply<String> {
        let policies = &self.sandboxes.host.policies;
        let own = caller
            .qualified(name)
            .ok()
            .filter(|own| caller.sandboxes.is_none() && policies.named(own).is_ok());
        let shared = || self.is_shared_with(caller, name).then(|| name.to_owned());
        let bound = caller
            .policy
            .clone()
            .filter(|bound| caller.shown(bound) == name);
        Ok(bound
            .or(own)
            .or_else(shared)
            .ok_or_else(|| postern_sandboxes::no_policy(name))?)
    }

    fn is_shared_with(&self, caller: &Caller, name: &str) -> bool {
        Policy::preset_names().contains(&name)
            || caller.policy.as_deref() == Some(name)
            || self.sandboxes.host.policies.default_choice().name() == Some(name)
    }

    /// The stored name of a policy that the caller may replace or delete.
    async fn changeable(&self, caller: &Caller, name: &str) -> Reply<String> {
        if caller.policy.is_some() {
            return Err(ApiError::forbidden(
                "this key is bound to a policy, so it cannot change stored ones",
            ));
        }
        let name = caller.qualified(name)?;
        let policies = &self.sandboxes.host.policies;
        let is_default = policies.default_choice().name() == Some(&name);
        if is_default || policies.is_ceiling(&name) || self.key_bound_to(&name).await?.is_some() {
            caller.require(
                Scope::Admin,
                "changing the default policy, the ceiling or one that a key is bound to",
            )?;
        }
        Ok(name)
    }

    async fn key_bound_to(&self, policy: &str) -> Reply<Option<String>> {
        let mut keys = self.keys().await?.into_iter();
        Ok(keys
            .find(|key| key.policy.as_deref() == Some(policy))
            .map(|key| key.id))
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
        "default": policy.document()["default"],
        "rules": policy.rule_count(),
        "secrets": Vec::from_iter(policy.credentials().map(|credential| &credential.secret).take(100)),
        "internal": policy.has_internal_rules(),
    }))
}

/// A JSON string names a policy; anything else is one.
pub(crate) async fn choice_from(body: Bytes) -> Reply<PolicyChoice> {
    match serde_json::from_slice(&body) {
        Ok(name) => Ok(PolicyChoice::Named(name)),
        Err(_) => Ok(PolicyChoice::document(&parse(body).await?)),
    }
}

async fn parse(body: Bytes) -> Reply<Policy> {
    let parsed = tokio::task::spawn_blocking(move || Policy::parse("policy", &body)).await;
    let parsed = parsed.map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(parsed.map_err(Error::from)?)
}
