//! Verdicts that a guest learns before the log does: the kernel's, which wait in a socket.

use std::collections::HashMap;
use std::sync::Weak;

use parking_lot::Mutex;

pub(crate) trait Feed: Send + Sync {
    /// Records what is waiting, as far as the sandbox's quota goes.
    fn catch_up(&self);
}

/// By sandbox.
#[derive(Default)]
pub(super) struct Feeds(Mutex<HashMap<String, Vec<Weak<dyn Feed>>>>);

impl Feeds {
    pub fn add(&self, sandbox: &str, feed: Weak<dyn Feed>) {
        let mut feeds = self.0.lock();
        // Only when the map would grow, so that adding takes constant time on average.
        if feeds.len() == feeds.capacity() {
            feeds.retain(|_, own| own.iter().any(is_open));
            let open = feeds.len();
            feeds.reserve(open);
        }
        let own = feeds.entry(sandbox.to_owned()).or_default();
        own.retain(is_open);
        own.push(feed);
    }

    pub fn catch_up(&self, sandbox: &str) {
        let own = self.0.lock().get(sandbox).cloned().unwrap_or_default();
        let open = own.iter().filter_map(Weak::upgrade);
        open.for_each(|feed| feed.catch_up());
    }

    pub fn sandboxes(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

fn is_open(feed: &Weak<dyn Feed>) -> bool {
    feed.strong_count() > 0
}
