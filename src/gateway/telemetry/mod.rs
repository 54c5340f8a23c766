//! Exports decisions and audit entries over OTLP, as the standard `OTEL_*` variables say.

mod events;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use opentelemetry::logs::LoggerProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{LogExporter, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{self, BatchLogProcessor, SdkLoggerProvider};
use opentelemetry_sdk::trace::{self, BatchSpanProcessor, SdkTracerProvider};
use postern_api::Api;
use tokio::sync::broadcast::error::RecvError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::home::variable;
use events::Emitter;
use transport::Transport;

const NAME: &str = "postern";
/// The library's default holds less than one sandbox's burst.
const QUEUE_LENGTH: usize = 16_384;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Which are to be exported.
#[derive(Clone, Copy, Default)]
pub struct Signals {
    logs: bool,
    traces: bool,
}

#[derive(Default)]
pub struct Telemetry {
    closing: CancellationToken,
    task: TaskTracker,
}

impl Signals {
    pub fn from_environment() -> Result<Signals> {
        Ok(Signals {
            logs: is_wanted("LOGS")?,
            traces: is_wanted("TRACES")?,
        })
    }
}

fn is_wanted(signal: &str) -> Result<bool> {
    let setting = |name| {
        let names = [
            format!("OTEL_EXPORTER_OTLP_{signal}_{name}"),
            format!("OTEL_EXPORTER_OTLP_{name}"),
        ];
        names
            .into_iter()
            .find_map(|name| Some((variable(&name)?, name)))
    };
    let is_wanted = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        _ if variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) => {
            false
        }
        Some(exporters) => exporters
            .split(',')
            .any(|it| it.trim().eq_ignore_ascii_case("otlp")),
        None => setting("ENDPOINT").is_some(),
    };
    if let Some((protocol, name)) = setting("PROTOCOL").filter(|_| is_wanted) {
        ensure!(
            protocol.eq_ignore_ascii_case("http/protobuf"),
            "{name} is {protocol:?}, but Postern exports only http/protobuf; set that and the collector's HTTP port, usually 4318, or set OTEL_SDK_DISABLED=true"
        );
    }
    Ok(is_wanted)
}

impl Telemetry {
    pub fn start(signals: Signals, api: &Arc<Api>, extra_roots: &[PathBuf]) -> Result<Telemetry> {
        let telemetry = Telemetry::default();
        if !signals.logs && !signals.traces {
            return Ok(telemetry);
        }
        let transport = Transport::new(extra_roots, &api.metrics)?;
        let logs = signals
            .logs
            .then(|| logger_provider(transport.clone()))
            .transpose();
        let traces = signals
            .traces
            .then(|| tracer_provider(transport.clone()))
            .transpose();
        let (logs, traces) = (
            logs.context("cannot export logs; see the OTEL_* variables")?,
            traces.context("cannot export traces; see the OTEL_* variables")?,
        );
        let emitter = Emitter {
            logger: logs.as_ref().map(|it| it.logger(NAME)),
            tracer: traces.as_ref().map(|it| it.tracer(NAME)),
        };
        let (mut decisions, mut actions) = (api.log.subscribe(), api.audit.subscribe());
        let closing = telemetry.closing.clone();
        telemetry.task.spawn(async move {
            loop {
                // What is there goes out before the end counts.
                let outcome = tokio::select! {
                    biased;
                    action = actions.recv() => action.map(|it| emitter.action(&it)),
                    decision = decisions.recv() => decision.map(|it| emitter.decision(&it)),
                    () = closing.cancelled() => break,
                };
                match outcome {
                    Ok(()) => {}
                    Err(RecvError::Lagged(missed)) => {
                        transport.fail(&format!("{missed} records went by too fast"))
                    }
                    Err(RecvError::Closed) => break,
                }
            }
            // The transport has reported whatever fails here.
            let flush = move || (logs.map(|it| it.shutdown()), traces.map(|it| it.shutdown()));
            let _ = tokio::task::spawn_blocking(flush).await;
        });
        Ok(telemetry)
    }

    /// Sends what is left, unless the collector is slow.
    pub async fn close(&self) {
        self.closing.cancel();
        self.task.close();
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.task.wait()).await;
    }
}

fn logger_provider(transport: Transport) -> Result<SdkLoggerProvider> {
    let exporter = LogExporter::builder()
        .with_http()
        .with_http_client(transport)
        .build()?;
    let mut batches = logs::BatchConfigBuilder::default();
    if variable("OTEL_BLRP_MAX_QUEUE_SIZE").is_none() {
        batches = batches.with_max_queue_size(QUEUE_LENGTH);
    }
    let processor = BatchLogProcessor::builder(exporter).with_batch_config(batches.build());
    Ok(SdkLoggerProvider::builder()
        .with_resource(resource())
        .with_log_processor(processor.build())
        .build())
}

fn tracer_provider(transport: Transport) -> Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder()
        .with_http()
        .with_http_client(transport)
        .build()?;
    let mut batches = trace::BatchConfigBuilder::default();
    if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
        batches = batches.with_max_queue_size(QUEUE_LENGTH);
    }
    let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batches.build());
    Ok(SdkTracerProvider::builder()
        .with_resource(resource())
        .with_span_processor(processor.build())
        .build())
}

fn resource() -> Resource {
    let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    if variable("OTEL_SERVICE_NAME").is_some() || attributes.contains("service.name") {
        return Resource::builder().build();
    }
    Resource::builder().with_service_name(NAME).build()
}
