//! A build's context as a tar stream, without what `.dockerignore` lists.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

/// Each pattern with whether it takes a path back in. The last one that matches decides.
struct Ignored(Vec<(Pattern, bool)>);

pub fn pack(folder: &Path, into: impl Write) -> Result<()> {
    let listed = fs::read(folder.join(".dockerignore")).unwrap_or_default();
    let ignored =
        Ignored::parse(&String::from_utf8_lossy(&listed)).context("cannot use .dockerignore")?;
    let mut builder = tar::Builder::new(into);
    builder.follow_symlinks(false);
    let mut pending = vec![PathBuf::new()];
    while let Some(parent) = pending.pop() {
        let step = || format!("cannot read {}", folder.join(&parent).display());
        for entry in fs::read_dir(folder.join(&parent)).with_context(step)? {
            let entry = entry.with_context(step)?;
            let (name, kind) = (parent.join(entry.file_name()), entry.file_type()?);
            let is_wanted = !ignored.covers(&name);
            if is_wanted && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
                let added = builder.append_path_with_name(entry.path(), &name);
                added.with_context(|| format!("cannot read {}", entry.path().display()))?;
            }
            if kind.is_dir() && (is_wanted || ignored.has_exceptions()) {
                pending.push(name);
            }
        }
    }
    Ok(builder.into_inner()?.flush()?)
}

impl Ignored {
    fn parse(text: &str) -> Result<Ignored> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let parse = |line: &str| {
            let exception = line.strip_prefix('!');
            let parts = exception
                .unwrap_or(line)
                .trim()
                .split('/')
                .filter(|part| !["", "."].contains(part));
            // Docker lets `**` lead a name.
            let parts = parts.map(|part| match part.strip_prefix("**") {
                Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
                _ => part.replace("[^", "[!"),
            });
            let pattern = Pattern::new(&Vec::from_iter(parts).join("/"));
            Ok((
                pattern.with_context(|| format!("{line:?} is not a pattern"))?,
                exception.is_some(),
            ))
        };
        let patterns = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(parse);
        patterns.collect::<Result<_>>().map(Ignored)
    }

    fn covers(&self, name: &Path) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let matches = |pattern: &Pattern| {
            let mut paths = name.ancestors().filter(|path| !path.as_os_str().is_empty());
            paths.any(|path| pattern.matches_with(&path.to_string_lossy(), options))
        };
        let deciding = self.0.iter().rfind(|(pattern, _)| matches(pattern));
        deciding.is_some_and(|(_, is_exception)| !is_exception)
    }

    fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, is_exception)| *is_exception)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_line_decides_for_a_path_and_all_below_it() {
        let ignored = Ignored::parse("\u{feff}# c\r\n/.git/\r\n*.md\r\n!README.md\r\n**/*.log\r\n**.key\r\ndocs\r\n!docs/keep").unwrap();
        for name in [
            ".git/config",
            "a.md",
            "x.log",
            "a/b/x.log",
            "a/b.key",
            "docs/other",
        ] {
            assert!(ignored.covers(name.as_ref()), "{name}");
        }
        for name in ["README.md", "sub/a.md", "sub/.git", "docs/keep/x", "# c"] {
            assert!(!ignored.covers(name.as_ref()), "{name}");
        }
    }
}
