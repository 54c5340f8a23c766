//! Reads the keys of the credentials that buy a token.

use std::collections::{BTreeMap, BTreeSet};

use super::credential::{Aws, CredentialKind};
use super::error::Problem;
use super::fields::Fields;
use super::minted::{AwsRole, Gcp, GitHubApp, GrantType, OAuth2, TokenUrl, repository_name};
use super::read_credential::{MAX_TEXT, parse_line, parse_name};
use super::yaml::{Node, Value};
use crate::host::Host;
use crate::target::Target;

const GITHUB_API: &str = "https://api.github.com";
/// GitHub's own limit.
const MAX_REPOSITORIES: usize = 500;
const MAX_PERMISSIONS: usize = 100;
const LEVELS: [&str; 3] = ["read", "write", "admin"];
const GOOGLE_OAUTH: &str = "https://oauth2.googleapis.com/token";
const GOOGLE_EXCHANGE: &str = "https://sts.googleapis.com/v1/token";
const GOOGLE_ACCOUNTS: &str = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts";
const GLOBAL_STS: &str = "https://sts.amazonaws.com/";
const NEEDS_IDENTITY: &str = "goes only with `identity: true`";

pub(super) fn read_oauth2(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let client_secret = fields.parse("client_secret", parse_name)?;
    let grants = [
        ("client_credentials", &GrantType::ClientCredentials),
        ("refresh_token", &GrantType::RefreshToken { client_secret }),
        ("token_exchange", &GrantType::TokenExchange),
        ("jwt_bearer", &GrantType::JwtBearer),
    ];
    let grant = fields.choice("grant", &grants)?.unwrap_or(grants[0].1);
    let is_identity = fields.flag("identity")?;
    let is_refresh = matches!(grant, GrantType::RefreshToken { .. });
    if is_refresh && is_identity {
        fields.refuse(&["identity"], "cannot stand in for a refresh token")?;
    } else if !is_refresh {
        let reason = "goes only with `grant: refresh_token`; here `secret` names the client's";
        fields.refuse(&["client_secret"], reason)?;
    }
    let token_url = read_url(fields, "token_url", None)?;
    if is_refresh || *grant == GrantType::ClientCredentials {
        fields.require("client_id")?;
    } else if !is_identity {
        fields.refuse(&["grant"], "of this kind needs `identity: true`")?;
    }
    let client_auth = fields.choice("client_auth", &[("basic", false), ("body", true)])?;
    Ok(CredentialKind::OAuth2(OAuth2 {
        token_url,
        client_id: fields.parse("client_id", parse_line)?,
        scopes: fields.list("scopes", parse_line)?,
        audience: fields.parse("audience", parse_line)?,
        grant: grant.clone(),
        client_in_body: client_auth.unwrap_or(false),
    }))
}

pub(super) fn read_aws(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let reason = "would send the signing key, so it cannot go with `as: aws`";
    fields.refuse(&["form_field"], reason)?;
    if fields.flag("identity")? {
        let reason = "has no meaning with `identity: true`";
        fields.refuse(&["access_key_id", "session_token", "external_id"], reason)?;
        fields.require("role_arn")?;
    } else {
        fields.require("access_key_id")?;
    }
    let region = fields.parse("region", parse_word)?;
    let role = fields.parse("role_arn", parse_role_arn)?;
    if role.is_none() {
        let keys = ["external_id", "token_url", "internal"];
        fields.refuse(&keys, "goes only with `role_arn`")?;
    }
    let read_role = |arn: String| {
        if fields
            .parse("token_url", parse_line)?
            .is_some_and(|url| url != GLOBAL_STS)
            || !arn.starts_with("arn:aws:")
        {
            let help = "only the global endpoint of the usual partition needs none";
            fields
                .require("region")
                .map_err(|problem| problem.help(help))?;
        }
        let usual = match &region {
            Some(region) if region.starts_with("cn-") => {
                format!("https://sts.{region}.amazonaws.com.cn/")
            }
            Some(region) => format!("https://sts.{region}.amazonaws.com/"),
            None => GLOBAL_STS.into(),
        };
        Ok::<_, Problem>(AwsRole {
            token_url: read_url(fields, "token_url", Some(&usual))?,
            arn,
            external_id: fields.parse("external_id", parse_line)?,
        })
    };
    Ok(CredentialKind::Aws(Aws {
        role: role.map(read_role).transpose()?,
        access_key_id: fields.parse("access_key_id", parse_word)?,
        region,
        service: fields.parse("service", parse_word)?,
        session_token: fields.parse("session_token", parse_name)?,
    }))
}

