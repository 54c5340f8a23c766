//! A sandbox's agent, reached through the front door.

use std::io;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use chrono::{DateTime, Utc};
use http::{Request, Response};
use http_body_util::BodyExt;
use postern_api::wire;
use postern_common::text::one_line;
use postern_protocol::AGENT_PORT;
use postern_protocol::client::{self, Body, Error, Transport};
use postern_protocol::connect::{Code, Failure};

use super::client::Client;
use super::endpoint::{Endpoint, Refused};
use crate::exit::{NOT_FOUND, Stopped, TIMED_OUT};

#[derive(Clone)]
pub struct Agent {
    pub sandbox: Arc<wire::Sandbox>,
    /// When it was looked up, by the gateway's clock.
    pub found_at: DateTime<Utc>,
    endpoint: Endpoint,
    user: Option<String>,
}

impl Agent {
    pub async fn of(client: &Client, reference: &str, user: Option<&str>) -> Result<Agent> {
        let (sandbox, found_at) = client.sandbox_and_time(reference).await?;
        ensure!(
            sandbox.template.is_some(),
            "{reference} is a guarded command, which has no VM to run another in or to hold files"
        );
        ensure!(
            sandbox.envd_access_token.is_some(),
            "this key may not use {reference}; it needs the scope `exec`"
        );
        Ok(Agent {
            sandbox: sandbox.into(),
            found_at,
            endpoint: client.endpoint.clone(),
            user: user.map(str::to_owned),
        })
    }

    /// Concurrent calls get separate connections, so that input that waits holds up no signal.
    pub fn client(&self) -> client::Client {
        client::Client::new(self.clone()).as_user(self.user.as_deref())
    }
}

#[async_trait::async_trait]
impl Transport for Agent {
    async fn send(&mut self, request: Request<Body>) -> client::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let endpoint = &self.endpoint;
        let request = endpoint
            .guest_request(
                &self.sandbox,
                AGENT_PORT,
                head.method,
                &head.uri.to_string(),
            )
            .map_err(Error::unreachable)?
            .header("connect-protocol-version", "1")
            .headers(head.headers)
            .body(reqwest::Body::wrap(body));
        match endpoint.send(request).await.map_err(|it| it.downcast()) {
            Ok(answer) => Ok(Response::from(answer).map(|it| it.map_err(io::Error::other).boxed())),
            Err(Ok(Refused {
                status, message, ..
            })) => Err(Error::Refused { status, message }),
            Err(Err(error)) => Err(Error::unreachable(error)),
        }
    }
}

/// Drops the client's mention of the agent, since the front door may have refused or be down.
pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Unreachable(cause) => anyhow::Error::from_boxed(cause),
        Error::Refused { status, message } => Refused {
            status,
            message,
            is_port_closed: false,
        }
        .into(),
        Error::Failed(Failure { code, message }) => {
            let message = one_line(&message);
            let code = match code {
                Code::DeadlineExceeded => TIMED_OUT,
                Code::NotFound => NOT_FOUND,
                _ => return anyhow!(message),
            };
            Stopped { code, message }.into()
        }
        Error::Malformed | Error::CutOff => error.into(),
    }
}
