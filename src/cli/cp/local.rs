//! This host's end of a copy. The files are handled on a thread, beside the network.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;

use http_body_util::BodyExt;

use nix::sys::stat::{Mode, umask};
use postern_archive::tree::{self, Receiver};
use postern_common::text::one_line;
use postern_protocol::client::{Body, body_of_writer};
use postern_protocol::files::ChunkReader;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use super::git::GitFilter;
use crate::cli::sudo::sudo_user;

const WAITING_PIECES: usize = 4;
const MAX_LEFT_OUT: usize = 100;

#[derive(Default)]
pub struct LeftOut {
    /// Pipes, sockets and devices.
    pub special: Vec<PathBuf>,
    pub run_by_git: Vec<PathBuf>,
}

impl LeftOut {
    pub fn report(&self) {
        for (paths, reason) in [
            (&self.special, "which is a pipe, a socket or a device"),
            (
                &self.run_by_git,
                "which can make git run commands; --trust copies it",
            ),
        ] {
            for path in paths {
                let path = one_line(&path.to_string_lossy());
                eprintln!("postern: left out {path}, {reason}");
            }
        }
    }
}

/// The stream, and how the reading ended.
pub fn read(source: PathBuf) -> (Body, JoinHandle<io::Result<()>>) {
    let (writer, body) = body_of_writer();
    (body, spawn_blocking(move || tree::send(&source, writer)))
}

/// Returns what was left out. Once `stop` resolves, it clears up and fails.
pub async fn write(
    mut stream: Body,
    destination: PathBuf,
    name: Option<OsString>,
    is_trusted: bool,
    stop: impl Future,
) -> Result<LeftOut> {
    let (pieces, mut waiting) = mpsc::channel(WAITING_PIECES);
    // It can be read only by setting it.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    let user = sudo_user()?;
    let writing = spawn_blocking(move || {
        let mut left_out = LeftOut::default();
        let mut filter = (!is_trusted).then(|| GitFilter::new(user));
        let receiver = Receiver {
            destination: &destination,
            name: name.as_deref(),
            owner: None,
            umask: mask.bits(),
            left_out: &mut |path| note(&mut left_out.special, path),
            admits: &mut |path, kind| {
                let is_admitted = filter.as_mut().is_none_or(|it| it.admits(path, kind));
                if !is_admitted {
                    note(&mut left_out.run_by_git, path);
                }
                is_admitted
            },
        };
        let received = receiver.receive(ChunkReader::new(|| Ok(waiting.blocking_recv())));
        received.map(|()| left_out)
    });
    // The receiver notices for itself if the stream is cut off.
    let feed = async {
        while let Some(Ok(frame)) = stream.frame().await
            && let Ok(()) = pieces.send(frame.into_data().unwrap_or_default()).await
        {}
    };
    tokio::select! {
        () = feed => {}
        () = pieces.closed() => {}
        _ = stop => {}
    }
    drop(pieces);
    Ok(writing.await??)
}

fn note(paths: &mut Vec<PathBuf>, path: &Path) {
    if paths.len() < MAX_LEFT_OUT {
        paths.push(path.to_owned());
    }
}
