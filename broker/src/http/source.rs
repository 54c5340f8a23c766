//! A body on its way in, whose start can be read before any of it is passed on.

use std::io;

use bytes::{Bytes, BytesMut};
use futures_util::Stream;
use http::HeaderMap;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Body, Frame, Incoming};

use crate::sandbox::Reserved;

pub(crate) struct Source {
    ahead: BytesMut,
    trailers: Option<HeaderMap>,
    /// `None` once it has ended.
    rest: Option<Either<Incoming, BoxBody<Bytes, io::Error>>>,
    /// Pays for `ahead`.
    pub reserved: Option<Reserved>,
}

impl Source {
    pub fn new(body: Incoming) -> Source {
        Source::of(Either::Left(body))
    }

    pub fn of_stream(
        frames: impl Stream<Item = io::Result<Frame<Bytes>>> + Send + Sync + 'static,
    ) -> Source {
        Source::of(Either::Right(BoxBody::new(StreamBody::new(frames))))
    }

    fn of(body: Either<Incoming, BoxBody<Bytes, io::Error>>) -> Source {
        Source {
            ahead: BytesMut::new(),
            trailers: None,
            rest: Some(body),
            reserved: None,
        }
    }

    /// Of what has not been passed on, if it is known.
    pub fn length(&self) -> Option<u64> {
        let rest = match &self.rest {
            // Trailers need a body of no stated length to follow.
            _ if self.trailers.is_some() => return None,
            Some(rest) if !rest.is_end_stream() => rest.size_hint().exact()?,
            _ => 0,
        };
        Some(rest.saturating_add(self.ahead.len() as u64))
    }

    pub fn is_finished(&self) -> bool {
        self.ahead.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    /// Reads on, and returns the bytes that this added. `None` at the end.
    pub async fn read_ahead(&mut self) -> io::Result<Option<Bytes>> {
        match self.receive().await?.map(Frame::into_data) {
            Some(Ok(data)) => {
                self.ahead.extend_from_slice(&data);
                Ok(Some(data))
            }
            other => {
                let trailers = other.and_then(|frame| frame.err()?.into_trailers().ok());
                self.trailers = self.trailers.take().or(trailers);
                self.rest = None;
                Ok(None)
            }
        }
    }

    /// The whole body. Fails with `FileTooLarge` if it is longer than `limit`.
    pub async fn read_all(&mut self, limit: usize) -> io::Result<&[u8]> {
        while self.length().unwrap_or(self.ahead.len() as u64) <= limit as u64 {
            if self.read_ahead().await?.is_none() {
                return Ok(&self.ahead);
            }
        }
        Err(io::ErrorKind::FileTooLarge.into())
    }

    /// What has been read ahead.
    pub fn start(&self) -> &[u8] {
        &self.ahead
    }

    /// In place of what [`Source::read_all`] has read.
    pub fn replace(&mut self, whole: &[u8]) {
        self.ahead = whole.into();
    }

    pub async fn frame(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        if !self.ahead.is_empty() {
            return Ok(Some(Frame::data(std::mem::take(&mut self.ahead).freeze())));
        }
        self.reserved = None;
        match self.trailers.take() {
            Some(trailers) => Ok(Some(Frame::trailers(trailers))),
            None => self.receive().await,
        }
    }

    pub async fn discard(&mut self) {
        while let Ok(Some(_)) = self.frame().await {}
    }

    async fn receive(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        let Some(rest) = &mut self.rest else {
            return Ok(None);
        };
        let frame = rest.frame().await.transpose().map_err(io::Error::other)?;
        if frame.is_none() {
            self.rest = None;
        }
        Ok(frame)
    }
}
