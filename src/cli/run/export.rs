//! What a run's sandbox says of its work. All of it is the agent's word until git has checked it.

use std::fmt::Write;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};

use super::place::Place;
use super::record::Part;
use crate::git::file_of;

const SCRIPT: &str = include_str!("export.sh");
const MESSAGE: &str = "Add what was left uncommitted";
const NOT_GIT: &str = "its git does not answer as git does";
const MAX_TIPS: usize = 100;
const MAX_HEADER_BYTES: u64 = 256 << 10;
const MAX_NAME_CHARS: usize = 60;

pub struct Export {
    pub tips: Vec<Tip>,
    /// Folders with work that it cannot send, such as a submodule that the user does not have.
    pub left: Vec<String>,
    pub pack: File,
}

/// A line of work.
pub struct Tip {
    pub commit: String,
    /// Fit for a branch's name. `None` for the line that is checked out.
    pub name: Option<String>,
}

impl Export {
    /// The pack leaves out what the commits of `known` reach.
    pub async fn of(place: &Place<'_>, part: &Part, known: &[String]) -> Result<Export> {
        let mut given = String::new();
        let copied = part.submodules.iter().filter(|it| it.is_copied);
        for (kind, values) in [
            ("known", Vec::from_iter(known)),
            ("start", Vec::from_iter(&part.start_refs)),
            (
                "link",
                Vec::from_iter(part.submodules.iter().map(|it| &it.path)),
            ),
            ("part", Vec::from_iter(copied.map(|it| &it.path))),
        ] {
            values
                .iter()
                .try_for_each(|it| writeln!(given, "{kind} {it}"))?;
        }
        let start = part.start_commit.as_deref().unwrap_or_default();
        let arguments = [&*part.path, start, &part.start_tree, MESSAGE];
        Export::parse(
            place
                .script(SCRIPT, &arguments, file_of(given.as_bytes())?)
                .await?,
        )
    }

    fn parse(mut pack: File) -> Result<Export> {
        let (mut tips, mut left, mut length) = (Vec::new(), Vec::new(), 0);
        let mut lines = BufReader::new((&pack).take(MAX_HEADER_BYTES)).split(b'\n');
        loop {
            // An answer that is cut off must not pass for one without work.
            let line = lines.next().context(NOT_GIT)??;
            length += line.len() as u64 + 1;
            let line = String::from_utf8_lossy(&line);
            match line.split_once(' ') {
                None if line.is_empty() => break,
                Some(("left", path)) => left.push(path.into()),
                Some(("tip", rest)) if let Some(tip) = Tip::parse(rest) => tips.push(tip),
                _ => bail!(NOT_GIT),
            }
        }
        ensure!(
            tips.len() <= MAX_TIPS,
            "it has more than {MAX_TIPS} new branches; delete some"
        );
        pack.seek(SeekFrom::Start(length))?;
        Ok(Export { tips, left, pack })
    }
}

impl Tip {
    fn parse(text: &str) -> Option<Tip> {
        let (commit, name) = text.split_once(' ')?;
        let is_hex = commit
            .bytes()
            .all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        let name = String::from_iter(name.chars().take(MAX_NAME_CHARS).map(plain));
        (is_hex && matches!(commit.len(), 40 | 64)).then(|| Tip {
            commit: commit.into(),
            name: Some(name).filter(|name| name != "HEAD"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_header_counts() {
        let parse = |text: &str| Export::parse(file_of(text.as_bytes()).unwrap());
        assert!(parse("\n").unwrap().tips.is_empty());
        assert!(parse("").is_err());
        assert!(parse("left lib\n").is_err());
    }
}
