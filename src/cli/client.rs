//! Calls to a gateway's API, with the API key.

use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::future::BoxFuture;
use http::{Method, Uri, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use postern_api::wire;
use postern_protocol::client::body_of_file;
use reqwest::{Body, RequestBuilder, Response, Upgraded};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use zeroize::Zeroizing;

use super::endpoint::{Endpoint, root_cause};
use super::personal::{self, Start};
use crate::gateway::config::origin;
use crate::home::{self, Home};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

pub struct Client {
    pub endpoint: Endpoint,
    key: Zeroizing<String>,
}

/// The body of a successful call.
pub struct Reply(pub Bytes);

impl Client {
    pub fn from_environment() -> Result<Client> {
        Client::find(Start::IfUsedBefore)
    }

    /// From `POSTERN_URL` and `POSTERN_API_KEY`, else from `POSTERN_HOME`.
    pub fn find(start: Start) -> Result<Client> {
        let key = home::variable("POSTERN_API_KEY").map(Zeroizing::new);
        let url = home::variable("POSTERN_URL").map(|url| origin(&url));
        let url = url.transpose().context("POSTERN_URL")?;
        let is_local = |url: &Uri| local_url_and_key().is_ok_and(|(local, _)| local == *url);
        let Some(url) = url.filter(|url| !is_local(url)) else {
            let local = Client::local(start)?;
            let key = key.unwrap_or(local.key);
            return Ok(Client { key, ..local });
        };
        // The local key must not be sent to whatever gateway the variable names.
        let key = key.context("POSTERN_URL is set, so POSTERN_API_KEY must be too")?;
        let endpoint = Endpoint::new(url);
        Ok(Client { endpoint, key })
    }

    /// The gateway of `POSTERN_HOME`.
    pub fn local(start: Start) -> Result<Client> {
        personal::ensure(&Home::from_environment(), start)?;
        let (url, key) = local_url_and_key()?;
        let endpoint = Endpoint::new(url);
        Ok(Client { endpoint, key })
    }

    pub fn is_local(&self) -> bool {
        local_url_and_key().is_ok_and(|(url, _)| url == self.endpoint.url)
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, Vec::new()).await?.json()
    }

    pub async fn sandbox(&self, reference: &str) -> Result<wire::Sandbox> {
        Ok(self.sandbox_and_time(reference).await?.0)
    }

    /// With the time by its gateway's clock, which may differ from this host's.
    pub async fn sandbox_and_time(
        &self,
        reference: &str,
    ) -> Result<(wire::Sandbox, DateTime<Utc>)> {
        let response = self.stream(&sandbox_path(reference, "")).await?;
        let time = response.headers().get(wire::TIME);
        let time = time.and_then(|it| it.to_str().ok()?.parse().ok());
        let reply = response.bytes().await.map(Reply).map_err(root_cause)?;
        Ok((reply.json()?, time.unwrap_or_else(Utc::now)))
    }

    /// For an action that takes no body.
    pub async fn trigger(&self, path: &str) -> Result<Reply> {
        self.call(Method::POST, path, Vec::new()).await
    }

    pub async fn delete(&self, path: &str) -> Result<Reply> {
        self.call(Method::DELETE, path, Vec::new()).await
    }

    pub async fn post(&self, path: &str, body: &impl Serialize) -> Result<Reply> {
        self.submit(Method::POST, path, body).await
    }

    pub async fn submit(&self, method: Method, path: &str, body: &impl Serialize) -> Result<Reply> {
        self.call(method, path, serde_json::to_vec(body)?).await
    }

    /// A `GET` whose body is read as it arrives.
    pub async fn stream(&self, path: &str) -> Result<Response> {
        self.endpoint.send(self.request(Method::GET, path)?).await
    }

    pub async fn post_file(&self, path: &str, file: std::fs::File) -> Result<Response> {
        let request = self
            .request(Method::POST, path)?
            .header(header::CONTENT_LENGTH, file.metadata()?.len())
            .body(Body::wrap(body_of_file(file)));
        self.endpoint.send(request).await
    }

    pub async fn put_stream(
        &self,
        path: &str,
        stream: postern_protocol::client::Body,
    ) -> Result<Reply> {
        let request = self.request(Method::PUT, path)?.body(Body::wrap(stream));
        let response = self.endpoint.send(request).await?;
        response.bytes().await.map(Reply).map_err(root_cause)
    }

    pub async fn websocket(&self, path: &str) -> Result<WebSocketStream<Upgraded>> {
        let request = self
            .request(Method::GET, path)?
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let upgraded = self.endpoint.send(request).await?.upgrade().await;
        let stream = upgraded.map_err(root_cause);
        let stream = stream.context("the gateway did not open a WebSocket")?;
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }

    /// Boxed, so that the generic methods above compile to little.
    fn call(&self, method: Method, path: &str, body: Vec<u8>) -> BoxFuture<'_, Result<Reply>> {
        let request = self.request(method, path);
        Box::pin(async move {
            let request = request?.header(header::CONTENT_TYPE, "application/json");
            let response = self.endpoint.send(request.body(body)).await?;
            response.bytes().await.map(Reply).map_err(root_cause)
        })
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let request = self.endpoint.request(method, path)?;
        Ok(request.header("x-api-key", self.key()))
    }
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let parsed = serde_json::from_slice(&self.0);
        parsed.context("the gateway's reply is not what this release expects")
    }
}

fn local_url_and_key() -> Result<(Uri, Zeroizing<String>)> {
    let home = Home::from_environment();
    let explain = |error: std::io::Error| {
        let home = home.path().display();
        match error.kind() {
            ErrorKind::NotFound => anyhow!(
                "no gateway has run in {home}; start one with `postern up`, or set \
                 POSTERN_URL and POSTERN_API_KEY"
            ),
            _ => anyhow!(
                "cannot read {home} ({error}); use sudo, or run eval \"$(sudo postern env)\""
            ),
        }
    };
    let url = origin(&home.read(home::URL).map_err(explain)?)?;
    Ok((url, home.read(home::ADMIN_KEY).map_err(explain)?))
}

pub fn sandbox_path(reference: &str, rest: &str) -> String {
    format!("/sandboxes/{}{rest}", encode(reference))
}

/// Keeps what a user typed within one path segment or query value.
pub fn encode(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, ESCAPED)
}
