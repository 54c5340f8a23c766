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
use futures_util::{StreamExt, stream};
use postern_protocol::client::{self, Client, Lines};
use postern_protocol::process::{ProcessConfig, ReadOutput, Start};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::error::parse_body;
use crate::routes::{JSON_LINES, json_line};
use crate::{ApiError, Caller, Created, PathSandbox, Reply, Route, Scope, Shared};
use agent::Agent;
use shapes::{Event, Job, NewJob, OutputOptions};

/// Load balancers close a response that stays silent.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(5);

type JobPath = Path<(String, String)>;

pub(crate) fn routes() -> Vec<Route> {
    let routes = [
        Route::get("/sandboxes/{id}/jobs", Scope::Exec, list)
            .about("List a sandbox's jobs, oldest first")
            .reply::<Vec<Job>>(200),
        Route::post("/sandboxes/{id}/jobs", Scope::Exec, start)
            .about("Start a command whose output and exit code are kept")
            .audited_as_use()
            .body::<NewJob>()
            .reply::<Job>(201),
        Route::get("/sandboxes/{id}/jobs/{job}", Scope::Exec, describe)
            .about("Describe a job")
            .reply::<Job>(200),
        Route::get("/sandboxes/{id}/jobs/{job}/output", Scope::Exec, output)
            .about("Replay a job's output and follow it to its end, one event a line")
            .query::<OutputOptions>()
            .reply_as(200, JSON_LINES),
        Route::post("/sandboxes/{id}/jobs/{job}/stop", Scope::Exec, stop)
            .about("Send a job SIGTERM, and SIGKILL if it runs on")
            .reply::<Job>(200),
    ];
    routes.map(Route::wakes).into()
}

async fn list(sandbox: PathSandbox) -> Reply<Json<Vec<Job>>> {
    let agent = Agent::of(&sandbox).await?;
    let asking = agent.ask(async |mut it: Client| it.jobs().await);
    asking.await.map(Json)
}

async fn start(sandbox: PathSandbox, body: Bytes) -> Created<Job> {
    let asked: NewJob = parse_body(&body)?;
    if asked.command.is_empty() {
        return Err(ApiError::invalid("command must name a program"));
    }
    let start = Start {
        process: ProcessConfig {
            envs: asked.env,
            cwd: asked.cwd,
            ..ProcessConfig::new(&asked.command)
        },
        stdin: Some(false),
        job: true,
        ..Start::default()
    };
    let time_limit = asked.timeout.map(|it| Duration::from_secs(it.get().into()));
    let agent = Agent::of(&sandbox).await?;
    let starting = agent.ask(async |it: Client| {
        let mut it = it.as_user(asked.user.as_deref());
        // An agent without jobs would run the command all the same, and keep nothing.
        it.jobs::<Job>().await?;
        Ok(it.start(&start, time_limit).await?.0)
    });
    let pid = starting.await?;
    let job = agent.ask(async |mut it: Client| it.job(pid).await).await?;
    Ok((StatusCode::CREATED, Json(job)))
}

async fn describe(api: Shared, caller: Caller, Path((id, job)): JobPath) -> Reply<Json<Job>> {
    let sandbox = api.sandbox(&caller, &id)?;
    let job = parse_id(&job)?;
    let agent = Agent::of(&sandbox).await?;
    let asking = agent.ask(async |mut it: Client| it.job(job).await);
    asking.await.map(Json)
}

async fn stop(api: Shared, caller: Caller, Path((id, job)): JobPath) -> Reply<Json<Job>> {
    let sandbox = api.sandbox(&caller, &id)?;
    let job = parse_id(&job)?;
    let agent = Agent::of(&sandbox).await?;
    let asking = agent.ask(async |mut it: Client| it.stop_job(job).await);
    asking.await.map(Json)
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
    let read = ReadOutput {
        offset: options.offset,
        follow: options.follow.unwrap_or(true),
    };
    let reading = agent.ask(async |mut it: Client| it.job_output(job, &read).await);
    let output = reading.await?;
    let (sender, mut events) = mpsc::channel(1);
    // A task, so that a freeze or a revocation also ends the stream of a client that does not read.
    tokio::spawn(async move {
        let ended = agent.lease.ended();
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
    let events = stream::poll_fn(move |context| events.poll_recv(context));
    let body = Body::from_stream(events.map(|it| Ok::<_, Infallible>(json_line(&it))));
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], body).into_response())
}

async fn relay(mut output: Lines, sender: &mpsc::Sender<Event>) -> Result<(), &'static str> {
    loop {
        let next = timeout(KEEPALIVE_INTERVAL, output.next()).await;
        let event = match next.unwrap_or(Ok(Event::Keepalive)) {
            Ok(event) => event,
            Err(client::Error::CutOff) => return Err("the guest's agent broke off the output"),
            Err(_) => return Err("the guest's agent sent a malformed or oversized answer"),
        };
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
