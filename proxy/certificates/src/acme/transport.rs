//! HTTPS to the authority, bounded in time and size.

use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};

use crate::client::https_client;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY: usize = 1024 * 1024;

#[derive(Clone)]
pub(super) struct Transport(reqwest::Client);

impl Transport {
    pub fn new(extra_roots: &[PathBuf]) -> Result<Transport> {
        let client = https_client(extra_roots)?.https_only(true).timeout(TIMEOUT);
        Ok(Transport(client.build()?))
    }

    async fn send(self, request: http::Request<BodyWrapper<Bytes>>) -> Result<BytesResponse> {
        let (head, body) = request.into_parts();
        let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
        let response = http::Response::from(self.0.execute(request.try_into()?).await?);
        Ok(response.map(|body| Limited::new(body, MAX_REPLY)).into())
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let reply = self.clone().send(request);
        // `Error::Other` would hide the causes.
        Box::pin(async {
            reply
                .await
                .map_err(|error| Error::Other(format!("{error:#}").into()))
        })
    }
}
