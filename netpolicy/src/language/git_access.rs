//! The `git` key of a rule: which repositories may be fetched, and which refs pushed.

use serde_json::{Value, json};

use super::error::Problem;
use super::glob;
use super::path::{PathPattern, Readings};
use super::yaml::Node;
use crate::git::{RECEIVE_PACK, RefUpdate, full_name, is_valid_ref};
use crate::text::yaml_scalar;

const SERVICES: [&str; 3] = ["info/refs", "git-upload-pack", RECEIVE_PACK];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GitAccess {
    pub repos: Vec<String>,
    pub push: Vec<String>,
    pub delete: bool,
    /// Each service of each repository, with and without `.git`.
    pub paths: Vec<PathPattern>,
    /// The segments of the full name of each pattern in `push`.
    refs: Vec<String>,
}

impl GitAccess {
    pub(super) fn read(node: &Node) -> Result<GitAccess, Problem> {
        let fields = node.fields("`git`", &["repos", "push", "delete"])?;
        fields.require("repos").map_err(|problem| {
            problem.help("write it like `git: {repos: [acme/app]}`; \"**\" is every repository")
        })?;
        // Unlike other lists, this one can only mean none when it is empty.
        let push = match fields.items("push") {
            [] => Vec::new(),
            _ => fields.list("push", parse_refs)?,
        };
        let delete = fields.flag("delete")?;
        if delete && push.is_empty() {
            fields.refuse(&["delete"], "needs `push`, to say which branches")?;
        }
        let repos = fields.list("repos", parse_repository)?;
        GitAccess::new(repos, push, delete).map_err(|problem| problem.at(node.position))
    }

    fn new(mut repos: Vec<String>, mut push: Vec<String>, delete: bool) -> Result<Self, Problem> {
        for list in [&mut repos, &mut push] {
            list.sort_unstable();
            list.dedup();
        }
        let mut paths = Vec::new();
        for repo in &repos {
            let suffixes: &[&str] = if repo.ends_with('*') {
                &[""]
            } else {
                &["", ".git"]
            };
            for suffix in suffixes {
                for service in SERVICES {
                    paths.push(PathPattern::parse(&format!("/{repo}{suffix}/{service}"))?);
                }
            }
        }
        let refs = push.iter().map(|refs| segments(&full_name(refs))).collect();
        Ok(GitAccess {
            repos,
            push,
            delete,
            paths,
            refs,
        })
    }

    /// The narrowest access that admits these updates, posted to `path`.
    pub fn for_pushes(path: &str, updates: &[&RefUpdate]) -> Option<GitAccess> {
        let (repository, _) = path.rsplit_once('/')?;
        let repository = parse_repository(repository).ok();
        let repository = repository.filter(|repo| !repo.contains('*'))?;
        let push = updates.iter().map(|update| update.short_name().into());
        let delete = updates.iter().any(|update| update.deletes());
        GitAccess::new(vec![repository], push.collect(), delete).ok()
    }

    pub fn admits(&self, method: &str, path: &Readings, push: Option<&RefUpdate>) -> bool {
        self.concerns(path)
            && match (method, path.last()) {
                ("GET", "refs") | ("POST", "git-upload-pack") => true,
                ("POST", RECEIVE_PACK) => self.objection(push).is_none(),
                _ => false,
            }
    }

    /// For an ask rule. One that lists branches asks for those, and lets fetches pass.
    pub fn catches(&self, push: Option<&RefUpdate>) -> bool {
        self.push.is_empty() || push.is_some_and(|update| self.lists(update))
    }

    fn lists(&self, update: &RefUpdate) -> bool {
        let name = segments(update.name());
        self.refs.iter().any(|refs| glob::matches(refs, &name))
    }

    pub fn concerns(&self, path: &Readings) -> bool {
        PathPattern::admit(&self.paths, path)
    }

    /// Why the push is not admitted, as the rest of a sentence that starts with the rule.
    pub fn objection(&self, push: Option<&RefUpdate>) -> Option<String> {
        match push {
            _ if self.push.is_empty() => Some("allows fetching only".into()),
            Some(update) if self.lists(update) => {
                (update.deletes() && !self.delete).then(|| "does not allow deleting".into())
            }
            _ => Some(format!("allows pushing only to {}", some_of(&self.push, 8))),
        }
    }

    /// Whether it lets through every push that `other` does.
    pub fn pushes_all_of(&self, other: &GitAccess) -> bool {
        let has = |inner: &String| self.refs.iter().any(|outer| glob::covers(outer, inner));
        other.refs.iter().all(has) && (self.delete || !other.delete)
    }

    pub fn scope(&self, shown: usize) -> String {
        format!("git {}", some_of(&self.repos, shown))
    }

    pub fn document(&self) -> Value {
        let mut document = json!({ "repos": self.written_repos() });
        if !self.push.is_empty() {
            document["push"] = json!(self.push);
        }
        if self.delete {
            document["delete"] = json!(true);
        }
        document
    }

    /// Reading takes one `.git` off, so a name that still ends in it needs it twice.
    fn written_repos(&self) -> Vec<String> {
        let write = |repo: &String| {
            let suffix = if repo.ends_with(".git") { ".git" } else { "" };
            format!("{repo}{suffix}")
        };
        self.repos.iter().map(write).collect()
    }

    pub fn to_yaml(&self) -> String {
        let list = |items: &[String]| {
            Vec::from_iter(items.iter().map(|item| yaml_scalar(item))).join(", ")
        };
        let mut text = format!("{{repos: [{}]", list(&self.written_repos()));
        if !self.push.is_empty() {
            text += &format!(", push: [{}]", list(&self.push));
        }
        text + if self.delete { ", delete: true}" } else { "}" }
    }
}

fn segments(name: &str) -> String {
    format!("/{name}")
}

fn some_of(items: &[String], shown: usize) -> String {
    match items.split_at_checked(shown) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

pub(super) fn parse_repository(text: &str) -> Result<String, Problem> {
    let repository = text.trim_matches('/');
    let repository = repository.strip_suffix(".git").unwrap_or(repository);
    if repository.contains(':') || repository.split('/').any(str::is_empty) {
        return Err(Problem::about(text, "is not a repository's path")
            .help("write it like `acme/app` or \"acme/*\"; the server goes in `host`"));
    }
    PathPattern::parse(&format!("/{repository}"))?;
    Ok(repository.into())
}

fn parse_refs(text: &str) -> Result<String, Problem> {
    if glob::has_stray_stars(text) || !is_valid_ref(&full_name(text).replace('*', "x")) {
        return Err(Problem::about(text, "is not a pattern for branches").help(
            "write it like \"agent/**\" or \"refs/tags/v*\": * is one segment, ** any number",
        ));
    }
    Ok(text.into())
}
