//! This host's end of a copy. The files are handled on a thread, beside the network.

use std::ffi::OsString;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use nix::sys::stat::{Mode, umask};
use postern_archive::tree::{self, Receiver};
use postern_sandboxes::Upload;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use super::LeftOut;
use super::git::GitFilter;
use crate::cli::guard::sudo_user;

const PIECE_BYTES: usize = 256 << 10;
const WAITING_PIECES: usize = 4;
const MAX_LEFT_OUT: usize = 100;

/// The stream, and how the reading ended.
pub fn read(source: PathBuf) -> (Upload, JoinHandle<io::Result<()>>) {
    let (pieces, mut waiting) = mpsc::channel(WAITING_PIECES);
    let writer = BufWriter::with_capacity(PIECE_BYTES, Outgoing(pieces));
    let reading = spawn_blocking(move || tree::send(&source, writer));
    let frames = futures_util::stream::poll_fn(move |context| {
        let piece = waiting.poll_recv(context);
        piece.map(|piece| Some(Ok(Frame::data(piece?))))
    });
    (BodyExt::boxed(StreamBody::new(frames)), reading)
}

/// Returns what was left out. Once `stop` resolves, it clears up and fails.
pub async fn write(
    mut stream: Upload,
    destination: PathBuf,
    name: Option<OsString>,
    is_trusted: bool,
    stop: impl Future,
) -> Result<LeftOut> {
    let (pieces, waiting) = mpsc::channel(WAITING_PIECES);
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
        let piece = Bytes::new();
        let received = receiver.receive(Incoming { waiting, piece });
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

struct Outgoing(mpsc::Sender<Bytes>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(bytes));
        sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Incoming {
    waiting: mpsc::Receiver<Bytes>,
    piece: Bytes,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            match self.waiting.blocking_recv() {
                Some(piece) => self.piece = piece,
                None => return Ok(0),
            }
        }
        let taken = self.piece.split_to(buffer.len().min(self.piece.len()));
        buffer[..taken.len()].copy_from_slice(&taken);
        Ok(taken.len())
    }
}
