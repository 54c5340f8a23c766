//! The credentials for which the gateway buys a short-lived token, and what it asks for.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use crate::host::Hostname;

pub(super) type Entries = Vec<(&'static str, Value)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenUrl {
    pub host: Hostname,
    pub port: u16,
    /// With the query, if any.
    pub path: String,
    /// Whether it may be at an internal address.
    pub internal: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OAuth2 {
    pub token_url: TokenUrl,
    /// Only the grants that present an identity token can do without.
    pub client_id: Option<String>,
    pub scopes: Vec<String>,
    pub audience: Option<String>,
    pub grant: GrantType,
    /// Whether the client's id and secret go in the form, for servers that refuse Basic.
    pub client_in_body: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GrantType {
    /// The credential's proof is the client's.
    ClientCredentials,
    /// The credential's secret is the refresh token. `client_secret` names another, if any.
    RefreshToken { client_secret: Option<String> },
    /// RFC 8693, of an identity token.
    TokenExchange,
    /// RFC 7523, of an identity token.
    JwtBearer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitHubApp {
    /// The root of the REST API, with no slash at its end.
    pub api_url: TokenUrl,
    pub app_id: String,
    pub installation_id: u64,
    /// As written: `NAME`, `OWNER/NAME` or `OWNER/*`.
    pub repositories: Vec<String>,
    pub permissions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gcp {
    pub token_url: TokenUrl,
    pub scopes: Vec<String>,
    /// What the guest's tools are told that they work in.
    pub project: Option<String>,
    /// Where an identity token is exchanged: `projects/…/providers/…`.
    pub workload_provider: Option<String>,
    /// The account that an exchanged identity then acts as, and where it asks to.
    pub service_account: Option<(String, TokenUrl)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AwsRole {
    pub token_url: TokenUrl,
    pub arn: String,
    pub external_id: Option<String>,
}

impl TokenUrl {
    fn entries(&self, key: &'static str) -> Entries {
        vec![
            (key, json!(self.to_string())),
            ("internal", json!(self.internal.then_some(true))),
        ]
    }
}

impl fmt::Display for TokenUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            443 => write!(f, "https://{}{}", self.host, self.path),
            port => write!(f, "https://{}:{port}{}", self.host, self.path),
        }
    }
}

impl OAuth2 {
    pub(super) fn entries(&self) -> Entries {
        let (grant, client_secret) = match &self.grant {
            GrantType::ClientCredentials => (None, &None),
            GrantType::RefreshToken { client_secret } => (Some("refresh_token"), client_secret),
            GrantType::TokenExchange => (Some("token_exchange"), &None),
            GrantType::JwtBearer => (Some("jwt_bearer"), &None),
        };
        let mut entries = self.token_url.entries("token_url");
        let own = [
            ("client_id", json!(self.client_id)),
            ("scopes", json!(self.scopes)),
            ("audience", json!(self.audience)),
            ("grant", json!(grant)),
            ("client_secret", json!(client_secret)),
            ("client_auth", json!(self.client_in_body.then_some("body"))),
        ];
        entries.splice(1..1, own);
        entries
    }
}

impl GitHubApp {
    /// The names that GitHub is given. `None` stands for all of the installation's.
    pub fn repository_names(&self) -> Option<Vec<&str>> {
        let names = self.repositories.iter().map(|it| repository_name(it));
        names.map(|name| (name != "*").then_some(name)).collect()
    }

    pub(super) fn entries(&self) -> Entries {
        let own = vec![
            ("app_id", json!(self.app_id)),
            ("installation_id", json!(self.installation_id)),
            ("repositories", json!(self.repositories)),
            ("permissions", json!(self.permissions)),
        ];
        [own, self.api_url.entries("api_url")].concat()
    }
}

pub(super) fn repository_name(repository: &str) -> &str {
    repository.split_once('/').map_or(repository, |it| it.1)
}

impl Gcp {
    pub(super) fn entries(&self) -> Entries {
        let account = self.service_account.as_ref().map(|(name, _)| name);
        let own = vec![
            ("scopes", json!(self.scopes)),
            ("project", json!(self.project)),
            ("workload_provider", json!(self.workload_provider)),
            ("service_account", json!(account)),
        ];
        [own, self.token_url.entries("token_url")].concat()
    }
}

impl AwsRole {
    pub(super) fn entries(&self) -> Entries {
        let own = vec![
            ("role_arn", json!(self.arn)),
            ("external_id", json!(self.external_id)),
        ];
        [own, self.token_url.entries("token_url")].concat()
    }
}
