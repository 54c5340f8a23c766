//! The JSON Lines file that a SIEM follows.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

pub(super) struct Export {
    path: PathBuf,
    file_bytes: u64,
}

impl Export {
    pub fn open(path: PathBuf, total_bytes: u64) -> io::Result<Export> {
        let export = Export {
            path,
            file_bytes: total_bytes / 2,
        };
        if let Some(folder) = export.path.parent() {
            fs::create_dir_all(folder).map_err(|error| export.naming_file(error))?;
        }
        export.reopen().map_err(|error| export.naming_file(error))?;
        Ok(export)
    }

    pub fn append(&self, mut lines: &[&[u8]]) -> io::Result<()> {
        while !lines.is_empty() {
            let written = self
                .append_some(lines)
                .map_err(|error| self.naming_file(error))?;
            lines = &lines[written..];
        }
        Ok(())
    }

    /// Writes the lines that fit, or else rotates the file.
    fn append_some(&self, lines: &[&[u8]]) -> io::Result<usize> {
        let mut file = self.reopen()?;
        let size = file.metadata()?.len();
        let mut batch = Vec::new();
        if ends_mid_line(&file, size) {
            batch.push(b'\n');
        }
        let mut count = 0;
        for line in lines {
            let used = size + batch.len() as u64;
            if used > 0 && used + line.len() as u64 > self.file_bytes {
                break;
            }
            batch.extend_from_slice(line);
            count += 1;
        }
        if count == 0 {
            fs::rename(&self.path, self.path.with_added_extension("1"))?;
        } else {
            file.write_all(&batch)?;
        }
        Ok(count)
    }

    /// Opened anew for each batch, so that logrotate may move or truncate it without a signal.
    fn reopen(&self) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(true).mode(0o640);
        // Opening a named pipe, or writing to one, would otherwise stall the whole log.
        let file = options.custom_flags(libc::O_NONBLOCK).open(&self.path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    fn naming_file(&self, error: io::Error) -> io::Error {
        let message = format!(
            "cannot write the SIEM file {}: {error}",
            self.path.display()
        );
        io::Error::new(error.kind(), message)
    }
}

/// After a crash or a full disk. The broken line must not swallow the next record.
fn ends_mid_line(file: &File, size: u64) -> bool {
    let mut last = [0];
    size > 0 && file.read_exact_at(&mut last, size - 1).is_ok() && last != *b"\n"
}
