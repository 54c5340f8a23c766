//! Files' content, in and out.

mod download;
mod draft;
mod form;
mod range;
mod tree;
mod upload;

pub(crate) use download::download;
pub(super) use tree::{TAR, receive_tree, send_tree};
pub(crate) use upload::upload;

use hyper::body::Incoming;

use super::Threads;
use crate::body::Reader;
use crate::rpc::Error;

/// Lets `work` read a request's body on a thread, and discards what it leaves.
async fn consume<T: Send + 'static>(
    threads: &Threads,
    body: Incoming,
    work: impl FnOnce(&mut Reader) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let mut reader = Reader::new(body);
    let (outcome, reader) = threads.run(move || Ok((work(&mut reader), reader))).await?;
    reader.drain().await;
    outcome
}
