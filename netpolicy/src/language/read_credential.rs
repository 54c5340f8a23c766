//! Reads one entry of `credentials`.

use postern_common::text::is_unprintable;

use super::credential::{Credential, CredentialKind, Login, Proof, SECRET_SLOT};
use super::error::Problem;
use super::fields::Fields;
use super::read_minted::{read_aws, read_gcp, read_github_app, read_oauth2};
use super::yaml::Node;

const MAX_NAME: usize = 128;
pub(super) const MAX_TEXT: usize = 1024;
/// PostgreSQL cuts longer names off.
const MAX_IDENTIFIER: usize = 63;

type ReadKind = fn(&Fields<'_>) -> Result<CredentialKind, Problem>;

/// Each kind's own keys, and its reader.
const KINDS: [(&str, (&str, ReadKind)); 11] = [
    ("bearer", ("", |_| Ok(CredentialKind::Bearer))),
    ("basic", ("username", read_basic)),
    ("header", ("header value", read_header)),
    ("query", ("parameter", read_query)),
    ("path", ("prefix", read_path)),
    ("oauth2", (OAUTH2_KEYS, read_oauth2)),
    ("aws", (AWS_KEYS, read_aws)),
    ("github-app", (GITHUB_APP_KEYS, read_github_app)),
    ("gcp", (GCP_KEYS, read_gcp)),
    ("identity", (IDENTITY_KEYS, read_identity)),
    ("postgres", ("username database", read_postgres)),
];
const COMMON_KEYS: &str = "secret as env placeholder form_field keep";
const OAUTH2_KEYS: &str = "token_url client_id scopes audience grant client_secret client_auth \
                           internal identity identity_audience";
const AWS_KEYS: &str = "access_key_id region service session_token role_arn external_id token_url \
                        internal identity identity_audience";
const GITHUB_APP_KEYS: &str = "app_id installation_id repositories permissions api_url internal";
const GCP_KEYS: &str = "scopes project workload_provider service_account token_url internal \
                        identity identity_audience";
const IDENTITY_KEYS: &str = "audience header value";

/// A secret in one of these would change where a request goes, or how a message is read.
pub(crate) const RESERVED_HEADERS: [&str; 14] = [
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "range",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn read_credential(key: &Node, node: &Node) -> Result<Credential, Problem> {
    let mut all_keys = Vec::from_iter(COMMON_KEYS.split(' '));
    let common = all_keys.len();
    for name in KINDS
        .iter()
        .flat_map(|(_, (keys, _))| keys.split_whitespace())
    {
        if !all_keys.contains(&name) {
            all_keys.push(name);
        }
    }
    let fields = node.fields("a credential", &all_keys)?;
    let kind = fields.require("as").map_err(|problem| {
        let others = Vec::from_iter(KINDS[1..].iter().map(|(kind, _)| format!("`{kind}`")));
        problem.help(format!("add `as: bearer`, or {}", others.join(", ")))
    })?;
    let (keys, read_kind) = kind.choice(&KINDS)?;
    if !keys.contains("internal") {
        fields.refuse(
            &["internal"],
            "belongs in the rule, since this credential buys no token",
        )?;
    }
    for name in &all_keys[common..] {
        let is_among = |keys: &str| keys.split(' ').any(|key| key == *name);
        if fields.get(name).is_some() && !is_among(keys) {
            let takers = KINDS.iter().filter(|(_, (keys, _))| is_among(keys));
            let takers = Vec::from_iter(takers.map(|(kind, _)| format!("`as: {kind}`")));
            fields.refuse(&[name], &format!("goes only with {}", takers.join(" or ")))?;
        }
    }
    let name = key.parse("a credential's name", parse_name)?;
    let kind = read_kind(&fields)?;
    Ok(Credential {
        name,
        proof: read_proof(&fields, &kind, keys == IDENTITY_KEYS)?,
        kind,
        env: fields.list("env", parse_variable)?,
        placeholder: fields.parse("placeholder", parse_line)?,
        form_field: fields.parse("form_field", parse_line)?,
        keep: fields.list("keep", |text| Ok(parse_line(text)?.to_lowercase()))?,
    })
}

fn read_proof(
    fields: &Fields<'_>,
    kind: &CredentialKind,
    is_sent_as_it_is: bool,
) -> Result<Proof, Problem> {
    if !is_sent_as_it_is && !fields.flag("identity")? {
        fields.refuse(&["identity_audience"], "goes only with `identity: true`")?;
        let name = (fields.require("secret")?).parse("a secret's name", parse_name)?;
        return Ok(Proof::Secret(name));
    }
    fields.refuse(
        &["secret"],
        "is not needed: the identity token takes its place",
    )?;
    let stated = fields.parse("identity_audience", parse_line)?;
    let audience = match stated.or_else(|| kind.usual_audience()) {
        Some(audience) => audience,
        None => (fields.require("audience")?).parse("an audience", parse_line)?,
    };
    Ok(Proof::Identity { audience })
}

fn read_identity(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    match fields.get("header").or(fields.get("value")) {
        Some(_) => read_header(fields),
        None => Ok(CredentialKind::Bearer),
    }
}

fn read_postgres(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    fields.refuse(
        &["form_field", "keep"],
        "has no meaning with `as: postgres`",
    )?;
    let parse = |text: &str| match text.len() {
        ..=MAX_IDENTIFIER => parse_line(text),
        _ => Err(Problem::new(format!(
            "PostgreSQL's names have at most {MAX_IDENTIFIER} bytes"
        ))),
    };
    Ok(CredentialKind::Postgres(Login {
        username: (fields.require("username")?).parse("a role's name", parse)?,
        database: (fields.require("database")?).parse("a database's name", parse)?,
    }))
}

fn read_basic(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let parse = |text: &str| match text {
        _ if text.contains(':') => Err(Problem::new("a user name for Basic cannot hold a colon")
            .help("give the name alone; the secret is the password")),
        _ if text != SECRET_SLOT && text.contains(SECRET_SLOT) => Err(Problem::new(
            "`{secret}` can only be the whole user name, which leaves the password empty",
        )),
        _ => parse_line(text),
    };
    let username = template(fields.require("username")?)?.parse("a user name", parse)?;
    Ok(CredentialKind::Basic { username })
}

fn read_header(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let parse_value = |text: &str| {
        if text.matches(SECRET_SLOT).count() != 1 {
            return Err(Problem::new("`value` needs `{secret}` in it, once")
                .help("write it like \"Token {secret}\"; the key goes to `postern secret set`"));
        }
        parse_line(text)
    };
    let value = fields.get("value").map(template).transpose()?;
    let value = value.map(|node| node.parse("a header's value", parse_value));
    Ok(CredentialKind::Header {
        header: (fields.require("header")?).parse("a header's name", parse_header)?,
        value: value.transpose()?.unwrap_or(SECRET_SLOT.into()),
    })
}

fn read_query(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let parameter = (fields.require("parameter")?).parse("a parameter's name", parse_line)?;
    Ok(CredentialKind::Query { parameter })
}

fn read_path(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let parse = |text: &str| {
        let is_plain = |part: &str| {
            (part.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"/-._~:@".contains(&byte))
        };
        match text.split_once(SECRET_SLOT) {
            Some((before, after))
                if before.starts_with('/') && is_plain(before) && is_plain(after) =>
            {
                parse_line(text)
            }
            _ => Err(
                Problem::new("`prefix` is the start of a path, with `{secret}` in it once")
                    .help("write it like \"/bot{secret}/\""),
            ),
        }
    };
    let prefix = template(fields.require("prefix")?)?.parse("a path's prefix", parse)?;
    Ok(CredentialKind::Path { prefix })
}

/// Without quotes, YAML reads `{secret}` as a mapping.
fn template(node: &Node) -> Result<&Node, Problem> {
    let text = node.text("text").map(|_| node);
    text.map_err(|problem| problem.help("put `{secret}` in quotes, like \"{secret}\""))
}

fn parse_header(text: &str) -> Result<String, Problem> {
    let name = parse_name(text).map_err(|_| {
        Problem::new("this is not a header's name").help("give the name alone, like `x-api-key`")
    })?;
    let name = name.to_ascii_lowercase();
    if RESERVED_HEADERS.contains(&name.as_str()) {
        let message = format!("the header `{name}` cannot carry a credential");
        return Err(Problem::new(message));
    }
    Ok(name)
}

pub(super) fn parse_line(text: &str) -> Result<String, Problem> {
    if text.len() > MAX_TEXT || text.contains(is_unprintable) {
        let message = format!("expected one line of at most {MAX_TEXT} bytes");
        return Err(Problem::new(message));
    }
    Ok(text.into())
}

pub(super) fn parse_name(text: &str) -> Result<String, Problem> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if text.len() > MAX_NAME || !text.bytes().all(fits) {
        let message = format!("a name has up to {MAX_NAME} letters, digits, `-`, `_` and `.`");
        let help = "a policy only names a secret; its value goes to `postern secret set`";
        return Err(Problem::new(message).help(help));
    }
    Ok(text.into())
}

fn parse_variable(text: &str) -> Result<String, Problem> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let starts_with_digit = text.starts_with(|c: char| c.is_ascii_digit());
    if text.len() > MAX_NAME || !text.bytes().all(fits) || starts_with_digit {
        let help = "write it like `GH_TOKEN`";
        return Err(Problem::about(text, "is not a variable's name").help(help));
    }
    Ok(text.into())
}
