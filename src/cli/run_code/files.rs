//! Saves the images among the results. The guest chooses no name and replaces no file.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};

const MAX_FILES: usize = 1000;
const MAX_BYTES: usize = 1 << 30;

/// A result's fields, best first, each with its file's ending.
const KINDS: [(&str, &str); 4] = [
    ("png", "png"),
    ("jpeg", "jpg"),
    ("svg", "svg"),
    ("pdf", "pdf"),
];

pub struct Images {
    folder: PathBuf,
    last_number: u64,
    files: usize,
    bytes: usize,
}

impl Images {
    pub fn new(folder: PathBuf) -> Result<Images> {
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Images {
            folder,
            last_number: 0,
            files: 0,
            bytes: 0,
        })
    }

    /// `None` if the result is no image.
    pub fn save(&mut self, result: &Map<String, Value>) -> Result<Option<PathBuf>> {
        let image = |(field, ending)| Some((result.get(field)?.as_str()?, ending));
        let Some((content, ending)) = KINDS.into_iter().find_map(image) else {
            return Ok(None);
        };
        let content = match ending {
            "svg" => content.into(),
            _ => STANDARD
                .decode(content.replace('\n', ""))
                .context("an image is not valid base64")?,
        };
        (self.files, self.bytes) = (self.files + 1, self.bytes + content.len());
        if self.files > MAX_FILES || self.bytes > MAX_BYTES {
            bail!(
                "the code showed over 1000 images or 1 GiB; save them in the sandbox and use `postern cp`"
            );
        }
        loop {
            self.last_number += 1;
            let path = self
                .folder
                .join(format!("figure-{}.{ending}", self.last_number));
            match File::create_new(&path).and_then(|mut file| file.write_all(&content)) {
                Ok(()) => return Ok(Some(path)),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => bail!(
                    "cannot write {} ({error}); choose a folder with --images",
                    path.display()
                ),
            }
        }
    }
}
