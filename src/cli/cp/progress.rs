//! One line on a terminal's stderr that says how far a copy has come.

use std::convert::Infallible;
use std::io::{IsTerminal, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use postern_protocol::client::Body;

use crate::cli::output;
use crate::units::show_bytes;

const REFRESH: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Progress {
    done: Arc<AtomicU64>,
    /// An estimate, and perhaps a guest's.
    total: Option<u64>,
    started: Instant,
}

impl Progress {
    pub fn is_shown() -> bool {
        stderr().is_terminal()
    }

    pub fn count(stream: Body, total: Option<u64>) -> (Body, Progress) {
        let progress = Progress {
            done: Arc::default(),
            total,
            started: Instant::now(),
        };
        let done = progress.done.clone();
        let counted = stream.map_frame(move |frame| {
            let length = frame.data_ref().map_or(0, |data| data.len());
            done.fetch_add(length as u64, Ordering::Relaxed);
            frame
        });
        (counted.boxed(), progress)
    }

    pub async fn show(&self) -> Infallible {
        loop {
            let done = self.done.load(Ordering::Relaxed);
            let (copied, rate) = (show_bytes(done), self.rate());
            let line = match self.total.map(|total| total.max(done).max(1)) {
                Some(total) => {
                    let percent = (100.0 * done as f64 / total as f64).floor();
                    format!("{percent:3}%  {copied} of {}  {rate}", show_bytes(total))
                }
                None => format!("{copied}  {rate}"),
            };
            // A line that wraps could not be cleared.
            let width = usize::from(crate::terminal::size(stderr()).cols) - 1;
            draw(&format!("{line:.width$}"));
            tokio::time::sleep(REFRESH).await;
        }
    }

    pub fn finish(self, succeeded: bool) {
        let copied = show_bytes(self.done.load(Ordering::Relaxed));
        if succeeded {
            draw(&format!("Copied {copied} at {}\n", self.rate()));
        } else {
            draw("");
        }
    }

    fn rate(&self) -> String {
        let seconds = self.started.elapsed().as_secs_f64().max(0.001);
        let rate = self.done.load(Ordering::Relaxed) as f64 / seconds;
        format!("{}/s", show_bytes(rate as u64))
    }
}

fn draw(text: &str) {
    let _ = output::write_all(stderr().lock(), format!("{CLEAR_LINE}{text}").as_bytes());
}
