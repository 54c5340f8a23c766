//! Decisions and audit entries as OpenTelemetry's log records and spans.

use std::time::{Duration, SystemTime};

use opentelemetry::logs::{AnyValue, LogRecord, Logger, Severity};
use opentelemetry::trace::{
    Span, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId,
    TraceState,
};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::logs::{SdkLogRecord, SdkLogger};
use opentelemetry_sdk::trace::SdkTracer;
use postern_api::wire::Action;
use postern_netpolicy::{Attribution, Record, Target, Verdict};

pub struct Emitter {
    pub logger: Option<SdkLogger>,
    pub tracer: Option<SdkTracer>,
}

impl Emitter {
    /// Traffic that has ended gets a span too, to which its log record points.
    pub fn decision(&self, record: &Record) {
        let target = record.to_target();
        let attributes = attributes_of(record, target.as_ref());
        let span = self
            .tracer
            .as_ref()
            .and_then(|tracer| span_of(tracer, record, target.as_ref(), &attributes));
        let Some(logger) = &self.logger else {
            return;
        };
        let body = format!("{} {}", record.verdict, record.target);
        let is_refused = record.verdict == Verdict::Deny;
        let mut entry = log_record(
            logger,
            "postern.decision",
            record.time.into(),
            is_refused,
            body,
        );
        for KeyValue { key, value, .. } in attributes {
            entry.add_attribute(
                key,
                match value {
                    Value::I64(number) => AnyValue::Int(number),
                    text => text.to_string().into(),
                },
            );
        }
        if let Some(span) = span {
            entry.set_trace_context(span.trace_id(), span.span_id(), Some(span.trace_flags()));
        }
        logger.emit(entry);
    }

    pub fn action(&self, action: &Action) {
        let Some(logger) = &self.logger else {
            return;
        };
        let mut entry = log_record(
            logger,
            "postern.audit",
            action.time.into(),
            action.status >= 400,
            action.action.clone(),
        );
        entry.add_attribute("postern.owner", action.owner.clone());
        entry.add_attribute("postern.key", action.key.clone());
        entry.add_attribute("http.response.status_code", i64::from(action.status));
        entry.add_attributes(action.sandbox.clone().map(|id| ("postern.sandbox", id)));
        entry.add_attributes(
            action
                .detail
                .as_ref()
                .map(|it| ("postern.detail", it.to_string())),
        );
        logger.emit(entry);
    }
}

fn log_record(
    logger: &SdkLogger,
    event: &'static str,
    time: SystemTime,
    is_refused: bool,
    body: String,
) -> SdkLogRecord {
    let severity = if is_refused {
        Severity::Warn
    } else {
        Severity::Info
    };
    let mut entry = logger.create_log_record();
    entry.set_event_name(event);
    entry.set_timestamp(time);
    entry.set_severity_number(severity);
    entry.set_severity_text(severity.name());
    entry.set_body(body.into());
    entry
}

fn span_of(
    tracer: &SdkTracer,
    record: &Record,
    target: Option<&Target>,
    attributes: &[KeyValue],
) -> Option<SpanContext> {
    let end = SystemTime::from(record.time);
    let start = end.checked_sub(Duration::from_millis(record.duration_ms?))?;
    let name = match (&record.operation, target) {
        (Some(operation), _) => operation.clone(),
        (None, Some(Target::Request { method, .. })) => method.clone(),
        _ => record.layer.to_string(),
    };
    let parent = record.traceparent.as_deref().and_then(parent_in);
    let context = parent.map_or_else(Context::new, |it| {
        Context::new().with_remote_span_context(it)
    });
    let mut span = SpanBuilder::from_name(name)
        .with_kind(SpanKind::Client)
        .with_start_time(start)
        .with_attributes(attributes.iter().cloned())
        .start_with_context(tracer, &context);
    if record.verdict == Verdict::Deny || record.status.is_some_and(|it| it >= 400) {
        span.set_status(Status::error(record.outcome.clone().unwrap_or_default()));
    }
    span.end_with_timestamp(end);
    Some(span.span_context().clone())
}

/// Sampled whatever the guest says, so that it cannot hide a call.
fn parent_in(traceparent: &str) -> Option<SpanContext> {
    let mut parts = traceparent.split('-').skip(1);
    let trace = TraceId::from_hex(parts.next()?).ok()?;
    let span = SpanId::from_hex(parts.next()?).ok()?;
    Some(SpanContext::new(
        trace,
        span,
        TraceFlags::SAMPLED,
        true,
        TraceState::NONE,
    ))
    .filter(SpanContext::is_valid)
}

/// Under the names of the semantic conventions, where those have one.
fn attributes_of(record: &Record, target: Option<&Target>) -> Vec<KeyValue> {
    let attribution = record.attribution.as_ref().map(Attribution::for_export);
    let attribution = attribution.as_deref();
    let request = match target {
        Some(Target::Request { method, path, .. }) => Some((method, path)),
        _ => None,
    };
    let texts = [
        ("postern.sandbox", Some(record.sandbox.clone())),
        ("postern.owner", attribution.map(|it| it.owner.clone())),
        ("postern.key", attribution.and_then(|it| it.key.clone())),
        ("postern.name", attribution.and_then(|it| it.name.clone())),
        ("postern.layer", Some(record.layer.to_string())),
        ("postern.target", Some(record.target.clone())),
        ("postern.verdict", Some(record.verdict.to_string())),
        ("postern.rule", Some(record.rule.clone())),
        ("postern.credential", record.credential.clone()),
        ("postern.secret", record.secret.clone()),
        ("postern.operation", record.operation.clone()),
        ("postern.outcome", record.outcome.clone()),
        ("server.address", record.host().map(|it| it.to_string())),
        (
            "network.peer.address",
            record.address.map(|it| it.to_string()),
        ),
        (
            "http.request.method",
            request.map(|(method, _)| method.clone()),
        ),
        ("url.path", request.map(|(_, path)| path.clone())),
    ];
    let numbers = [
        (
            "server.port",
            target.and_then(Target::port).map(|(_, port)| port.into()),
        ),
        ("http.response.status_code", record.status.map(i64::from)),
        ("postern.bytes_up", record.bytes_up.try_into().ok()),
        ("postern.bytes_down", record.bytes_down.try_into().ok()),
    ];
    let texts = texts
        .into_iter()
        .filter_map(|(key, text)| Some(KeyValue::new(key, text?)));
    let numbers = numbers
        .into_iter()
        .filter_map(|(key, number): (_, Option<i64>)| Some(KeyValue::new(key, number?)));
    let labels = attribution.into_iter().flat_map(|it| &it.labels);
    let labels =
        labels.map(|(key, value)| KeyValue::new(format!("postern.label.{key}"), value.clone()));
    texts.chain(numbers).chain(labels).collect()
}
