//! Reads a tar stream in bounded memory.

use std::cell::Cell;
use std::io::{self, Read};

use tar::{Archive, Entry};

/// `tar` holds an entry's long names and extended headers in memory, whatever their size.
const MAX_HEADERS: u64 = 1 << 20;

pub struct Bounded<'a, R> {
    stream: R,
    position: u64,
    end: &'a Cell<u64>,
}

pub(crate) fn for_each_entry<R: Read>(
    stream: R,
    mut visit: impl FnMut(Entry<'_, Bounded<'_, R>>) -> io::Result<()>,
) -> io::Result<()> {
    let end = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Bounded {
        stream,
        position: 0,
        end: &end,
    });
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);

    for entry in archive.entries()? {
        let entry = entry?;
        let stored = if entry.header().entry_type().is_gnu_sparse() {
            entry.header().entry_size()?
        } else {
            entry.size()
        };
        end.set((entry.raw_file_position() + MAX_HEADERS).saturating_add(stored));
        visit(entry)?;
    }
    Ok(())
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.end.get() {
            return Err(io::Error::other(
                "an entry in the archive has over 1 MiB of headers",
            ));
        }
        let count = self.stream.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_file_is_read_and_a_large_name_is_not() {
        let read = |name: String| {
            let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
            header.set_size(8 << 20);
            for name in ["first".into(), name] {
                let content = io::repeat(1).take(8 << 20);
                builder.append_data(&mut header, name, content).unwrap();
            }
            for_each_entry(&builder.into_inner().unwrap()[..], |_| Ok(()))
        };
        read("n".repeat(4000)).unwrap();
        let refusal = read("n".repeat(4 << 20)).unwrap_err().to_string();
        assert!(refusal.contains("1 MiB of headers"), "{refusal}");
    }
}
