//! Once a command has ended, sets aside whatever new it has left for git to run.
//!
//! Mounts can protect only what exists, and a command can make a repository anywhere.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};

use nix::mount::{MntFlags, umount2};
use nix::unistd::AccessFlags;
use postern_common::names::new_id;
use postern_common::text::truncate;

use super::executed::git_directories_of;
use super::survey::{INSTRUCTIONS, SETTINGS, commands_in};
use super::walk::{Found, unlock, walk};
use super::{Survey, inert, is_read_only, read_text};
use crate::way::Way;

const SUFFIX: &str = ".set-aside-";
const MAX_NOTICES: usize = 20;
const MAX_NAMED_KEYS: usize = 10;

struct Sweep<'a> {
    survey: &'a Survey,
    now: Found,
    /// To be set aside last, since what lies in them is known by its present path.
    folders: BTreeSet<PathBuf>,
    notices: Vec<String>,
}

impl Survey {
    /// Call it in the command's view of the files, once its processes are gone. Nothing is deleted.
    /// Returns what to tell the user.
    pub fn sweep(&self) -> Vec<String> {
        let now = walk(&self.roots, &self.skipped, true);
        let mut sweep = Sweep {
            survey: self,
            notices: Vec::from_iter(now.too_deep.first().map(|_| {
                "the command left folders too deep to check; do not run git in them".to_owned()
            })),
            folders: BTreeSet::new(),
            now,
        };
        let new_links = Vec::from_iter(sweep.now.links.difference(&self.before.links).cloned());
        new_links.iter().for_each(|link| sweep.set_aside(link));
        for directory in sweep.now.git_directories.clone() {
            sweep.check_directory(&directory);
        }
        for dot_git in sweep.now.dot_gits.clone().difference(&self.before.dot_gits) {
            sweep.check_new_tree(dot_git);
        }
        for path in &self.absent {
            let root = self.roots.iter().find(|root| path.starts_with(root));
            sweep.set_aside_below(root.unwrap_or(path), path);
        }
        for folder in sweep.folders.clone().iter().rev() {
            sweep.rename(folder, "");
        }
        let mut notices = sweep.notices;
        if notices.len() > MAX_NOTICES {
            let more = notices.split_off(MAX_NOTICES).len();
            notices.push(format!(
                "and {more} more, which have {SUFFIX} in their names"
            ));
        }
        notices
    }
}

