//! What only the gateway asks of the disk: to be flushed for a version, and files for a build.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use http_body_util::BodyExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postern_archive::Placement;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use crate::body::{self, PIECE};
use crate::jobs::Jobs;
use crate::rpc::{self, Code, Error, Messages, Request, Response};
use crate::users::User;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settle {
    /// Between the steps of a build, as when a container exits.
    end_processes: bool,
}

#[derive(Deserialize)]
struct Unpack {
    placement: Placement,
    /// `USER[:GROUP]`, by name or number.
    chown: Option<String>,
}

pub(crate) async fn settle(jobs: Arc<Jobs>, request: Request) -> Result<Response, Error> {
    let Settle { end_processes } = Messages::new(request.into_body()).whole().await?;
    if end_processes && std::process::id() == 1 {
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    }
    blocking(move || {
        jobs.save();
        nix::unistd::sync();
        Ok(())
    })
    .await?;
    Ok(rpc::no_content())
}

/// The body is a tar stream, and the header `Postern-Unpack` says where it goes.
pub(crate) async fn unpack(root: &Path, request: Request) -> Result<Response, Error> {
    let header = request.headers().get("postern-unpack");
    let asked = serde_json::from_slice(header.map_or(&[], |value| value.as_bytes()));
    let Unpack {
        mut placement,
        chown,
    } = asked.map_err(Error::invalid)?;
    if let Some(owner) = chown {
        // As in Docker, a lone number is the group too.
        let is_number = owner.parse::<u32>().is_ok();
        let user = User::find(
            root,
            Some(&if is_number {
                format!("{owner}:{owner}")
            } else {
                owner
            }),
        )?;
        placement.owner = Some((user.uid.as_raw(), user.gid.as_raw()));
    }
    let pipe = || {
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        io::Result::Ok((reader, tokio::net::UnixStream::from_std(writer)?))
    };
    let (reader, mut writer) = pipe().map_err(|error| Error::new(Code::Internal, error))?;
    let mut body = request.into_body();
    let feeding = async move {
        // To its end even after a failure, so that the gateway gets to read the answer.
        while let Some(Ok(frame)) = body.frame().await {
            let _ = writer
                .write_all(&frame.into_data().unwrap_or_default())
                .await;
        }
    };
    let unpacking = blocking(move || {
        postern_archive::unpack(BufReader::with_capacity(PIECE, reader), &placement)
    });
    tokio::join!(unpacking, feeding).0?;
    Ok(rpc::no_content())
}

/// The body lists patterns. Through a file, so that a failure is known before the answer starts.
pub(crate) async fn pack(request: Request) -> Result<Response, Error> {
    let patterns: Vec<String> = Messages::new(request.into_body()).whole().await?;
    let file = blocking(move || {
        let mut options = File::options();
        let mut file = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_TMPFILE)
            .open("/")?;
        let mut writer = BufWriter::with_capacity(PIECE, &file);
        postern_archive::pack(&patterns, &mut writer)?;
        writer.flush()?;
        drop(writer);
        file.rewind().map(|()| file)
    });
    let file = file.await?;
    let length = file.metadata().map_err(Error::invalid)?.len();
    let mut response = Response::new(body::from_reader(file));
    response
        .headers_mut()
        .insert(http::header::CONTENT_LENGTH, length.into());
    Ok(response)
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome
        .map_err(|error| Error::new(Code::Internal, error))?
        .map_err(Error::invalid)
}
