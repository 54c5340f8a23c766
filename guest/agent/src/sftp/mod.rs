//! An SFTP server, version 3, for images that have none. It runs as a command, with its user's rights.

mod wire;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions, ReadDir};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::statvfs::statvfs;
use nix::sys::time::TimeSpec;

use crate::users::Names;
use wire::{Attributes, Fields, Packet, kind};

/// Of the subsystem, and the argument that makes the agent this server.
pub(crate) const NAME: &str = "sftp";
const VERSION: u32 = 3;
const MAX_PACKET_BYTES: usize = 256 << 10;
const MAX_READ_BYTES: usize = MAX_PACKET_BYTES - 1024;
const NAMES_AT_ONCE: usize = 100;
const RENAME_OVER: &[u8] = b"posix-rename@openssh.com";
const HARD_LINK: &[u8] = b"hardlink@openssh.com";
const SPACE: &[u8] = b"statvfs@openssh.com";
const SYNC: &[u8] = b"fsync@openssh.com";

struct Server {
    handles: HashMap<u32, Handle>,
    last_handle: u32,
    users: Names,
    groups: Names,
}

enum Handle {
    File(File),
    Folder(ReadDir),
}

pub(crate) fn serve_stdio() -> io::Result<()> {
    // Not `Stdout`, which would search every packet for the ends of lines.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut input = BufReader::with_capacity(MAX_PACKET_BYTES, io::stdin());
    let mut server = Server {
        handles: HashMap::new(),
        last_handle: 0,
        users: Names::read(Path::new("/etc/passwd")),
        groups: Names::read(Path::new("/etc/group")),
    };
    let mut length = [0; 4];
    while input.read_exact(&mut length).is_ok() {
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PACKET_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut packet = vec![0; length];
        input.read_exact(&mut packet)?;
        let (kind, rest) = packet.split_first().ok_or(ErrorKind::InvalidData)?;
        let mut fields = Fields(rest);
        let id = fields.number()?;
        let reply = server.answer(*kind, fields).unwrap_or_else(Packet::failure);
        output.write_all(&reply.finish(if *kind == kind::INIT { VERSION } else { id }))?;
    }
    Ok(())
}

impl Server {
    fn answer(&mut self, request: u8, mut fields: Fields) -> io::Result<Packet> {
        let attributes = |metadata| Packet::new(kind::ATTRS).attributes(&metadata);
        match request {
            kind::INIT => {
                let offer = |packet: Packet, name| packet.bytes(name).bytes(b"1");
                let offers = Packet::new(kind::VERSION).bytes(SPACE).bytes(b"2");
                Ok([RENAME_OVER, HARD_LINK, SYNC]
                    .into_iter()
                    .fold(offers, offer))
            }
            kind::OPEN => {
                let file = open(fields.path()?, fields.number()?, fields.attributes()?)?;
                Ok(self.hold(Handle::File(file)))
            }
            kind::OPENDIR => Ok(self.hold(Handle::Folder(fs::read_dir(fields.path()?)?))),
            kind::READ => {
                let (file, offset) = (self.file(&mut fields)?, fields.long()?);
                let mut data = vec![0; MAX_READ_BYTES.min(fields.number()? as usize)];
                match file.read_at(&mut data, offset)? {
                    0 => Err(ErrorKind::UnexpectedEof.into()),
                    length => Ok(Packet::new(kind::DATA).bytes(&data[..length])),
                }
            }
            kind::READDIR => self.list(fields.handle()?),
            kind::STAT => fs::metadata(fields.path()?).map(attributes),
            kind::LSTAT => fs::symlink_metadata(fields.path()?).map(attributes),
            kind::FSTAT => self.file(&mut fields)?.metadata().map(attributes),
            kind::REALPATH => real_path(fields.path()?).map(Packet::path),
            kind::READLINK => fs::read_link(fields.path()?).map(Packet::path),
            kind::EXTENDED if Fields(fields.0).bytes()? == SPACE => {
                fields.bytes()?;
                Ok(Packet::space(&statvfs(fields.path()?)?))
            }
            _ => self.change(request, fields).map(|()| Packet::success()),
        }
    }

