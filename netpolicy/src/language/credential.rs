//! The `credentials` section: which secret is added to a request, and how.

use serde_json::json;

use super::minted::{AwsRole, Entries, Gcp, GitHubApp, GrantType, OAuth2, TokenUrl};
use crate::network::INFO_HOST;

/// Where the secret goes in a header's `value`. As a `username`, it leaves the password empty.
pub const SECRET_SLOT: &str = "{secret}";
/// What the guest holds in place of a key.
pub const PLACEHOLDER: &str = "postern-placeholder";

/// Names a secret; never holds its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    pub name: String,
    pub proof: Proof,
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

/// What the gateway shows, to the origin or to a token server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    /// By the name given to `postern secret set`.
    Secret(String),
    /// A JWT that names the sandbox.
    Identity { audience: String },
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
    GitHubApp(GitHubApp),
    Gcp(Gcp),
    Aws(Aws),
    Postgres(Login),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Aws {
    /// `None` where an identity token assumes the role.
    pub access_key_id: Option<String>,
    /// If `None`, the one that the guest signed for, as with `service`.
    pub region: Option<String>,
    pub service: Option<String>,
    /// The name of another secret.
    pub session_token: Option<String>,
    pub role: Option<AwsRole>,
}

/// Whom the gateway logs in as, and to what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub username: String,
    pub database: String,
}

impl CredentialKind {
    /// Where the proof buys a token, if it does.
    pub fn token_url(&self) -> Option<&TokenUrl> {
        match self {
            CredentialKind::OAuth2(oauth) => Some(&oauth.token_url),
            CredentialKind::GitHubApp(app) => Some(&app.api_url),
            CredentialKind::Gcp(gcp) => Some(&gcp.token_url),
            CredentialKind::Aws(aws) => Some(&aws.role.as_ref()?.token_url),
            _ => None,
        }
    }

    /// The name of a secret that goes with the credential's own.
    pub fn second_secret(&self) -> Option<&str> {
        match self {
            CredentialKind::OAuth2(OAuth2 {
                grant: GrantType::RefreshToken { client_secret },
                ..
            }) => client_secret.as_deref(),
            CredentialKind::Aws(aws) => aws.session_token.as_deref(),
            _ => None,
        }
    }

    /// The audience that its token server expects of an identity token, unless told otherwise.
    pub(super) fn usual_audience(&self) -> Option<String> {
        match self {
            CredentialKind::Aws(_) => Some("sts.amazonaws.com".into()),
            CredentialKind::Gcp(gcp) => {
                let provider = gcp.workload_provider.as_ref()?;
                Some(format!("https://iam.googleapis.com/{provider}"))
            }
            other => other.token_url().map(TokenUrl::to_string),
        }
    }
}

impl Credential {
    /// The name of its secret.
    pub fn secret(&self) -> Option<&str> {
        match &self.proof {
            Proof::Secret(name) => Some(name),
            Proof::Identity { .. } => None,
        }
    }

    pub fn login(&self) -> Option<&Login> {
        match &self.kind {
            CredentialKind::Postgres(login) => Some(login),
            _ => None,
        }
    }

    /// Whether the other side would see the same caller, with the same rights.
    pub fn grants_the_same_as(&self, other: &Credential) -> bool {
        let kind_matters = |it: &Credential| it.kind.token_url().is_some() || it.login().is_some();
        self.proof == other.proof
            && (self.kind == other.kind || !(kind_matters(self) || kind_matters(other)))
    }

    pub fn placeholder(&self) -> &str {
        self.placeholder.as_deref().unwrap_or(PLACEHOLDER)
    }

    /// The variables that the guest gets, so that its tools believe that they hold a key.
    pub fn guest_variables(&self) -> Vec<(&str, &str)> {
        let placeholder = self.placeholder();
        let mut variables = Vec::from_iter(self.env.iter().map(|name| (&**name, placeholder)));
        match &self.kind {
            CredentialKind::Aws(aws) => {
                let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
                variables.extend(keys.map(|name| (name, placeholder)));
                if let Some(region) = aws.region.as_deref() {
                    variables.extend([("AWS_REGION", region), ("AWS_DEFAULT_REGION", region)]);
                }
            }
            // Google's libraries take no token from a variable, but they do from a metadata server.
            CredentialKind::Gcp(gcp) => {
                let servers = ["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"];
                variables.extend(servers.map(|name| (name, INFO_HOST)));
                variables.push(("CLOUDSDK_AUTH_ACCESS_TOKEN", placeholder));
                if let Some(project) = gcp.project.as_deref() {
                    let names = ["GOOGLE_CLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT"];
                    variables.extend(names.map(|name| (name, project)));
                }
            }
            _ => {}
        }
        variables
    }

    pub(crate) fn secrets_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let first = match &mut self.proof {
            Proof::Secret(name) => Some(name),
            Proof::Identity { .. } => None,
        };
        let second = match &mut self.kind {
            CredentialKind::OAuth2(OAuth2 {
                grant: GrantType::RefreshToken { client_secret },
                ..
            }) => client_secret.as_mut(),
            CredentialKind::Aws(aws) => aws.session_token.as_mut(),
            _ => None,
        };
        first.into_iter().chain(second)
    }

    pub(super) fn is_internal(&self) -> bool {
        self.kind.token_url().is_some_and(|url| url.internal)
    }

    /// The keys that a file states for it, in the order that people write them.
    pub(super) fn entries(&self) -> Entries {
        let (kind, own) = self.kind.entries();
        let mut entries = match &self.proof {
            Proof::Secret(name) => vec![("secret", json!(name)), ("as", json!(kind))],
            Proof::Identity { audience } if self.kind.token_url().is_some() => vec![
                ("as", json!(kind)),
                ("identity", json!(true)),
                ("identity_audience", json!(audience)),
            ],
            Proof::Identity { audience } => {
                vec![("as", json!("identity")), ("audience", json!(audience))]
            }
        };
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

impl CredentialKind {
    /// With the word for `as`.
    fn entries(&self) -> (&'static str, Entries) {
        match self {
            CredentialKind::Bearer => ("bearer", Vec::new()),
            CredentialKind::Basic { username } => ("basic", vec![("username", json!(username))]),
            CredentialKind::Header { header, value } => (
                "header",
                vec![("header", json!(header)), ("value", json!(value))],
            ),
            CredentialKind::Query { parameter } => ("query", vec![("parameter", json!(parameter))]),
            CredentialKind::Path { prefix } => ("path", vec![("prefix", json!(prefix))]),
            CredentialKind::OAuth2(oauth) => ("oauth2", oauth.entries()),
            CredentialKind::GitHubApp(app) => ("github-app", app.entries()),
            CredentialKind::Gcp(gcp) => ("gcp", gcp.entries()),
            CredentialKind::Aws(aws) => {
                let mut entries = vec![
                    ("access_key_id", json!(aws.access_key_id)),
                    ("region", json!(aws.region)),
                    ("service", json!(aws.service)),
                    ("session_token", json!(aws.session_token)),
                ];
                entries.extend(aws.role.iter().flat_map(AwsRole::entries));
                ("aws", entries)
            }
            CredentialKind::Postgres(Login { username, database }) => (
                "postgres",
                vec![("username", json!(username)), ("database", json!(database))],
            ),
        }
    }
}
