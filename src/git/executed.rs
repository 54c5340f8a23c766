//! The files that the user's settings and hooks have git run, or take commands from.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::User;

/// Where hook managers keep the commands that their installed hooks run.
const HOOK_MANAGERS: [&str; 9] = [
    ".husky",
    ".lefthook",
    ".lefthook.yaml",
    ".lefthook.yml",
    ".overcommit.yml",
    ".pre-commit-config.yaml",
    "lefthook-local.yml",
    "lefthook.yaml",
    "lefthook.yml",
];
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
    /// Each as it is named, and as links resolve it. They need not exist yet.
    pub paths: BTreeSet<PathBuf>,
    /// A relative `core.hooksPath` among the user's own settings.
    pub hooks_in_any_tree: Option<PathBuf>,
    pub name: Option<String>,
    pub email: Option<String>,
}

pub struct Reader {
    /// Whose settings count, if not this process's own.
    user: Option<User>,
    search_path: Option<OsString>,
}

impl Reader {
    pub fn new(user: Option<User>) -> Reader {
        let search_path = None;
        Reader { user, search_path }
    }

    /// Looks for git only in these folders.
    pub fn searching(self, folders: &[PathBuf]) -> Reader {
        let search_path = std::env::join_paths(folders).ok();
        Reader {
            search_path,
            ..self
        }
    }

    /// For the working tree at `root`. Without git, only a repository's usual hooks are known.
    pub fn read(&self, root: &Path) -> Executed {
        let mut executed = Executed::default();
        let own = follow(root, &root.join(".git"), "gitdir:").unwrap_or(root.join(".git"));
        let common = follow(&own, &own.join("commondir"), "").unwrap_or(own.clone());
        executed.add_hooks(root, &common.join("hooks"));
        let listing = self.list(root, [common.join("config"), own.join("config.worktree")]);
        let home = self.user.as_ref().map(|user| user.dir.clone());
        let home = home.or_else(std::env::home_dir);
        let fields = Vec::from_iter(listing.split(|byte| *byte == 0));
        for [scope, origin, setting] in fields.as_chunks().0 {
            let Some(file) = origin.strip_prefix(b"file:") else {
                continue;
            };
            let file = root.join(path_of(file));
            executed.add(&file);
            let setting = String::from_utf8_lossy(setting);
            let Some((key, value)) = setting.split_once('\n') else {
                continue;
            };
            let in_home = value.strip_prefix("~/").zip(home.as_ref());
            let path = in_home.map_or(value.into(), |(rest, home)| home.join(rest));
            executed.add_setting(root, &file, key, value, &path);
            if matches!(*scope, b"global" | b"system") {
                executed.note_users(key, value, &path);
            }
        }
        executed
    }

    /// Empty if git is missing or fails. It runs no other program.
    fn list(&self, root: &Path, files: [PathBuf; 2]) -> Vec<u8> {
        let mut git = Command::new("git");
        // An earlier copy under sudo may have left the repository to root.
        git.args(["-c", "safe.directory=*"]);
        // Also by name, since a sandbox may have broken `HEAD` to hide the repository.
        for file in files.iter().filter(|file| file.is_file()) {
            git.arg("-c").arg(OsString::from_iter([
                "include.path=".as_ref(),
                file.as_os_str(),
            ]));
        }
        git.args([
            "config",
            "--list",
            "--includes",
            "--show-scope",
            "--show-origin",
            "--null",
        ]);
        git.envs(self.search_path.iter().map(|path| ("PATH", path)));
        if let Some(user) = &self.user {
            git.uid(user.uid.as_raw()).gid(user.gid.as_raw());
            git.env("HOME", &user.dir);
        }
        let output = git.current_dir(root).stdin(Stdio::null()).output();
        output.map(|output| output.stdout).unwrap_or_default()
    }
}

impl Executed {
    fn note_users(&mut self, key: &str, value: &str, path: &Path) {
        match key {
            "user.name" => self.name = Some(value.into()),
            "user.email" => self.email = Some(value.into()),
            "core.hookspath" => {
                let path = path.strip_prefix(".").unwrap_or(path);
                let is_relative = path.is_relative() && path.file_name().is_some();
                self.hooks_in_any_tree = is_relative.then(|| path.into());
            }
            _ => {}
        }
    }

    fn add_hooks(&mut self, root: &Path, hooks: &Path) {
        self.add(hooks);
        for hook in fs::read_dir(hooks).into_iter().flatten().flatten() {
            if hook.path().extension() != Some("sample".as_ref()) {
                self.add(&hook.path());
                for name in HOOK_MANAGERS {
                    self.add(&root.join(name));
                }
            }
        }
    }

    /// `path` is `value` as a path.
    fn add_setting(&mut self, root: &Path, file: &Path, key: &str, value: &str, path: &Path) {
        let section = key.split('.').next().unwrap_or_default();
        let name = key.rsplit('.').next().unwrap_or_default();
        if matches!((section, name), ("include" | "includeif", "path")) {
            self.add(&file.with_file_name("").join(path));
        } else if key == "core.hookspath" && !value.is_empty() {
            self.add_hooks(root, &root.join(path));
        } else if matches!(section, "alias" | "pager") || COMMAND_SETTINGS.contains(&name) {
            for word in value.split([' ', '\t', '!', '"', '\'', ';']) {
                let program = root.join(word);
                if program.is_file() {
                    self.add(&program);
                }
            }
        }
    }

    /// Under its own name, and under that of the file which it links to.
    fn add(&mut self, path: &Path) {
        if !self.paths.insert(path.components().collect()) {
            return;
        }
        let folder = path.parent().unwrap_or(path);
        let own = resolve(folder).join(path.file_name().unwrap_or_default());
        let target = fs::read_link(path).map(|target| resolve(&folder.join(target)));
        self.paths
            .extend([own, resolve(path)].into_iter().chain(target));
    }
}

/// As `canonicalize`, for a path whose end may be missing.
fn resolve(path: &Path) -> PathBuf {
    let real = |start: &Path| {
        let rest = path.strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.join(rest).components().collect())
    };
    path.ancestors().find_map(real).unwrap_or(path.to_owned())
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Where a file such as a submodule's `.git` points.
fn follow(folder: &Path, file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = fs::read_to_string(file).ok()?;
    Some(folder.join(text.strip_prefix(prefix)?.trim()))
}
