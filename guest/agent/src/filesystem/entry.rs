//! How the service describes a file.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::users::Names;

/// Of the extended attributes that hold a file's metadata.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";
/// The end of the year 9999, which is as far as RFC 3339 goes.
const LAST_SECOND: i64 = 253_402_300_799;

pub(super) type Labels = BTreeMap<String, String>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    name: String,
    path: String,
    /// Of a link's target, if it has one.
    #[serde(rename = "type")]
    kind: &'static str,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    metadata: Labels,
    #[serde(skip)]
    pub is_real_folder: bool,
}

pub(super) struct Describer {
    users: Names,
    groups: Names,
}

impl Describer {
    pub(super) fn new(root: &Path) -> Describer {
        Describer {
            users: Names::read(&root.join("etc/passwd")),
            groups: Names::read(&root.join("etc/group")),
        }
    }

    pub(super) fn describe(&self, path: &Path) -> io::Result<Entry> {
        let own = path.symlink_metadata()?;
        let target = own.is_symlink().then(|| path.metadata().ok()).flatten();
        let followed = target.as_ref().unwrap_or(&own);
        let link = own.is_symlink().then(|| {
            let resolved = path.canonicalize().or_else(|_| fs::read_link(path));
            resolved.unwrap_or_default().to_string_lossy().into_owned()
        });
        Ok(Entry {
            name: name_of(path),
            path: path.to_string_lossy().into(),
            kind: match followed.mode() & libc::S_IFMT {
                libc::S_IFREG => "FILE_TYPE_FILE",
                libc::S_IFDIR => "FILE_TYPE_DIRECTORY",
                _ if own.is_symlink() => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_UNSPECIFIED",
            },
            size: own.len().to_string(),
            mode: followed.mode() & 0o777,
            permissions: permissions(own.mode()),
            owner: self.users.of(own.uid()),
            group: self.groups.of(own.gid()),
            modified_time: modified_time(&own),
            is_symlink: own.is_symlink(),
            symlink_target: link,
            metadata: labels(path),
            is_real_folder: own.is_dir(),
        })
    }
}

pub(super) fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into()
}

/// As `ls -l` shows them.
fn permissions(mode: u32) -> String {
    let mut text = String::from(match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    });
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let has = |bit: u32| (mode >> shift) & bit != 0;
        text.push(if has(4) { 'r' } else { '-' });
        text.push(if has(2) { 'w' } else { '-' });
        text.push(match (mode & special != 0, has(1)) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}

fn modified_time(metadata: &Metadata) -> String {
    let seconds = metadata.mtime().clamp(0, LAST_SECOND).cast_unsigned();
    let nanoseconds = metadata.mtime_nsec().clamp(0, 999_999_999) as u32;
    let time = SystemTime::UNIX_EPOCH + Duration::new(seconds, nanoseconds);
    humantime::format_rfc3339_nanos(time).to_string()
}

fn labels(path: &Path) -> Labels {
    let names = xattr::list_deref(path).into_iter().flatten();
    let labels = names.filter_map(|name| {
        let key = name.to_str()?.strip_prefix(METADATA_PREFIX)?;
        let value = xattr::get_deref(path, &name).ok()??;
        Some((key.into(), String::from_utf8_lossy(&value).into()))
    });
    labels.collect()
}
