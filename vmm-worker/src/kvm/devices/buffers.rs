//! A request's buffers, which the kernel reads and fills where they lie in guest memory.
//!
//! The guest may change their bytes at any time, so no Rust reference to them is ever made.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

use super::virtio::QUEUE_SIZE;

static ZEROS: [u8; 4096] = [0; 4096];

/// None of the parts is empty.
pub struct Buffers<'a>(VecDeque<VolatileSlice<'a>>);

impl<'a> Buffers<'a> {
    /// `None` if one lies outside memory, or there are more than a chain may have.
    pub fn of(
        descriptors: impl Iterator<Item = Descriptor>,
        memory: &'a GuestMemoryMmap,
    ) -> Option<Self> {
        let mut parts = VecDeque::new();
        for (number, descriptor) in descriptors.enumerate() {
            if number == usize::from(QUEUE_SIZE) {
                return None;
            }
            if descriptor.len() > 0 {
                let part = memory.get_slice(descriptor.addr(), descriptor.len() as usize);
                parts.push_back(part.ok()?);
            }
        }
        Some(Self(parts))
    }

    pub fn length(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// Takes the first `length` bytes away, or all if there are fewer.
    pub fn take(&mut self, mut length: usize) -> Self {
        let mut taken = VecDeque::new();
        while length > 0
            && let Some(mut part) = self.0.pop_front()
        {
            if part.len() > length
                && let Ok((front, rest)) = part.split_at(length)
            {
                self.0.push_front(rest);
                part = front;
            }
            length = length.saturating_sub(part.len());
            taken.push_back(part);
        }
        Self(taken)
    }

    /// Copies in as much of `bytes` as fits.
    pub fn fill(&self, mut bytes: &[u8]) {
        for part in &self.0 {
            part.copy_from(bytes);
            bytes = &bytes[part.len().min(bytes.len())..];
        }
    }

    pub fn clear(mut self) {
        while !self.0.is_empty() {
            self.take(ZEROS.len()).fill(&ZEROS);
        }
    }

    /// Whatever lies past the end of the file is zero.
    pub fn fill_from(mut self, file: &File, mut offset: u64) -> io::Result<()> {
        while !self.0.is_empty() {
            let (vectors, at) = (self.vectors(), offset.try_into().map_err(io::Error::other)?);
            // SAFETY: the pointer and the count describe `vectors`, and each of those describes
            // guest memory that stays mapped for `'a`.
            let read = unsafe {
                libc::preadv(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as i32, at)
            };
            match Errno::result(read) {
                Ok(0) => break,
                Ok(count) => offset += self.take(count as usize).length() as u64,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.clear();
        Ok(())
    }

    /// One read, which a tap answers with one frame, cut short if it does not fit.
    pub fn receive(&self, file: &File) -> io::Result<usize> {
        let vectors = self.vectors();
        // SAFETY: as in `fill_from`.
        let read = unsafe { libc::readv(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as i32) };
        Ok(Errno::result(read)? as usize)
    }

    /// One write, which a tap takes as one frame.
    pub fn send(&self, file: &File) -> io::Result<()> {
        let vectors = self.vectors();
        // SAFETY: as in `fill_from`.
        let sent =
            unsafe { libc::writev(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as i32) };
        Ok(Errno::result(sent).map(drop)?)
    }

    fn vectors(&self) -> Vec<libc::iovec> {
        // A guard only matters for memory that is mapped on demand, which ours is not.
        let vector = |part: &VolatileSlice| libc::iovec {
            iov_base: part.ptr_guard_mut().as_ptr().cast(),
            iov_len: part.len(),
        };
        self.0.iter().map(vector).collect()
    }
}
