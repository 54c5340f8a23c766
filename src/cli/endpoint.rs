//! HTTP to a gateway's front door. It holds no API key, so no request to a guest can carry that.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{Method, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use postern_api::wire;
use reqwest::{RequestBuilder, Response, Url, redirect};
use serde_json::Value;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Less than servers wait before they close a connection, so that no call meets that closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_SMALL_REPLY_BYTES: usize = 64 << 10;
const MAX_LINE_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub status: StatusCode,
    pub message: String,
    /// Whether nothing listens on the guest's port.
    pub is_port_closed: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("a line of the reply is over 64 MiB")]
pub struct LineTooLong;

#[derive(Clone)]
pub struct Endpoint {
    pub url: Uri,
    /// Made at the first request, which `guard` may never send.
    http: Arc<OnceLock<reqwest::Client>>,
}

impl Endpoint {
    pub fn new(url: Uri) -> Endpoint {
        let http = Arc::default();
        Endpoint { url, http }
    }

    fn http(&self) -> Result<&reqwest::Client> {
        if let Some(http) = self.http.get() {
            return Ok(http);
        }
        let mut roots = rustls::RootCertStore::empty();
        if self.url.scheme_str() == Some("https") {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let tls = rustls::ClientConfig::builder_with_provider(postern_common::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            // reqwest's defaults would end a tunnel or a copy that stalls for half a minute.
            .tcp_user_timeout(None)
            .tcp_keepalive(None)
            .build()?;
        Ok(self.http.get_or_init(|| http))
    }

    /// `target` is a percent-encoded path, with any query.
    pub fn request(&self, method: Method, target: &str) -> Result<RequestBuilder> {
        let url = Url::parse(&self.url.to_string())?.join(target)?;
        // `Url` resolves dot segments, even encoded ones, which would select another route.
        ensure!(
            target.split('?').next() == Some(url.path()),
            "`.` and `..` are not names"
        );
        Ok(self.http()?.request(method, url))
    }

    /// A request to a port of a sandbox, with the token of its agent.
    pub fn guest_request(
        &self,
        sandbox: &wire::Sandbox,
        port: u16,
        method: Method,
        target: &str,
    ) -> Result<RequestBuilder> {
        let token = sandbox.envd_access_token.as_deref().unwrap_or_default();
        let request = self.request(method, target)?;
        Ok(request
            .header("e2b-sandbox-id", &sandbox.id)
            .header("e2b-sandbox-port", port)
            .header("x-access-token", token))
    }

    /// A status other than success is a [`Refused`]. Boxed, to keep its many callers small.
    pub fn send(&self, request: RequestBuilder) -> BoxFuture<'_, Result<Response>> {
        let url = &self.url;
        Box::pin(async move {
            let response = request.send().await.map_err(|error| {
                let hint = format!("cannot reach the gateway at {url}; is `postern up` running?");
                root_cause(error).context(hint)
            })?;
            let status = response.status();
            if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(response);
            }
            let body = small_json(response).await;
            let is_port_closed = body["error_code"] == "port_closed";
            let message = match body["message"].as_str() {
                Some(message) => message.to_owned(),
                None => format!("{url} answered {status}"),
            };
            bail!(Refused {
                status,
                message,
                is_port_closed
            })
        })
    }
}

/// Reads a streamed reply line by line.
pub struct Lines {
    response: Response,
    buffer: BytesMut,
}

impl Lines {
    pub fn new(response: Response) -> Lines {
        let buffer = BytesMut::new();
        Lines { response, buffer }
    }

    /// With its line feed. `None` at the end, where an unfinished line is dropped.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.buffer[searched..].iter().position(|it| *it == b'\n') {
                return Ok(Some(self.buffer.split_to(searched + at + 1).freeze()));
            }
            searched = self.buffer.len();
            ensure!(searched <= MAX_LINE_BYTES, LineTooLong);
            match self.response.chunk().await.map_err(root_cause)? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    }
}

/// Null if the body is too long, is cut off or is not JSON.
pub async fn small_json(response: Response) -> Value {
    let body = Limited::new(reqwest::Body::from(response), MAX_SMALL_REPLY_BYTES);
    let body = body.collect().await.map(|body| body.to_bytes());
    serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default()
}

/// The status of a [`Refused`].
pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    Some(error.downcast_ref::<Refused>()?.status)
}

/// Without reqwest's own layers, which only repeat the URL.
pub fn root_cause(error: reqwest::Error) -> anyhow::Error {
    anyhow!(anyhow::Error::new(error).root_cause().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_dots_selects_no_other_route() {
        let endpoint = Endpoint::new(Uri::from_static("http://127.0.0.1:7070"));
        let is_accepted = |target: &str| endpoint.request(Method::GET, target).is_ok();
        assert!(is_accepted("/sandboxes/a%2E%2E/wake?name=%2E%2E"));
        assert!(!is_accepted("/sandboxes/%2E%2E/wake"));
        assert!(!is_accepted("/sandboxes/%2E"));
    }
}
