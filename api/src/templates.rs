//! Routes for templates.

use std::convert::Infallible;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use postern_sandboxes::{Context, check_name};
use postern_templates::{Log, Login, Recipe, Shape, Source};

use crate::error::parse_body;
use crate::wire::{self, BuildEvent};
use crate::{Api, ApiError, Reply, Shared, policies};

const LARGEST_UPLOAD: u64 = 16 << 30;
/// How much may be written before the room on the disk is checked again.
const BETWEEN_CHECKS: u64 = 64 << 20;
const KEEPALIVE: Duration = Duration::from_secs(20);
const STEP: &str = "cannot store the upload";

pub(crate) async fn list(api: Shared) -> Reply<Json<Vec<wire::Template>>> {
    let describe = |listing: postern_templates::Listing| wire::Template {
        name: listing.name,
        source: listing.source,
        cpu_count: listing.machine.cpus,
        memory_mib: listing.machine.memory_mib,
        disk_mib: listing.disk_mib,
        created_at: listing.created_at,
    };
    Ok(Json(
        api.templates
            .list()
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

pub(crate) async fn remove(api: Shared, name: Path<String>) -> Reply<StatusCode> {
    api.templates.remove(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn clear_cache(api: Shared) -> Reply<StatusCode> {
    api.templates.clear_cache().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The body is one line of JSON and then a tar file. The reply is a line for each event.
pub(crate) async fn build(
    api: Shared,
    Path(name): Path<String>,
    body: Body,
) -> Reply<impl IntoResponse> {
    let mut upload = spool(&api, body).await?;
    check_name("template", &name)?;
    let mut line = Vec::new();
    let read =
        BufReader::new((&upload).take(crate::LARGEST_BODY as u64)).read_until(b'\n', &mut line);
    read.and_then(|length| upload.seek(SeekFrom::Start(length as u64)))
        .context(STEP)?;
    let recipe = recipe(name, parse_body(&line)?).await?;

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

async fn spool(api: &Api, body: Body) -> Reply<File> {
    let host = &api.sandboxes.host;
    let mut file = tempfile::tempfile_in(host.scratch(BETWEEN_CHECKS)?).context(STEP)?;
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    while let Some(piece) = pieces.next().await {
        let piece = piece.context("the upload was cut off")?;
        let before = size;
        size += piece.len() as u64;
        if size > LARGEST_UPLOAD {
            return Err(ApiError::invalid(
                "a build's upload takes at most 16 GiB; see .dockerignore",
            ));
        }
        if size / BETWEEN_CHECKS != before / BETWEEN_CHECKS {
            host.scratch(BETWEEN_CHECKS)?;
        }
        file.write_all(&piece).context(STEP)?;
    }
    Ok(file.rewind().map(|()| file).context(STEP)?)
}

async fn recipe(name: String, asked: wire::BuildTemplate) -> Reply<Recipe> {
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
        source,
        shape: Shape {
            cpus: asked.cpu_count,
            memory_mib: asked.memory_mib,
            disk_mib: asked.disk_mib,
        },
        policy,
        start: asked.start,
        ready: asked.ready,
        arguments: asked.build_args,
        logins: asked.logins.into_iter().map(login).collect(),
        use_cache: !asked.no_cache,
    })
}
