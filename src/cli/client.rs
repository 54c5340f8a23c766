//! The CLI's connection to a gateway.

use std::fmt::Write as _;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Uri, header, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use postern_api::wire;
use postern_sandboxes::{Upload, upload_bytes, upload_file};
use rustls::pki_types::ServerName;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use zeroize::Zeroizing;

use crate::gateway::config::origin;
use crate::home::{self, Home};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Less than servers wait before they close a connection, so that no call meets that closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_FAILURE: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub status: StatusCode,
    pub message: String,
}

pub struct Client {
    url: Uri,
    key: Zeroizing<String>,
}

impl Client {
    /// From `POSTERN_URL` and `POSTERN_API_KEY`, else from `POSTERN_HOME`.
    pub fn from_environment() -> Result<Client> {
        let key = home::variable("POSTERN_API_KEY").map(Zeroizing::new);
        match (home::variable("POSTERN_URL"), key) {
            (Some(url), Some(key)) => {
                let url = origin(&url).context("POSTERN_URL")?;
                Ok(Client { url, key })
            }
            // The local key must not be sent to whatever gateway the variable names.
            (Some(url), None) => match Client::local() {
                Ok(local) if origin(&url).is_ok_and(|url| url == local.url) => Ok(local),
                _ => bail!("POSTERN_URL is set, so POSTERN_API_KEY must be too"),
            },
            (None, Some(key)) => Ok(Client {
                key,
                ..Client::local()?
            }),
            (None, None) => Client::local(),
        }
    }

    /// The gateway of `POSTERN_HOME`.
    pub fn local() -> Result<Client> {
        let home = Home::from_environment();
        let read = |name| {
            home.read(name).map_err(|error| {
                let home = home.path().display();
                match error.kind() {
                    ErrorKind::NotFound => anyhow!(
                        "no gateway has run in {home}; start one with `sudo postern up`, or set \
                         POSTERN_URL and POSTERN_API_KEY"
                    ),
                    _ => anyhow!(
                        "cannot read {home} ({error}); use sudo, or run eval \"$(sudo postern env)\""
                    ),
                }
            })
        };
        Ok(Client {
            url: origin(&read(home::URL)?)?,
            key: read(home::ADMIN_KEY)?,
        })
    }

    pub fn is_local(&self) -> bool {
        Client::local().is_ok_and(|local| local.url == self.url)
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json(self.call(Method::GET, path, Bytes::new()).await?).await
    }

    pub async fn sandbox(&self, reference: &str) -> Result<wire::Sandbox> {
        self.get(&sandbox_path(reference, "")).await
    }

    pub async fn act(&self, method: Method, path: &str) -> Result<Response<Incoming>> {
        self.call(method, path, Bytes::new()).await
    }

    pub async fn submit(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<Response<Incoming>> {
        self.call(method, path, serde_json::to_vec(body)?.into())
            .await
    }

    pub async fn post_file(&self, path: &str, file: std::fs::File) -> Result<Response<Incoming>> {
        let request = Request::post(path).header(header::CONTENT_LENGTH, file.metadata()?.len());
        self.send(request.header("x-api-key", self.key()), upload_file(file))
            .await
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Response<Incoming>> {
        let request = Request::builder().method(method).uri(path);
        let request = request.header(header::CONTENT_TYPE, "application/json");
        self.send(request.header("x-api-key", self.key()), upload_bytes(body))
            .await
    }

    pub async fn websocket(&self, path: &str) -> Result<WebSocketStream<TokioIo<Upgraded>>> {
        let request = Request::get(path)
            .header("x-api-key", self.key())
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let response = self.send(request, upload_bytes(Bytes::new())).await?;
        let upgraded = hyper::upgrade::on(response).await;
        let stream = upgraded.context("the gateway did not open a WebSocket")?;
        Ok(WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Client, None).await)
    }

    /// Sends a request without the API key. A status other than success is a [`Refused`].
    pub async fn send(
        &self,
        request: request::Builder,
        body: Upload,
    ) -> Result<Response<Incoming>> {
        self.send_over(&mut self.connect().await?, request, body)
            .await
    }

    pub fn line(&self) -> Line<'_> {
        Line {
            client: self,
            idle: None,
        }
    }

    async fn send_over(
        &self,
        connection: &mut SendRequest<Upload>,
        request: request::Builder,
        body: Upload,
    ) -> Result<Response<Incoming>> {
        let authority = self
            .url
            .authority()
            .map_or("", |authority| authority.as_str());
        let request = request.header(header::HOST, authority).body(body)?;
        let response = connection.send_request(request).await;
        let response = response.with_context(|| self.unreachable())?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = Limited::new(response.into_body(), MAX_FAILURE)
            .collect()
            .await;
        let body = body.map(|body| body.to_bytes()).unwrap_or_default();
        let failure: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = match failure["message"].as_str() {
            Some(message) => message.to_owned(),
            None => format!("{} answered {status}", self.url),
        };
        Err(Refused { status, message }.into())
    }

    fn unreachable(&self) -> String {
        format!(
            "cannot reach the gateway at {}; is `postern up` running?",
            self.url
        )
    }

    async fn connect(&self) -> Result<SendRequest<Upload>> {
        self.dial().await.with_context(|| self.unreachable())
    }

    async fn dial(&self) -> Result<SendRequest<Upload>> {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let secure = self.url.scheme_str() == Some("https");
        let port = self.url.port_u16().unwrap_or(if secure { 443 } else { 80 });
        let stream =
            tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await??;
        stream.set_nodelay(true)?;
        if !secure {
            return speak_http(stream).await;
        }
        let name = ServerName::try_from(host.to_owned())?;
        speak_http(tls_connector()?.connect(name, stream).await?).await
    }
}

/// Many small calls in turn, without a new connection for each.
pub struct Line<'a> {
    client: &'a Client,
    idle: Option<(SendRequest<Upload>, Instant)>,
}

impl Line<'_> {
    /// As [`Client::send`], where only success matters.
    pub async fn call(&mut self, request: request::Builder, body: Upload) -> Result<()> {
        let mut connection = match self.idle.take() {
            Some((idle, since)) if since.elapsed() < IDLE_TIMEOUT && !idle.is_closed() => idle,
            _ => self.client.connect().await?,
        };
        let response = self
            .client
            .send_over(&mut connection, request, body)
            .await?;
        let answer = Limited::new(response.into_body(), MAX_FAILURE).collect();
        if answer.await.is_ok() && connection.ready().await.is_ok() {
            self.idle = Some((connection, Instant::now()));
        }
        Ok(())
    }
}

fn tls_connector() -> Result<tokio_rustls::TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = rustls::ClientConfig::builder_with_provider(postern_common::tls_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Upload>> {
    let (sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

pub async fn json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = response.into_body().collect().await?.to_bytes();
    serde_json::from_slice(&body).context("the gateway's reply is not what this release expects")
}

/// The next piece of a streamed body; `None` at its end.
pub async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>> {
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame?.into_data() {
            return Ok(Some(data));
        }
    }
    Ok(None)
}

pub fn sandbox_path(reference: &str, rest: &str) -> String {
    format!("/sandboxes/{}{rest}", encode(reference))
}

/// Keeps what a user typed within one path segment or query value.
pub fn encode(text: &str) -> String {
    let mut encoded = String::new();
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || byte == b'-' {
            encoded.push(char::from(byte));
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    encoded
}
