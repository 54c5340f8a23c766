//! Writes a tree as a stream. Only a link at its very top is followed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::OFlag;
use tar::{Builder, EntryType, Header};

use super::{FAILURE, MAX_DEPTH, too_deep};
use crate::at;

const BLOCK_BYTES: u64 = 512;
/// The files of /proc and /sys claim to be no larger than this, whatever they hold.
const PAGE_BYTES: u64 = 4096;
const MAX_UNSIZED_FILE: u64 = 16 << 20;

/// About how long the stream will be.
pub fn measure(source: &Path) -> io::Result<u64> {
    let mut total = 0;
    walk(source, &mut |_, _, metadata| {
        let content = if metadata.is_file() {
            metadata.len()
        } else {
            0
        };
        total += BLOCK_BYTES + content.next_multiple_of(BLOCK_BYTES);
        Ok(())
    })?;
    Ok(total)
}

/// A failure is also put into the stream, for the receiver to report.
pub fn send(source: &Path, into: impl Write) -> io::Result<()> {
    let mut builder = Builder::new(Gate { into, open: true });
    let sent = walk(source, &mut |path, name, metadata| {
        append(&mut builder, path, name, metadata)
    });
    if let Err(error) = &sent {
        let (mut header, reason) = (Header::new_gnu(), error.to_string());
        header.set_entry_type(EntryType::new(FAILURE));
        header.set_size(reason.len() as u64);
        let _ = builder.append_data(&mut header, ".", reason.as_bytes());
    }
    let finished = builder.into_inner().and_then(|mut gate| gate.flush());
    sent.and(finished)
}

type Visit<'a> = dyn FnMut(&Path, &Path, &Metadata) -> io::Result<()> + 'a;

fn walk(source: &Path, visit: &mut Visit) -> io::Result<()> {
    let real = source.canonicalize().map_err(at(source))?;
    let metadata = real.metadata().map_err(at(source))?;
    if !metadata.is_file() && !metadata.is_dir() {
        let error = io::Error::other("it is neither a file nor a folder");
        return Err(at(source)(error));
    }
    descend(&real, Path::new("."), &metadata, visit)
}

fn descend(path: &Path, name: &Path, metadata: &Metadata, visit: &mut Visit) -> io::Result<()> {
    visit(path, name, metadata).map_err(at(path))?;
    if !metadata.is_dir() {
        return Ok(());
    }
    if name.components().count() > MAX_DEPTH {
        return Err(at(path)(too_deep()));
    }
    let children = fs::read_dir(path).and_then(Iterator::collect);
    let mut children: Vec<fs::DirEntry> = children.map_err(at(path))?;
    // A receiver that leaves out a repository's settings must know it for one before they come.
    children.sort_by_cached_key(|child| child.file_name() != "HEAD");
    for child in children {
        let metadata = match child.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            metadata => metadata.map_err(at(&child.path()))?,
        };
        let name = name.join(child.file_name());
        descend(&child.path(), &name, &metadata, visit)?;
    }
    Ok(())
}

fn append(
    builder: &mut Builder<Gate<impl Write>>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    if metadata.is_symlink() {
        let target = fs::read_link(path)?.into_os_string();
        return crate::append_symlink(builder, &mut header, name, target.as_encoded_bytes());
    }
    if !metadata.is_file() {
        if !metadata.is_dir() {
            // Stands for sockets and devices too: the receiver only says that it left them out.
            header.set_entry_type(EntryType::Fifo);
        }
        return builder.append_data(&mut header, name, io::empty());
    }
    // A pipe or a link may have taken the file's place by now.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    let mut options = File::options();
    let file = options.read(true).custom_flags(flags.bits()).open(path)?;
    if metadata.len() <= PAGE_BYTES {
        let mut content = Vec::with_capacity(PAGE_BYTES as usize + 1);
        file.take(MAX_UNSIZED_FILE).read_to_end(&mut content)?;
        header.set_size(content.len() as u64);
        if header.size()? == MAX_UNSIZED_FILE {
            return Err(io::Error::other("it holds far more than its size says"));
        }
        return builder.append_data(&mut header, name, &content[..]);
    }
    let content = ExactReader(file.take(metadata.len()));
    let appended = builder.append_data(&mut header, name, content);
    builder.get_mut().open = appended.is_ok();
    appended
}

/// Fails where a file ends before the size that its header has promised.
struct ExactReader(io::Take<File>);

impl Read for ExactReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other("it shrank while it was being read")),
            count => Ok(count),
        }
    }
}

/// Shut after a failure within a file, as whatever came next would pass for the file's content.
struct Gate<W> {
    into: W,
    open: bool,
}

impl<W: Write> Write for Gate<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.open {
            self.into.write(bytes)
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.into.flush()
    }
}
