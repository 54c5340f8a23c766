//! Fills a provider's `${name}` in, before its file is read as a policy.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::error::Problem;
use super::git_access::parse_repository;
use super::limits::{MAX_ALIASED_BYTES, MAX_LIST, MAX_NESTING};
use super::yaml::{Node, Value};
use crate::text::{did_you_mean, quoted};

const PARAMETERS: &str = "parameters";
/// The parameter whose values are repositories.
const REPOS: &str = "repos";
/// As the name of a branch, `push: false` would open what it seems to close.
const SWITCHES: [&str; 6] = ["true", "false", "yes", "no", "on", "off"];

/// The values of each parameter.
#[derive(Default)]
pub(super) struct Arguments(BTreeMap<String, Vec<String>>);

struct Expander<'a> {
    given: &'a Arguments,
    defaults: Arguments,
    /// What filling has written so far, in all files of the policy.
    bytes: &'a mut usize,
    /// A deny or ask rule loses only the item that has no value, since losing the rule would open more.
    is_restricting: bool,
    /// The parameters of the entry that is being filled.
    mentioned: Vec<String>,
    /// Those of the entries that were kept.
    used: BTreeSet<String>,
    /// For a given parameter, one without a value that kept an entry of theirs out.
    lacking: BTreeMap<String, String>,
}

impl Arguments {
    pub fn read(node: &Node) -> Result<Arguments, Problem> {
        let mut arguments = Arguments::default();
        for [key, value] in node.pairs("values by name, such as `{secret: NAME}`")? {
            if value.items().len() > MAX_LIST {
                return Err(value.problem(format!("a parameter has at most {MAX_LIST} values")));
            }
            let name = key.text("a parameter's name")?;
            let read = |item: &Node| item.parse("a value", |text| parse_value(name, text));
            let values = value.items().iter().map(read).collect::<Result<_, _>>()?;
            if arguments.0.insert(name.into(), values).is_some() {
                return Err(key.problem(format!("the key {} is repeated", quoted(name))));
            }
        }
        Ok(arguments)
    }
}

fn parse_value(name: &str, text: &str) -> Result<String, Problem> {
    if SWITCHES.iter().any(|word| text.eq_ignore_ascii_case(word)) {
        let problem = Problem::about(name, &format!("takes names, not {}", quoted(text)));
        return Err(problem.help("list them, or leave it out"));
    }
    if name != REPOS || text.contains("${") {
        return Ok(text.into());
    }
    let repository = parse_repository(text)?;
    // The paths below an owner's name are those of all its repositories.
    if !repository.contains('/') {
        let problem = Problem::about(text, "is not a repository's path");
        return Err(problem.help("write it like `acme/app`, or \"acme/*\" for all of an owner's"));
    }
    Ok(repository)
}

/// A file without `parameters` stays as it is. `bytes` counts what parameters have expanded to.
pub(super) fn fill(root: Node, given: &Arguments, bytes: &mut usize) -> Result<Node, Problem> {
    let pairs = root.pairs("a policy").unwrap_or_default();
    let declared = pairs.iter().find(|[key, _]| is_key(key, PARAMETERS));
    let defaults = declared.map(|[_, value]| Arguments::read(value));
    let mut expander = Expander {
        given,
        defaults: defaults.transpose()?.unwrap_or_default(),
        bytes,
        is_restricting: false,
        lacking: BTreeMap::new(),
        mentioned: Vec::new(),
        used: BTreeSet::new(),
    };
    for (name, values) in &given.0 {
        expander.values(name)?;
        if values.is_empty() {
            // It could mean all or none.
            let problem = Problem::about(name, "is empty");
            return Err(problem.help("give it a value, or leave it out"));
        }
    }
    if declared.is_none() {
        return Ok(root);
    }
    let mut nodes = Vec::new();
    for [key, value] in pairs.iter().filter(|[key, _]| !is_key(key, PARAMETERS)) {
        expander.is_restricting = is_key(key, "deny") || is_key(key, "ask");
        let filled = match (key.text("a key")?, &value.value) {
            ("credentials", _) | ("providers", Value::Map(_)) => expander.named_entries(value)?,
            ("allow" | "ask" | "deny" | "providers" | "tests", _) => expander.entries(value)?,
            _ => value.clone(),
        };
        nodes.extend([key.clone(), filled]);
    }
    if let Some(name) = given.0.keys().find(|name| !expander.used.contains(*name)) {
        let problem = Problem::about(name, "has no effect by itself");
        return Err(problem.help(match expander.lacking.get(name) {
            Some(lacking) => format!("give {} too, or leave it out", quoted(lacking)),
            None => "leave it out".into(),
        }));
    }
    Ok(root.with(Value::Map(nodes.into())))
}

