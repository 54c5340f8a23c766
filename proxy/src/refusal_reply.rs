//! A refusal in the form that its client can read.

use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderName, LOCATION, RETRY_AFTER};
use pingora_http::RequestHeader;
use serde_json::{Value, json};

use crate::admission::is_agent_call;
use crate::browser::{self, Site};
use crate::framing::is_grpc;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::route::{AGENT_PORT, Target};
use crate::{Listener, page};

const SHOULD_RETRY: HeaderName = HeaderName::from_static("should-retry");

impl Refusal {
    /// A page for a person, a status for gRPC, and JSON for any other program.
    pub fn reply(&self, request: &RequestHeader, site: Option<Site<'_>>) -> Reply {
        let reply = if is_grpc(request) {
            self.grpc_status()
        } else if browser::accepts_html(&request.headers) || *self == Self::StillWaking {
            page::refusal(self, request, site)
        } else {
            let body = self.body(site.map(|site| site.target), request.uri.path());
            Reply::new(self.status()).with_body("application/json", format!("{body}\n"))
        };
        match self {
            Self::Busy | Self::TooManyGuesses | Self::StillWaking => reply.with(RETRY_AFTER, "1"),
            Self::WokenTooOften(seconds) => reply.with(RETRY_AFTER, seconds.to_string()),
            Self::OverLimit(_) => reply.with(SHOULD_RETRY, "false"),
            Self::Misaddressed => match site {
                Some(site) => reply.with(LOCATION, site.url_of(request)),
                None => reply,
            },
            _ => reply,
        }
    }

    fn grpc_status(&self) -> Reply {
        let code = match self.status().as_u16() {
            400 | 431 => "3",
            401 => "16",
            402 | 429 => "8",
            403 => "7",
            404 => "12",
            _ => "14",
        };
        Reply::new(StatusCode::OK)
            .with(CONTENT_TYPE, "application/grpc")
            .with(HeaderName::from_static("grpc-status"), code)
            .with(HeaderName::from_static("grpc-message"), self.to_string())
    }

    fn body(&self, target: Option<&Target>, path: &str) -> Value {
        let mut body = json!({"code": self.status().as_u16(), "message": self.to_string()});
        let Some(target) = target else { return body };
        body["sandboxId"] = json!(target.id);
        let is_for_agent = target.port == AGENT_PORT;
        if matches!(self, Self::PortClosed(..)) {
            body["error_code"] = json!("port_closed");
        }
        match self {
            Self::PortClosed(port, Some(listeners)) => {
                let describe = |listener: &Listener| {
                    let Listener { port, address, .. } = listener;
                    json!({"port": port, "address": address, "process": listener.process})
                };
                body["port"] = json!(port);
                body["listening"] = listeners.iter().map(describe).collect();
            }
            Self::PortClosed(port, None) | Self::Unreachable(port) => body["port"] = json!(port),
            Self::OverLimit(code) => body["error_code"] = json!(code),
            // Connect clients expect a named code.
            Self::AccessToken if is_for_agent && is_agent_call(path) => {
                body["code"] = json!("unauthenticated");
            }
            // The cause may describe the host, so only the sandbox's owner sees it.
            Self::WakeFailed(cause) if is_for_agent => {
                body["message"] = json!(format!("The sandbox could not be woken: {cause}"));
            }
            _ => {}
        }
        body
    }
}