pub(super) fn read_github_app(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let narrowing = |key, example: &str| {
        let help = format!("a token is always narrowed; add `{key}: {example}`");
        match fields.require(key) {
            Ok(node) if node.items().is_empty() => Err(node.problem(format!("`{key}` is empty"))),
            other => other,
        }
        .map_err(|problem| problem.help(help))
    };
    let parse_number = |text: &str| {
        let help = "it ends the URL of the installation's settings";
        (text.parse()).map_err(|_| Problem::about(text, "is not a number").help(help))
    };
    let listed = narrowing("repositories", "[app]")?;
    if listed.items().len() > MAX_REPOSITORIES {
        let message = format!("GitHub narrows a token to at most {MAX_REPOSITORIES} repositories");
        return Err(listed.problem(message).help("write \"OWNER/*\" for all"));
    }
    let repositories = fields.list("repositories", parse_repository)?;
    // GitHub is given the names alone, and takes them for the installation's.
    let owners = repositories
        .iter()
        .filter_map(|it| Some(it.split_once('/')?.0.to_lowercase()));
    if BTreeSet::from_iter(owners).len() > 1 {
        let problem = listed.problem("an app's installation has the repositories of one owner");
        return Err(problem.help("give the others a rule of their own"));
    }
    let mut api_url = read_url(fields, "api_url", Some(GITHUB_API))?;
    api_url.path = api_url.path.trim_end_matches('/').into();
    Ok(CredentialKind::GitHubApp(GitHubApp {
        api_url,
        app_id: (fields.require("app_id")?).parse("an app's id", parse_word)?,
        installation_id: (fields.require("installation_id")?).parse("a number", parse_number)?,
        repositories,
        permissions: read_permissions(narrowing("permissions", "{contents: read}")?)?,
    }))
}

/// A mapping, or entries such as `contents:write`, which a provider's parameter can hold.
fn read_permissions(node: &Node) -> Result<BTreeMap<String, String>, Problem> {
    let mut stated = Vec::new();
    for item in node.items() {
        if let Value::Text(text) = &item.value {
            let (name, level) = text.split_once(':').unwrap_or((text, ""));
            stated.push((item, name.trim(), level.trim()));
            continue;
        }
        for [name, level] in item.pairs("permissions such as `{contents: read}`")? {
            stated.push((name, name.text("a permission")?, level.text("a level")?));
        }
    }
    // GitHub takes none to mean all.
    if !(1..=MAX_PERMISSIONS).contains(&stated.len()) {
        return Err(node.problem(format!("give 1 to {MAX_PERMISSIONS} permissions")));
    }
    let mut permissions = BTreeMap::new();
    for (node, name, level) in stated {
        let name = parse_word(name).map_err(|problem| problem.at(node.position))?;
        if !LEVELS.contains(&level) {
            let problem = node.problem(format!("`{name}` needs `read`, `write` or `admin`"));
            return Err(problem.help("write it like `{contents: read}`"));
        }
        let name = name.to_lowercase().replace('-', "_");
        if permissions.insert(name, level.into()).is_some() {
            return Err(node.problem("this permission is repeated"));
        }
    }
    Ok(permissions)
}

