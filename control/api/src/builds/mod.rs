//! Template builds as E2B's SDKs ask for them: announced, started, then polled.

mod cache;
mod progress;
mod running;
mod shapes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_sandboxes::{Context, Error, new_id};
use postern_templates::{
    BASE, Begun, Claim, DEFAULT_BUILD_TIMEOUT, DEFAULT_TAG, Log, Login, Recipe, Shape, Source,
    Step, StepList, build_id, builtin_named, registry_of, split_tag, with_tag,
};

use crate::error::{parse_body, parse_secret_body};
use crate::{Api, ApiError, Caller, Created, Reply, Route, RouteTarget, Scope, Shared};
use progress::Progress;
pub(crate) use shapes::Status;
use shapes::{Announce, Announced, Polling, Report, Start};

/// After it was announced, or has ended.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_PER_OWNER: usize = 200;
/// Of the builds that have ended. Each log takes up to 1 MiB.
const MAX_LOGS_PER_OWNER: usize = 32;
/// What the SDKs' `from_base_image()` asks for.
const SDK_BASE_IMAGE: &str = "e2bdev/base";
/// A disk that is this much larger than the space asked for leaves room for the image.
const ROOM_FOR_IMAGE_MIB: u32 = 10 << 10;

/// By id. Only their results outlast the gateway.
#[derive(Default)]
pub(crate) struct Builds(Mutex<HashMap<String, Arc<Build>>>);

pub(crate) struct Build {
    pub id: String,
    /// Qualified, without a tag.
    pub template: String,
    pub tags: Vec<String>,
    pub shape: Shape,
    pub created_at: DateTime<Utc>,
    /// Only the key that announced it can start it.
    announcer: Caller,
    claim: Claim,
    fingerprint: String,
    progress: Mutex<Progress>,
}

