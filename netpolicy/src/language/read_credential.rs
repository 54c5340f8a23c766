//! Reads one entry of `credentials`.

use postern_common::text::is_unprintable;

use super::credential::{
    Aws, Credential, CredentialKind, GrantType, OAuth2, SECRET_SLOT, TokenUrl,
};
use super::error::Problem;
use super::fields::Fields;
use super::yaml::Node;
use crate::host::Host;
use crate::target::Target;

const MAX_NAME: usize = 128;
const MAX_TEXT: usize = 1024;

type ReadKind = fn(&Fields<'_>) -> Result<CredentialKind, Problem>;

/// Each kind's own keys, and its reader.
const KINDS: [(&str, (&[&str], ReadKind)); 7] = [
    ("bearer", (&[], |_| Ok(CredentialKind::Bearer))),
    ("basic", (&["username"], read_basic)),
    ("header", (&["header", "value"], read_header)),
    ("query", (&["parameter"], read_query)),
    ("path", (&["prefix"], read_path)),
    ("oauth2", (&OAUTH2_KEYS, read_oauth2)),
    ("aws", (&AWS_KEYS, read_aws)),
];
const COMMON_KEYS: [&str; 6] = ["secret", "as", "env", "placeholder", "form_field", "keep"];
const OAUTH2_KEYS: [&str; 8] = [
    "token_url",
    "client_id",
    "scopes",
    "audience",
    "grant",
    "client_secret",
    "client_auth",
    "internal",
];
const AWS_KEYS: [&str; 4] = ["access_key_id", "region", "service", "session_token"];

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
    let own_keys = KINDS.iter().flat_map(|(_, (keys, _))| *keys);
    let all_keys: Vec<&str> = COMMON_KEYS.iter().chain(own_keys).copied().collect();
    let fields = node.fields("a credential", &all_keys)?;
    let kind = fields.require("as").map_err(|problem| {
        problem.help("add `as: bearer`, or `basic`, `header`, `query`, `path`, `oauth2` or `aws`")
    })?;
    let (keys, read_kind) = kind.choice(&KINDS)?;
    for (other, (theirs, _)) in KINDS.iter().filter(|(_, (theirs, _))| *theirs != keys) {
        fields.refuse(theirs, &format!("goes only with `as: {other}`"))?;
    }
    if keys == AWS_KEYS {
        let reason = "would send the signing key, so it cannot go with `as: aws`";
        fields.refuse(&["form_field"], reason)?;
    }
    Ok(Credential {
        name: key.parse("a credential's name", parse_name)?,
        secret: (fields.require("secret")?).parse("a secret's name", parse_name)?,
        kind: read_kind(&fields)?,
        env: fields.list("env", parse_variable)?,
        placeholder: fields.parse("placeholder", parse_line)?,
        form_field: fields.parse("form_field", parse_line)?,
        keep: fields.list("keep", |text| Ok(parse_line(text)?.to_lowercase()))?,
    })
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

fn read_oauth2(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let grants = [("client_credentials", false), ("refresh_token", true)];
    let grant = if fields.choice("grant", &grants)? == Some(true) {
        let client_secret = fields.parse("client_secret", parse_name)?;
        GrantType::RefreshToken { client_secret }
    } else {
        let reason = "goes only with `grant: refresh_token`; here `secret` names the client's";
        fields.refuse(&["client_secret"], reason)?;
        GrantType::ClientCredentials
    };
    let client_auth = fields.choice("client_auth", &[("basic", false), ("body", true)])?;
    Ok(CredentialKind::OAuth2(OAuth2 {
        token_url: (fields.require("token_url")?).parse("a URL", parse_token_url)?,
        client_id: (fields.require("client_id")?).parse("a client's id", parse_line)?,
        scopes: fields.list("scopes", parse_line)?,
        audience: fields.parse("audience", parse_line)?,
        grant,
        client_in_body: client_auth.unwrap_or(false),
        internal: fields.flag("internal")?,
    }))
}

fn read_aws(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let complaint = "holds more than letters, digits, `-`, `_` and `.`";
    let word = |text: &str| parse_name(text).map_err(|_| Problem::about(text, complaint));
    Ok(CredentialKind::Aws(Aws {
        access_key_id: (fields.require("access_key_id")?).parse("an access key's id", word)?,
        region: fields.parse("region", word)?,
        service: fields.parse("service", word)?,
        session_token: fields.parse("session_token", parse_name)?,
    }))
}

/// Without quotes, YAML reads `{secret}` as a mapping.
fn template(node: &Node) -> Result<&Node, Problem> {
    let text = node.text("text").map(|_| node);
    text.map_err(|problem| problem.help("put `{secret}` in quotes, like \"{secret}\""))
}

fn parse_token_url(text: &str) -> Result<TokenUrl, Problem> {
    let is_fit = |byte: u8| byte.is_ascii_graphic() && !b"#@\"<>\\`".contains(&byte);
    let scheme = text.get(..8).unwrap_or_default();
    let is_https = scheme.eq_ignore_ascii_case("https://");
    match text.parse() {
        Ok(Target::Request {
            host: Host::Name(host),
            port,
            path,
            ..
        }) if is_https && text.len() <= MAX_TEXT && text.bytes().all(is_fit) => {
            let query = text.find('?').map_or("", |start| &text[start..]);
            let path = path + query;
            Ok(TokenUrl { host, port, path })
        }
        _ => Err(
            Problem::new("`token_url` needs `https://` and a host name, with no user")
                .help("write it like \"https://id.example.com/token\""),
        ),
    }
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

fn parse_line(text: &str) -> Result<String, Problem> {
    if text.len() > MAX_TEXT || text.contains(is_unprintable) {
        let message = format!("expected one line of at most {MAX_TEXT} bytes");
        return Err(Problem::new(message));
    }
    Ok(text.into())
}

fn parse_name(text: &str) -> Result<String, Problem> {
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
