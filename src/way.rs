//! Where a path leads, and through which links. A sandbox that can replace one can redirect it.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// As the kernel allows.
const MAX_LINKS: usize = 40;

/// No path in it has a link before its last part.
pub struct Way {
    /// In the order in which they are followed.
    pub links: Vec<PathBuf>,
    /// It need not exist.
    pub end: PathBuf,
}

impl Way {
    /// `path` is absolute.
    pub fn to(path: &Path) -> Way {
        let mut way = Way {
            links: Vec::new(),
            end: PathBuf::new(),
        };
        way.follow(path);
        way
    }

    pub fn passes_through(&self, folder: &Path) -> bool {
        self.links
            .iter()
            .chain([&self.end])
            .any(|it| it.starts_with(folder))
    }

    /// Each link, and the end.
    pub fn paths(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().chain([self.end])
    }

    fn follow(&mut self, path: &Path) {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(self.end.pop()),
                Component::Normal(name) => {
                    let next = self.end.join(name);
                    match fs::read_link(&next) {
                        Ok(target) if self.links.len() < MAX_LINKS => {
                            self.links.push(next);
                            self.follow(&target);
                        }
                        _ => self.end = next,
                    }
                }
                root => self.end.push(root),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn every_link_is_named_and_a_loop_ends() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
        fs::create_dir(at("real")).unwrap();
        for (link, target) in [
            ("a", "b/../b/missing"),
            ("b", "real"),
            ("loop", "loop/loop"),
        ] {
            symlink(target, at(link)).unwrap();
        }
        let paths = Vec::from_iter(Way::to(&at("a")).paths());
        assert_eq!(paths, ["a", "b", "b", "real/missing"].map(at));
        assert_eq!(Way::to(&at("loop")).links.len(), MAX_LINKS);
    }
}
