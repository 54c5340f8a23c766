//! Routes for templates.

use std::convert::Infallible;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, Request};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use postern_common::Context;
use postern_common::names::{TemplateRef, new_id};
use postern_sandboxes::{NewSandbox, Sandbox};
use postern_templates::{
    Claim, DEFAULT_BUILD_TIMEOUT, Listing, Log, Login, MAX_BUILD_TIMEOUT, Prepared, Recipe, Shape,
    Source, no_template,
};
use postern_tenants::{PolicyChoice, Resource};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{BodyKind, charge_values};
use crate::error::parse_body;
use crate::policies::AskedPolicy;
use crate::routes::{JSON_LINES, json_line};
use crate::uploads::{FirstLine, refuse_upload};
use crate::wire::{self, BuildEvent};
use crate::{Api, ApiError, Caller, Reply, Route, RouteTarget, Scope, Shared};

const KEEPALIVE: Duration = Duration::from_secs(20);

#[derive(Deserialize, JsonSchema)]
struct BuildOptions {
    /// In seconds, up to a day. 2 hours unless given.
    timeout: Option<u32>,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/templates", Scope::Read, list)
            .about("List templates, each tag by itself")
            .query::<wire::OfOwner>()
            .reply::<Vec<wire::Template>>(200),
        Route::delete("/templates/{name}", Scope::Create, remove)
            .about("Delete a template or snapshot; with `:TAG`, only that tag")
            .at(RouteTarget::Builder)
            .audited(),
        Route::post("/templates/{name}/builds", Scope::Create, build)
            .about("Build a template from one line of JSON and a tar file")
            .at(RouteTarget::Builder)
            .also_needs(Scope::Exec)
            .audited()
            .query::<BuildOptions>()
            .body_as("application/octet-stream")
            .reply_as(200, JSON_LINES),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    Query(asked): Query<wire::OfOwner>,
) -> Reply<Json<Vec<wire::Template>>> {
    let owners = caller.owners(asked.owner.as_deref())?;
    let mut listings = api.templates.list().await?;
    listings.retain(|listing| listing.is_builtin || owners.include(listing.name.owner()));
    listings.retain(|listing| may_use(&caller, listing));
    let describe = |listing: Listing| wire::Template {
        name: caller.shown(&listing.name),
        source: listing.source,
        cpu_count: listing.machine.cpus,
        memory_mib: listing.machine.memory_mib,
        disk_mib: listing.disk_mib,
        created_at: listing.created_at,
    };
    Ok(Json(listings.into_iter().map(describe).collect()))
}

async fn remove(api: Shared, caller: Caller, name: Path<String>) -> Reply<StatusCode> {
    let name = api.changeable_template(&caller, &name).await?;
    api.templates.remove(&name).await?;
    api.templates.announcements.forget(&name);
    Ok(StatusCode::NO_CONTENT)
}

/// The body is one line of JSON and then a tar file. The reply is a line for each event.
async fn build(
    api: Shared,
    caller: Caller,
    Path(name): Path<String>,
    Query(options): Query<BuildOptions>,
    request: Request,
) -> Reply<impl IntoResponse> {
    let admitting = async {
        let (name, claim) = api.claim_template(&caller, &name).await?;
        api.templates.admit(&name).await?;
        api.builds.admit(name.owner())?;
        let permit = api.quotas.take(&caller, Resource::Bytes, 0)?;
        Ok((name, claim, options.timeout()?, permit))
    };
    let (name, claim, timeout, permit) = match admitting.await {
        Ok(admitted) => admitted,
        Err(refusal) => return Err(refuse_upload(request.into_body(), refusal)),
    };
    let bytes = Default::default();
    let mut line = FirstLine { bytes, permit };
    let spooled = api.spool(&caller, request, Some(&mut line)).await?;
    let upload = File::open(spooled.path()).context("cannot read the upload")?;
    // The permit is held while the build runs, since that keeps the policy and the Dockerfile.
    let FirstLine { bytes, mut permit } = line;
    charge_values(&bytes, BodyKind::JsonWithPolicy, &mut permit)?;
    let asked = parse_body(&bytes)?;
    drop(bytes);
    let recipe = recipe(&api, &caller, name, claim, timeout, asked).await?;
    let begun = api.templates.begin(&recipe, caller.requester()).await?;

    let (log, mut texts) = Log::channel();
    let api = api.0;
    let building = tokio::spawn(async move {
        let built = api.templates.build(begun, &recipe, upload, &log).await;
        drop((spooled, permit));
        built
    });
    let texts = stream::poll_fn(move |context| texts.poll_recv(context));
    let events = stream::unfold(texts, async |mut texts| {
        let text = tokio::time::timeout(KEEPALIVE, texts.next()).await;
        Some((BuildEvent::Log(text.unwrap_or(Some(String::new()))?), texts))
    });
    let outcome = stream::once(async {
        match building.await.context("the build failed").flatten() {
            Ok(()) => BuildEvent::Done {},
            Err(error) => BuildEvent::Error(error.to_string()),
        }
    });
    let line = |event: BuildEvent| Ok::<_, Infallible>(json_line(&event));
    let body = Body::from_stream(events.chain(outcome).map(line));
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], body))
}

