//! The exporters' HTTP client. Their threads have no runtime, and the library reports no failure.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use opentelemetry_http::{HttpClient, HttpError};
use postern_certificates::https_client;
use prometheus::{IntCounter, Registry};
use tokio::runtime::Handle;

use crate::home::variable;

const TIMEOUT: Duration = Duration::from_secs(10);
const WARN_EVERY: Duration = Duration::from_secs(60);
const MAX_REPLY: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Transport {
    client: reqwest::Client,
    runtime: Handle,
    failures: IntCounter,
    warned: Arc<Mutex<Option<Instant>>>,
}

impl Transport {
    pub fn new(extra_roots: &[PathBuf], metrics: &Registry) -> Result<Transport> {
        let mut roots = extra_roots.to_vec();
        roots.extend(variable("OTEL_EXPORTER_OTLP_CERTIFICATE").map(PathBuf::from));
        let failures = IntCounter::new("postern_otlp_failures_total", "OTLP exports that failed")?;
        metrics.register(Box::new(failures.clone()))?;
        Ok(Transport {
            client: https_client(&roots)?.timeout(TIMEOUT).build()?,
            runtime: Handle::current(),
            failures,
            warned: Arc::default(),
        })
    }

    pub fn fail(&self, cause: &str) {
        self.failures.inc();
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            *warned = Some(Instant::now());
            tracing::warn!("cannot export over OTLP: {cause}");
        }
    }

    async fn send(self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let response = self.client.execute(request.try_into()?).await;
        let (head, body) =
            http::Response::from(response.map_err(reqwest::Error::without_url)?).into_parts();
        let body = Limited::new(body, MAX_REPLY)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?;
        Ok(http::Response::from_parts(head, body.to_bytes()))
    }
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let outcome = self.runtime.spawn(self.clone().send(request)).await?;
        match &outcome {
            Ok(response) if response.status().is_success() => {}
            Ok(response) => self.fail(&format!("the collector answered {}", response.status())),
            Err(error) => self.fail(&format!("{error:#}")),
        }
        Ok(outcome?)
    }
}
