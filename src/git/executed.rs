//! The files that the user's settings and hooks have git run, or take commands from.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::unistd::User;

use super::read_text;
use crate::way::Way;

/// Each hook manager, and where it keeps the commands that its installed hooks run.
const HOOK_MANAGERS: [(&str, &[&str]); 4] = [
    ("husky", &[".husky"]),
    ("lefthook", &[".lefthook", ".lefthook-local"]),
    (
        "overcommit",
        &[".git-hooks", ".overcommit.yml", ".local-overcommit.yml"],
    ),
    ("pre-commit", &[".pre-commit-config.yaml"]),
];
/// A pipe in a file's place makes git wait for ever.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The last parts of the settings whose value is a command.
const COMMAND_SETTINGS: [&str; 16] = [
    "askpass",
    "clean",
    "cmd",
    "command",
    "difffilter",
    "driver",
    "editor",
    "external",
    "fsmonitor",
    "helper",
    "pager",
    "process",
    "program",
    "smudge",
    "sshcommand",
    "textconv",
];

/// For one working tree.
#[derive(Default)]
pub struct Executed {
    /// With the links on the way to them. They need not exist yet.
    pub paths: BTreeSet<PathBuf>,
    /// A relative `core.hooksPath` among the user's own settings.
    pub hooks_in_any_tree: Option<PathBuf>,
    pub name: Option<String>,
    pub email: Option<String>,
    /// Git did not finish, so its settings are unknown.
    pub is_incomplete: bool,
}

/// The settings of one working tree, as git prints them.
pub struct Listing {
    pub root: PathBuf,
    output: UnixStream,
}

/// The git that prints them. Dropping it ends that.
pub struct Lister(Child);

pub struct Reader {
    /// Whose settings count, if not this process's own.
    user: Option<User>,
    program: Option<PathBuf>,
}

impl Reader {
    pub fn new(user: Option<User>) -> Reader {
        let program = Some("git".into());
        Reader { user, program }
    }

    /// With this git, or with none.
    pub fn using(self, program: Option<PathBuf>) -> Reader {
        Reader { program, ..self }
    }

    /// For the working tree at `root`. Without git, only a repository's usual hooks are known.
    pub fn read(&self, root: &Path) -> Executed {
        let started = self.start(root);
        self.finish(root, started.as_ref().map(|(listing, _)| listing))
    }

    /// As [`Reader::read`], once [`Reader::start`] has been called.
    pub fn finish(&self, root: &Path, started: Option<&Listing>) -> Executed {
        let mut executed = Executed::default();
        let [_, common] = git_directories_of(root);
        executed.add_hooks(root, &common.join("hooks"));
        let mut listing = Vec::new();
        executed.is_incomplete =
            started.is_some_and(|it| (&it.output).read_to_end(&mut listing).is_err());
        let home = self.user.as_ref().map(|user| user.dir.clone());
        let home = home.or_else(std::env::home_dir).unwrap_or_default();
        let fields = Vec::from_iter(listing.split(|byte| *byte == 0));
        let mut files = BTreeSet::new();
        for [scope, origin, setting] in fields.as_chunks().0 {
            let Some(file) = origin.strip_prefix(b"file:") else {
                continue;
            };
            let file = root.join(path_of(file));
            if files.insert(file.clone()) {
                executed.add(&file);
            }
            let setting = String::from_utf8_lossy(setting);
            let Some((key, value)) = setting.split_once('\n') else {
                continue;
            };
            executed.add_setting(root, &file, key, value, &home);
            if matches!(*scope, b"global" | b"system") {
                executed.note_users(key, value, &home);
            }
        }
        executed
    }

    /// `None` if git is missing. It runs no other program.
    pub fn start(&self, root: &Path) -> Option<(Listing, Lister)> {
        let mut git = Command::new(self.program.as_ref()?);
        let [own, common] = git_directories_of(root);
        let files = [common.join("config"), own.join("config.worktree")];
        // An earlier copy under sudo may have left the repository to root.
        git.args(["-c", "safe.directory=*"]);
        // Also by name, since a sandbox may have broken `HEAD` to hide the repository.
        for file in files.iter().filter(|file| file.is_file()) {
            let setting = ["include.path=".as_ref(), file.as_os_str()];
            git.arg("-c").arg(OsString::from_iter(setting));
        }
        git.args("config --list --includes --show-scope --show-origin --null".split(' '));
        if let Some(user) = &self.user {
            git.uid(user.uid.as_raw()).gid(user.gid.as_raw());
            git.env("HOME", &user.dir);
        }
        let (output, theirs) = UnixStream::pair().ok()?;
        output.set_read_timeout(Some(TIMEOUT)).ok()?;
        git.current_dir(root)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        let child = git.stdout(OwnedFd::from(theirs)).spawn().ok()?;
        let root = root.into();
        Some((Listing { root, output }, Lister(child)))
    }
}

