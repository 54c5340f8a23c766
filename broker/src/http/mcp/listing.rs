//! Takes the tools that a guest may not call out of the answers to `tools/list`.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Uri};
use hyper::body::Frame;
use postern_netpolicy::{Call, CallKind, Operation, Target};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::events::{Event, Events};
use crate::gate::Claim;
use crate::http::head::tokens;
use crate::http::source::Source;
use crate::sandbox::{Reserved, Sandbox};

/// Of one event, or of a whole answer in JSON.
const MAX_MESSAGE: usize = 32 << 20;
/// Up to this much of a message is held without a part of the sandbox's budget.
const SMALL_MESSAGE: usize = 256 << 10;
const MAX_ENDPOINT: usize = 2048;

/// The body of one response, on its way through the filter.
pub(crate) struct Listing {
    sandbox: Arc<Sandbox>,
    /// A POST to the endpoint.
    claim: Claim,
    body: Source,
    /// `None` for JSON.
    events: Option<Events>,
    json: Vec<u8>,
    reserved: Option<Reserved>,
    refusals: Option<mpsc::Receiver<String>>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    result: Option<Tools<'a>>,
}

#[derive(Deserialize)]
struct Tools<'a> {
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
}

impl Listing {
    /// Leaves a body of any other type as it is.
    pub fn filter(
        sandbox: &Arc<Sandbox>,
        claim: &Claim,
        headers: &mut HeaderMap,
        body: Source,
    ) -> io::Result<Source> {
        let is = |kind| {
            tokens(headers, CONTENT_TYPE.as_str())
                .any(|it| it.to_ascii_lowercase().starts_with(kind))
        };
        let is_stream = is("text/event-stream");
        if body.is_finished() || !(is_stream || is("application/json")) {
            return Ok(body);
        }
        if tokens(headers, CONTENT_ENCODING.as_str()).any(|coding| coding != "identity") {
            return Err(io::Error::other(
                "the MCP server compressed its answer unasked, so its tools cannot be read",
            ));
        }
        headers.remove(CONTENT_LENGTH);
        let mut claim = claim.clone();
        if let Target::Request { method, .. } = &mut claim.target {
            *method = "POST".into();
        }
        let listing = Listing {
            sandbox: sandbox.clone(),
            claim,
            body,
            events: is_stream.then(Events::default),
            json: Vec::new(),
            reserved: None,
            refusals: None,
        };
        Ok(Source::of_stream(stream::try_unfold(
            listing,
            |mut listing| async {
                let piece = listing.next().await?;
                Ok(piece.map(|piece| (Frame::data(Bytes::from(piece)), listing)))
            },
        )))
    }

    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            self.pay().await?;
            let frame = tokio::select! {
                frame = self.body.frame() => frame?,
                Some(refusal) = async { self.refusals.as_mut()?.recv().await } => {
                    return Ok(Some(format!("event: message\ndata: {refusal}\n\n").into()));
                }
            };
            // A client drops an event that the stream ends in.
            let Some(Ok(data)) = frame.map(Frame::into_data) else {
                let json = std::mem::take(&mut self.json);
                let filtered = str::from_utf8(&json)
                    .ok()
                    .and_then(|it| self.without_denied(it));
                return Ok(Some(filtered.map_or(json, Vec::from)).filter(|it| !it.is_empty()));
            };
            match self.events.as_mut().map(|events| events.feed(&data)) {
                None => self.json.extend_from_slice(&data),
                Some(events) if events.is_empty() => {}
                Some(events) => {
                    return Ok(Some(
                        events.into_iter().flat_map(|it| self.pass(it).0).collect(),
                    ));
                }
            }
        }
    }

    async fn pay(&mut self) -> io::Result<()> {
        match self.events.as_ref().map_or(self.json.len(), Events::len) {
            ..=SMALL_MESSAGE => self.reserved = None,
            length if length <= MAX_MESSAGE && self.reserved.is_some() => {}
            length if length <= MAX_MESSAGE => {
                self.reserved = Some(self.sandbox.memory_budget.reserve(2 * MAX_MESSAGE).await)
            }
            _ => {
                return Err(io::Error::other(
                    "a message of the MCP server's is over 32 MiB",
                ));
            }
        }
        Ok(())
    }

    fn pass(&mut self, event: Event) -> Event {
        let data = event.field("data").unwrap_or_default();
        if self.refusals.is_none()
            && (1..=MAX_ENDPOINT).contains(&data.len())
            && event.field("event").as_deref() == Some("endpoint")
        {
            self.follow_endpoint(data);
            return event;
        }
        match self.without_denied(&data) {
            Some(data) => event.with_data(&data),
            None => event,
        }
    }

    /// In the older transport, calls go to another path than the stream's.
    fn follow_endpoint(&mut self, endpoint: String) {
        let Target::Request { host, path, .. } = &mut self.claim.target else {
            return;
        };
        if let Some(uri) = endpoint
            .parse::<Uri>()
            .ok()
            .filter(|it| it.path().starts_with('/'))
        {
            *path = uri.path().into();
        }
        self.refusals = Some(self.sandbox.event_streams.open(host.clone(), endpoint));
    }

    fn without_denied(&self, json: &str) -> Option<String> {
        without_tools(json, |name| {
            let Ok(call) = Call::new(CallKind::Tool, name) else {
                return true;
            };
            let verdict = self
                .sandbox
                .gate
                .judge(&self.claim.performing(&[Operation::Call(call)]));
            verdict.is_err_and(|refusal| !refusal.is_question())
        })
    }
}

/// `None` if it lists no tools. All else stays byte for byte, so that the mask still finds a secret.
pub(crate) fn without_tools(json: &str, is_denied: impl Fn(&str) -> bool) -> Option<String> {
    let messages: Vec<Message> = if json.trim_start().starts_with('[') {
        serde_json::from_str(json).ok()?
    } else {
        vec![serde_json::from_str(json).ok()?]
    };
    let mut filtered = String::new();
    let mut rest = 0;
    for list in messages.iter().filter_map(|it| it.result.as_ref()?.tools) {
        let mut tools: Vec<&RawValue> = serde_json::from_str(list.get()).ok()?;
        tools.retain(|it| {
            serde_json::from_str::<Tool>(it.get()).is_ok_and(|tool| !is_denied(&tool.name))
        });
        let start = list.get().as_ptr().addr() - json.as_ptr().addr();
        filtered += &json[rest..start];
        filtered += &serde_json::to_string(&tools).ok()?;
        rest = start + list.get().len();
    }
    (rest > 0).then(|| filtered + &json[rest..])
}