pub(crate) fn routes() -> Vec<Route> {
    let mut routes = vec![
        Route::post("/v3/templates", Scope::Create, "Announce a build", announce)
            .at(RouteTarget::Builder)
            .also_needs(Scope::Exec)
            .body::<Announce>()
            .reply::<Announced>(202),
        Route::post(
            "/v2/templates/{name}/builds/{build}",
            Scope::Create,
            "Start an announced build",
            start,
        )
        .at(RouteTarget::Builder)
        .also_needs(Scope::Exec)
        .audited()
        .body::<Start>()
        .reply::<()>(202),
        Route::get(
            "/templates/{name}/builds/{build}/status",
            Scope::Read,
            "Show a build's state and output",
            status,
        )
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
    let name = caller.qualified(
        &asked
            .name
            .or(asked.alias)
            .ok_or_else(|| ApiError::invalid("a template needs a name"))?,
    )?;
    let (_, claim) = api.claim_template(&caller, &name).await?;
    let mut tags = Vec::from_iter(name.split_once(':').map(|(_, tag)| tag.to_owned()));
    tags.extend(asked.tags.into_iter().flatten());
    tags.dedup();
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    postern_templates::check_tags(&name, &tags)?;
    api.templates.admit(&with_tag(&name, &tags[0])).await?;
    let disk_mib = asked
        .min_free_disk_mib
        .filter(|free| *free > 0)
        .map(|free| free.saturating_add(ROOM_FOR_IMAGE_MIB));
    let shape = Shape {
        cpus: asked.cpu_count,
        memory_mib: asked.memory_mib,
        disk_mib,
    };
    shape.check()?;
    let fingerprint = new_id();
    let build = Arc::new(Build {
        id: build_id(&fingerprint),
        template: split_tag(&name).0.into(),
        tags,
        shape,
        created_at: Utc::now(),
        announcer: caller.clone(),
        claim,
        fingerprint,
        progress: Mutex::new(Progress::new()),
    });
    api.transient.builds.add(build.clone())?;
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
    let builtin = asked.from_image.as_deref().and_then(|image| {
        if image == SDK_BASE_IMAGE {
            Some(BASE)
        } else {
            builtin_named(image)
        }
    });
    if let Some(builtin) = builtin {
        (asked.from_image, asked.from_template) = (None, Some(builtin.into()));
    }
    let template = match &asked.from_template {
        Some(name) => Some(api.usable_template(&caller, name).await?),
        None => None,
    };
    let mut uploads = Vec::new();
    let steps = asked.steps.into_iter().map(|step| {
        let find = |hash: String| api.transient.uploads.find(&caller, &build.template, &hash);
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
    let login = match (asked.from_image_registry, &list.image) {
        (
            Some(shapes::Registry {
                kind,
                username: Some(user),
                password: Some(password),
            }),
            Some(image),
        ) if kind == "registry" => Some((
            registry_of(image)?,
            Login {
                user,
                password: password.into(),
            },
        )),
        (Some(_), _) => {
            return Err(ApiError::unsupported(
                "this fromImageRegistry",
                "give a user name and password; AWS and GCP issue one for their registries",
            ));
        }
        (None, _) => None,
    };
    let recipe = Recipe {
        name: with_tag(&build.template, &build.tags[0]),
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
        logins: login.into_iter().collect(),
        use_cache: asked.force != Some(true),
    };
    if !build.progress.lock().begin() {
        return Err(
            Error::Conflict("this build has started already; announce another".into()).into(),
        );
    }
    let begun = api.templates.begin(&recipe, caller.requester()).await;
    let begun = begun.inspect_err(|error| build.progress.lock().end(Err(error.clone())))?;
    let api = api.0;
    tokio::spawn(async move {
        let outcome = api.run_build(&build, begun, &recipe).await;
        drop(uploads);
        build.progress.lock().end(outcome);
        api.transient.builds.trim_logs(&build.announcer.owner);
    });
    Ok(StatusCode::ACCEPTED)
}

async fn status(
    api: Shared,
    caller: Caller,
    Path((name, id)): Path<(String, String)>,
    Query(asked): Query<Polling>,
) -> Reply<Json<Report>> {
    let report = match api.build(&caller, &name, &id) {
        Ok(build) => build.progress.lock().report(name, id, &asked),
        Err(unknown) => {
            let stored = api.templates.tags(&caller.qualified(&name)?).await?;
            stored
                .iter()
                .find(|listing| listing.build_id == id)
                .ok_or(unknown)?;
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
    fn build(&self, caller: &Caller, name: &str, id: &str) -> Reply<Arc<Build>> {
        let found = self
            .transient
            .builds
            .of(&caller.qualified(name)?)
            .into_iter()
            .find(|build| build.id == id)
            // Its output came about under a policy that a key bound to another must not read through.
            .filter(|build| caller.policy.is_none() || caller.policy == build.announcer.policy);
        Ok(found.ok_or_else(|| Error::NotFound("the build was not found; one that has not succeeded is forgotten after an hour, or a restart".into()))?)
    }

    async fn run_build(
        &self,
        build: &Build,
        begun: Begun,
        recipe: &Recipe,
    ) -> postern_sandboxes::Result<()> {
        let (log, mut texts) = Log::channel();
        let building = async move {
            let nothing = std::fs::File::open("/dev/null").context("cannot start the build")?;
            self.templates.build(begun, recipe, nothing, &log).await
        };
        let collecting = async {
            while let Some(text) = texts.recv().await {
                build.progress.lock().write(&text);
            }
        };
        tokio::join!(building, collecting).0
    }
}

impl Builds {
    pub fn of(&self, template: &str) -> Vec<Arc<Build>> {
        self.0
            .lock()
            .values()
            .filter(|build| build.template == split_tag(template).0)
            .cloned()
            .collect()
    }

    /// Those that have ended. A running one still makes its template.
    pub fn forget(&self, template: &str) {
        self.0.lock().retain(|_, build| {
            build.template != template
                || matches!(build.state().0, Status::Waiting | Status::Building)
        });
    }

    fn trim_logs(&self, owner: &str) {
        let builds = self.0.lock();
        let mut ended = Vec::from_iter(builds.values().filter(|build| {
            build.announcer.owner == owner
                && matches!(build.state().0, Status::Ready | Status::Error)
        }));
        ended.sort_by_key(|build| std::cmp::Reverse(build.state().1));
        for build in ended.into_iter().skip(MAX_LOGS_PER_OWNER) {
            build.progress.lock().forget_output();
        }
    }

    fn add(&self, build: Arc<Build>) -> Reply<()> {
        let mut builds = self.0.lock();
        builds.retain(|_, build| matches!(build.state(), (status, since) if status == Status::Building || Utc::now() < since + KEPT_FOR));
        if builds
            .values()
            .filter(|other| other.announcer.owner == build.announcer.owner)
            .count()
            >= MAX_PER_OWNER
        {
            return Err(ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("an owner can ask for {MAX_PER_OWNER} builds an hour"),
            ));
        }
        builds.insert(build.id.clone(), build);
        Ok(())
    }
}

impl Build {
    /// With when that began.
    pub fn state(&self) -> (Status, DateTime<Utc>) {
        let progress = self.progress.lock();
        (progress.status, progress.since)
    }
}
