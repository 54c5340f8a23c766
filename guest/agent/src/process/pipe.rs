//! The agent's end of a pipe or a terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use postern_protocol::process::Size;
use tokio::io::unix::AsyncFd;

const CHUNK_BYTES: usize = 32 << 10;
/// More than the kernel buffers for a terminal.
const TERMINAL_BYTES: usize = 128 << 10;

pub(crate) struct Pipe(AsyncFd<File>);

impl Pipe {
    pub(crate) fn new(end: impl Into<OwnedFd>) -> io::Result<Pipe> {
        let file = File::from(end.into());
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // SAFETY: the file owns its descriptor, and is never replaced or handed out.
        Ok(Pipe(unsafe { AsyncFd::register(file) }?))
    }

    /// The next chunk; empty at the end.
    pub(crate) fn poll_read(&self, context: &mut Context) -> Poll<Vec<u8>> {
        loop {
            let Ok(mut readiness) = ready!(self.0.poll_read_ready(context)) else {
                return Poll::Ready(Vec::new());
            };
            match self.read_now() {
                Some(chunk) => return Poll::Ready(chunk),
                // A hang-up stays set for good, though a terminal can be opened again.
                None if readiness.ready().is_read_closed() => return Poll::Ready(Vec::new()),
                None => readiness.clear_ready(),
            }
        }
    }

    /// As `poll_read`, but asks the kernel directly: `None` means that nothing is buffered.
    pub(crate) fn read_now(&self) -> Option<Vec<u8>> {
        let mut chunk = vec![0; CHUNK_BYTES];
        let length = match self.0.get_ref().read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            // A terminal reports its end as EIO.
            result => result.unwrap_or(0),
        };
        chunk.truncate(length);
        Some(chunk)
    }

    /// The most output that can be waiting to be read.
    pub(crate) fn capacity(&self) -> usize {
        fcntl(&self.0, FcntlArg::F_GETPIPE_SZ).map_or(TERMINAL_BYTES, |bytes| bytes as usize)
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut readiness = self.0.writable().await?;
            let ready = readiness.ready();
            match readiness.try_io(|file| file.get_ref().write(bytes)) {
                Ok(written) => bytes = &bytes[written?..],
                Err(_) if ready.is_write_closed() => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(crate) fn resize(&self, size: Size) -> io::Result<()> {
        let or = |given, default| if given == 0 { default } else { given };
        let size = libc::winsize {
            ws_col: or(size.cols, 80),
            ws_row: or(size.rows, 24),
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: the request reads one winsize, which outlives the call.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCSWINSZ, &size) })?;
        Ok(())
    }
}
