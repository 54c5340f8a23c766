//! The `mcp` or `graphql` key of a rule: which tools, methods or root fields it speaks of.

use serde_json::{Map, Value};

use super::error::Problem;
use super::glob;
use super::yaml::Node;
use crate::operation::{Call, CallKind, Dialect};
use crate::text::yaml_scalar;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Calls {
    pub dialect: Dialect,
    /// Sorted. A `*` stands for any text.
    pub patterns: Vec<(CallKind, String)>,
}

impl Calls {
    pub(super) fn read(
        dialect: Dialect,
        node: &Node,
        may_be_empty: bool,
    ) -> Result<Calls, Problem> {
        let keys = Vec::from_iter(dialect.kinds().iter().map(|kind| kind.key()));
        let fields = node.fields(&format!("`{}`", dialect.key()), &keys)?;
        let mut patterns = Vec::new();
        for &kind in dialect.kinds() {
            // Unlike other lists, these can only mean none when they are empty.
            if !fields.items(kind.key()).is_empty() {
                let names = fields.list(kind.key(), |text| parse_pattern(kind, text))?;
                patterns.extend(names.into_iter().map(|name| (kind, name)));
            }
        }
        if patterns.is_empty() && !(may_be_empty && fields.get("tools").is_some()) {
            let problem = node.problem(format!("`{}` names nothing", dialect.key()));
            return Err(problem.help(match dialect {
                Dialect::Mcp => "write it like `mcp: {tools: [\"get_*\", list_projects]}`",
                Dialect::GraphQl => {
                    "write it like `graphql: {query: [\"*\"], mutation: [addComment]}`"
                }
            }));
        }
        patterns.sort_unstable();
        patterns.dedup();
        Ok(Calls { dialect, patterns })
    }

    /// The narrowest that admits these calls, which are sorted and of this dialect.
    pub fn of<'a>(dialect: Dialect, calls: impl IntoIterator<Item = &'a Call>) -> Calls {
        let listed = calls.into_iter().filter(|call| !call.is_of_session());
        let patterns = listed
            .map(|call| (call.kind(), call.name().to_owned()))
            .collect();
        Calls { dialect, patterns }
    }

    /// `None` is a request that carries no call. MCP opens a stream with one, and ends a session.
    pub fn admits(&self, method: &str, call: Option<&Call>) -> bool {
        let is_mcp = self.dialect == Dialect::Mcp;
        match call {
            None => is_mcp && matches!(method, "GET" | "DELETE"),
            Some(call) => (is_mcp && call.is_of_session()) || self.lists(call.kind(), call.name()),
        }
    }

    /// As a deny or an ask rule matches: some servers ignore case, and read `-` as `_`.
    pub fn catches(&self, call: &Call) -> bool {
        let loose = |text: &str| text.to_ascii_lowercase().replace('-', "_");
        let name = loose(call.name());
        (self.of_kind(call.kind())).any(|pattern| glob::word_matches(&loose(pattern), &name))
    }

    /// `name` may be a pattern, all of whose names it must then list.
    pub fn lists(&self, kind: CallKind, name: &str) -> bool {
        (self.of_kind(kind)).any(|pattern| glob::word_matches(pattern, name))
    }

    pub fn covers(&self, other: &Calls) -> bool {
        self.dialect == other.dialect
            && (other.patterns.iter()).all(|(kind, pattern)| self.lists(*kind, pattern))
    }

    pub fn scope(&self, shown: usize) -> String {
        let names = self
            .patterns
            .iter()
            .take(shown)
            .map(|(kind, name)| match kind {
                CallKind::Tool | CallKind::Method => format!(" {name}"),
                _ => format!(" {} {name}", kind.key()),
            });
        let more = if self.patterns.len() > shown {
            ", …"
        } else {
            ""
        };
        format!(
            "{}{}{more}",
            self.dialect.key(),
            Vec::from_iter(names).join(",")
        )
    }

    pub fn document(&self) -> Value {
        let list = |kind: CallKind| (kind.key().into(), self.of_kind(kind).collect());
        Value::Object(Map::from_iter(self.written_kinds().map(list)))
    }

    pub fn to_yaml(&self) -> String {
        let list = |kind: CallKind| {
            let names = Vec::from_iter(self.of_kind(kind).map(yaml_scalar));
            format!("{}: [{}]", kind.key(), names.join(", "))
        };
        let lists = Vec::from_iter(self.written_kinds().map(list));
        format!("{}: {{{}}}", self.dialect.key(), lists.join(", "))
    }

    fn written_kinds(&self) -> impl Iterator<Item = CallKind> {
        let is_written = |kind: &CallKind| {
            self.of_kind(*kind).next().is_some()
                || (self.patterns.is_empty() && *kind == CallKind::Tool)
        };
        self.dialect.kinds().iter().copied().filter(is_written)
    }

    fn of_kind(&self, kind: CallKind) -> impl Iterator<Item = &str> {
        let own = self.patterns.iter().filter(move |(own, _)| *own == kind);
        own.map(|(_, pattern)| pattern.as_str())
    }
}

fn parse_pattern(kind: CallKind, text: &str) -> Result<String, Problem> {
    if kind == CallKind::Method && text == "tools/call" {
        return Err(Problem::about(text, "is judged by its tool").help("list tools under `tools`"));
    }
    match Call::new(kind, &text.replace('*', "x")) {
        Ok(_) => Ok(text.into()),
        Err(_) => Err(Problem::about(text, "is not a name or a pattern of names")
            .help("give each its own entry, like `get_issue` or \"get_*\": * is any text")),
    }
}
