//! Turns the kernel's events into E2B's. Everything here may block.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InotifyEvent};
use nix::sys::statfs::statfs;
use postern_archive::tree::DraftKind;
use postern_protocol::connect::Code;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::folders::Folders;
use crate::filesystem::caller::Caller;
use crate::filesystem::entry::Describer;
use crate::filesystem::error::{failed, require_folder};
use crate::rpc::Error;

/// With this much uncollected, further events wait in the kernel's queue, which is bounded too.
const PAUSE_BYTES: usize = 512 << 10;
/// One new folder can bring any number of events.
const MAX_BYTES: usize = 4 << 20;
/// Events that yield nothing must not keep a thread for good either.
const MAX_READS: usize = 1024;
/// Beyond this, an event may be reported twice.
const MAX_ANNOUNCED: usize = 16_384;
const MAX_RENAMES_UNDER_WAY: usize = 64;
/// NFS, SMB, CIFS, SMB2 and FUSE, from linux/magic.h.
const NETWORK_FILESYSTEMS: [u32; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "allow_network_mounts")]
    allow_network_mounts: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
enum Kind {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

pub(super) struct Watcher {
    folders: Folders,
    recursive: bool,
    pending: Pending,
    /// Found in a new folder, while the kernel may yet report the same.
    announced: HashSet<PathBuf>,
    /// The renames that complete uploads, by the kernel's cookie.
    uploads: VecDeque<(u32, DraftKind)>,
    failure: Option<Error>,
}

struct Pending {
    root: PathBuf,
    describer: Option<Describer>,
    events: Vec<String>,
    bytes: usize,
}

impl Watcher {
    pub(super) fn start(caller: &Caller, request: &WatchRequest) -> Result<Watcher, Error> {
        let root = caller.resolve(&request.path);
        require_folder("watch", &root)?;
        if !request.allow_network_mounts && is_on_network(&root) {
            return Err(Error::invalid(format!(
                "{} is on a network filesystem, where events may be missed; \
                 set allowNetworkMounts to watch it anyway",
                root.display()
            )));
        }
        let mut folders = Folders::new(root.clone())?;
        if request.recursive {
            folders.add_tree(Path::new(""), |_, _| Ok(()))?;
        } else {
            folders.add(Path::new(""))?;
        }
        Ok(Watcher {
            folders,
            recursive: request.recursive,
            pending: Pending {
                root,
                describer: request.include_entry.then(|| caller.describer()),
                events: Vec::new(),
                bytes: 0,
            },
            announced: HashSet::new(),
            uploads: VecDeque::new(),
            failure: None,
        })
    }

    /// Readable when the kernel has events.
    pub(super) fn queue(&self) -> io::Result<OwnedFd> {
        self.folders.inotify.as_fd().try_clone_to_owned()
    }

    /// Each as JSON. A failure is reported once the events before it have been taken.
    pub(super) fn take_events(&mut self) -> Result<Vec<String>, Error> {
        self.catch_up();
        self.pending.bytes = 0;
        match (std::mem::take(&mut self.pending.events), &self.failure) {
            (events, Some(failure)) if events.is_empty() => Err(failure.clone()),
            (events, _) => Ok(events),
        }
    }

    /// False if it can read no more until events are taken.
    pub(super) fn catch_up(&mut self) -> bool {
        for _ in 0..MAX_READS {
            if self.failure.is_some() || self.pending.bytes >= PAUSE_BYTES {
                return false;
            }
            let handled = match self.folders.inotify.read_events() {
                Ok(events) => events.into_iter().try_for_each(|event| self.handle(event)),
                Err(Errno::EAGAIN) => {
                    self.announced = HashSet::new();
                    self.folders.release_departed(Instant::now());
                    break;
                }
                Err(error) => Err(failed("watch", &self.folders.root)(error.into())),
            };
            self.failure = handled.err();
        }
        true
    }

