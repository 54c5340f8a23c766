//! Routes that freeze, wake and end a sandbox, and those for its deadline.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::http::StatusCode;
use chrono::Utc;
use postern_sandboxes::{Pausing, Sandbox, State};
use postern_vmm_worker::Keep;

use crate::creating::retention;
use crate::error::parse_body;
use crate::{
    ApiError, Caller, Created, PathSandbox, Reply, Route, Scope, Shared, edit, versions, wire,
};

const USUAL_TIMEOUT: u32 = 300;

pub(crate) fn routes() -> Vec<Route> {
    let connecting = |path| {
        Route::post(path, Scope::Exec, connect)
            .about("Resume a sandbox, extend its deadline and get its tokens")
            .wakes()
            .body::<wire::Connect>()
            .reply::<wire::Sandbox>(200)
            .reply::<wire::Sandbox>(201)
    };
    vec![
        Route::delete("/sandboxes/{id}", Scope::Create, kill)
            .about("Delete a sandbox and all that it holds")
            .audited_as_use(),
        Route::post("/sandboxes/{id}/freeze", Scope::Create, freeze)
            .about("Save a sandbox and end its process; any use wakes it")
            .body::<wire::Freeze>(),
        Route::post("/sandboxes/{id}/wake", Scope::Create, wake)
            .about("Resume a frozen or paused sandbox")
            .wakes(),
        Route::post("/sandboxes/{id}/pause", Scope::Create, pause)
            .about("Freeze it and stop its deadline; traffic wakes it only with autoResume")
            .body::<wire::Pause>(),
        connecting("/sandboxes/{id}/connect"),
        connecting("/v2/sandboxes/{id}/connect"),
        Route::post("/sandboxes/{id}/timeout", Scope::Create, set_timeout)
            .about("Set the deadline, counted from now")
            .body::<wire::Timeout>(),
        Route::put(
            "/sandboxes/{id}/paused-retention",
            Scope::Create,
            set_retention,
        )
        .about("Set how long it may stay paused before it is deleted")
        .body::<wire::Retention>(),
    ]
}

async fn kill(sandbox: PathSandbox) -> Reply<StatusCode> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn freeze(sandbox: PathSandbox, body: Bytes) -> Reply<StatusCode> {
    let wire::Freeze { disk_only } = parse_body(&body)?;
    sandbox.freeze(versions::keep(disk_only)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn wake(sandbox: PathSandbox) -> Reply<StatusCode> {
    sandbox.wake().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(sandbox: PathSandbox, body: Bytes) -> Reply<StatusCode> {
    let asked: wire::Pause = parse_body(&body)?;
    if asked.require_healthy_guest {
        sandbox.ports().await?;
    }
    let pausing = if asked.memory == Some(false) {
        Pausing::Filesystem
    } else {
        Pausing::Full
    };
    if !sandbox.pause(pausing).await? {
        return Err(ApiError::conflict("the sandbox is paused already"));
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn connect(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Created<wire::Sandbox> {
    let asked: wire::Connect = parse_body(&body)?;
    let settings = sandbox.settings();
    let machine = settings.vm.as_ref().map(|vm| vm.admitted());
    let differs = |asked: Option<u32>, own: Option<u32>| asked.is_some() && asked != own;
    if differs(asked.cpu_count, machine.map(|own| own.cpus))
        || differs(asked.memory_mib, machine.map(|own| own.memory_mib))
    {
        return Err(ApiError::unsupported(
            "another cpuCount or memoryMB",
            "take a snapshot, and create a sandbox of that size from it",
        ));
    }
    let was_running = sandbox.state() == State::Running;
    let was_paused = settings.lifecycle.paused_at.is_some();
    if asked.memory == Some(false) && !was_running {
        caller.require(Scope::Create, "discarding its memory")?;
        api.accounts.admit_vm(&sandbox.owner, machine)?;
        sandbox.freeze(Keep::DiskOnly).await?;
    }
    let timeout = Duration::from_secs(asked.timeout.unwrap_or(USUAL_TIMEOUT).into());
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
    let change = edit(move |settings| {
        let end = settings.deadline.map(|deadline| deadline.at);
        if end.is_some_and(|end| may_shorten || end < Utc::now() + timeout) {
            settings.set_timeout(Some(timeout));
        }
    });
    Ok(sandbox.change(change).await?)
}

async fn set_timeout(sandbox: PathSandbox, body: Bytes) -> Reply<StatusCode> {
    let wire::Timeout { timeout } = parse_body(&body)?;
    let change = edit(move |settings| settings.set_timeout(timeout.duration()));
    sandbox.change(change).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_retention(sandbox: PathSandbox, body: Bytes) -> Reply<StatusCode> {
    let period = retention(parse_body::<wire::Retention>(&body)?.paused_retention_seconds)?;
    let change = edit(move |settings| settings.lifecycle.retention = period);
    sandbox.change(change).await?;
    Ok(StatusCode::NO_CONTENT)
}