pub(super) fn read_gcp(fields: &Fields<'_>) -> Result<CredentialKind, Problem> {
    let usual = if fields.flag("identity")? {
        fields.require("workload_provider")?;
        GOOGLE_EXCHANGE
    } else {
        fields.refuse(&["workload_provider", "service_account"], NEEDS_IDENTITY)?;
        GOOGLE_OAUTH
    };
    let token_url = read_url(fields, "token_url", Some(usual))?;
    let parse_account = |text: &str| {
        let (name, domain) = text.split_once('@').unwrap_or_default();
        if name.is_empty() || parse_name(name).and(parse_name(domain)).is_err() {
            return Err(Problem::about(text, "is not a service account's address"));
        }
        let mut url = parse_url(GOOGLE_ACCOUNTS, token_url.internal)?;
        url.path += &format!("/{text}:generateAccessToken");
        Ok((text.into(), url))
    };
    Ok(CredentialKind::Gcp(Gcp {
        service_account: fields.parse("service_account", parse_account)?,
        token_url,
        scopes: fields.list("scopes", parse_line)?,
        project: fields.parse("project", parse_line)?,
        workload_provider: fields.parse("workload_provider", parse_workload_provider)?,
    }))
}

fn read_url(fields: &Fields<'_>, key: &str, usual: Option<&str>) -> Result<TokenUrl, Problem> {
    let internal = fields.flag("internal")?;
    match usual.filter(|_| fields.get(key).is_none()) {
        Some(usual) => parse_url(usual, internal),
        None => fields.require(key)?.parse("a URL", |text| {
            parse_url(text, internal).map_err(|_| {
                Problem::new(format!(
                    "`{key}` needs `https://` and a host name, with no user"
                ))
                .help("write it like \"https://id.example.com/token\"")
            })
        }),
    }
}

fn parse_url(text: &str, internal: bool) -> Result<TokenUrl, Problem> {
    let is_fit = |byte: u8| byte.is_ascii_graphic() && !b"#@\"<>\\`".contains(&byte);
    let scheme = text.get(..8).unwrap_or_default();
    let is_https = scheme.eq_ignore_ascii_case("https://");
    match text.parse() {
        Ok(Target::Request {
            host: Host::Name(host),
            port,
            path,
            ..
        }) if is_https && text.len() <= MAX_TEXT && text.bytes().all(is_fit) => Ok(TokenUrl {
            host,
            port,
            path: path + text.find('?').map_or("", |start| &text[start..]),
            internal,
        }),
        _ => Err(Problem::about(text, "is not a token URL")),
    }
}

fn parse_word(text: &str) -> Result<String, Problem> {
    let complaint = "holds more than letters, digits, `-`, `_` and `.`";
    parse_name(text).map_err(|_| Problem::about(text, complaint))
}

fn parse_role_arn(text: &str) -> Result<String, Problem> {
    match Vec::from_iter(text.splitn(6, ':'))[..] {
        ["arn", _, "iam", "", _, role] if role.starts_with("role/") => parse_line(text),
        _ => Err(Problem::about(text, "is not a role's ARN")
            .help("write it like \"arn:aws:iam::111111111111:role/agent\"")),
    }
}

fn parse_repository(text: &str) -> Result<String, Problem> {
    match repository_name(text) {
        name if name == "*" || (!name.is_empty() && parse_name(name).is_ok()) => parse_line(text),
        _ => Err(Problem::about(text, "is not a repository's whole name")
            .help("an app's token is for repositories such as `app`, or for \"OWNER/*\"")),
    }
}

fn parse_workload_provider(text: &str) -> Result<String, Problem> {
    let name = text.trim_start_matches("//iam.googleapis.com/");
    if name.starts_with("projects/") && name.contains("/providers/") {
        return parse_line(name);
    }
    Err(Problem::about(text, "is not a provider's full name").help(
        "write it like projects/123/locations/global/workloadIdentityPools/POOL/providers/NAME",
    ))
}