/// A bound key sees no snapshot of a sandbox that it could not see.
pub(crate) fn may_use(caller: &Caller, listing: &Listing) -> bool {
    listing.snapshot_of.is_none() || may_change(caller, listing)
}

/// A bound key could otherwise plant its processes in what others start under a wider policy.
fn may_change(caller: &Caller, listing: &Listing) -> bool {
    caller.policy.is_none() || caller.policy == listing.made_under || listing.is_builtin
}

impl BuildOptions {
    fn timeout(&self) -> Reply<Duration> {
        let asked = self.timeout.map(|it| Duration::from_secs(it.into()));
        let timeout = asked.unwrap_or(DEFAULT_BUILD_TIMEOUT);
        if timeout.is_zero() || timeout > MAX_BUILD_TIMEOUT {
            return Err(ApiError::invalid(
                "a build's timeout is from 1 second to 24 hours",
            ));
        }
        Ok(timeout)
    }
}

impl Api {
    /// Starts a sandbox, and first boots its template again if the cached boot proves stale.
    pub(crate) async fn create_from(
        &self,
        caller: &Caller,
        new: NewSandbox,
        prepared: Prepared,
    ) -> Reply<Arc<Sandbox>> {
        let (requester, began) = (caller.requester(), Instant::now());
        let start = |version| {
            let mut new = new.clone();
            // A boot takes nothing from the sandbox's time.
            if let Some(deadline) = &mut new.settings.deadline {
                deadline.at += began.elapsed();
            }
            Box::pin(self.sandboxes.create(new, version))
        };
        let starting = self.templates.start_from(&requester, prepared, start);
        Ok(starting.await?)
    }

    /// The stored name of a template that the caller may start from.
    pub(crate) async fn usable_template(&self, caller: &Caller, name: &str) -> Reply<TemplateRef> {
        let name = self.templates.unaliased(caller.template(name)?).await?;
        if caller.policy.is_some() {
            let tags = self.templates.tags(&name).await?;
            if !tags.iter().all(|listing| may_use(caller, listing)) {
                return Err(no_template(&name).into());
            }
        }
        Ok(name)
    }

    /// The stored name of a template that the caller may make, replace, tag or delete.
    pub(crate) async fn changeable_template(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Reply<TemplateRef> {
        Ok(self.claim_template(caller, name).await?.0)
    }

    /// Likewise, with the builds that it was judged by, which alone the caller may then replace.
    pub(crate) async fn claim_template(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Reply<(TemplateRef, Claim)> {
        let name = caller.template(name)?;
        let tags = self.templates.tags(&name).await?;
        if !tags.iter().all(|listing| may_change(caller, listing)) {
            return Err(ApiError::forbidden(
                "this key is bound to a policy, and that template was made under another; choose another name",
            ));
        }
        Ok((name, Claim::of(&tags)))
    }

    /// What a build's steps run under. `None` is the gateway's default.
    pub(crate) async fn build_policy(
        &self,
        caller: &Caller,
        asked: Option<AskedPolicy>,
    ) -> Reply<Option<PolicyChoice>> {
        let Some(asked) = asked else {
            return Ok(caller.policy.clone().map(PolicyChoice::Named));
        };
        let chosen = self.choose_policy(caller, asked).await?;
        match chosen.narrowing {
            None => Ok(Some(chosen.policy)),
            Some(_) => Err(ApiError::forbidden(
                "this key is bound to a policy, which its builds run under; leave out --policy",
            )),
        }
    }
}

async fn recipe(
    api: &Api,
    caller: &Caller,
    name: TemplateRef,
    claim: Claim,
    timeout: Duration,
    asked: wire::BuildTemplate,
) -> Reply<Recipe> {
    let source = match (asked.image, asked.dockerfile, asked.target) {
        (Some(image), None, None) => Source::Image(image),
        (None, None, None) => Source::Archive,
        (None, Some(text), target) => Source::Dockerfile { text, target },
        _ => {
            return Err(ApiError::invalid(
                "give an image, or a dockerfile and perhaps its target, not both",
            ));
        }
    };
    let policy = match asked.policy {
        Some(raw) => Some(AskedPolicy::read(&caller.owner, raw.get().to_owned().into()).await?),
        None => None,
    };
    let login = |(host, wire::Login { user, password })| {
        let password = String::into(password);
        (host, Login { user, password })
    };
    let secret = |(id, value): (String, String)| match STANDARD.decode(value) {
        Ok(value) => Ok((id, value.into())),
        Err(_) => Err(ApiError::invalid("give each of `secrets` in base64")),
    };
    Ok(Recipe {
        name,
        tags: Vec::new(),
        claim,
        timeout,
        fingerprint: new_id(),
        source,
        shape: Shape {
            cpus: asked.cpu_count,
            memory_mib: asked.memory_mib,
            disk_mib: asked.disk_mib,
            ..Shape::default()
        },
        policy: api.build_policy(caller, policy).await?,
        start: asked.start,
        ready: asked.ready,
        arguments: asked.build_args,
        secrets: Reply::from_iter(asked.secrets.into_iter().map(secret))?,
        logins: asked.logins.into_iter().map(login).collect(),
        use_cache: !asked.no_cache,
    })
}