impl AsFd for Listing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

impl Drop for Lister {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Executed {
    fn note_users(&mut self, key: &str, value: &str, home: &Path) {
        match key {
            "user.name" => self.name = Some(value.into()),
            "user.email" => self.email = Some(value.into()),
            "core.hookspath" => {
                let path = expanded(value, home);
                let path = path.strip_prefix(".").unwrap_or(&path);
                let is_relative = path.is_relative() && path.file_name().is_some();
                self.hooks_in_any_tree = is_relative.then(|| path.into());
            }
            _ => {}
        }
    }

    fn add_hooks(&mut self, root: &Path, hooks: &Path) {
        self.add(hooks);
        let installed = fs::read_dir(hooks).into_iter().flatten().flatten();
        let installed = installed.map(|entry| entry.path());
        let mut text = hooks.to_string_lossy().into_owned();
        for hook in installed.filter(|it| it.extension() != Some("sample".as_ref())) {
            self.add(&hook);
            text += &String::from_utf8_lossy(&read_text(&hook).unwrap_or_default());
        }
        for (manager, names) in HOOK_MANAGERS.iter().filter(|(name, _)| text.contains(name)) {
            names.iter().for_each(|name| self.add(&root.join(name)));
            if *manager == "lefthook" {
                lefthook_files().for_each(|name| self.add(&root.join(name)));
            }
        }
    }

    fn add_setting(&mut self, root: &Path, file: &Path, key: &str, value: &str, home: &Path) {
        let section = key.split('.').next().unwrap_or_default();
        let name = key.rsplit('.').next().unwrap_or_default();
        if matches!((section, name), ("include" | "includeif", "path")) {
            self.add(&file.with_file_name("").join(expanded(value, home)));
        } else if key == "core.hookspath" && !value.is_empty() {
            self.add_hooks(root, &root.join(expanded(value, home)));
        } else if matches!(section, "alias" | "pager") || COMMAND_SETTINGS.contains(&name) {
            let words = value.split([' ', '\t', '!', '"', '\'', ';']);
            for (index, word) in words.filter(|word| !word.is_empty()).enumerate() {
                let program = root.join(expanded(word, home));
                let is_yet_to_be = (index == 0 && word.contains('/')) || word.starts_with("./");
                if program.is_file() || (is_yet_to_be && !program.exists()) {
                    self.add(&program);
                }
            }
        }
    }

    fn add(&mut self, path: &Path) {
        self.paths.extend(Way::to(path).paths());
    }
}

/// Its own, and the one that it shares with the repository's other working trees.
pub fn git_directories_of(root: &Path) -> [PathBuf; 2] {
    let own = follow(root, &root.join(".git"), "gitdir:").unwrap_or(root.join(".git"));
    let common = follow(&own, &own.join("commondir"), "").unwrap_or(own.clone());
    [own, common].map(|directory| Way::to(&directory).end)
}

fn lefthook_files() -> impl Iterator<Item = String> {
    let prefixes = ["", ".", ".config/"].into_iter();
    let stems =
        prefixes.flat_map(|it| ["", "-local"].map(|suffix| format!("{it}lefthook{suffix}")));
    stems.flat_map(|it| ["json", "jsonc", "toml", "yaml", "yml"].map(|end| format!("{it}.{end}")))
}

fn expanded(path: &str, home: &Path) -> PathBuf {
    let in_home = ["~/", "$HOME/", "${HOME}/"]
        .iter()
        .find_map(|it| path.strip_prefix(it));
    in_home.map_or(path.into(), |rest| home.join(rest))
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Where a file such as a submodule's `.git` points.
pub(super) fn follow(folder: &Path, file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = String::from_utf8(read_text(file).ok()?).ok()?;
    Some(folder.join(text.strip_prefix(prefix)?.trim()))
}
