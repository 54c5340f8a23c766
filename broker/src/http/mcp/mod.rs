//! Reads the JSON-RPC messages of the Model Context Protocol, and refuses them in kind.

mod events;
mod listing;
mod streams;

use http::{HeaderMap, Method, request};
use postern_netpolicy::{Call, CallKind, Dialect, Operation};
use serde_json::{Value, json};

use super::calls::{Batch, Object, Obstacle, Reading, loose};
pub(crate) use events::Events;
pub(crate) use listing::{Listing, without_tools};
pub(crate) use streams::EventStreams;

const KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const CALL_TOOL: &str = "tools/call";
const MAX_ID_BYTES: usize = 256;
/// Outside the range that JSON-RPC and MCP reserve.
const REFUSED: i32 = -31_403;

pub(super) fn read(head: &request::Parts, body: &str) -> Result<Reading, Obstacle> {
    // Some frameworks merge the URL's parameters into the body's.
    let pairs = head.uri.query().unwrap_or_default().split(['&', ';']);
    for (name, _) in pairs.flat_map(|pair| form_urlencoded::parse(pair.as_bytes())) {
        let stem = name.split(['[', '.']).next().unwrap_or_default();
        if ["method", "params", "name"]
            .iter()
            .any(|key| loose(stem).eq(key.bytes()))
        {
            return Err("its URL has a parameter that could replace the body's".into());
        }
    }
    let mut reading = Reading::empty(Dialect::Mcp);
    if head.method != Method::POST {
        return Ok(reading);
    }
    let batch = Batch::parse(body)?;
    reading.is_batch = batch.is_array;
    for message in &batch.objects {
        let call = call_in(message)?;
        check_headers(&head.headers, &call)?;
        let id = message
            .get("id")
            .filter(|_| message.get("method").is_some());
        if id.is_some_and(|it| it.get().len() > MAX_ID_BYTES || it.get().starts_with(['{', '['])) {
            return Err("its id is no short string or number".into());
        }
        reading.ids.extend(id.map(ToOwned::to_owned));
        reading.operations.push(Operation::Call(call));
    }
    Ok(reading)
}

fn call_in(message: &Object<'_>) -> Result<Call, Obstacle> {
    message.check_keys(&KEYS)?;
    if message.text("jsonrpc")?.as_deref() != Some("2.0") {
        return Err("it is not JSON-RPC 2.0".into());
    }
    let has = |key| message.0.iter().any(|(own, _)| *own == key);
    let (kind, name) = match (message.text("method")?, has("result") || has("error")) {
        (None, true) if !has("params") => (CallKind::Method, Call::RESPONSE.into()),
        (Some(method), false) if method == CALL_TOOL => {
            let params = message.get("params").ok_or("it names no tool")?;
            (
                CallKind::Tool,
                Object::parse(params.get())?
                    .text("name")?
                    .ok_or("it names no tool")?,
            )
        }
        (Some(method), false)
            if loose(&method).eq(loose(CALL_TOOL)) || method == Call::RESPONSE =>
        {
            return Err("its method is misspelt".into());
        }
        (Some(method), false) => (CallKind::Method, method),
        _ => return Err("it is neither a request nor a response".into()),
    };
    Call::new(kind, &name).map_err(|error| error.to_string())
}

/// A load balancer may route by these, which repeat the body.
fn check_headers(headers: &HeaderMap, call: &Call) -> Result<(), Obstacle> {
    let is_tool = call.kind() == CallKind::Tool;
    for (name, value) in headers
        .iter()
        .filter(|(name, _)| name.as_str().starts_with("mcp"))
    {
        let expected = match name.as_str() {
            "mcp-method" | "mcp_method" if is_tool => CALL_TOOL,
            "mcp-method" | "mcp_method" => call.name(),
            "mcp-name" | "mcp_name" if is_tool => call.name(),
            _ => continue,
        };
        if value != expected {
            return Err(format!("its {name} header differs from its body"));
        }
    }
    Ok(())
}

/// The parameters of each message in a body that was [`read`], without what differs in a retry.
pub(super) fn parameters(body: &[u8]) -> String {
    let batch = str::from_utf8(body)
        .ok()
        .and_then(|it| Batch::parse(it).ok());
    let of_message = |message: &Object<'_>| {
        lasting_part(message.get("params").map_or("{}", |it| it.get()), false)
    };
    let messages = batch.iter().flat_map(|it| &it.objects);
    Vec::from_iter(messages.map(of_message)).join("\n")
}

fn lasting_part(text: &str, is_meta: bool) -> String {
    let Ok(Object(entries)) = Object::parse(text) else {
        return text.to_owned();
    };
    let lasting = entries.iter().filter_map(|(key, value)| {
        let value = match *key {
            "progressToken" | "traceparent" | "tracestate" | "baggage" if is_meta => return None,
            "_meta" if !is_meta => Some(lasting_part(value.get(), true)).filter(|it| it != "{}")?,
            _ => value.get().into(),
        };
        Some(format!("\"{key}\":{value}"))
    });
    format!("{{{}}}", Vec::from_iter(lasting).join(","))
}

/// An error for each request in it, on one line.
pub(super) fn errors(reading: &Reading, message: &str, data: &Value) -> String {
    let error = json!({"code": REFUSED, "message": message, "data": data});
    let errors = reading
        .ids
        .iter()
        .map(|id| format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#));
    let errors = Vec::from_iter(errors).join(",");
    if reading.is_batch {
        format!("[{errors}]")
    } else {
        errors
    }
}
