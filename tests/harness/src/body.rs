//! HTTP bodies for mocks and clients.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Frame;
use tokio::sync::mpsc;

pub type Body = BoxBody<Bytes, std::io::Error>;

/// A body of known length.
pub fn full(content: impl Into<Bytes>) -> Body {
    Full::new(content.into())
        .map_err(|never| match never {})
        .boxed()
}

/// A body that streams what is sent, and ends when the sender is dropped.
pub fn channel() -> (Sender, Body) {
    let (sender, receiver) = mpsc::channel(16);
    (Sender(sender), Streamed(receiver).boxed())
}

#[derive(Clone)]
pub struct Sender(mpsc::Sender<Frame<Bytes>>);

impl Sender {
    /// Fails once the reader has gone.
    pub async fn send(&self, chunk: impl Into<Bytes>) -> anyhow::Result<()> {
        Ok(self.0.send(Frame::data(chunk.into())).await?)
    }

    pub async fn send_trailers(self, trailers: http::HeaderMap) -> anyhow::Result<()> {
        Ok(self.0.send(Frame::trailers(trailers)).await?)
    }

    /// Returns once the reader has gone.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

struct Streamed(mpsc::Receiver<Frame<Bytes>>);

impl hyper::body::Body for Streamed {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|frame| frame.map(Ok))
    }
}
