//! Takes a reply from the gateway's socket to the kernel, a large one without a copy on the way.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::unistd::pipe2;
use postern_protocol::volumes::{MAX_MESSAGE_BYTES, REPLY_HEADER_BYTES};

const MIN_PIPED_BYTES: usize = 32 << 10;
/// A pipe has a slot for each 4 KiB of this, and every fragment of a packet takes one.
const PIPE_BYTES: i32 = 8 << 20;

pub(crate) struct Reply {
    /// The header, and the body unless that is in the pipe.
    pub bytes: Vec<u8>,
    length: usize,
    /// Only root may have one so large.
    pipe: Option<(File, File)>,
    is_piped: bool,
}

impl Reply {
    pub fn new() -> Reply {
        let pipe = pipe2(OFlag::O_CLOEXEC).ok();
        let pipe =
            pipe.filter(|(outlet, _)| fcntl(outlet, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES)).is_ok());
        Reply {
            bytes: vec![0; MAX_MESSAGE_BYTES],
            length: 0,
            pipe: pipe.map(|(outlet, inlet)| (outlet.into(), inlet.into())),
            is_piped: false,
        }
    }

    /// Replaces the last one, which must have been delivered.
    pub fn receive(&mut self, mut gateway: &TcpStream) -> io::Result<()> {
        let mut taken = REPLY_HEADER_BYTES;
        gateway.read_exact(&mut self.bytes[..taken])?;
        self.length = self
            .bytes
            .first_chunk()
            .map_or(0, |it| u32::from_le_bytes(*it)) as usize;
        if !(taken..=MAX_MESSAGE_BYTES).contains(&self.length) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.is_piped = false;
        if let Some((outlet, inlet)) = self
            .pipe
            .as_mut()
            .filter(|_| self.length >= MIN_PIPED_BYTES)
        {
            inlet.write_all(&self.bytes[..taken])?;
            while taken < self.length {
                let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
                match splice(gateway, None, &*inlet, None, self.length - taken, flags) {
                    Ok(moved @ 1..) => taken += moved,
                    Err(Errno::EINTR) => {}
                    // The pipe is full, or the plain read below finds out what is wrong.
                    _ => break,
                }
            }
            self.is_piped = taken == self.length;
            if !self.is_piped {
                outlet.read_exact(&mut self.bytes[..taken])?;
            }
        }
        gateway.read_exact(&mut self.bytes[taken..self.length])
    }

    /// The kernel may have given the request up, which is no error.
    pub fn deliver(&mut self, mut device: &File) {
        match self.pipe.as_ref().filter(|_| self.is_piped) {
            Some((outlet, _)) => {
                if splice(
                    outlet,
                    None,
                    device,
                    None,
                    self.length,
                    SpliceFFlags::empty(),
                )
                .is_err()
                {
                    // Some of it may be left in the pipe.
                    *self = Reply::new();
                }
            }
            None => drop(device.write(&self.bytes[..self.length])),
        }
    }
}
