//! The `credentials` section: which secret is added to a request, and how.

use serde_json::{Value, json};

use crate::host::Hostname;

/// Where the secret goes in a header's `value`. As a `username`, it leaves the password empty.
pub const SECRET_SLOT: &str = "{secret}";
/// What the guest holds in place of a key.
pub const PLACEHOLDER: &str = "postern-placeholder";

/// Names a secret; never holds its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    pub name: String,
    /// The name given to `postern secret set`.
    pub secret: String,
    pub kind: CredentialKind,
    /// The variables that hold a placeholder in the guest, for tools that insist on a key.
    pub env: Vec<String>,
    /// In place of [`PLACEHOLDER`], for tools that check a key's shape.
    pub placeholder: Option<String>,
    /// The field of a form body in which the guest repeats its key.
    pub form_field: Option<String>,
    /// The headers and parameters, in lower case, in which the guest's own keys pass.
    pub keep: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CredentialKind {
    Bearer,
    Basic {
        username: String,
    },
    /// `header` is in lower case, and `value` holds [`SECRET_SLOT`].
    Header {
        header: String,
        value: String,
    },
    Query {
        parameter: String,
    },
    /// `prefix` starts the path, and holds [`SECRET_SLOT`].
    Path {
        prefix: String,
    },
    OAuth2(OAuth2),
    Aws(Aws),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OAuth2 {
    pub token_url: TokenUrl,
    pub client_id: String,
    pub scopes: Vec<String>,
    pub audience: Option<String>,
    pub grant: GrantType,
    /// Whether the client's id and secret go in the form, for servers that refuse Basic.
    pub client_in_body: bool,
    /// Whether the token URL may be at an internal address.
    pub internal: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenUrl {
    pub host: Hostname,
    pub port: u16,
    /// With the query, if any.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GrantType {
    /// The credential's secret is the client's.
    ClientCredentials,
    /// The credential's secret is the refresh token. `client_secret` names another, if any.
    RefreshToken { client_secret: Option<String> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Aws {
    pub access_key_id: String,
    /// If `None`, the one that the guest signed for, as with `service`.
    pub region: Option<String>,
    pub service: Option<String>,
    /// The name of another secret.
    pub session_token: Option<String>,
}

impl Credential {
    pub fn placeholder(&self) -> &str {
        self.placeholder.as_deref().unwrap_or(PLACEHOLDER)
    }

    /// The variables that the guest gets, so that its tools believe that they hold a key.
    pub fn guest_variables(&self) -> Vec<(&str, &str)> {
        let placeholder = self.placeholder();
        let mut variables = Vec::from_iter(self.env.iter().map(|name| (&**name, placeholder)));
        if let CredentialKind::Aws(aws) = &self.kind {
            let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
            variables.extend(keys.map(|name| (name, placeholder)));
            if let Some(region) = aws.region.as_deref() {
                variables.extend([("AWS_REGION", region), ("AWS_DEFAULT_REGION", region)]);
            }
        }
        variables
    }

    pub(crate) fn secrets_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let second = match &mut self.kind {
            CredentialKind::OAuth2(OAuth2 {
                grant: GrantType::RefreshToken { client_secret },
                ..
            }) => client_secret.as_mut(),
            CredentialKind::Aws(aws) => aws.session_token.as_mut(),
            _ => None,
        };
        [&mut self.secret].into_iter().chain(second)
    }

    pub(super) fn is_internal(&self) -> bool {
        matches!(&self.kind, CredentialKind::OAuth2(oauth) if oauth.internal)
    }

    /// The keys that a file states for it, in the order that people write them.
    pub(super) fn entries(&self) -> Vec<(&'static str, Value)> {
        let (kind, own) = match &self.kind {
            CredentialKind::Bearer => ("bearer", Vec::new()),
            CredentialKind::Basic { username } => ("basic", vec![("username", json!(username))]),
            CredentialKind::Header { header, value } => (
                "header",
                vec![("header", json!(header)), ("value", json!(value))],
            ),
            CredentialKind::Query { parameter } => ("query", vec![("parameter", json!(parameter))]),
            CredentialKind::Path { prefix } => ("path", vec![("prefix", json!(prefix))]),
            CredentialKind::OAuth2(oauth) => ("oauth2", oauth.entries()),
            CredentialKind::Aws(aws) => (
                "aws",
                vec![
                    ("access_key_id", json!(aws.access_key_id)),
                    ("region", json!(aws.region)),
                    ("service", json!(aws.service)),
                    ("session_token", json!(aws.session_token)),
                ],
            ),
        };
        let mut entries = vec![("secret", json!(self.secret)), ("as", json!(kind))];
        entries.extend(own);
        let env = match &self.env[..] {
            [only] => json!(only),
            all => json!(all),
        };
        entries.extend([
            ("env", env),
            ("placeholder", json!(self.placeholder)),
            ("form_field", json!(self.form_field)),
            ("keep", json!(self.keep)),
        ]);
        entries.retain(|(_, value)| !value.is_null() && *value != json!([]));
        entries
    }
}

impl OAuth2 {
    fn entries(&self) -> Vec<(&'static str, Value)> {
        let (grant, client_secret) = match &self.grant {
            GrantType::ClientCredentials => (None, &None),
            GrantType::RefreshToken { client_secret } => (Some("refresh_token"), client_secret),
        };
        vec![
            ("token_url", json!(self.token_url.to_string())),
            ("client_id", json!(self.client_id)),
            ("scopes", json!(self.scopes)),
            ("audience", json!(self.audience)),
            ("grant", json!(grant)),
            ("client_secret", json!(client_secret)),
            ("client_auth", json!(self.client_in_body.then_some("body"))),
            ("internal", json!(self.internal.then_some(true))),
        ]
    }
}

impl std::fmt::Display for TokenUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.port {
            443 => write!(f, "https://{}{}", self.host, self.path),
            port => write!(f, "https://{}:{port}{}", self.host, self.path),
        }
    }
}
