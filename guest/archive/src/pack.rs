//! The sources of a `COPY` as one stream: each file under its own name, each folder's content.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::at;
use crate::entries::for_each_entry;

pub struct Summary {
    /// It came from one file, which the destination may rename.
    pub is_one_file: bool,
}

/// `patterns` start at `/` and may hold `*`, `?` and `[…]`. One that matches nothing is an error.
pub fn pack(patterns: &[String], into: impl Write) -> io::Result<()> {
    let mut packer = Packer {
        builder: Builder::new(into),
        linked: HashMap::new(),
    };
    let mut packed = 0;
    for pattern in patterns {
        let rooted = Path::new("/").join(pattern);
        let sources = if rooted.exists() {
            vec![rooted.clone()]
        } else {
            let matches = glob::glob(&rooted.to_string_lossy());
            matches.into_iter().flatten().flatten().collect()
        };
        for source in sources {
            let real = source.canonicalize().map_err(at(&source))?;
            let name = source.file_name().filter(|_| !real.is_dir());
            packer.add(&real, name.map_or(Path::new("."), Path::new))?;
            packed += 1;
        }
        if !rooted.exists()
            && (packed == 0 && Some(pattern) == patterns.last()
                || !pattern.contains(['*', '?', '[']))
        {
            let message = format!("{pattern:?} was not found");
            return Err(io::Error::new(io::ErrorKind::NotFound, message));
        }
    }
    packer.builder.finish()
}

/// Feeds `hash` all that matters of a packed stream, which leaves out times.
pub fn summarise(stream: impl Read, mut hash: impl Write) -> io::Result<Summary> {
    let mut entries = 0;
    let mut only_files = true;
    for_each_entry(stream, |mut entry| {
        let header = entry.header();
        let kind = header.entry_type();
        let (path, link) = (entry.path_bytes(), entry.link_name_bytes());
        let mode = header.mode()?;
        writeln!(hash, "{path:?} {link:?} {kind:?} {mode} {}", entry.size())?;
        io::copy(&mut entry, &mut hash)?;
        entries += 1;
        only_files &= kind.is_file();
        Ok(())
    })?;
    Ok(Summary {
        is_one_file: entries == 1 && only_files,
    })
}

struct Packer<W: Write> {
    builder: Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    fn add(&mut self, source: &Path, name: &Path) -> io::Result<()> {
        let metadata = fs::symlink_metadata(source).map_err(at(source))?;
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        if metadata.is_symlink() {
            let target = fs::read_link(source)?;
            return crate::append_symlink(
                &mut self.builder,
                &mut header,
                name,
                target.as_os_str().as_encoded_bytes(),
            );
        }
        if metadata.is_file() {
            let identity = (metadata.dev(), metadata.ino());
            if let Some(first) = self.linked.get(&identity).filter(|first| *first != name) {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.builder.append_link(&mut header, name, first);
            }
            self.linked
                .extend((metadata.nlink() > 1).then(|| (identity, name.to_owned())));
            let file = File::open(source).map_err(at(source))?;
            let content = file.take(metadata.len());
            return self.builder.append_data(&mut header, name, content);
        }
        if !metadata.is_dir() {
            return Ok(());
        }
        self.builder.append_data(&mut header, name, io::empty())?;
        // Of another filesystem, such as /proc, only the mount point belongs to the image.
        if metadata.dev() != fs::metadata("/")?.dev() {
            return Ok(());
        }
        let children = fs::read_dir(source).map_err(at(source))?;
        let mut children = children
            .map(|child| Ok(child?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        children.sort();
        children
            .iter()
            .try_for_each(|child| self.add(&source.join(child), &name.join(child)))
    }
}
