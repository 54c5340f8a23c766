//! Many requests at once on one HTTP/2 connection to the front door.

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2::handshake;
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_harness::{Namespace, within_deadline};
use tokio::net::TcpStream;

use crate::support::Answer;

/// Each path gets a stream. One more is cancelled while they run.
pub fn get_all(from: &Namespace, host: &str, token: &str, paths: &[String]) -> Result<Vec<Answer>> {
    from.run(within_deadline("answers over HTTP/2", async {
        let stream = TokioIo::new(TcpStream::connect("127.0.0.1:7070").await?);
        let (sender, connection) = handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        let send = |path: &str| {
            let request = http::Request::get(format!("http://{host}{path}"));
            let request = request.header("postern-traffic-token", token);
            let request = request.body(Empty::<Bytes>::new()).unwrap();
            sender.clone().send_request(request)
        };
        let cancelled = send("/echo/cancelled");
        let responses = Vec::from_iter(paths.iter().map(|path| send(path)));
        tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..5))).await;
        drop(cancelled);
        let read = responses.into_iter().map(async |response| {
            let response = response.await?;
            let status = response.status().as_u16();
            let body = response.into_body().collect().await?.to_bytes();
            let body = String::from_utf8_lossy(&body).into_owned();
            anyhow::Ok(Answer { status, body })
        });
        try_join_all(read).await
    }))?
}
