//! Typed access to the YAML tree. Nothing here skips what it does not know.

use super::error::Problem;
use super::limits::MAX_LIST;
use super::yaml::{Node, Value};
use crate::text::{did_you_mean, quoted};

/// A mapping whose keys are all known and distinct.
pub(super) struct Fields<'a> {
    node: &'a Node,
    entries: Vec<(&'a str, &'a Node, &'a Node)>,
}

impl Node {
    pub fn problem(&self, message: impl std::fmt::Display) -> Problem {
        Problem::new(message).at(self.position)
    }

    fn mismatch(&self, expected: &str) -> Problem {
        let found = match &self.value {
            Value::Null => "nothing".into(),
            Value::Text(text) => quoted(text),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        self.problem(format!("expected {expected}, found {found}"))
    }

    pub fn text(&self, expected: &str) -> Result<&str, Problem> {
        match &self.value {
            Value::Text(text) if !text.trim().is_empty() => Ok(text.trim()),
            _ => Err(self.mismatch(expected)),
        }
    }

    pub fn parse<T>(
        &self,
        expected: &str,
        parse: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        parse(self.text(expected)?).map_err(|problem| problem.at(self.position))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Problem> {
        let words: Vec<_> = choices.iter().map(|(word, _)| quoted(word)).collect();
        let expected = words
            .join(" or ")
            .replacen(" or ", ", ", words.len().saturating_sub(2));
        let text = self.text(&expected)?;
        match choices.iter().find(|it| it.0.eq_ignore_ascii_case(text)) {
            Some(&(_, value)) => Ok(value),
            None => Err(self.mismatch(&expected)),
        }
    }

    /// A lone value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::Null => &[],
            Value::List(items) => items,
            Value::Text(_) | Value::Map(_) => std::slice::from_ref(self),
        }
    }

    pub fn pairs(&self, expected: &str) -> Result<&[[Node; 2]], Problem> {
        match &self.value {
            Value::Null => Ok(&[]),
            Value::Map(nodes) => Ok(nodes.as_chunks().0),
            Value::Text(_) | Value::List(_) => Err(self.mismatch(expected)),
        }
    }

    pub fn fields(&self, what: &str, known: &[&str]) -> Result<Fields<'_>, Problem> {
        let with_keys = |problem: Problem| problem.help(key_list(known));
        let pairs = self.pairs(what).map_err(with_keys)?;
        let mut entries: Vec<(&str, &Node, &Node)> =
            Vec::with_capacity(known.len().min(pairs.len()));
        for [key, value] in pairs {
            let name = key.text("a key")?;
            if !known.contains(&name) {
                return Err(unknown_key(key, name, what, known));
            }
            if let Some((_, first, _)) = entries.iter().find(|(seen, ..)| *seen == name) {
                let line = first.position.line;
                let problem = key.problem(format!("the key `{name}` is repeated"));
                return Err(problem.help(format!("merge it with the one on line {line}")));
            }
            entries.push((name, key, value));
        }
        Ok(Fields {
            node: self,
            entries,
        })
    }
}

fn unknown_key(key: &Node, name: &str, what: &str, known: &[&str]) -> Problem {
    let stem = name.split(['_', '-']).next().unwrap_or(name);
    let meant = |word| did_you_mean(word, known.iter().copied());
    let longer = known
        .iter()
        .find(|key| name.len() > 3 && key.starts_with(name));
    let help = match meant(name)
        .or_else(|| meant(stem))
        .or_else(|| meant(longer?))
    {
        Some(help) => help,
        None if name == "<<" => "YAML merge keys are not supported: write the keys out".into(),
        None => key_list(known),
    };
    key.problem(format!("unknown key {} in {what}", quoted(name)))
        .help(help)
}

pub(super) fn too_long(node: &Node, key: &str) -> Problem {
    node.problem(format!("a rule has more than {MAX_LIST} {key}"))
        .help("split it into several")
}

fn key_list(known: &[&str]) -> String {
    format!("the keys are {}", known.join(", "))
}

impl<'a> Fields<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Node> {
        let entry = self.entries.iter().find(|(key, ..)| *key == name);
        entry.map(|(.., value)| *value)
    }

    pub fn require(&self, name: &str) -> Result<&'a Node, Problem> {
        (self.get(name)).ok_or_else(|| self.node.problem(format!("the key `{name}` is missing")))
    }

    pub fn items(&self, name: &str) -> &'a [Node] {
        self.get(name).map_or(&[], Node::items)
    }

    pub fn parse<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        let read = |node: &Node| node.parse(&format!("a value for `{name}`"), parse);
        self.get(name).map(read).transpose()
    }

    pub fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, Problem>,
    ) -> Result<Vec<T>, Problem> {
        let Some(node) = self.get(key) else {
            return Ok(Vec::new());
        };
        match node.items() {
            // It could mean all or none, and either guess would surprise someone.
            [] => Err(node
                .problem(format!("`{key}` is empty"))
                .help("leave the key out for no restriction, or remove the rule")),
            items if items.len() > MAX_LIST => Err(too_long(node, key)),
            items => {
                let expected = format!("an entry of `{key}`");
                let read = |item: &Node| item.parse(&expected, &parse);
                items.iter().map(read).collect()
            }
        }
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Problem> {
        self.get(name).map(|node| node.choice(choices)).transpose()
    }

    /// False unless it is given as true.
    pub fn flag(&self, name: &str) -> Result<bool, Problem> {
        Ok(self.choice(name, &[("true", true), ("false", false)])? == Some(true))
    }

    /// Fails if one of these keys is present; `reason` continues a sentence that names the key.
    pub fn refuse(&self, names: &[&str], reason: &str) -> Result<(), Problem> {
        match self.entries.iter().find(|(name, ..)| names.contains(name)) {
            Some((name, key, _)) => Err(key.problem(format!("`{name}` {reason}"))),
            None => Ok(()),
        }
    }
}
