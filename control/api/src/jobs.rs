//! Jobs: commands that run on by themselves, and whose output and end the guest keeps.
//!
//! Every route needs the scope `exec`, since command lines and output are the sandbox's content.

mod agent;
mod shapes;

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::error::parse_body;
use crate::{ApiError, Caller, Created, Reply, Route, Scope, Shared};
use agent::{Agent, Output};
use shapes::{Event, Job, NewJob, OutputOptions};

const NDJSON: &str = "application/x-ndjson";
/// Load balancers close a response that stays silent.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(5);

type JobPath = Path<(String, String)>;

pub(crate) fn routes() -> Vec<Route> {
    let routes = [
        Route::get(
            "/sandboxes/{id}/jobs",
            Scope::Exec,
            "List a sandbox's jobs, oldest first",
            list,
        )
        .reply::<Vec<Job>>(200),
        Route::post(
            "/sandboxes/{id}/jobs",
            Scope::Exec,
            "Start a command whose output and exit code are kept",
            start,
        )
        .body::<NewJob>()
        .reply::<Job>(201),
        Route::get(
            "/sandboxes/{id}/jobs/{job}",
            Scope::Exec,
            "Describe a job",
            describe,
        )
        .reply::<Job>(200),
        Route::get(
            "/sandboxes/{id}/jobs/{job}/output",
            Scope::Exec,
            "Replay a job's output and follow it to its end, one event a line",
            output,
        )
        .query::<OutputOptions>()
        .reply_as(200, NDJSON),
        Route::post(
            "/sandboxes/{id}/jobs/{job}/stop",
            Scope::Exec,
            "Send a job SIGTERM, and SIGKILL if it runs on",
            stop,
        )
        .reply::<Job>(200),
    ];
    routes.map(Route::wakes).into()
}

async fn list(api: Shared, caller: Caller, id: Path<String>) -> Reply<Json<Vec<Job>>> {
    let sandbox = api.sandbox(&caller, &id)?;
    Ok(Json(Agent::of(&sandbox).await?.list().await?))
}

async fn start(api: Shared, caller: Caller, id: Path<String>, body: Bytes) -> Created<Job> {
    let sandbox = api.sandbox(&caller, &id)?;
    let asked: NewJob = parse_body(&body)?;
    let job = Agent::of(&sandbox).await?.start(asked).await?;
    Ok((StatusCode::CREATED, Json(job)))
}

async fn describe(api: Shared, caller: Caller, Path((id, job)): JobPath) -> Reply<Json<Job>> {
    let sandbox = api.sandbox(&caller, &id)?;
    let job = parse_id(&job)?;
    Ok(Json(Agent::of(&sandbox).await?.describe(job).await?))
}

async fn stop(api: Shared, caller: Caller, Path((id, job)): JobPath) -> Reply<Json<Job>> {
    let sandbox = api.sandbox(&caller, &id)?;
    let job = parse_id(&job)?;
    Ok(Json(Agent::of(&sandbox).await?.stop(job).await?))
}

async fn output(
    State(api): Shared,
    caller: Caller,
    Path((id, job)): JobPath,
    Query(options): Query<OutputOptions>,
) -> Reply<Response> {
    let sandbox = api.sandbox(&caller, &id)?;
    let job = parse_id(&job)?;
    let agent = Agent::of(&sandbox).await?;
    let output = agent.output(job, options).await?;
    let (sender, mut events) = mpsc::channel(1);
    // A task, so that a freeze or a revocation also ends the stream of a client that does not read.
    tokio::spawn(async move {
        let ended = agent.ended();
        let outcome = tokio::select! {
            biased;
            () = sender.closed() => Ok(()),
            // Without a last event, which tells the client to resume.
            () = api.closing.cancelled() => Ok(()),
            () = ended.cancelled() => Err("the sandbox was frozen or killed"),
            () = api.shut_out(&caller, &sandbox) => Err("the API key is no longer valid"),
            outcome = relay(output, &sender) => outcome,
        };
        drop(agent);
        if let Err(message) = outcome {
            let last = Event::Error {
                message: message.into(),
            };
            let _ = sender.send_timeout(last, LAST_EVENT_TIMEOUT).await;
        }
    });
    let lines = stream::poll_fn(move |context| {
        let event = std::task::ready!(events.poll_recv(context));
        event.map(|event| Ok::<_, Infallible>(event.line())).into()
    });
    Ok(([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(lines)).into_response())
}

async fn relay(mut output: Output, sender: &mpsc::Sender<Event>) -> Result<(), &'static str> {
    loop {
        let next = timeout(KEEPALIVE_INTERVAL, output.next()).await;
        let event = next.unwrap_or(Ok(Event::Keepalive))?;
        let is_last = matches!(event, Event::End { .. });
        if sender.send(event).await.is_err() || is_last {
            return Ok(());
        }
    }
}

fn parse_id(text: &str) -> Reply<u32> {
    let problem = || format!("a job's id is the number that `exec -d` printed, not {text:?}");
    text.parse().map_err(|_| ApiError::invalid(problem()))
}
