//! Moves bytes between a guest and an origin without reading them.

use std::io;
use std::pin::pin;
use std::sync::OnceLock;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::dial::Failure;
use crate::gate::{Direction, Pass};
use crate::journal::Entry;

/// Buffers start small and grow only for connections that fill them.
const MIN_BUFFER: usize = 4 * 1024;
const MAX_BUFFER: usize = 128 * 1024;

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
    let copier = Copier {
        pass,
        entry,
        write_error: OnceLock::new(),
    };
    tokio::try_join!(
        copier.copy(Direction::Up, from_guest, to_origin, screen),
        copier.copy(Direction::Down, from_origin, to_guest, |_| Ok(())),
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
        from: impl AsyncRead,
        to: impl AsyncWrite,
        mut screen: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (mut from, mut to) = (pin!(from), pin!(to));
        let mut buffer = vec![0; MIN_BUFFER];
        loop {
            let step = buffer.len().min(self.pass.step(direction));
            let length = from.read(&mut buffer[..step]).await?;
            if length == 0 {
                // The failed write took the reset, which must not turn into an orderly end.
                self.check_writes()?;
                return Ok(to.shutdown().await?);
            }
            screen(&buffer[..length])?;
            self.pass.carry(direction, length).await?;
            let written = async {
                to.write_all(&buffer[..length]).await?;
                to.flush().await
            };
            if let Err(error) = written.await {
                self.write_error.get_or_init(|| error.kind());
                return Ok(());
            }
            self.entry.count(direction, length);
            if length == buffer.len() && length < MAX_BUFFER {
                buffer = vec![0; 2 * length];
            }
        }
    }

    fn check_writes(&self) -> Result<(), Failure> {
        match self.write_error.get() {
            Some(&kind) => Err(Failure::Broken(kind.into())),
            None => Ok(()),
        }
    }
}
