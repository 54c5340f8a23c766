//! The service's calls.

use std::iter::once;

use http::{HeaderMap, StatusCode};
use http_body_util::Full;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::messages::{Select, SendInput, SendSignal, Start, StreamInput, Update};
use super::{Processes, spawn};
use crate::rpc::{self, Error, Messages, Request, Response, within_timeout};
use crate::server::Agent;
use crate::users::User;

#[derive(Clone, Copy)]
pub(crate) enum Call {
    Start,
    Connect,
    StreamInput,
    Unary(Unary),
}

#[derive(Clone, Copy)]
pub(crate) enum Unary {
    List,
    SendInput,
    CloseStdin,
    SendSignal,
    Update,
}

impl Call {
    pub(crate) fn at(path: &str) -> Option<Call> {
        Some(match path.strip_prefix("/process.Process/")? {
            "Start" => Call::Start,
            "Connect" => Call::Connect,
            "StreamInput" => Call::StreamInput,
            "List" => Call::Unary(Unary::List),
            "SendInput" => Call::Unary(Unary::SendInput),
            "CloseStdin" => Call::Unary(Unary::CloseStdin),
            "SendSignal" => Call::Unary(Unary::SendSignal),
            "Update" => Call::Unary(Unary::Update),
            _ => return None,
        })
    }

    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Call::Unary(_) => rpc::UNARY,
            _ => rpc::STREAMING,
        }
    }

    pub(crate) async fn answer(self, agent: &Agent, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let (headers, body, processes) = (&head.headers, Messages::new(body), &*agent.processes);
        let stream = match self {
            Call::Start => start(agent, headers, body).await,
            Call::Connect => connect(processes, headers, body).await,
            Call::StreamInput => within_timeout(headers, stream_input(processes, body)).await,
            Call::Unary(call) => {
                return match within_timeout(headers, unary(call, processes, body)).await {
                    Ok(message) => rpc::unary(StatusCode::OK, &message),
                    Err(error) => error.into_response(),
                };
            }
        };
        stream.unwrap_or_else(Error::into_stream)
    }
}

async fn start(agent: &Agent, headers: &HeaderMap, body: Messages) -> Result<Response, Error> {
    let mut request: Start = body.only().await?;
    if request.job {
        agent.jobs.load().await;
    }
    let defaults = agent.settings.lock().defaults.clone();
    request.process.cwd = request
        .process
        .cwd
        .filter(|cwd| !cwd.is_empty())
        .or(defaults.workdir);
    let name = rpc::user_name(headers)?.or(defaults.user);
    let user = User::find(&agent.config.root, name.as_deref())?;
    let subscription = agent.processes.subscribe(headers)?;
    agent.processes.check_room()?;
    let environment = agent.settings.lock().environment();
    let taken_pids = if request.job {
        agent.jobs.ids()
    } else {
        Vec::new()
    };
    let child = spawn::spawn(&request, &user, environment, taken_pids)?;
    let job = request.job.then(|| {
        let words = once(&request.process.cmd).chain(&request.process.args);
        let words = Vec::from_iter(words.map(String::as_str));
        agent.jobs.add(child.pid, &words, &user.name)
    });
    let events = agent.processes.adopt(child, request, subscription, job);
    Ok(rpc::stream(events))
}

async fn connect(
    processes: &Processes,
    headers: &HeaderMap,
    body: Messages,
) -> Result<Response, Error> {
    let request: Select = body.only().await?;
    let subscription = processes.subscribe(headers)?;
    let process = processes.find(&request.process)?;
    Ok(rpc::stream(process.attach(subscription)))
}

async fn stream_input(processes: &Processes, mut body: Messages) -> Result<Response, Error> {
    let mut process = None;
    while let Some(StreamInput { start, data }) = body.next().await? {
        if let Some(start) = start {
            process = Some(processes.find(&start.process)?);
        }
        if let Some(data) = data {
            let unnamed = || Error::invalid("send `start`, naming the process, before any data");
            let process = process.as_ref().ok_or_else(unnamed)?;
            process.write(data.input).await?;
        }
    }
    let answer = [rpc::message("{}"), rpc::end_of_stream(Ok(()))].concat();
    Ok(rpc::stream(Full::from(answer)))
}

async fn unary(call: Unary, processes: &Processes, body: Messages) -> Result<Value, Error> {
    match call {
        Unary::List => {
            body.whole::<IgnoredAny>().await?;
            return Ok(json!({ "processes": processes.list() }));
        }
        Unary::SendInput => {
            let SendInput { process, input } = body.whole().await?;
            processes.find(&process)?.write(input).await?;
        }
        Unary::CloseStdin => {
            let Select { process } = body.whole().await?;
            processes.find(&process)?.close_stdin().await?;
        }
        Unary::SendSignal => {
            let request: SendSignal = body.whole().await?;
            let signal = request.signal()?;
            processes.find(&request.process)?.signal(signal);
        }
        Unary::Update => {
            let Update { process, pty } = body.whole().await?;
            let process = processes.find(&process)?;
            if let Some(pty) = pty {
                process.resize(pty.size)?;
            }
        }
    }
    Ok(json!({}))
}
