//! Moves bytes between a guest and an origin without reading them.

use std::io;
use std::sync::OnceLock;

use tokio::io::{AsyncRead, AsyncWrite};

use super::copy_half::{Buffered, CopyHalf, Piped, UNSCREENED};
use crate::dial::Failure;
use crate::gate::{Direction, Pass};
use crate::journal::Entry;
use crate::socket::Socket;

/// Runs until both sides have finished sending, passing each half-close on. After an error the
/// caller must reset both. `screen` sees the guest's bytes first, and may stop them.
pub(crate) async fn copy_both_ways(
    guest: impl AsyncRead + AsyncWrite,
    origin: impl AsyncRead + AsyncWrite,
    pass: &Pass,
    entry: &Entry,
    screen: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_origin, to_origin) = tokio::io::split(origin);
    let up = Buffered::new(from_guest, to_origin, screen);
    let down = Buffered::new(from_origin, to_guest, UNSCREENED);
    run(up, down, pass, entry).await
}

/// The same for TLS. Other protocols may send urgent data, at which a pipe would stop.
pub(super) async fn pipe_both_ways(
    guest: &mut Socket,
    origin: &mut Socket,
    pass: &Pass,
    entry: &Entry,
) -> Result<(), Failure> {
    let ((from_guest, to_guest), (from_origin, to_origin)) = (guest.split(), origin.split());
    let up = Piped::new(from_guest, to_origin);
    run(up, Piped::new(from_origin, to_guest), pass, entry).await
}

async fn run(
    up: impl CopyHalf,
    down: impl CopyHalf,
    pass: &Pass,
    entry: &Entry,
) -> Result<(), Failure> {
    let copier = Copier {
        pass,
        entry,
        write_error: OnceLock::new(),
    };
    tokio::try_join!(
        copier.copy(Direction::Up, up),
        copier.copy(Direction::Down, down),
    )?;
    copier.check_writes()
}

struct Copier<'a> {
    pass: &'a Pass,
    entry: &'a Entry,
    /// A peer that stopped reading may have said why first, so the other direction runs on.
    write_error: OnceLock<io::ErrorKind>,
}

impl Copier<'_> {
    async fn copy(
        &self,
        direction: Direction,
        mut copy_half: impl CopyHalf,
    ) -> Result<(), Failure> {
        loop {
            let length = copy_half.take(self.pass.step(direction)).await?;
            if length == 0 {
                // The failed write took the reset, which must not turn into an orderly end.
                self.check_writes()?;
                return Ok(copy_half.finish().await?);
            }
            self.pass.carry(direction, length).await?;
            if let Err(error) = copy_half.give(length).await {
                self.write_error.get_or_init(|| error.kind());
                return Ok(());
            }
            self.entry.count(direction, length);
        }
    }

    fn check_writes(&self) -> Result<(), Failure> {
        match self.write_error.get() {
            Some(&kind) => Err(Failure::Broken(kind.into())),
            None => Ok(()),
        }
    }
}