impl Sweep<'_> {
    fn check_directory(&mut self, directory: &Path) {
        for folder in ["branches", "hooks", "remotes"].map(|name| directory.join(name)) {
            unlock(&folder, AccessFlags::R_OK | AccessFlags::X_OK);
        }
        for path in commands_in(directory) {
            if !self.survey.commands.contains(&path) && !is_read_only(&path.with_file_name("")) {
                self.set_aside(&path);
            }
        }
        for name in SETTINGS {
            self.check_settings(&directory.join(name));
        }
        for path in INSTRUCTIONS.map(|name| directory.join(name)) {
            if self
                .changed_text(&path)
                .is_some_and(|text| has_commands(&path, &text))
            {
                self.set_aside(&path);
            }
        }
        // As `git worktree add` writes it.
        let pointer = directory.join("commondir");
        let common = directory.parent().filter(|it| it.ends_with("worktrees"));
        let common = common.and_then(Path::parent);
        let is_usual = common.is_some_and(|it| self.now.git_directories.contains(it))
            && read_text(&pointer).is_ok_and(|text| text == b"../..\n");
        if !is_usual && !self.survey.protected.contains(&pointer) {
            self.set_aside(&pointer);
        }
    }

    fn check_settings(&mut self, path: &Path) {
        let Some(text) = self.changed_text(path) else {
            return;
        };
        let before = self
            .survey
            .texts
            .get(path)
            .map(|it| String::from_utf8_lossy(it));
        let is_own_tree = |tree: &str| {
            let tree = resolved(&path.with_file_name(""), tree);
            tree.is_some_and(|it| self.now.dot_gits.contains(&it.join(".git")))
        };
        let Some(kept) = inert::keep(&text, &before.unwrap_or_default(), is_own_tree) else {
            return;
        };
        let dropped = text.lines().filter(|line| !kept.contains(line));
        let keys = dropped.map(|line| truncate(line.split('=').next().unwrap_or(line).trim(), 40));
        let keys = Vec::from_iter(keys.take(MAX_NAMED_KEYS)).join(", ");
        self.rename(
            path,
            &format!(", and written again without {keys}. If you set that, move it back"),
        );
        if let Err(error) = File::create_new(path).and_then(|mut it| it.write_all(kept.as_bytes()))
        {
            let path = path.display();
            self.notices
                .push(format!("cannot write {path} again: {error}"));
        }
    }

    /// Sets it aside if it cannot be read, since git might.
    fn changed_text(&mut self, path: &Path) -> Option<String> {
        match read_text(path) {
            Ok(text) if self.survey.texts.get(path) == Some(&text) => None,
            Ok(text) => Some(String::from_utf8_lossy(&text).into_owned()),
            Err(_) if self.survey.protected.contains(path) && is_read_only(path) => None,
            Err(_) => {
                self.set_aside(path);
                None
            }
        }
    }

    /// Settings with a relative path make git run what lies there in any working tree.
    fn check_new_tree(&mut self, dot_git: &Path) {
        let (survey, tree) = (self.survey, dot_git.with_file_name(""));
        if !self.now.git_directories.contains(dot_git) {
            let text = read_text(dot_git).ok().filter(|_| !dot_git.is_symlink());
            let text = String::from_utf8(text.unwrap_or_default()).unwrap_or_default();
            let target = text.strip_prefix("gitdir: ");
            let target = target.and_then(|it| resolved(&tree, it.trim_end_matches('\n')));
            if !target.is_some_and(|it| self.now.git_directories.contains(&it)) {
                return self.set_aside(dot_git);
            }
        }
        let [_, common] = git_directories_of(&tree);
        if let Some((original, executed)) = survey.in_trees.get(&common) {
            for relative in executed {
                let path = tree.join(relative);
                if !Way::to(&path).links.is_empty() || !is_copy(&path, &original.join(relative)) {
                    self.set_aside_below(&tree, &path);
                }
            }
        } else if survey.before.git_directories.contains(&common)
            && survey.has_settings_for_trees(&common)
        {
            self.set_aside(dot_git);
        } else if let Some(hooks) = &survey.users.hooks_in_any_tree {
            self.set_aside_below(&tree, &tree.join(hooks));
        }
    }

    /// `path`, or a new link on the way to it, which may lead elsewhere on the host than here.
    fn set_aside_below(&mut self, root: &Path, path: &Path) {
        let way = path
            .ancestors()
            .take_while(|it| it.starts_with(root) && *it != root);
        let link = way.filter(|it| it.is_symlink()).last();
        self.set_aside(link.unwrap_or(path));
    }

    /// Does nothing if it does not exist.
    fn set_aside(&mut self, path: &Path) {
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => drop(self.folders.insert(path.into())),
            Ok(_) => self.rename(path, ""),
            Err(_) => {}
        }
    }

    /// `detail` ends the notice.
    fn rename(&mut self, path: &Path, detail: &str) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.contains(SUFFIX) {
            return;
        }
        let short = truncate(&name, 40);
        let aside = path.with_file_name(format!("{short}{SUFFIX}{}", &new_id()[..8]));
        let shown = path.display();
        self.notices.push(match rename(path, &aside) {
            Ok(()) => {
                let aside = aside.file_name().unwrap_or_default().display();
                format!("{shown} could make git run commands; it is set aside as {aside}{detail}")
            }
            Err(error) => format!("{shown} could make git run commands; remove it ({error})"),
        });
    }
}

fn rename(path: &Path, aside: &Path) -> io::Result<()> {
    unlock(
        &path.with_file_name(""),
        AccessFlags::W_OK | AccessFlags::X_OK,
    );
    match fs::rename(path, aside) {
        // The host replaced it, and it was protected again.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)?;
            fs::rename(path, aside)
        }
        renamed => renamed,
    }
}

/// Whether all that is in it is in `original` too, as after a checkout.
fn is_copy(path: &Path, original: &Path) -> bool {
    match fs::read_dir(path) {
        _ if path.is_symlink() => false,
        Ok(mut entries) => entries
            .all(|entry| entry.is_ok_and(|it| is_copy(&it.path(), &original.join(it.file_name())))),
        Err(_) => read_text(path).is_ok_and(|text| read_text(original).is_ok_and(|it| it == text)),
    }
}

fn has_commands(file: &Path, text: &str) -> bool {
    let is_exec = |line: &str| matches!(line.split_whitespace().next(), Some("exec" | "x"));
    match file.file_name().and_then(|name| name.to_str()) {
        Some("git-rebase-todo" | "todo") => text.lines().any(is_exec),
        Some("opts") => text.to_ascii_lowercase().contains("strategy"),
        _ => !matches!(text.trim(), "" | "ort" | "recursive"),
    }
}

/// `None` if a link is on the way, since that may lead elsewhere on the host than here.
fn resolved(folder: &Path, path: &str) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in folder.join(path).components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
        plain
            .symlink_metadata()
            .ok()
            .filter(|it| !it.is_symlink())?;
    }
    Some(plain)
}
