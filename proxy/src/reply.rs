//! A response of the gateway's own.

use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, X_CONTENT_TYPE_OPTIONS,
};
use http::{Method, StatusCode};
use pingora_core::Result;
use pingora_core::protocols::http::HttpTask;
use pingora_http::ResponseHeader;
use pingora_proxy::Session;

pub(crate) struct Reply {
    pub status: StatusCode,
    headers: Vec<(HeaderName, String)>,
    body: String,
}

impl Reply {
    pub fn new(status: StatusCode) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: String::new(),
        }
    }

    pub fn with(mut self, name: HeaderName, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn with_body(self, content_type: &str, body: String) -> Self {
        Self { body, ..self }.with(CONTENT_TYPE, content_type)
    }

    pub async fn send(self, session: &mut Session) -> Result<()> {
        let mut head = ResponseHeader::build(self.status, None)?;
        for (name, value) in self.headers {
            head.append_header(name, value)?;
        }
        if self.status != StatusCode::NO_CONTENT {
            head.insert_header(CONTENT_LENGTH, self.body.len())?;
        }
        head.insert_header(CACHE_CONTROL, "no-store")?;
        head.insert_header(X_CONTENT_TYPE_OPTIONS, "nosniff")?;
        let is_all = self.body.is_empty() || session.req_header().method == Method::HEAD;
        // Only as a task does a head end an HTTP/2 stream, as gRPC needs of a bare status.
        let mut tasks = vec![HttpTask::Header(Box::new(head), is_all)];
        if !is_all {
            tasks.push(HttpTask::Body(Some(self.body.into()), true));
        }
        session.write_response_tasks(tasks).await.map(drop)
    }
}
