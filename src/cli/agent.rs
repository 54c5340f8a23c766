//! A sandbox's agent, reached through the front door.

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{Request, header, request};
use postern_api::wire;
use postern_proxy::AGENT_PORT;

use super::client::Client;

pub const JSON: &str = "application/json";

pub struct Agent<'a> {
    pub client: &'a Client,
    pub sandbox: wire::Sandbox,
    user: Option<&'a str>,
}

impl<'a> Agent<'a> {
    pub async fn of(client: &'a Client, reference: &str, user: Option<&'a str>) -> Result<Self> {
        let sandbox = client.sandbox(reference).await?;
        ensure!(
            sandbox.template.is_some(),
            "{reference} is a guarded command, which has no VM to run another in or to hold files"
        );
        ensure!(
            sandbox.envd_access_token.is_some(),
            "this key may not use {reference}; it needs the scope `exec`"
        );
        Ok(Agent {
            client,
            sandbox,
            user,
        })
    }

    pub fn post(&self, path: &str, content_type: &str) -> request::Builder {
        let token = self.sandbox.envd_access_token.as_deref();
        let request = Request::post(path)
            .header(header::CONTENT_TYPE, content_type)
            .header("connect-protocol-version", "1")
            .header("e2b-sandbox-id", &self.sandbox.id)
            .header("e2b-sandbox-port", AGENT_PORT)
            .header("x-access-token", token.unwrap_or_default());
        match self.user.map(|user| STANDARD.encode(format!("{user}:"))) {
            Some(basic) => request.header(header::AUTHORIZATION, format!("Basic {basic}")),
            None => request,
        }
    }
}
