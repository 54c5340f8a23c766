//! Writes a request's body to the disk. Each byte is counted before it is read: for its owner, and
//! against the room that other uploads have yet to fill.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use parking_lot::Mutex;
use postern_sandboxes::{Charge, Context, Error, Host};
use tempfile::TempDir;
use tokio::time::{Instant, timeout, timeout_at};
use zeroize::Zeroizing;

use crate::quota::Permit;
use crate::{Api, ApiError, Caller, MAX_BODY, Reply};

const MAX_BYTES: u64 = 16 << 30;
/// On the disk at one time.
const MAX_BYTES_PER_OWNER: u64 = 32 << 30;
/// The SDKs send the files of all `COPY` steps at once.
const MAX_ARRIVING_PER_OWNER: usize = 256;
/// How far ahead a body of unknown length is counted.
const INCREMENT: u64 = 1 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// For the rest of a refused body.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const FILE: &str = "upload";
const STEP: &str = "cannot store the upload";

#[derive(Default)]
pub(super) struct Ledger(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    by_owner: HashMap<String, Usage>,
    /// Counted, and not yet on the disk.
    unwritten: u64,
}

#[derive(Default)]
struct Usage {
    bytes: u64,
    uploads: usize,
    arriving: usize,
}

/// An upload on the disk, which counts until it is dropped.
pub(crate) struct Spooled {
    folder: TempDir,
    _reservation: Reservation,
}

struct Reservation {
    ledger: Arc<Ledger>,
    owner: String,
    bytes: u64,
    written: u64,
    is_arriving: bool,
    charge: Option<Charge>,
}

/// The start of a body that stays in memory, since it can hold secrets.
pub(crate) struct FirstLine {
    pub bytes: Zeroizing<Vec<u8>>,
    pub permit: Permit,
}

impl FirstLine {
    /// Returns what follows the line in `piece`.
    fn take<'a>(&mut self, piece: &'a [u8]) -> Reply<&'a [u8]> {
        if self.bytes.ends_with(b"\n") {
            return Ok(piece);
        }
        let end = piece.iter().position(|byte| *byte == b'\n');
        let (own, rest) = piece.split_at(end.map_or(piece.len(), |end| end + 1));
        let length = self.bytes.len() + own.len();
        if length > MAX_BODY {
            let problem = format!("the body's first line is over {} MiB", MAX_BODY >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
        }
        self.permit.grow_to(length)?;
        self.bytes.extend_from_slice(own);
        Ok(rest)
    }
}

impl Api {
    pub(crate) async fn spool(
        &self,
        caller: &Caller,
        request: Request,
        line: Option<&mut FirstLine>,
    ) -> Reply<Spooled> {
        let length = request.headers().get(header::CONTENT_LENGTH);
        let length = length.and_then(|it| it.to_str().ok()?.parse().ok());
        let mut pieces = request.into_body().into_data_stream();
        let receiving = self.receive(&caller.owner, length.unwrap_or(0), &mut pieces, line);
        let received = tokio::select! {
            received = receiving => received,
            () = self.revoked(caller) => {
                let problem = "the key was deleted, or expired, during the upload";
                Err(ApiError::new(StatusCode::UNAUTHORIZED, problem))
            }
        };
        received.inspect_err(|_| drain(pieces))
    }

    async fn receive(
        &self,
        owner: &str,
        announced: u64,
        pieces: &mut BodyDataStream,
        mut line: Option<&mut FirstLine>,
    ) -> Reply<Spooled> {
        let host = &self.sandboxes.host;
        let mut reservation = self.transient.uploads.ledger.begin(owner)?;
        reservation.grow_to(host, announced)?;
        let folder = host.scratch(0)?;
        let mut file = File::create_new(folder.path().join(FILE)).context(STEP)?;
        let deadline = Instant::now() + UPLOAD_TIMEOUT;
        let too_slow = |_| {
            let problem = "an upload must end within 2 hours, and never pause for a minute";
            ApiError::new(StatusCode::REQUEST_TIMEOUT, problem)
        };
        let next_by = || deadline.min(Instant::now() + SILENCE_TIMEOUT);
        while let Some(piece) = timeout_at(next_by(), pieces.next())
            .await
            .map_err(too_slow)?
        {
            let cut_off = |error| ApiError::invalid(format!("the upload was cut off: {error}"));
            let piece = piece.map_err(cut_off)?;
            let size = reservation.written + piece.len() as u64;
            if size > reservation.bytes {
                reservation.grow_to(host, size.next_multiple_of(INCREMENT))?;
            } else if size / INCREMENT != reservation.written / INCREMENT {
                // Something else may have taken the room since.
                check_room(host, piece.len() as u64)?;
            }
            let rest = line
                .as_mut()
                .map_or(Ok(&*piece), |line| line.take(&piece))?;
            file.write_all(rest).context(STEP)?;
            reservation.note_written(size);
        }
        reservation.end_arrival(host);
        Ok(Spooled {
            folder,
            _reservation: reservation,
        })
    }
}