    fn handle(&mut self, event: InotifyEvent) -> Result<(), Error> {
        let is = |flag| event.mask.contains(flag);
        if is(Flags::IN_Q_OVERFLOW) {
            return Err(overflow());
        }
        if is(Flags::IN_IGNORED) {
            self.folders.names.remove(&event.wd);
        }
        let folder = self.folders.names.get(&event.wd);
        let (Some(folder), Some(kind)) = (folder, Kind::of(event.mask)) else {
            return Ok(());
        };
        let Some(leaf) = &event.name else {
            // What happens to any other folder is also reported by its parent.
            if folder.as_os_str().is_empty() {
                self.pending.push(kind, Path::new("."))?;
            }
            return Ok(());
        };
        let name = folder.join(leaf);
        if let Some(draft) = DraftKind::of(leaf) {
            if kind == Kind::Rename {
                self.uploads.truncate(MAX_RENAMES_UNDER_WAY);
                self.uploads.push_front((event.cookie, draft));
            }
            return Ok(());
        }
        let is_announced =
            kind != Kind::Write && kind != Kind::Chmod && self.announced.remove(&name);
        let upload = self.uploads.iter().find(|it| it.0 == event.cookie);
        let upload = upload.map(|(_, draft)| *draft);
        if kind != Kind::Create || !(is_announced || upload == Some(DraftKind::Replacement)) {
            self.pending.push(kind, &name)?;
        }
        if let Some(draft) = upload {
            self.pending.push_upload(draft, &name)?;
        }
        match kind {
            _ if !self.recursive || !is(Flags::IN_ISDIR) => {}
            Kind::Create if is(Flags::IN_MOVED_TO) => {
                self.folders.add_tree(&name, |_, _| Ok(()))?
            }
            Kind::Create if !is_announced => self.adopt(&name)?,
            Kind::Rename => self.folders.depart(&name, Instant::now()),
            _ => {}
        }
        Ok(())
    }

    /// Watches a new folder, and reports what was put there before that could begin.
    fn adopt(&mut self, folder: &Path) -> Result<(), Error> {
        if self.announced.len() > MAX_ANNOUNCED {
            self.announced.clear();
        }
        self.folders.add_tree(folder, |name, child| {
            if DraftKind::of(&child.file_name()).is_some() || !self.announced.insert(name.into()) {
                return Ok(());
            }
            self.pending.push(Kind::Create, name)?;
            match child.metadata() {
                Ok(file) if file.is_file() && file.len() > 0 => {
                    self.pending.push(Kind::Write, name)
                }
                _ => Ok(()),
            }
        })
    }
}

impl Pending {
    /// E2B's agent uploads in place: it sets the owner, truncates an old file, and writes.
    fn push_upload(&mut self, draft: DraftKind, name: &Path) -> Result<(), Error> {
        self.push(Kind::Chmod, name)?;
        if draft == DraftKind::Replacement {
            self.push(Kind::Write, name)?;
        }
        let file = self.root.join(name).symlink_metadata();
        if file.is_ok_and(|file| file.len() == 0) {
            return Ok(());
        }
        self.push(Kind::Write, name)
    }

    fn push(&mut self, kind: Kind, name: &Path) -> Result<(), Error> {
        let mut event = json!({ "name": name.to_string_lossy(), "type": kind });
        if let Some(describer) = &self.describer
            && !matches!(kind, Kind::Remove | Kind::Rename)
            && let Ok(entry) = describer.describe(self.root.join(name).components().as_path())
        {
            event["entry"] = json!(entry);
        }
        let event = event.to_string();
        self.bytes += event.len();
        self.events.push(event);
        if self.bytes > MAX_BYTES {
            return Err(overflow());
        }
        Ok(())
    }
}

impl Kind {
    fn of(mask: Flags) -> Option<Kind> {
        let kinds = [
            (Flags::IN_CREATE | Flags::IN_MOVED_TO, Kind::Create),
            (Flags::IN_MODIFY, Kind::Write),
            (Flags::IN_DELETE | Flags::IN_DELETE_SELF, Kind::Remove),
            (Flags::IN_MOVED_FROM | Flags::IN_MOVE_SELF, Kind::Rename),
            (Flags::IN_ATTRIB, Kind::Chmod),
        ];
        let found = kinds.into_iter().find(|(flags, _)| mask.intersects(*flags));
        found.map(|(_, kind)| kind)
    }
}

fn is_on_network(path: &Path) -> bool {
    let kind = statfs(path).map(|filesystem| filesystem.filesystem_type().0 as u32);
    kind.is_ok_and(|kind| NETWORK_FILESYSTEMS.contains(&kind))
}

fn overflow() -> Error {
    let message = "events came faster than they were read, and some were lost; watch again";
    Error::new(Code::ResourceExhausted, message)
}
