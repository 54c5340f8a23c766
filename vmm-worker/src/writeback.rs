//! Has the host write a live disk out as the guest writes it.
//!
//! Otherwise seconds of writes would reach the host's disk all at once at the guest's next sync,
//! and every neighbour's sync would wait behind them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Linux sends about a MiB a request, which the default rate admits every 12 ms.
const WHILE_WRITING: Duration = Duration::from_millis(4);
/// How long after a write the next is expected.
const WRITING_LASTS: Duration = Duration::from_millis(100);
const WHILE_QUIET: Duration = Duration::from_millis(250);

/// Never returns.
pub async fn follow(live_disk: PathBuf) {
    let modified = || live_disk.metadata().and_then(|it| it.modified()).ok();
    let mut written = modified();
    let mut expects_more_until = Instant::now();
    loop {
        let is_writing = Instant::now() < expects_more_until;
        tokio::time::sleep(if is_writing {
            WHILE_WRITING
        } else {
            WHILE_QUIET
        })
        .await;
        let before = std::mem::replace(&mut written, modified());
        if before == written {
            continue;
        }
        expects_more_until = Instant::now() + WRITING_LASTS;
        let path = live_disk.clone();
        let _ = tokio::task::spawn_blocking(move || File::open(path).map(|it| start_writing(&it)))
            .await;
    }
}

/// Does not wait for the disk. A failure is reported to whoever syncs the file.
pub fn start_writing(file: &File) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