/// Refuses a request whose body has not been read.
pub(crate) fn refuse_upload(body: Body, refusal: ApiError) -> ApiError {
    drain(body.into_data_stream());
    refusal
}

/// A client that is still sending would otherwise see a reset, and not the reason.
fn drain(mut pieces: BodyDataStream) {
    tokio::spawn(timeout(DRAIN_TIMEOUT, async move {
        while let Some(Ok(_)) = pieces.next().await {}
    }));
}

impl Spooled {
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(FILE)
    }
}

impl Ledger {
    fn begin(self: &Arc<Ledger>, owner: &str) -> Reply<Reservation> {
        let mut counts = self.0.lock();
        let usage = counts.by_owner.entry(owner.into()).or_default();
        if usage.arriving >= MAX_ARRIVING_PER_OWNER {
            return Err(over_limit(format!(
                "{owner} is sending {MAX_ARRIVING_PER_OWNER} uploads, which is the most; wait for those"
            )));
        }
        usage.arriving += 1;
        usage.uploads += 1;
        Ok(Reservation {
            ledger: self.clone(),
            owner: owner.into(),
            bytes: 0,
            written: 0,
            is_arriving: true,
            charge: None,
        })
    }
}

impl Reservation {
    fn grow_to(&mut self, host: &Host, bytes: u64) -> Reply<()> {
        if bytes > MAX_BYTES {
            return Err(ApiError::invalid(
                "an upload takes at most 16 GiB; see .dockerignore",
            ));
        }
        let (owner, more) = (&self.owner, bytes - self.bytes);
        let mut counts = self.ledger.0.lock();
        host.accounts.admit_storage(owner)?;
        if let Some(room) = host.room_of(owner).filter(|room| *room <= more) {
            return Err(over_limit(format!(
                "the upload is larger than the {room} stored bytes that {owner} has left; see \
                 .dockerignore, run `postern template prune`, or ask an admin to raise the cap"
            )));
        }
        let unwritten = counts.unwritten + more;
        let usage = counts.by_owner.entry(owner.clone()).or_default();
        if usage.bytes + more > MAX_BYTES_PER_OWNER {
            return Err(over_limit(format!(
                "the uploads of {owner} take at most 32 GiB together; wait for its builds, or run \
                 `postern template prune`"
            )));
        }
        check_room(host, unwritten)?;
        usage.bytes += more;
        counts.unwritten = unwritten;
        self.bytes = bytes;
        // The old one first, since both together could pass the cap.
        self.charge = None;
        self.charge = Some(host.charge(owner, bytes));
        Ok(())
    }

    fn note_written(&mut self, written: u64) {
        self.ledger.0.lock().unwritten -= written - self.written;
        self.written = written;
    }

    fn end_arrival(&mut self, host: &Host) {
        self.give_back(self.written);
        self.charge = None;
        self.charge = Some(host.charge(&self.owner, self.bytes));
    }

    /// Keeps `bytes` of what is written.
    fn give_back(&mut self, bytes: u64) {
        let mut counts = self.ledger.0.lock();
        counts.unwritten -= self.bytes - self.written;
        let usage = counts.by_owner.entry(self.owner.clone()).or_default();
        usage.bytes -= self.bytes - bytes;
        usage.arriving -= usize::from(std::mem::take(&mut self.is_arriving));
        self.bytes = bytes;
        self.written = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.give_back(0);
        let by_owner = &mut self.ledger.0.lock().by_owner;
        let usage = by_owner.entry(self.owner.clone()).or_default();
        usage.uploads -= 1;
        if usage.uploads == 0 {
            by_owner.remove(&self.owner);
        }
    }
}

fn check_room(host: &Host, bytes: u64) -> Reply<()> {
    let room = host.room()?;
    if bytes > room {
        return Err(Error::Unavailable(format!(
            "the host has {} MiB of disk beside its reserve (--reserve-disk), and the uploads under \
             way need {} MiB; wait, kill sandboxes, or run `postern template rm` or `prune`",
            room >> 20,
            bytes.div_ceil(1 << 20)
        ))
        .into());
    }
    Ok(())
}

fn over_limit(message: String) -> ApiError {
    let code = "cap_reached";
    Error::OverLimit { code, message }.into()
}
