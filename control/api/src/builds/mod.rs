//! Template builds as E2B's SDKs ask for them: announced, started, then polled.

mod cache;
mod running;
mod shapes;

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use postern_common::names::DEFAULT_TAG;
use postern_templates::{
    Announcement, BASE, DEFAULT_BUILD_TIMEOUT, Login, Recipe, Shape, Source, Status, Step,
    StepList, builtin_named, registry_of,
};

use crate::error::{parse_body, parse_secret_body};
use crate::{Api, ApiError, Caller, Created, Reply, Route, RouteTarget, Scope, Shared};
use shapes::{Announce, Announced, Polling, Report, Start};

/// What the SDKs' `from_base_image()` asks for.
const SDK_BASE_IMAGE: &str = "e2bdev/base";
/// A disk that is this much larger than the space asked for leaves room for the image.
const ROOM_FOR_IMAGE_MIB: u32 = 10 << 10;

pub(crate) fn routes() -> Vec<Route> {
    let mut routes = vec![
        Route::post("/v3/templates", Scope::Create, announce)
            .about("Announce a build")
            .at(RouteTarget::Builder)
            .also_needs(Scope::Exec)
            .body::<Announce>()
            .reply::<Announced>(202),
        Route::post("/v2/templates/{name}/builds/{build}", Scope::Create, start)
            .about("Start an announced build")
            .at(RouteTarget::Builder)
            .also_needs(Scope::Exec)
            .audited()
            .body::<Start>()
            .reply::<()>(202),
        Route::get(
            "/templates/{name}/builds/{build}/status",
            Scope::Read,
            status,
        )
        .about("Show a build's state and output")
        .at(RouteTarget::Builder)
        .query::<Polling>()
        .reply::<Report>(200),
    ];
    routes.extend(running::routes());
    routes.extend(cache::routes());
    routes
}

async fn announce(api: Shared, caller: Caller, body: Bytes) -> Created<Announced> {
    let asked: Announce = parse_body(&body)?;
    if asked.max_cpu_count.is_some() || asked.max_memory_mib.is_some() {
        return Err(ApiError::unsupported(
            "maxCpuCount or maxMemoryMB",
            "any template starts in any size, within the caps of `postern limit`",
        ));
    }
    let name = asked.name.or(asked.alias);
    let name = name.ok_or_else(|| ApiError::invalid("a template needs a name"))?;
    let (name, claim) = api.claim_template(&caller, &name).await?;
    let mut tags = Vec::from_iter(name.stated_tag().map(str::to_owned));
    tags.extend(asked.tags.into_iter().flatten());
    tags.dedup();
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    postern_templates::check_tags(&name, &tags)?;
    api.templates.admit(&name.with_tag(&tags[0])).await?;
    let disk_mib = asked
        .min_free_disk_mib
        .filter(|free| *free > 0)
        .map(|free| free.saturating_add(ROOM_FOR_IMAGE_MIB));
    let shape = Shape {
        cpus: asked.cpu_count,
        memory_mib: asked.memory_mib,
        disk_mib,
        ..Shape::default()
    };
    shape.check()?;
    let announcements = &api.templates.announcements;
    let build = announcements.add(caller.0.clone(), &name, tags, shape, claim)?;
    let shown = caller.shown(&build.template);
    let announced = Announced {
        template_id: shown.clone(),
        build_id: build.id.clone(),
        public: false,
        names: vec![shown.clone()],
        aliases: vec![shown],
        tags: build.tags.clone(),
    };
    Ok((StatusCode::ACCEPTED, Json(announced)))
}

async fn start(
    api: Shared,
    caller: Caller,
    Path((name, id)): Path<(String, String)>,
    body: Bytes,
) -> Reply<StatusCode> {
    let build = api.build(&caller, &name, &id)?;
    if build.announcer.id != caller.id {
        return Err(ApiError::forbidden(
            "another key announced this build; announce one with this key",
        ));
    }
    api.changeable_template(&caller, &name).await?;
    let mut asked: Start = parse_secret_body(&body, "a fromImage or fromTemplate, with steps")?;
    let builtin = match asked.from_image.as_deref() {
        Some(SDK_BASE_IMAGE) => Some(BASE),
        image => image.and_then(builtin_named),
    };
    if let Some(builtin) = builtin {
        (asked.from_image, asked.from_template) = (None, Some(builtin.into()));
    }
    let template = match &asked.from_template {
        Some(name) => Some(api.usable_template(&caller, name).await?),
        None => None,
    };
    let mut uploads = Vec::new();
    let steps = asked.steps.into_iter().map(|step| {
        let find = |hash: String| api.templates.uploads.find(&caller, &build.template, &hash);
        let spooled = step.files_hash.and_then(find);
        let upload = spooled.as_ref().map(|it| it.path());
        uploads.extend(spooled);
        Step {
            kind: step.kind,
            arguments: step.args,
            upload,
            is_forced: step.force.unwrap_or(false),
        }
    });
    let list = StepList {
        template,
        image: asked.from_image,
        steps: steps.collect(),
    };
    list.check()?;
    let mut logins = Vec::new();
    if let Some(registry) = asked.from_image_registry {
        let given = (registry.username, registry.password, &list.image);
        let ("registry", (Some(user), Some(password), Some(image))) = (&*registry.kind, given)
        else {
            return Err(ApiError::unsupported(
                "this fromImageRegistry",
                "give a user name and password; AWS and GCP issue one for their registries",
            ));
        };
        let password = password.into();
        logins.push((registry_of(image)?, Login { user, password }));
    }
    let recipe = Recipe {
        name: build.template.with_tag(&build.tags[0]),
        tags: build.tags.clone(),
        claim: build.claim.clone(),
        timeout: DEFAULT_BUILD_TIMEOUT,
        fingerprint: build.fingerprint.clone(),
        source: Source::Steps(list),
        shape: build.shape,
        policy: api.build_policy(&caller, None).await?,
        start: asked.start_cmd,
        ready: asked.ready_cmd,
        arguments: Default::default(),
        secrets: Default::default(),
        logins: logins.into_iter().collect(),
        use_cache: asked.force != Some(true),
    };
    let templates = &api.templates;
    let starting = templates.start_announced(build, recipe, caller.requester(), uploads);
    starting.await?;
    Ok(StatusCode::ACCEPTED)
}

async fn status(
    api: Shared,
    caller: Caller,
    Path((name, id)): Path<(String, String)>,
    Query(asked): Query<Polling>,
) -> Reply<Json<Report>> {
    let report = match api.build(&caller, &name, &id) {
        Ok(build) => Report::of(name, id, &build.progress(), &asked),
        Err(unknown) => {
            let stored = api.templates.tags(&caller.template(&name)?).await?;
            stored.iter().find(|it| it.build_id == id).ok_or(unknown)?;
            Report {
                template_id: name,
                build_id: id,
                status: Status::Ready,
                logs: Vec::new(),
                log_entries: Vec::new(),
                reason: None,
            }
        }
    };
    Ok(Json(report))
}

impl Api {
    fn build(&self, caller: &Caller, name: &str, id: &str) -> Reply<Arc<Announcement>> {
        let announced = self.templates.announcements.of(&caller.template(name)?);
        let found = announced
            .into_iter()
            .find(|build| build.id == id)
            // Its output came about under a policy that a key bound to another must not read through.
            .filter(|build| caller.policy.is_none() || caller.policy == build.announcer.policy);
        let problem = "the build was not found; one that has not succeeded is forgotten after an hour, or a restart";
        found.ok_or_else(|| ApiError::not_found(problem))
    }
}
