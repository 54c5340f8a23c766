//! `http://postern.internal/`, where a guest reads its rules and asks ahead.

use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use postern_common::text::bounded_line;
use postern_netpolicy::{Layer, Target, outcome_of};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::answers::json_answer;
use super::metadata::{self, FLAVOR};
use super::server::http1_server;
use super::source::Source;
use crate::sandbox::Sandbox;
use crate::socket::Socket;
use crate::{Question, Submitted};

const MAX_BODY: usize = 16 << 10;
const MAX_REASON: usize = 500;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const USAGE: &str = r#"POST http://postern.internal/requests with {"target": "example.com:443", "reason": "why you need it"}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AskedAhead {
    target: String,
    reason: Option<String>,
}

pub(crate) async fn serve_info(sandbox: &Sandbox, guest: Socket) {
    let service = service_fn(|request: Request<Incoming>| async {
        if request
            .headers()
            .get(FLAVOR.0)
            .is_some_and(|it| it == FLAVOR.1)
        {
            return Ok(metadata::answer(
                &sandbox.gate.rules(),
                request.uri().path(),
            ));
        }
        let (status, document) = if request.method() == Method::POST {
            let asked = ask_ahead(sandbox, request).await;
            asked.unwrap_or_else(|(status, message)| (status, json!({"message": message})))
        } else {
            (StatusCode::OK, describe(sandbox))
        };
        let mut answer = json_answer(&document);
        *answer.status_mut() = status;
        Ok::<_, Infallible>(answer)
    });
    let mut server = http1_server();
    server.keep_alive(false).half_close(true);
    let _ = server.serve_connection(TokioIo::new(guest), service).await;
}

fn describe(sandbox: &Sandbox) -> Value {
    let rules = sandbox.gate.rules();
    let mut document = json!({
        "sandbox": sandbox.id,
        "policy": rules.summary(Utc::now()),
        "denied": sandbox.broker.services.log.recent_denials(&sandbox.id),
    });
    if rules.asks() {
        document["to_ask_ahead"] = USAGE.into();
    }
    document
}

async fn ask_ahead(
    sandbox: &Sandbox,
    request: Request<Incoming>,
) -> Result<(StatusCode, Value), (StatusCode, String)> {
    let invalid =
        |cause: &dyn std::fmt::Display| (StatusCode::BAD_REQUEST, format!("{cause}; {USAGE}"));
    if request.uri().path() != "/requests" {
        return Err((StatusCode::NOT_FOUND, format!("to ask ahead, {USAGE}")));
    }
    let mut body = Source::new(request.into_body());
    let body = timeout(BODY_TIMEOUT, body.read_all(MAX_BODY)).await;
    let body = body
        .map_err(|error| invalid(&error))?
        .map_err(|error| invalid(&error))?;
    let asked: AskedAhead = serde_json::from_slice(body).map_err(|error| invalid(&error))?;
    let target = match asked.target.parse() {
        Ok(Target::Lookup(name)) => format!("{name}:443").parse(),
        parsed => parsed,
    };
    let target: Target = target.map_err(|error| invalid(&error))?;

    let reason = asked.reason.unwrap_or_else(|| "(none given)".into());
    let reason = bounded_line(reason, MAX_REASON);

    let allowed = json!({"target": target.to_string(), "state": "allowed"});
    let (id, denial) = loop {
        let changes = sandbox.gate.changes();
        let Err(denial) = outcome_of(&sandbox.gate.rules(), &target, Utc::now()) else {
            return Ok((StatusCode::OK, allowed));
        };
        let Some(mut question) = Question::of(&target, &denial) else {
            return Err((
                StatusCode::FORBIDDEN,
                format!("nobody is asked about {target}: {denial}"),
            ));
        };
        question.reason = Some(reason.clone());
        match sandbox.submit(question, changes).await {
            Ok(Submitted::Listed(id, _)) => break (id, denial),
            Ok(Submitted::Approved(_)) => return Ok((StatusCode::OK, allowed)),
            Ok(Submitted::Outdated) => {}
            Err(cause) => return Err((StatusCode::TOO_MANY_REQUESTS, cause)),
        }
    };
    let layer = if matches!(target, Target::Request { .. }) {
        Layer::Http
    } else {
        Layer::Tcp
    };
    let outcome = format!("asked ahead as request {id}");
    sandbox.log_question(layer, &target, denial, outcome);
    Ok((
        StatusCode::ACCEPTED,
        json!({"id": id, "target": target.to_string(), "state": "waiting"}),
    ))
}
