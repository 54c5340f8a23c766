//! The `credentials` section: which secret is added to a request, and how.

use super::error::Problem;
use super::yaml::Node;
use crate::text::quoted;

const PLANNED_KINDS: [&str; 5] = ["basic", "header", "query", "oauth2", "aws"];
const MAX_NAME: usize = 128;

/// Names a secret; never holds its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    pub name: String,
    /// The name given to `postern secret set`.
    pub secret: String,
    pub kind: CredentialKind,
    /// A variable that holds a placeholder in the guest, for tools that insist on a key.
    pub env: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CredentialKind {
    /// `Authorization: Bearer SECRET`
    Bearer,
}

pub(super) fn read_credential(key: &Node, node: &Node) -> Result<Credential, Problem> {
    const WHAT: &str = "a credential";
    // The kind comes first, or its own keys would be reported as misspellings.
    for [key, value] in node.pairs(WHAT).unwrap_or_default() {
        if let (Ok("as"), Ok(kind)) = (key.text("a key"), value.text("a kind"))
            && PLANNED_KINDS.contains(&kind)
        {
            let problem = value.problem(format!("`as: {kind}` is not supported yet"));
            return Err(problem.help("only `as: bearer` is"));
        }
    }
    let fields = node.fields(WHAT, &["secret", "as", "env"])?;
    let kind = fields
        .require("as")
        .map_err(|problem| problem.help("add `as: bearer`"))?;
    kind.choice(&[("bearer", ())])?;
    Ok(Credential {
        name: key.parse("a credential's name", parse_name)?,
        secret: fields
            .require("secret")?
            .parse("a secret's name", parse_name)?,
        kind: CredentialKind::Bearer,
        env: fields.parse("env", parse_variable)?,
    })
}

fn parse_name(text: &str) -> Result<String, Problem> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if text.len() > MAX_NAME || !text.bytes().all(fits) {
        return Err(Problem::new(format!(
            "a name has up to {MAX_NAME} letters, digits, `-`, `_` and `.`"
        ))
        .help("a policy only names a secret; its value goes to `postern secret set`"));
    }
    Ok(text.into())
}

fn parse_variable(text: &str) -> Result<String, Problem> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    if text.len() > MAX_NAME
        || !text.bytes().all(fits)
        || text.starts_with(|c: char| c.is_ascii_digit())
    {
        return Err(
            Problem::new(format!("{} is not a variable's name", quoted(text)))
                .help("write it like `GH_TOKEN`"),
        );
    }
    Ok(text.into())
}
