//! The event streams of MCP's older transport. Its clients read answers there only, so a refusal
//! must come that way too.

use parking_lot::Mutex;
use postern_netpolicy::Host;
use tokio::sync::mpsc;

const MAX_QUEUED: usize = 8;

/// One sandbox's open streams, each with its host and the URL to which its client posts.
#[derive(Default)]
pub(crate) struct EventStreams(Mutex<Vec<(Host, String, mpsc::Sender<String>)>>);

impl EventStreams {
    /// The stream is listed until the receiver is dropped.
    pub(super) fn open(&self, host: Host, endpoint: String) -> mpsc::Receiver<String> {
        let (sender, messages) = mpsc::channel(MAX_QUEUED);
        let mut streams = self.0.lock();
        streams.retain(|(.., sender)| !sender.is_closed());
        streams.push((host, endpoint, sender));
        messages
    }

    /// False if no stream belongs to this path and query, or it is not being read.
    pub fn send(&self, host: &Host, posted_to: &str, message: &str) -> bool {
        let streams = self.0.lock();
        // The endpoint may be a whole URL, or a relative one.
        let is_meant =
            |endpoint: &str| endpoint.ends_with(posted_to) || posted_to.ends_with(endpoint);
        let mut meant = streams
            .iter()
            .filter(|(own, endpoint, _)| own == host && is_meant(endpoint));
        meant.any(|(.., sender)| sender.try_send(message.into()).is_ok())
    }
}