impl Expander<'_> {
    fn entries(&mut self, list: &Node) -> Result<Node, Problem> {
        let mut kept = Vec::new();
        for entry in list.items() {
            let filled = match self.if_wanted(entry)? {
                Some(entry) => self.fill(&entry, 0)?,
                None => Vec::new(),
            };
            self.end_entry(!filled.is_empty());
            kept.extend(filled);
        }
        Ok(list.with(Value::List(kept.into())))
    }

    /// A list under a name has alternatives, of which the first that can be filled is taken.
    fn named_entries(&mut self, map: &Node) -> Result<Node, Problem> {
        let mut kept = Vec::new();
        for [name, entry] in map.pairs("entries by name")? {
            let alternatives = match &entry.value {
                Value::List(items) => items,
                _ => std::slice::from_ref(entry),
            };
            for entry in alternatives {
                let filled = match self.if_wanted(entry)? {
                    Some(entry) => self.fill_one(&entry, 0)?,
                    None => None,
                };
                self.end_entry(filled.is_some());
                if let Some(filled) = filled {
                    kept.extend([name.clone(), filled]);
                    break;
                }
            }
        }
        Ok(map.with(Value::Map(kept.into())))
    }

    fn end_entry(&mut self, is_kept: bool) {
        let mentioned = std::mem::take(&mut self.mentioned);
        if is_kept {
            return self.used.extend(mentioned);
        }
        let is_empty = |name: &&String| self.values(name).is_ok_and(<[_]>::is_empty);
        if let Some(empty) = mentioned.iter().find(is_empty) {
            for name in mentioned.iter().filter(|it| self.given.0.contains_key(*it)) {
                self.lacking
                    .entry(name.clone())
                    .or_insert_with(|| empty.clone());
            }
        }
    }

    /// The entry without its `with` and `without`, unless those leave it out.
    fn if_wanted(&mut self, entry: &Node) -> Result<Option<Node>, Problem> {
        let Value::Map(_) = entry.value else {
            return Ok(Some(entry.clone()));
        };
        let mut rest = Vec::new();
        let mut is_wanted = true;
        for [key, value] in entry.pairs("a rule")? {
            if !is_key(key, "with") && !is_key(key, "without") {
                rest.extend([key.clone(), value.clone()]);
                continue;
            }
            for name in value.items() {
                name.parse("a parameter's name", |name| self.values(name).map(drop))?;
                let name = name.text("a name")?;
                is_wanted &= self.given.0.contains_key(name) == is_key(key, "with");
                self.mentioned.push(name.into());
            }
        }
        Ok(is_wanted.then(|| entry.with(Value::Map(rest.into()))))
    }

    /// One node for each value. None if a parameter in it has no value.
    fn fill(&mut self, node: &Node, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut children = Vec::new();
        match &node.value {
            Value::Text(text) if text.contains("${") => {
                let texts = self.fill_text(text).map_err(|it| it.at(node.position))?;
                let filled = |text: String| node.with(Value::Text(Rc::from(text)));
                Ok(texts.into_iter().map(filled).collect())
            }
            Value::List(items) if depth < MAX_NESTING => {
                for item in items.iter() {
                    match self.fill(item, depth + 1)? {
                        none if none.is_empty() && !self.is_restricting => return Ok(none),
                        filled => children.extend(filled),
                    }
                }
                if children.is_empty() && !items.is_empty() {
                    return Ok(children);
                }
                Ok(vec![node.with(Value::List(children.into()))])
            }
            Value::Map(nodes) if depth < MAX_NESTING => {
                for child in nodes.iter() {
                    match self.fill_one(child, depth + 1)? {
                        Some(filled) => children.push(filled),
                        None => return Ok(Vec::new()),
                    }
                }
                Ok(vec![node.with(Value::Map(children.into()))])
            }
            _ => Ok(vec![node.clone()]),
        }
    }

    fn fill_one(&mut self, node: &Node, depth: usize) -> Result<Option<Node>, Problem> {
        let mut filled = self.fill(node, depth)?;
        if filled.len() > 1 {
            let text = quoted(node.text("text")?);
            return Err(node.problem(format!("{text} takes one value, not a list")));
        }
        Ok(filled.pop())
    }

    fn fill_text(&mut self, mut rest: &str) -> Result<Vec<String>, Problem> {
        let mut texts = vec![String::new()];
        while let Some((before, after)) = rest.split_once("${") {
            let unclosed = || Problem::new("a `${` has no `}`");
            let (slot, after) = after.split_once('}').ok_or_else(unclosed)?;
            let (name, slash) = match slot.strip_suffix(":encoded") {
                Some(name) => (name, "%2F"),
                None => (slot, "/"),
            };
            let values = self.values(name)?;
            // Only what is joined is counted, so nothing else may be copied.
            let values = if texts.is_empty() { &[] } else { values }.to_vec();
            self.mentioned.push(name.into());
            let mut longer = Vec::new();
            for text in &texts {
                for value in &values {
                    longer.push(self.join(&[text, before, &value.replace('/', slash)])?);
                }
            }
            (texts, rest) = (longer, after);
        }
        texts.iter().map(|text| self.join(&[text, rest])).collect()
    }

    fn join(&mut self, parts: &[&str]) -> Result<String, Problem> {
        *self.bytes += 1 + parts.iter().map(|part| part.len()).sum::<usize>();
        if *self.bytes > MAX_ALIASED_BYTES {
            let limit = MAX_ALIASED_BYTES >> 20;
            let message = format!("the parameters expand to more than {limit} MiB");
            return Err(Problem::new(message));
        }
        Ok(parts.concat())
    }

    fn values(&self, name: &str) -> Result<&[String], Problem> {
        let Some(default) = self.defaults.0.get(name) else {
            let known = Vec::from_iter(self.defaults.0.keys().map(String::as_str));
            let help = match did_you_mean(name, known.iter().copied()) {
                Some(help) => help,
                None if known.is_empty() => "its file has no `parameters`".into(),
                None => format!("the parameters are: {}", quoted(&known.join(", "))),
            };
            return Err(Problem::new(format!("unknown parameter {}", quoted(name))).help(help));
        };
        Ok(self.given.0.get(name).unwrap_or(default))
    }
}

impl Node {
    fn with(&self, value: Value) -> Node {
        Node {
            position: self.position,
            value,
        }
    }
}

fn is_key(node: &Node, name: &str) -> bool {
    matches!(&node.value, Value::Text(text) if **text == *name)
}
