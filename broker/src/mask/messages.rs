//! Masks the length-prefixed messages of gRPC and Connect, each of which must arrive whole.

use std::io;

use bytes::{Bytes, BytesMut};

use super::coding::{Coding, Decoder};
use super::needles::Masker;

/// Flags, then a length in four bytes.
const PREFIX: usize = 5;
const COMPRESSED: u8 = 1;
/// Of a compressed message, before and after decoding. Others may have any size.
pub(super) const MAX_COMPRESSED: usize = 8 << 20;

pub(super) struct Messages {
    masker: Masker,
    coding: Option<Coding>,
    /// The prefix so far, and after it the message, if that is compressed.
    gathered: BytesMut,
    /// What is still to come of a message that is passed on in pieces.
    remaining: usize,
}

impl Messages {
    pub fn new(masker: Masker, coding: Option<Coding>) -> Messages {
        Messages {
            masker,
            coding,
            gathered: BytesMut::new(),
            remaining: 0,
        }
    }

    pub fn step(&mut self, input: &mut Bytes) -> io::Result<Option<Bytes>> {
        let mut output = BytesMut::new();
        while !input.is_empty() && output.len() < MAX_COMPRESSED {
            if self.remaining > 0 {
                let piece = input.split_to(input.len().min(self.remaining));
                self.remaining -= piece.len();
                output.extend_from_slice(&self.masker.pass(piece));
                if self.remaining == 0 {
                    output.extend_from_slice(&self.masker.release());
                }
                continue;
            }
            let wanted =
                PREFIX + self.prefix().map_or(0, |(_, length)| length) - self.gathered.len();
            self.gathered
                .extend_from_slice(&input.split_to(input.len().min(wanted)));
            match self.prefix() {
                Some((flags, length)) if flags & COMPRESSED == 0 => {
                    self.remaining = length;
                    output.extend_from_slice(&self.gathered.split());
                }
                Some((_, length)) if length > MAX_COMPRESSED => return Err(too_large()),
                Some((flags, length)) if self.gathered.len() == PREFIX + length => {
                    let message = self.decompress()?;
                    output.extend_from_slice(&[flags & !COMPRESSED]);
                    output.extend_from_slice(&(message.len() as u32).to_be_bytes());
                    output.extend_from_slice(&message);
                }
                _ => {}
            }
        }
        Ok((!output.is_empty()).then(|| output.freeze()))
    }

    pub fn finish(self) -> io::Result<Bytes> {
        match self.remaining + self.gathered.len() {
            0 => Ok(Bytes::new()),
            _ => Err(io::Error::other("the last message is cut short")),
        }
    }

    fn prefix(&self) -> Option<(u8, usize)> {
        let [flags, length @ ..] = *self.gathered.first_chunk::<PREFIX>()?;
        Some((flags, u32::from_be_bytes(length) as usize))
    }

    fn decompress(&mut self) -> io::Result<Vec<u8>> {
        let unknown =
            || io::Error::other("a message is compressed in a way that cannot be checked");
        let mut decoder = Decoder::new(self.coding.ok_or_else(unknown)?);
        let mut compressed = std::mem::take(&mut self.gathered).freeze().slice(PREFIX..);
        let mut message = Vec::new();
        while let Some(piece) = decoder.step(&mut compressed)? {
            message.extend_from_slice(&self.masker.pass(piece));
            if message.len() > MAX_COMPRESSED {
                return Err(too_large());
            }
        }
        decoder.finish()?;
        message.extend_from_slice(&self.masker.release());
        Ok(message)
    }
}

fn too_large() -> io::Error {
    io::Error::other("a compressed message is over 8 MiB, too large to check for the credential")
}
