//! Routes for templates.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use postern_sandboxes::{Context, PolicyChoice, new_id, owner_and_name};
use postern_templates::{Listing, Log, Login, Recipe, Shape, Source, no_template};

use crate::error::parse_body;
use crate::wire::{self, BuildEvent};
use crate::{Api, ApiError, Caller, Reply, Route, Scope, Shared, Venue, policies};

const KEEPALIVE: Duration = Duration::from_secs(20);

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/templates",
            Scope::Read,
            "List templates, each tag by itself",
            list,
        )
        .query::<wire::OfOwner>()
        .reply::<Vec<wire::Template>>(200),
        Route::delete(
            "/templates/{name}",
            Scope::Create,
            "Delete a template or snapshot; with `:TAG`, only that tag",
            remove,
        )
        .at(Venue::Builder)
        .audited(),
        Route::post(
            "/templates/{name}/builds",
            Scope::Create,
            "Build a template from one line of JSON and a tar file",
            build,
        )
        .at(Venue::Builder)
        .also_needs(Scope::Exec)
        .audited()
        .body_as("application/octet-stream")
        .reply_as(200, "application/x-ndjson"),
        Route::delete(
            "/build-cache",
            Scope::Admin,
            "Delete the cached steps of earlier builds",
            clear_cache,
        )
        .at(Venue::Builder),
    ]
}

async fn list(
    api: Shared,
    caller: Caller,
    Query(asked): Query<wire::OfOwner>,
) -> Reply<Json<Vec<wire::Template>>> {
    let (owners, mut listings) = (
        caller.owners(asked.owner.as_deref())?,
        api.templates.list().await?,
    );
    listings
        .retain(|listing| listing.is_builtin || owners.include(owner_and_name(&listing.name).0));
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
    api.transient.builds.forget(&name);
    Ok(StatusCode::NO_CONTENT)
}

async fn clear_cache(api: Shared) -> Reply<StatusCode> {
    api.templates.clear_cache().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The body is one line of JSON and then a tar file. The reply is a line for each event.
async fn build(
    api: Shared,
    caller: Caller,
    Path(name): Path<String>,
    body: Body,
) -> Reply<impl IntoResponse> {
    // Read first, so that the client is listening when a refusal comes.
    let mut upload = api.spool(body, |bytes| bytes).await?.1;
    let name = api.changeable_template(&caller, &name).await?;
    api.templates.admit(&name).await?;
    let mut line = Vec::new();
    let read =
        BufReader::new((&upload).take(crate::LARGEST_BODY as u64)).read_until(b'\n', &mut line);
    read.and_then(|length| upload.seek(SeekFrom::Start(length as u64)))
        .context("cannot read the upload")?;
    let recipe = recipe(&api, &caller, name, parse_body(&line)?).await?;

    let (log, mut texts) = Log::channel();
    let api = api.0;
    let building = tokio::spawn(async move { api.templates.build(&recipe, upload, &log).await });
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
    let line =
        |event| Ok::<_, Infallible>(serde_json::to_string(&event).unwrap_or_default() + "\n");
    let body = Body::from_stream(events.chain(outcome).map(line));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body))
}

/// A bound key sees no snapshot of a sandbox that it could not see.
pub(crate) fn may_use(caller: &Caller, listing: &Listing) -> bool {
    listing.snapshot_of.is_none() || may_change(caller, listing)
}

/// A bound key could otherwise plant its processes in what others start under a wider policy.
fn may_change(caller: &Caller, listing: &Listing) -> bool {
    caller.policy.is_none() || caller.policy == listing.made_under || listing.is_builtin
}

impl Api {
    /// The stored name of a template that the caller may start from.
    pub(crate) async fn usable_template(&self, caller: &Caller, name: &str) -> Reply<String> {
        let name = caller.qualified(name)?;
        match caller.policy.is_none()
            || self
                .templates
                .tags(&name)
                .await?
                .iter()
                .all(|listing| may_use(caller, listing))
        {
            true => Ok(name),
            false => Err(no_template(&name).into()),
        }
    }

    /// The stored name of a template that the caller may make, replace, tag or delete.
    pub(crate) async fn changeable_template(&self, caller: &Caller, name: &str) -> Reply<String> {
        let name = caller.qualified(name)?;
        match self
            .templates
            .tags(&name)
            .await?
            .iter()
            .all(|listing| may_change(caller, listing))
        {
            true => Ok(name),
            false => Err(ApiError::forbidden(
                "this key is bound to a policy, and that template was made under another; choose another name",
            )),
        }
    }

    /// What a build's steps run under. `None` is the gateway's default.
    pub(crate) async fn build_policy(
        &self,
        caller: &Caller,
        asked: Option<PolicyChoice>,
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
    name: String,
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
        Some(raw) => Some(policies::choice_from(raw.get().to_owned().into()).await?),
        None => None,
    };
    let login = |(host, wire::Login { user, password })| {
        (
            host,
            Login {
                user,
                password: String::into(password),
            },
        )
    };
    Ok(Recipe {
        name,
        fingerprint: new_id(),
        source,
        shape: Shape {
            cpus: asked.cpu_count,
            memory_mib: asked.memory_mib,
            disk_mib: asked.disk_mib,
        },
        policy: api.build_policy(caller, policy).await?,
        start: asked.start,
        ready: asked.ready,
        arguments: asked.build_args,
        logins: asked.logins.into_iter().map(login).collect(),
        use_cache: !asked.no_cache,
    })
}
