//! Answers one mount's requests. The guest's kernel checks permissions, so its root has them all.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use postern_common::names::SandboxId;
use postern_protocol::volumes::{
    Header, Hello, MAX_DATA_BYTES, REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES, opcode,
};
use rustix::fs::{FileType, Mode, OFlags, RawDir, RenameFlags, futimens};
use rustix::io::Errno;

use super::RecentReplies;
use super::wire::{Body, Fields, invalidation};
use crate::changes::Changes;
use crate::entry::{Entry, MAX_TARGET_BYTES, Ownership};
use crate::files::{Files, is_dots};
use crate::held::MAX_OPEN;

const CHANGES: [u32; 11] = [
    opcode::SETATTR,
    opcode::SYMLINK,
    opcode::MKNOD,
    opcode::MKDIR,
    opcode::UNLINK,
    opcode::RMDIR,
    opcode::RENAME,
    opcode::LINK,
    opcode::WRITE,
    opcode::CREATE,
    opcode::RENAME2,
];
/// FOPEN_DIRECT_IO. Through the cache, a write is cut at each page, and another's could come between.
const UNCACHED: u32 = 1;

pub(crate) struct Session {
    pub files: Arc<Files>,
    replies: Arc<RecentReplies>,
    pub sandbox: SandboxId,
    volume: String,
    is_read_only: bool,
    sole_owner: Option<(u32, u32)>,
    holder: u64,
}

impl Session {
    pub fn new(
        files: Arc<Files>,
        replies: Arc<RecentReplies>,
        sandbox: SandboxId,
        is_read_only: bool,
        hello: &Hello,
    ) -> io::Result<Session> {
        let open = hello.open.iter().take(MAX_OPEN).copied().collect();
        Ok(Session {
            holder: files.add_holder(&sandbox, open)?,
            sole_owner: hello.sole_owner,
            volume: hello.volume.clone(),
            files,
            replies,
            sandbox,
            is_read_only,
        })
    }

