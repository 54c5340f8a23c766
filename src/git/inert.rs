//! Which of a repository's settings can run nothing.
//!
//! Only the plainest spelling is understood, so that git cannot read a kept line in another way.

use std::collections::HashSet;

/// What `git init`, `clone`, `submodule` and `worktree` write, and a few that people set. A `*`
/// stands for any subsection, or any key.
const INERT: &str = "
    advice.* color.* extensions.* fetch.prune gc.auto index.* init.defaultbranch pull.ff pull.rebase
    push.* rerere.* commit.gpgsign commit.verbose tag.gpgsign user.email user.name user.signingkey
    branch.*.description branch.*.gh-merge-base branch.*.github-pr-owner-number branch.*.merge
    branch.*.pushremote branch.*.rebase branch.*.remote branch.*.vscode-merge-base
    core.autocrlf core.bare core.eol core.filemode core.ignorecase core.logallrefupdates
    core.precomposeunicode core.quotepath core.repositoryformatversion core.sparsecheckout
    core.sparsecheckoutcone core.symlinks core.untrackedcache
    lfs.*.access lfs.*.locksverify lfs.repositoryformatversion maintenance.auto maintenance.strategy
    merge.conflictstyle merge.ff rebase.autosquash rebase.autostash rebase.updaterefs
    remote.*.fetch remote.*.gh-resolved remote.*.mirror remote.*.partialclonefilter remote.*.promisor
    remote.*.prune remote.*.pushurl remote.*.tagopt remote.*.url remote.pushdefault
    submodule.*.active submodule.*.branch submodule.*.url submodule.active";

/// The lines of `text` that are inert or were in `before`. `None` if that is all of them.
/// `is_own_tree` judges a `core.worktree`, where a checkout would write.
pub fn keep(text: &str, before: &str, is_own_tree: impl Fn(&str) -> bool) -> Option<String> {
    let known: HashSet<_> = statements(before).collect();
    let mut kept = String::new();
    for (header, statement) in statements(text) {
        let is_header_kept = section(header).is_some() || known.contains(&(header, header));
        let is_kept = known.contains(&(header, statement))
            || is_inert(
                header,
                statement.trim_end_matches(['\r', '\n']),
                &is_own_tree,
            );
        if is_kept && (is_header_kept || header.is_empty()) {
            kept += statement;
        }
    }
    (kept != text).then_some(kept)
}

/// Each line with those that continue it, and the header that it stands under.
fn statements(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let (mut header, mut start, mut end) = ("", 0, 0);
    text.split_inclusive('\n').filter_map(move |line| {
        end += line.len();
        if line.trim_end_matches(['\r', '\n']).ends_with('\\') && end < text.len() {
            return None;
        }
        let statement = &text[std::mem::replace(&mut start, end)..end];
        if statement.trim_start().starts_with('[') {
            header = statement;
        }
        Some((header, statement))
    })
}

fn is_inert(header: &str, line: &str, is_own_tree: impl Fn(&str) -> bool) -> bool {
    if line.contains(|c: char| c == '\\' || (c.is_control() && c != '\t')) {
        return false;
    }
    let line = line.trim_matches([' ', '\t']);
    if line.is_empty() || line.starts_with(['#', ';']) {
        return true;
    }
    if line.starts_with('[') {
        return section(line).is_some();
    }
    let (Some(section), Some((key, value))) = (section(header), line.split_once('=')) else {
        return false;
    };
    let (key, value) = (
        key.trim_end_matches([' ', '\t']),
        value.trim_matches([' ', '\t']),
    );
    let setting = format!("{section}.{}", key.to_ascii_lowercase());
    // A remote helper, an option for ssh, or either of them in pieces.
    if !is_word(key) || value.contains("::") || value.starts_with('-') || has_inner_quote(value) {
        return value == "--no-tags" && setting == "remote.*.tagopt";
    }
    let is_plain = !value.contains(['"', '#', ';']);
    let is_listed = |name: &str| INERT.split_whitespace().any(|it| it == name);
    is_listed(&setting)
        || is_listed(&format!("{section}.*"))
        || (setting == "core.worktree" && is_plain && is_own_tree(value))
}

/// As `remote.*` for `[remote "origin"]`.
fn section(header: &str) -> Option<String> {
    let inner = header
        .trim_matches([' ', '\t', '\r', '\n'])
        .strip_prefix('[')?
        .strip_suffix(']')?;
    let Some((name, quoted)) = inner.split_once(' ') else {
        return is_word(inner).then(|| inner.to_ascii_lowercase());
    };
    let subsection = quoted.strip_prefix('"')?.strip_suffix('"')?;
    let is_plain = !subsection.contains(|c: char| matches!(c, '"' | '\\') || c.is_control());
    (is_word(name) && is_plain).then(|| name.to_ascii_lowercase() + ".*")
}

fn is_word(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'-')
}

fn has_inner_quote(value: &str) -> bool {
    let unquoted = value.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    unquoted.map_or(value.contains('"'), |it| {
        it.contains('"') || it.starts_with('-')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLONE: &str = "[core]\n\trepositoryformatversion = 0\n\tbare = false\n\
        [remote \"origin\"]\n\turl = https://git.example.test/app\n\tfetch = +refs/*:refs/*\n";

    /// The keys that git itself reads from what is kept.
    fn kept_keys(text: &str, before: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let kept = keep(text, before, |tree| tree == "../own");
        std::fs::write(&file, kept.as_deref().unwrap_or(text)).unwrap();
        let mut git = std::process::Command::new("git");
        git.args(["config", "--list", "--name-only", "--file"]);
        let listed = git.arg(file.path()).output().unwrap();
        assert!(listed.status.success(), "{text}");
        String::from_utf8(listed.stdout).unwrap()
    }

    #[test]
    fn what_a_clone_writes_and_what_was_there_stay() {
        assert_eq!(keep(CLONE, "", |_| false), None);
        let own = "[alias]\n\tlg = log \\\n--graph\n[old.style] key = 1\n\tmore = 2\n";
        assert_eq!(keep(&format!("{CLONE}{own}"), own, |_| false), None);
        assert_eq!(
            kept_keys("[core]\nworktree = ../own\n", ""),
            "core.worktree\n"
        );
    }

    #[test]
    fn no_spelling_of_a_command_is_kept() {
        let before = format!("{CLONE}[alias]\n\tfsmonitor = x\n");
        for added in [
            "[core]\nfsmonitor = x",
            "[core]\n\tfsmonitor = x\n",
            "[CORE]\nFSMonitor=x\n",
            "[core] fsmonitor = x\n",
            "[user][core]\nfsmonitor = x\n",
            "[user]\n\r[core] pager = x\n",
            "[user]\n# \\\n[core] pager = x\n",
            "[include]\npath = other\n",
            "[filter \"a\"]\nclean = x\n",
            "[remote \"a\\\"]\nurl = x\n",
            "[remote \"a\"]\nuploadpack = x\nurl = ext::x\nurl = ext:\"\":x\nurl = -oX=y\n",
            "[core]\nworktree = /home\n",
        ] {
            let text = format!("{CLONE}{added}");
            assert_eq!(kept_keys(&text, &before), kept_keys(CLONE, ""), "{added}");
        }
    }
}
