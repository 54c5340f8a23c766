//! The folders that one watcher has the kernel watch.

use std::collections::HashMap;
use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use postern_protocol::connect::Code;

use crate::filesystem::error::failed;
use crate::rpc::Error;

const MAX_FOLDERS: usize = 65_536;
/// A rename's two events are queued one by one, and its process can be held up in between.
const ARRIVAL_WAIT: Duration = Duration::from_secs(1);
/// Without it, files that are deleted but still open go on being reported.
const EXCLUDE_UNLINKED: Flags = Flags::from_bits_retain(libc::IN_EXCL_UNLINK);
const EVENTS: Flags = Flags::IN_CREATE
    .union(Flags::IN_MODIFY)
    .union(Flags::IN_ATTRIB)
    .union(Flags::IN_MOVE)
    .union(Flags::IN_DELETE)
    .union(Flags::IN_DELETE_SELF)
    .union(Flags::IN_MOVE_SELF)
    .union(Flags::IN_ONLYDIR)
    .union(Flags::IN_DONT_FOLLOW)
    .union(EXCLUDE_UNLINKED);

pub(super) struct Folders {
    pub inotify: Inotify,
    pub root: PathBuf,
    /// Relative to the root.
    pub names: HashMap<WatchDescriptor, PathBuf>,
    /// Moved, and so far not seen to arrive within the root.
    departed: Vec<(WatchDescriptor, Instant)>,
}

impl Folders {
    pub(super) fn new(root: PathBuf) -> Result<Folders, Error> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK);
        Ok(Folders {
            inotify: inotify.map_err(|error| refused(error, &root))?,
            root,
            names: HashMap::new(),
            departed: Vec::new(),
        })
    }

    /// False if the folder has gone meanwhile.
    pub(super) fn add(&mut self, name: &Path) -> Result<bool, Error> {
        if self.names.len() >= MAX_FOLDERS {
            return Err(refused(Errno::ENOSPC, &self.root));
        }
        // The root's path then ends in a slash, so only there does `IN_DONT_FOLLOW` follow a link.
        let path = self.root.join(name);
        match self.inotify.add_watch(&path, EVENTS) {
            Ok(watch) => self.names.insert(watch, name.to_owned()),
            Err(Errno::ENOENT | Errno::ENOTDIR) => return Ok(false),
            Err(error) => return Err(refused(error, &path)),
        };
        Ok(true)
    }

    /// Adds a folder and all below it, showing `found` whatever they already hold.
    pub(super) fn add_tree(
        &mut self,
        top: &Path,
        mut found: impl FnMut(&Path, &DirEntry) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut waiting = Vec::from_iter(self.add(top)?.then(|| top.to_owned()));
        while let Some(folder) = waiting.pop() {
            let children = fs::read_dir(self.root.join(&folder));
            for child in children.into_iter().flatten().flatten() {
                let name = folder.join(child.file_name());
                found(&name, &child)?;
                if child.file_type().is_ok_and(|kind| kind.is_dir()) && self.add(&name)? {
                    waiting.push(name);
                }
            }
        }
        Ok(())
    }

    /// The kernel keeps watching, so that nothing is missed if the folder was only renamed.
    pub(super) fn depart(&mut self, top: &Path, now: Instant) {
        let moved = self.names.extract_if(|_, name| name.starts_with(top));
        self.departed.extend(moved.map(|(watch, _)| (watch, now)));
    }

    pub(super) fn release_departed(&mut self, now: Instant) {
        let overdue = self
            .departed
            .partition_point(|(_, since)| now >= *since + ARRIVAL_WAIT);
        for (watch, _) in self.departed.drain(..overdue) {
            if !self.names.contains_key(&watch) {
                let _ = self.inotify.rm_watch(watch);
            }
        }
    }
}

fn refused(error: Errno, path: &Path) -> Error {
    let reason = match error {
        Errno::ENOSPC => "too many folders; watch fewer, or raise fs.inotify.max_user_watches",
        Errno::EMFILE => "too many watchers; stop one, or raise fs.inotify.max_user_instances",
        _ => return failed("watch", path)(error.into()),
    };
    let message = format!("cannot watch {}: {reason}", path.display());
    Error::new(Code::ResourceExhausted, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_departed_folder_is_watched_until_it_is_overdue() {
        let folder = nix::unistd::mkdtemp(&std::env::temp_dir().join("postern-XXXXXX")).unwrap();
        let (name, now) = (Path::new(folder.file_name().unwrap()), Instant::now());
        let mut folders = Folders::new(std::env::temp_dir()).ok().unwrap();
        let _ = folders.add(name);
        folders.depart(name, now);
        let was_watched = [(now, "a"), (now + ARRIVAL_WAIT, "b")].map(|(time, file)| {
            folders.release_departed(time);
            fs::write(folder.join(file), "").unwrap();
            let events = folders.inotify.read_events().unwrap_or_default();
            events.iter().any(|it| it.mask.contains(Flags::IN_CREATE))
        });
        fs::remove_dir_all(&folder).unwrap();
        assert_eq!(was_watched, [true, false]);
    }
}
