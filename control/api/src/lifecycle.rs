//! Routes that freeze, wake and end a sandbox, and those for its deadline.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use chrono::Utc;
use postern_sandboxes::{Error, Keep, Pausing, Sandbox, Settings, State};

use crate::error::parse_body;
use crate::{ApiError, Caller, Created, Reply, Route, Scope, Shared, versions, wire};

const USUAL_TIMEOUT: u32 = 300;
const MAX_RETENTION: u32 = 100 * 365 * 86_400;

pub(crate) fn routes() -> Vec<Route> {
    let connecting = |path| {
        Route::post(
            path,
            Scope::Exec,
            "Resume a sandbox, extend its deadline and get its tokens",
            connect,
        )
        .wakes()
        .body::<wire::Connect>()
        .reply::<wire::Sandbox>(200)
        .reply::<wire::Sandbox>(201)
    };
    vec![
        Route::delete(
            "/sandboxes/{id}",
            Scope::Create,
            "Delete a sandbox and all that it holds",
            kill,
        ),
        Route::post(
            "/sandboxes/{id}/freeze",
            Scope::Create,
            "Save a sandbox and end its process; any use wakes it",
            freeze,
        )
        .body::<wire::Freeze>(),
        Route::post(
            "/sandboxes/{id}/wake",
            Scope::Create,
            "Resume a frozen or paused sandbox",
            wake,
        )
        .wakes(),
        Route::post(
            "/sandboxes/{id}/pause",
            Scope::Create,
            "Freeze it and stop its deadline; traffic wakes it only with autoResume",
            pause,
        )
        .body::<wire::Pause>(),
        connecting("/sandboxes/{id}/connect"),
        connecting("/v2/sandboxes/{id}/connect"),
        Route::post(
            "/sandboxes/{id}/timeout",
            Scope::Create,
            "Set the deadline, counted from now",
            set_timeout,
        )
        .body::<wire::Timeout>(),
        Route::put(
            "/sandboxes/{id}/paused-retention",
            Scope::Create,
            "Set how long it may stay paused before it is deleted",
            set_retention,
        )
        .body::<wire::Retention>(),
    ]
}

async fn kill(api: Shared, caller: Caller, id: Path<String>) -> Reply<StatusCode> {
    api.sandbox(&caller, &id)?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn freeze(api: Shared, caller: Caller, id: Path<String>, body: Bytes) -> Reply<StatusCode> {
    let sandbox = api.sandbox(&caller, &id)?;
    let wire::Freeze { disk_only } = parse_body(&body)?;
    sandbox.freeze(versions::keep(disk_only)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn wake(api: Shared, caller: Caller, id: Path<String>) -> Reply<StatusCode> {
    api.sandbox(&caller, &id)?.wake().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(api: Shared, caller: Caller, id: Path<String>, body: Bytes) -> Reply<StatusCode> {
    let sandbox = api.sandbox(&caller, &id)?;
    let asked: wire::Pause = parse_body(&body)?;
    if asked.require_healthy_guest {
        sandbox.check_health().await?;
    }
    let pausing = if asked.memory == Some(false) {
        Pausing::Filesystem
    } else {
        Pausing::Full
    };
    match sandbox.pause(pausing).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::Conflict("the sandbox is paused already".into()).into()),
    }
}

async fn connect(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Created<wire::Sandbox> {
    let sandbox = api.sandbox(&caller, &id)?;
    let asked: wire::Connect = parse_body(&body)?;
    let settings = sandbox.settings();
    let machine = settings.vm.as_ref().map(|vm| vm.machine);
    let differs = |asked: Option<u32>, own: Option<u32>| asked.is_some() && asked != own;
    if differs(asked.cpu_count, machine.map(|own| own.cpus))
        || differs(asked.memory_mib, machine.map(|own| own.memory_mib))
    {
        return Err(ApiError::unsupported(
            "another cpuCount or memoryMB",
            "take a snapshot, and create a sandbox of that size from it",
        ));
    }
    let (was_running, was_paused) = (
        sandbox.state() == State::Running,
        settings.lifecycle.paused_at.is_some(),
    );
    if asked.memory == Some(false) && !was_running {
        caller.require(Scope::Create, "discarding its memory")?;
        api.sandboxes
            .host
            .accounts
            .admit_vm(&sandbox.owner, machine)?;
        sandbox.freeze(Keep::DiskOnly).await?;
    }
    let timeout = seconds(asked.timeout.unwrap_or(USUAL_TIMEOUT));
    // Before the wake, so that the old deadline cannot pass during it.
    if !was_paused {
        extend(&sandbox, timeout, false).await?;
    }
    sandbox.wake().await?;
    if was_paused {
        extend(&sandbox, timeout, caller.has(Scope::Create)).await?;
    }
    let status = if was_running {
        StatusCode::OK
    } else {
        StatusCode::CREATED
    };
    Ok((status, Json(api.detail(&caller, &sandbox).await?)))
}

/// A sandbox without a deadline gets none.
async fn extend(sandbox: &Sandbox, timeout: Duration, may_shorten: bool) -> Reply<()> {
    let change = move |settings: &mut Settings| {
        if settings
            .deadline
            .is_some_and(|deadline| may_shorten || deadline.at < Utc::now() + timeout)
        {
            settings.set_timeout(Some(timeout));
        }
        Ok(())
    };
    Ok(sandbox.change(Box::new(change)).await?)
}

async fn set_timeout(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Reply<StatusCode> {
    let sandbox = api.sandbox(&caller, &id)?;
    let wire::Timeout { timeout } = parse_body(&body)?;
    let change = move |settings: &mut Settings| {
        settings.set_timeout(timeout.duration());
        Ok(())
    };
    sandbox.change(Box::new(change)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_retention(
    api: Shared,
    caller: Caller,
    id: Path<String>,
    body: Bytes,
) -> Reply<StatusCode> {
    let sandbox = api.sandbox(&caller, &id)?;
    let period = retention(parse_body::<wire::Retention>(&body)?.paused_retention_seconds)?;
    let change = move |settings: &mut Settings| {
        settings.lifecycle.retention = period;
        Ok(())
    };
    sandbox.change(Box::new(change)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) fn retention(asked: Option<u32>) -> Reply<Option<Duration>> {
    match asked {
        None | Some(1..=MAX_RETENTION) => Ok(asked.map(seconds)),
        Some(_) => Err(ApiError::invalid(
            "pausedRetentionSeconds is from 1 second to 100 years, or null for no limit",
        )),
    }
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
