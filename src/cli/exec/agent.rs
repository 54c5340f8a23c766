//! The guest's process service, reached through the front door.

use anyhow::Result;
use http::{Request, header, request};
use postern_api::wire;
use postern_proxy::AGENT_PORT;
use postern_sandboxes::{Events, envelope, upload_bytes};
use serde_json::Value;

use crate::cli::client::Client;

pub struct Agent<'a> {
    pub client: &'a Client,
    pub sandbox: &'a wire::Sandbox,
}

impl Agent<'_> {
    pub async fn start(&self, message: &Value, headers: &[(&str, String)]) -> Result<Events> {
        let mut request = self.request("Start", "application/connect+json");
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        let response = self
            .client
            .send(request, upload_bytes(envelope(message)))
            .await?;
        Ok(Events::new(response.into_body()))
    }

    pub async fn call(&self, method: &str, message: Value) -> Result<()> {
        let request = self.request(method, "application/json");
        self.client
            .send(request, upload_bytes(message.to_string()))
            .await
            .map(drop)
    }

    fn request(&self, method: &str, content_type: &str) -> request::Builder {
        let token = self.sandbox.envd_access_token.as_deref();
        Request::post(format!("/process.Process/{method}"))
            .header(header::CONTENT_TYPE, content_type)
            .header("connect-protocol-version", "1")
            .header("e2b-sandbox-id", &self.sandbox.id)
            .header("e2b-sandbox-port", AGENT_PORT)
            .header("x-access-token", token.unwrap_or_default())
    }
}
