//! How requests get to an agent.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::error::{Error, Result};

const PIECE_BYTES: usize = 256 << 10;
const MAX_BUFFER_BYTES: usize = 64 << 10;
const WAITING_PIECES: usize = 4;
const MAX_TUNNEL_HEAD: usize = 1024;

pub type Body = BoxBody<Bytes, io::Error>;

#[async_trait::async_trait]
pub trait Transport: Send {
    /// The request has only a path. A refusal is an answer like any other, or an [`Error::Refused`].
    async fn send(&mut self, request: Request<Body>) -> Result<Response<Body>>;
}

/// A connection to the agent's own port, as only the gateway has it.
pub struct Connection(SendRequest<Body>);

impl Connection {
    pub async fn over(stream: TcpStream) -> Result<Connection> {
        stream.set_nodelay(true).map_err(Error::unreachable)?;
        let handshake = Builder::new()
            .max_buf_size(MAX_BUFFER_BYTES)
            .handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(Error::unreachable)?;
        // It ends with the sender and the last answer's body, and its errors reach those.
        tokio::spawn(connection);
        Ok(Connection(sender))
    }
}

#[async_trait::async_trait]
impl Transport for Connection {
    async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Body>> {
        let host = HeaderValue::from_static("guest");
        request.headers_mut().insert(HOST, host);
        self.0.ready().await.map_err(Error::unreachable)?;
        let answer = self.0.send_request(request).await;
        let answer = answer.map_err(Error::unreachable)?;
        Ok(answer.map(|body| body.map_err(io::Error::other).boxed()))
    }
}

pub fn body_of(bytes: impl Into<Bytes>) -> Body {
    let body = Full::new(bytes.into());
    body.map_err(|never| match never {}).boxed()
}

/// Streams a file from where it stands.
pub fn body_of_file(file: std::fs::File) -> Body {
    let file = tokio::fs::File::from_std(file);
    let pieces = futures_util::stream::try_unfold(file, async |mut file| {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        let length = file.read_buf(&mut piece).await?;
        Ok((length > 0).then(|| (Frame::data(piece.into()), file)))
    });
    StreamBody::new(pieces).boxed()
}

/// A body, and the writer with which a thread fills it. The body ends when that is dropped.
pub fn body_of_writer() -> (impl io::Write + Send, Body) {
    let (pieces, mut waiting) = mpsc::channel(WAITING_PIECES);
    let frames = futures_util::stream::poll_fn(move |context| {
        let piece = waiting.poll_recv(context);
        piece.map(|piece| Some(Ok(Frame::data(piece?))))
    });
    (
        io::BufWriter::with_capacity(PIECE_BYTES, Outgoing(pieces)),
        StreamBody::new(frames).boxed(),
    )
}

struct Outgoing(mpsc::Sender<Bytes>);

impl io::Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(bytes));
        sent.map(|()| bytes.len())
            .map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes a connection to the agent one to a port on the guest's loopback, or to [`crate::SSH_TUNNEL`].
pub async fn tunnel(mut stream: TcpStream, end: &str) -> io::Result<TcpStream> {
    let request = format!(
        "GET /tunnel/{end} HTTP/1.1\r\nHost: guest\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    // Byte by byte, since what follows the head is the server's.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if head.len() == MAX_TUNNEL_HEAD {
            return Err(ErrorKind::InvalidData.into());
        }
        head.push(stream.read_u8().await?);
    }
    if !head.starts_with(b"HTTP/1.1 101 ") {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}