    /// `None` if it is no request.
    pub fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let header = Header::of(request)?;
        let fields = Fields(&request[REQUEST_HEADER_BYTES..]);
        let reply = if !CHANGES.contains(&header.opcode) {
            self.look(header, fields)
                .map(|body| body.message(header.unique, 0))
        } else if self.is_read_only {
            Err(Errno::ROFS.into())
        } else {
            self.change_once(header, fields, request)
        };
        let reply = reply.unwrap_or_else(|error| failure(header, &error));
        // So that whoever opens a file gets all that others have written.
        Some(match header.opcode {
            opcode::OPEN => [invalidation(header.node), reply].concat(),
            _ => reply,
        })
    }

    fn look(&self, header: Header, mut fields: Fields) -> io::Result<Body> {
        let find = || self.files.find(header.node);
        match header.opcode {
            opcode::INIT => fields
                .shorts()
                .map(|[_, _, _, offered]| Body::init(offered)),
            opcode::STATFS => Ok(Body::usage(
                self.files.size,
                self.files.change()?.counts.used,
            )),
            opcode::LOOKUP => {
                let entry = self.look_up(&find()?, fields.name()?)?;
                Ok(Body::default().entry(&entry, self.owner_of(&entry)))
            }
            opcode::GETATTR => find().map(|entry| Body::attributes(&entry, self.owner_of(&entry))),
            opcode::READLINK => Ok(Body(find()?.target()?.ok_or(Errno::INVAL)?)),
            opcode::OPEN => {
                let [flags] = fields.shorts()?;
                // First, so that a removal either holds the file or comes before the look.
                let was_open = self.files.note_open(self.holder, header.node)?;
                // For a file that has lost its name, this error makes the kernel look that up again.
                let found = find().and_then(|it| {
                    if it.is_held() && !was_open {
                        Err(Errno::STALE.into())
                    } else {
                        Ok(it)
                    }
                });
                if found.is_err() && !was_open {
                    self.files.release(self.holder, header.node)?;
                }
                found.map(|_| opened(Body::default(), flags))
            }
            opcode::RELEASE => self
                .files
                .release(self.holder, header.node)
                .map(|()| Body::default()),
            opcode::READ => {
                let ([_, offset], [length]) = (fields.longs()?, fields.shorts()?);
                let length = MAX_DATA_BYTES.min(length as usize);
                let (mut file, mut data) = (find()?.regular()?.file, Vec::with_capacity(length));
                file.seek(SeekFrom::Start(offset))?;
                file.take(length as u64)
                    .read_to_end(&mut data)
                    .map(|_| Body(data))
            }
            opcode::READDIRPLUS => {
                let ([_, offset], [length]) = (fields.longs()?, fields.shorts()?);
                self.list(find()?, offset, MAX_DATA_BYTES.min(length as usize))
            }
            opcode::FSYNC | opcode::FSYNCDIR => find()?.file.sync_all().map(|()| Body::default()),
            // The kernel does without, and keeps locks to itself.
            _ => Err(Errno::NOSYS.into()),
        }
    }

    fn look_up(&self, parent: &Entry, name: &OsStr) -> io::Result<Entry> {
        let entry = self.files.child(parent, name)?;
        self.files.index.lock().insert(&entry, parent.node(), name);
        Ok(entry)
    }

    /// The offsets are the host filesystem's, which hold while the folder changes.
    fn list(&self, folder: Entry, offset: u64, room: usize) -> io::Result<Body> {
        (&folder.file).seek(SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut entries, mut body) = (RawDir::new(&folder.file, &mut buffer), Body::default());
        while let Some(found) = entries.next().transpose()? {
            let name = found.file_name().to_bytes();
            let entry =
                match (!is_dots(name)).then(|| self.look_up(&folder, OsStr::from_bytes(name))) {
                    Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => continue,
                    entry => entry.transpose()?,
                };
            let entry = entry.as_ref().map(|it| (it, self.owner_of(it)));
            let listed = Body::listed(name, found.next_entry_cookie(), entry);
            if body.0.len() + listed.0.len() > room {
                break;
            }
            body.0.extend(listed.0);
        }
        Ok(body)
    }

    fn change_once(&self, header: Header, fields: Fields, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut changes = self.files.change()?;
        if let Some(reply) = self.replies.find(&self.sandbox, &self.volume, request) {
            // The guest did not know of the file when it said which it has open.
            if header.opcode == opcode::CREATE {
                let [node] = Fields(&reply[REPLY_HEADER_BYTES..]).longs()?;
                self.files.note_open(self.holder, node)?;
            }
            return Ok(reply);
        }
        let reply = self
            .change(&mut changes, header, fields)?
            .message(header.unique, 0);
        self.replies
            .keep(&self.sandbox, &self.volume, request, &reply);
        Ok(reply)
    }

    fn change(
        &self,
        changes: &mut Changes,
        header: Header,
        mut fields: Fields,
    ) -> io::Result<Body> {
        match header.opcode {
            opcode::WRITE => return write(changes, header.node, fields),
            opcode::SETATTR => return self.set_attributes(changes, header.node, fields),
            _ => {}
        }
        let parent = changes.find(header.node)?;
        let described = |entry: &Entry| Body::default().entry(entry, self.owner_of(entry));
        let mut make = |name, kind, mode, content: &[u8]| {
            changes.make(
                &parent,
                name,
                kind,
                self.ownership(header, &parent, kind, mode),
                content,
            )
        };
        match header.opcode {
            opcode::MKDIR => {
                let [mode, _] = fields.shorts()?;
                Ok(described(&make(
                    fields.name()?,
                    FileType::Directory,
                    mode,
                    &[],
                )?))
            }
            opcode::SYMLINK => match (fields.name()?, fields.name()?.as_bytes()) {
                (_, target) if target.len() > MAX_TARGET_BYTES => Err(Errno::NAMETOOLONG.into()),
                (name, target) => Ok(described(&make(name, FileType::Symlink, 0o777, target)?)),
            },
            opcode::MKNOD => {
                let [mode, _, _, _] = fields.shorts()?;
                let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) =
                    FileType::from_raw_mode(mode)
                else {
                    return Err(Errno::PERM.into());
                };
                Ok(described(&make(fields.name()?, kind, mode, &[])?))
            }
            opcode::CREATE => {
                let [flags, mode, _, _] = fields.shorts()?;
                let entry = match make(fields.name()?, FileType::RegularFile, mode, &[]) {
                    // Another guest was first. After this error the kernel opens that one's file.
                    Err(error)
                        if error.kind() == io::ErrorKind::AlreadyExists
                            && !has(flags, OFlags::EXCL) =>
                    {
                        Err(Errno::STALE.into())
                    }
                    made => made,
                }?;
                self.files.note_open(self.holder, entry.node())?;
                Ok(opened(described(&entry), flags))
            }
            opcode::LINK => {
                let ([node], name) = (fields.longs()?, fields.name()?);
                let entry = Some(changes.find(node)?)
                    .filter(|it| !it.is_held())
                    .ok_or(Errno::NOENT)?;
                changes.link(&entry, &parent, name)?;
                Ok(described(&self.files.child(&parent, name)?))
            }
            opcode::RENAME | opcode::RENAME2 => {
                let [node] = fields.longs()?;
                let [flags, _] = if header.opcode == opcode::RENAME2 {
                    fields.shorts()?
                } else {
                    [0; 2]
                };
                if flags & !RenameFlags::NOREPLACE.bits() != 0 {
                    return Err(Errno::INVAL.into());
                }
                let other = changes.find(node)?;
                changes
                    .rename(
                        (&parent, fields.name()?),
                        (&other, fields.name()?),
                        flags == 0,
                    )
                    .map(|()| Body::default())
            }
            other => changes
                .remove(&parent, fields.name()?, other == opcode::RMDIR)
                .map(|()| Body::default()),
        }
    }

    fn set_attributes(
        &self,
        changes: &mut Changes,
        node: u64,
        mut fields: Fields,
    ) -> io::Result<Body> {
        let asked = fields.new_attributes()?;
        if let Some(length) = asked.length {
            let entry = changes.find_for_writing(node)?;
            changes.set_length(&entry.file, length)?;
        }
        let entry = changes.find(node)?;
        if let Some(mut ownership) = asked.ownership {
            if self.sole_owner.is_some() {
                (ownership.uid, ownership.gid) = (None, None);
            }
            changes.set_ownership(&entry, ownership)?;
        }
        if let Some(times) = asked.times {
            futimens(&entry.file, &times)?;
        }
        let entry = entry.refreshed()?;
        Ok(Body::attributes(&entry, self.owner_of(&entry)))
    }

    fn owner_of(&self, entry: &Entry) -> (u32, u32) {
        self.sole_owner.unwrap_or(entry.owner())
    }

    /// Of a new entry. A guarded command's ids mean nothing in a guest, so it gets the folder's.
    fn ownership(
        &self,
        header: Header,
        parent: &Entry,
        kind: FileType,
        mut mode: u32,
    ) -> Ownership {
        let (uid, mut gid) = self
            .sole_owner
            .map_or((header.uid, header.gid), |_| parent.owner());
        if parent.permissions() & Mode::SGID.bits() != 0 {
            gid = parent.owner().1;
            if kind == FileType::Directory {
                mode |= Mode::SGID.bits();
            }
        }
        Ownership {
            uid: Some(uid),
            gid: Some(gid),
            mode: Some(mode),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.files.remove_holder(self.holder);
    }
}

fn write(changes: &mut Changes, node: u64, mut fields: Fields) -> io::Result<Body> {
    let [_, offset] = fields.longs()?;
    let [length, _, _, _, flags, _] = fields.shorts()?;
    let file = changes.find_for_writing(node)?.file;
    let appends = has(flags, OFlags::APPEND);
    changes.write(
        &file,
        (!appends).then_some(offset),
        fields.bytes(length as usize)?,
    )?;
    // After other writes the kernel asks for that itself.
    if appends && flags & OFlags::SYNC.bits() != 0 {
        file.sync_all()?;
    }
    Ok(Body::default().shorts([length, 0]))
}

fn opened(body: Body, flags: u32) -> Body {
    body.longs([0]).shorts([
        if has(flags, OFlags::APPEND) {
            UNCACHED
        } else {
            0
        },
        0,
    ])
}

fn has(flags: u32, flag: OFlags) -> bool {
    flags & flag.bits() != 0
}

fn failure(header: Header, error: &io::Error) -> Vec<u8> {
    let errno = Errno::from_io_error(error).unwrap_or(Errno::IO);
    Body::default().message(header.unique, -errno.raw_os_error())
}