    fn change(&mut self, request: u8, mut fields: Fields) -> io::Result<()> {
        match request {
            kind::CLOSE => self
                .handles
                .remove(&fields.handle()?)
                .map(drop)
                .ok_or_else(no_handle),
            kind::WRITE => {
                let (file, offset) = (self.file(&mut fields)?, fields.long()?);
                file.write_all_at(fields.bytes()?, offset)
            }
            kind::SETSTAT => set(fields.path()?, fields.attributes()?),
            kind::FSETSTAT => {
                let (file, mut attributes) = (self.file(&mut fields)?, fields.attributes()?);
                // Its mode may allow no second opening.
                attributes
                    .size
                    .take()
                    .map_or(Ok(()), |size| file.set_len(size))?;
                set(
                    format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(),
                    attributes,
                )
            }
            kind::REMOVE => fs::remove_file(fields.path()?),
            kind::RMDIR => fs::remove_dir(fields.path()?),
            kind::MKDIR => {
                let path = fields.path()?;
                DirBuilder::new()
                    .mode(fields.attributes()?.mode.unwrap_or(0o777))
                    .create(path)
            }
            kind::RENAME => match (fields.path()?, fields.path()?) {
                (_, to) if to.symlink_metadata().is_ok() => Err(ErrorKind::AlreadyExists.into()),
                (from, to) => fs::rename(from, to),
            },
            // The target comes first, as OpenSSH has it.
            kind::SYMLINK => symlink(fields.path()?, fields.path()?),
            kind::EXTENDED => match fields.bytes()? {
                RENAME_OVER => fs::rename(fields.path()?, fields.path()?),
                HARD_LINK => fs::hard_link(fields.path()?, fields.path()?),
                SYNC => self.file(&mut fields)?.sync_all(),
                _ => Err(ErrorKind::Unsupported.into()),
            },
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn hold(&mut self, handle: Handle) -> Packet {
        self.last_handle = self.last_handle.wrapping_add(1);
        self.handles.insert(self.last_handle, handle);
        Packet::new(kind::HANDLE).bytes(&self.last_handle.to_be_bytes())
    }

    fn file(&self, fields: &mut Fields) -> io::Result<&File> {
        match self.handles.get(&fields.handle()?) {
            Some(Handle::File(file)) => Ok(file),
            _ => Err(no_handle()),
        }
    }

    fn list(&mut self, handle: u32) -> io::Result<Packet> {
        let Some(Handle::Folder(entries)) = self.handles.get_mut(&handle) else {
            return Err(no_handle());
        };
        let mut found = Vec::new();
        while found.len() < NAMES_AT_ONCE
            && let Some(entry) = entries.next().transpose()?
        {
            match entry.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                metadata => found.push((entry.file_name(), metadata?)),
            }
        }
        if found.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut packet = Packet::new(kind::NAME).number(found.len() as u32);
        for (name, metadata) in found {
            let line = wire::listing(&metadata, &self.users, &self.groups);
            let line = [line.as_bytes(), name.as_bytes()].concat();
            packet = packet
                .bytes(name.as_bytes())
                .bytes(&line)
                .attributes(&metadata);
        }
        Ok(packet)
    }
}

fn open(path: &Path, flags: u32, attributes: Attributes) -> io::Result<File> {
    let [read, write, append, create, truncate, exclusive] =
        std::array::from_fn(|bit| flags >> bit & 1 == 1);
    let mut options = File::options();
    options
        .read(read)
        .write(write)
        .append(append)
        .create(create)
        .truncate(truncate)
        .create_new(exclusive);
    options.mode(attributes.mode.unwrap_or(0o666)).open(path)
}

fn set(path: &Path, attributes: Attributes) -> io::Result<()> {
    if let Some(size) = attributes.size {
        nix::unistd::truncate(path, size.cast_signed())?;
    }
    if let Some((user, group)) = attributes.owner {
        chown(path, Some(user), Some(group))?;
    }
    if let Some(mode) = attributes.mode {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    if let Some(times) = attributes.times {
        let [accessed, modified] = times.map(|seconds| TimeSpec::new(seconds.into(), 0));
        utimensat(
            AT_FDCWD,
            path,
            &accessed,
            &modified,
            UtimensatFlags::FollowSymlink,
        )?;
    }
    Ok(())
}

/// Its last part need not exist, since clients ask before they make a folder.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    let path = Path::new(".").join(path);
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(error), Some(folder), Some(name)) if error.kind() == ErrorKind::NotFound => {
            Ok(folder.canonicalize()?.join(name))
        }
        (real, ..) => real,
    }
}

fn no_handle() -> io::Error {
    io::Error::other("that is no open handle of this kind")
}
