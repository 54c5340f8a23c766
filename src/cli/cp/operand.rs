//! One side of a copy, as the user wrote it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(Debug, PartialEq)]
pub enum Operand {
    Local(PathBuf),
    Guest { sandbox: String, path: String },
    Volume { name: String, path: String },
}

impl Operand {
    /// A colon after a slash or a leading dot is part of a local name.
    pub fn parse(text: &OsStr) -> Result<Operand> {
        let bytes = text.as_bytes();
        anyhow::ensure!(!bytes.is_empty(), "a path cannot be empty");
        match bytes.iter().position(|byte| matches!(byte, b':' | b'/')) {
            Some(colon @ 1..) if bytes[colon] == b':' && bytes[0] != b'.' => {
                let text = text.to_str().context("a sandbox's path must be UTF-8")?;
                // A sandbox named `volume` keeps its paths, but for those that start with a name and a colon.
                let within = text
                    .strip_prefix("volume:")
                    .and_then(|it| it.split_once(':'));
                if let Some((name, path)) =
                    within.filter(|(name, _)| name.starts_with(char::is_alphanumeric))
                {
                    return Ok(Operand::Volume {
                        name: name.into(),
                        path: path.into(),
                    });
                }
                Ok(Operand::Guest {
                    sandbox: text[..colon].into(),
                    // The agent would take an empty path for the template's working folder.
                    path: match &text[colon + 1..] {
                        "" => "~".into(),
                        path => path.into(),
                    },
                })
            }
            _ => Ok(Operand::Local(text.into())),
        }
    }

    /// What its copy is called within a folder. `None` stands for a folder's content, as in `DIR/.`.
    pub fn name(&self) -> Option<OsString> {
        let path = match self {
            Operand::Local(path) => path.as_os_str().as_bytes(),
            Operand::Guest { path, .. } if path.trim_end_matches('/') == "~" => return None,
            Operand::Guest { path, .. } | Operand::Volume { path, .. } => path.as_bytes(),
        };
        match path
            .rsplit(|byte| *byte == b'/')
            .find(|part| !part.is_empty())?
        {
            b"." | b".." => None,
            name => Some(OsStr::from_bytes(name).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_and_names_are_told_from_the_text_alone() {
        let parse = |text: &str| Operand::parse(text.as_ref()).unwrap();
        for local in ["a", "./a:b", "/a:b", "d/a:b", ":a", ".a:b"] {
            assert_eq!(parse(local), Operand::Local(local.into()));
        }
        let (sandbox, path) = ("box".into(), "/a:b".into());
        assert_eq!(parse("box:/a:b"), Operand::Guest { sandbox, path });
        let (name, path) = ("data".into(), "/a:b".into());
        assert_eq!(parse("volume:data:/a:b"), Operand::Volume { name, path });
        assert!(matches!(parse("volume:/a:b"), Operand::Guest { .. }));
        for named in ["volume:data:a", "a", "d/a/", "box:a", "box:~/a//"] {
            assert_eq!(parse(named).name().unwrap(), "a");
        }
        for content in [".", "d/.", "/", "box:", "box:~/", "box:d/.."] {
            assert_eq!(parse(content).name(), None);
        }
    }
}
