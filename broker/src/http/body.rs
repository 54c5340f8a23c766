//! Streams bodies from one hop to the next.
//!
//! hyper polls a body only when its peer can take more. So the exchange's own task does the
//! reading, and a peer that stops reading cannot delay a revocation.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;

use super::head;
use crate::dial::Failure;
use crate::gate::{Direction, Pass};
use crate::journal::Entry;

/// A body on its way out. It fails, and never just ends, if its [`Pump`] stops early.
pub(super) struct Outgoing {
    /// `None` in the channel marks the end; without a channel the end was reached.
    frames: Option<mpsc::Receiver<Option<Frame<Bytes>>>>,
    length: Option<u64>,
}

pub(super) struct Pump {
    source: Incoming,
    frames: mpsc::Sender<Option<Frame<Bytes>>>,
}

/// How a pump came to stop without an error.
#[derive(PartialEq)]
pub(super) enum Pumped {
    Whole,
    /// The receiving side wanted no more.
    Abandoned,
}

pub(super) fn pipe(source: Incoming) -> (Outgoing, Pump) {
    let (frames, receiver) = mpsc::channel(1);
    let outgoing = Outgoing {
        frames: (!source.is_end_stream()).then_some(receiver),
        length: length(&source),
    };
    (outgoing, Pump { source, frames })
}

pub(super) fn length(body: &Incoming) -> Option<u64> {
    if body.is_end_stream() {
        return Some(0);
    }
    body.size_hint().exact()
}

impl Pump {
    pub async fn run(
        &mut self,
        direction: Direction,
        pass: &Pass,
        entry: &Entry,
    ) -> Result<Pumped, Failure> {
        while !self.source.is_end_stream() {
            let frame = tokio::select! {
                biased;
                frame = self.source.frame() => frame,
                () = self.frames.closed() => match self.source.size_hint().exact() {
                    Some(0) => break,
                    _ => return Ok(Pumped::Abandoned),
                },
            };
            let Some(frame) = frame else { break };
            let mut frame = frame?;
            if let Some(trailers) = frame.trailers_mut() {
                if direction == Direction::Up {
                    head::strip_request_trailers(trailers);
                }
                let size = head::fields_size(trailers);
                pass.carry(direction, size).await?;
                entry.count(direction, size);
                let _ = self.frames.send(Some(frame)).await;
                break;
            }
            let mut data = frame.into_data().unwrap_or_default();
            while !data.is_empty() {
                let part = data.split_to(data.len().min(pass.step(direction)));
                let size = part.len();
                pass.carry(direction, size).await?;
                if self.frames.send(Some(Frame::data(part))).await.is_err() {
                    return Ok(Pumped::Abandoned);
                }
                entry.count(direction, size);
            }
        }
        // A receiver that knew the length has already left.
        let _ = self.frames.send(None).await;
        Ok(Pumped::Whole)
    }

    pub fn into_source(self) -> Incoming {
        self.source
    }
}

impl Outgoing {
    pub fn empty() -> Outgoing {
        Outgoing {
            frames: None,
            length: Some(0),
        }
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(frames) = &mut self.frames else {
            return Poll::Ready(None);
        };
        Poll::Ready(match ready!(frames.poll_recv(context)) {
            Some(Some(frame)) => {
                let size = frame.data_ref().map_or(0, Bytes::len) as u64;
                self.length = self.length.map(|left| left.saturating_sub(size));
                Some(Ok(frame))
            }
            Some(None) => {
                self.frames = None;
                None
            }
            None => Some(Err(io::Error::other("the body was cut short"))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.frames.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
