//! What only the gateway asks of the disk: to be flushed for a version, and files for a build.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::CONTENT_LENGTH;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postern_protocol::files::{UNPACK_HEADER, Unpack};
use postern_protocol::machine::Flush;

use crate::body::{self, PIECE};
use crate::jobs::Jobs;
use crate::rpc::{self, Error, Messages, Request, Response};
use crate::users::User;

const BETWEEN_DISCARDS: Duration = Duration::from_millis(50);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn flush(jobs: Arc<Jobs>, request: Request) -> Result<Response, Error> {
    let Flush { end_processes } = Messages::new(request.into_body()).whole().await?;
    if end_processes && std::process::id() == 1 {
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    }
    blocking(move || {
        jobs.save();
        let before = discards();
        nix::unistd::sync();
        wait_for_discards(before);
        Ok(())
    })
    .await?;
    Ok(rpc::no_content())
}

/// ext4 discards what a sync has freed only afterwards, and the version should not hold that.
fn wait_for_discards(mut before: Option<u64>) {
    let deadline = Instant::now() + DISCARD_TIMEOUT;
    while std::mem::replace(&mut before, discards()) != before && Instant::now() < deadline {
        std::thread::sleep(BETWEEN_DISCARDS);
    }
}

/// How many the disk has done.
fn discards() -> Option<u64> {
    let statistics = std::fs::read_to_string("/sys/block/vda/stat").ok()?;
    statistics.split_whitespace().nth(11)?.parse().ok()
}

/// The body is a tar stream, and the header `Postern-Unpack` says where it goes.
pub(crate) async fn unpack(root: &Path, request: Request) -> Result<Response, Error> {
    let header = request.headers().get(UNPACK_HEADER);
    let asked = serde_json::from_slice(header.map_or(&[], |value| value.as_bytes()));
    let Unpack {
        mut placement,
        chown,
    } = asked.map_err(Error::invalid)?;
    if let Some(owner) = chown {
        // As in Docker, a lone number is the group too.
        let owner = match owner.parse::<u32>() {
            Ok(_) => format!("{owner}:{owner}"),
            Err(_) => owner,
        };
        placement.owner = Some(User::find(root, Some(&owner))?.owner());
    }
    let mut body = request.into_body();
    blocking(move || {
        let mut stream = BufReader::with_capacity(PIECE, body::reader(&mut body));
        let unpacked = postern_archive::unpack(&mut stream, &placement);
        // To its end even after a failure, so that the gateway gets to read the answer.
        let _ = io::copy(&mut stream, &mut io::sink());
        unpacked
    })
    .await?;
    Ok(rpc::no_content())
}

/// The body lists patterns. Through a file, so that a failure is known before the answer starts.
pub(crate) async fn pack(request: Request) -> Result<Response, Error> {
    let patterns: Vec<String> = Messages::new(request.into_body()).whole().await?;
    let file = blocking(move || {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_TMPFILE);
        let mut file = options.open("/")?;
        let mut writer = BufWriter::with_capacity(PIECE, &file);
        postern_archive::pack(&patterns, &mut writer)?;
        writer.flush()?;
        drop(writer);
        file.rewind().map(|()| file)
    });
    let file = file.await?;
    let length = file.metadata().map_err(Error::invalid)?.len();
    let mut response = Response::new(body::from_reader(file));
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    Ok(response)
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(Error::internal)?.map_err(Error::invalid)
}
