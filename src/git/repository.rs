//! A repository of the user's, and calls to git that change nothing in it unasked.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{ErrorKind, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, setrlimit};
use postern_common::text::truncate;

/// As in a hook, these would send every call to one repository.
const LOCATING_VARIABLES: [&str; 6] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
];
const MAX_COMPLAINT_CHARS: usize = 2000;
const MAX_MEMORY_BYTES: u64 = 4 << 30;
const MAX_CPU_SECONDS: u64 = 600;

pub struct Repository {
    /// Of its working tree.
    pub root: PathBuf,
    /// What all of its working trees share.
    pub common: PathBuf,
    pub index: PathBuf,
    pub object_format: String,
}

pub struct Git(pub Command);

impl Repository {
    /// The one that `folder` is in.
    pub fn around(folder: &Path) -> Result<Repository> {
        let mut git = Git::within(folder);
        git.args([
            "rev-parse",
            "--path-format=absolute",
            "--show-toplevel",
            "--git-common-dir",
        ]);
        let listed = git
            .args(["--git-path", "index", "--show-object-format"])
            .text()?;
        let [root, common, index, object_format] = Vec::from_iter(listed.lines())[..] else {
            bail!(
                "the path of {} has a line break, or git is older than 2.34",
                folder.display()
            );
        };
        Ok(Repository {
            root: root.into(),
            common: common.into(),
            index: index.into(),
            object_format: object_format.into(),
        })
    }

    pub fn git<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Git {
        let mut git = Git::within(&self.root);
        git.args(arguments);
        git
    }

    pub fn objects(&self) -> PathBuf {
        self.common.join("objects")
    }

    /// `None` if there is no such commit.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let commit = format!("{revision}^{{commit}}");
        self.git(["rev-parse", "--quiet", "--verify", &commit])
            .text()
            .ok()
    }

    /// Its settings and the user's, in the order in which they hold. A bare key is `true`.
    pub fn settings(&self) -> Result<Settings> {
        let listed = self.git(["config", "--list", "--null"]).output()?;
        let listed = String::from_utf8_lossy(&listed);
        let split = |entry: &str| {
            let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            (key.to_owned(), value.to_owned())
        };
        Ok(Settings(listed.split_terminator('\0').map(split).collect()))
    }
}

pub struct Settings(pub Vec<(String, String)>);

impl Settings {
    pub fn get(&self, key: &str) -> Option<&str> {
        let last = self.0.iter().rfind(|(own, _)| own == key);
        last.map(|(_, value)| value.as_str())
    }

    pub fn is_true(&self, key: &str) -> bool {
        let value = self.get(key).map(str::to_ascii_lowercase);
        matches!(value.as_deref(), Some("true" | "yes" | "on" | "1"))
    }
}

impl Git {
    pub fn within(folder: &Path) -> Git {
        let mut git = Command::new("git");
        git.current_dir(folder).stdin(Stdio::null());
        git.args([
            "-c",
            "core.hooksPath=/dev/null",
            "-c",
            "core.fsmonitor=false",
        ]);
        git.env("GIT_OPTIONAL_LOCKS", "0")
            .env("GIT_NO_LAZY_FETCH", "1");
        for name in LOCATING_VARIABLES {
            git.env_remove(name);
        }
        Git(git)
    }

    pub fn args(&mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Git {
        self.0.args(arguments);
        self
    }

    /// For work on what a sandbox has sent, where a small pack can unfold to any size.
    pub fn bounded(mut self) -> Git {
        let limit = || {
            // The user's own limits may be lower.
            let _ = setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY_BYTES, MAX_MEMORY_BYTES);
            let _ = setrlimit(Resource::RLIMIT_CPU, MAX_CPU_SECONDS, MAX_CPU_SECONDS);
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { self.0.pre_exec(limit) };
        self
    }

    /// Has it write objects to `own`, and find them in `others` too.
    pub fn objects_in(&mut self, own: &Path, others: &[&Path]) -> &mut Git {
        let others = others.iter().map(|it| super::quoted(&it.to_string_lossy()));
        self.0.env("GIT_OBJECT_DIRECTORY", own);
        self.0.env(
            "GIT_ALTERNATE_OBJECT_DIRECTORIES",
            Vec::from_iter(others).join(":"),
        );
        self
    }

    pub fn input(&mut self, text: &str) -> Result<&mut Git> {
        self.0.stdin(file_of(text.as_bytes())?);
        Ok(self)
    }

    /// Without the last line feed.
    pub fn text(&mut self) -> Result<String> {
        let text =
            String::from_utf8(self.output()?).context("a name in the repository is not UTF-8")?;
        Ok(text.trim_end_matches('\n').into())
    }

    /// Fails with git's own words.
    pub fn output(&mut self) -> Result<Vec<u8>> {
        let output = match self.0.output() {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("git is not installed"),
            output => output.context("cannot run git")?,
        };
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = truncate(complaint.trim(), MAX_COMPLAINT_CHARS);
        ensure!(
            output.status.success() || complaint.is_empty(),
            "git says: {complaint}"
        );
        ensure!(output.status.success(), "git ended with {}", output.status);
        Ok(output.stdout)
    }
}

/// A file without a name, ready to be read.
pub fn file_of(content: &[u8]) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}
