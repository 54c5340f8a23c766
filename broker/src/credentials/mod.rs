//! Puts a credential on a request, in place of whatever the guest sent there.

mod aws;
mod fields;
mod filter;
mod form;
mod google_keys;
mod headers;
mod lookup;
mod mint;
mod other_keys;
mod query;

use std::sync::Arc;

use http::header::{AUTHORIZATION, HeaderName, HeaderValue};
use http::{StatusCode, request};
use postern_netpolicy::{
    Credential, CredentialKind, HeaderRule, Host, Hostname, Permit, SECRET_SLOT,
};
use zeroize::Zeroizing;

use crate::Secret;
use crate::gate::{Reason, Refusal};
use crate::http::head::may_act_as;
use crate::mask::Needles;
use crate::sandbox::Sandbox;
pub(crate) use aws::MAX_CHUNK;
pub(crate) use fields::sensitive;
use fields::{basic, remove_lookalikes};
pub(crate) use filter::RequestFilter;
use form::{BodyKind, FormWatch};
use lookup::has_lines;
pub(crate) use lookup::secret_for;
pub(crate) use mint::Tokens;
use other_keys::OtherKeys;
pub(crate) use other_keys::holds_key;

/// A credential and the headers of a rule, with their secrets, ready for one request.
#[derive(Default)]
pub(crate) struct Injection {
    credential: Option<(Credential, KeyLocation)>,
    rule: Option<(Arc<HeaderRule>, headers::Filled)>,
    /// Every form in which the origin learns something that the guest must not.
    pub needles: Option<Arc<Needles>>,
    token: Option<Arc<mint::Token>>,
    other_keys: Option<Arc<OtherKeys>>,
    /// The credential's `form_field` and the secret for it, if the body can have that field.
    form_field: Option<(String, Secret)>,
    /// Whether the body is a form that streams.
    watches_form: bool,
    /// Whether the secret is in the body now, which must then go with no other credential.
    pub has_filled_body: bool,
}

enum KeyLocation {
    Header(HeaderName, HeaderValue),
    Query { parameter: String, value: Secret },
    Path { prefix: String, value: Secret },
    Signature(aws::Signer),
}

impl Injection {
    /// What `permit` grants a request that is about to travel to `host` over verified TLS.
    pub async fn prepare(
        sandbox: &Sandbox,
        permit: &Permit,
        host: &Host,
        head: &request::Parts,
    ) -> Result<Option<Injection>, Refusal> {
        let grants = permit.credential().is_some() || permit.headers().is_some();
        let (true, Host::Name(host)) = (grants, host) else {
            return Ok(None);
        };
        let preparing = async {
            if may_act_as(head, "TRACE") || may_act_as(head, "TRACK") {
                return Err(Reason::Trace);
            }
            let (mut injection, mut needles) = (Injection::default(), Needles::default());

            let is_secret =
                permit.credential().is_some() || permit.headers().is_some_and(|it| it.is_secret());
            if let Some(credential) = permit.credential() {
                injection
                    .add(sandbox, credential, host, head, &mut needles)
                    .await?;
            }
            if let Some(rule) = permit.headers() {
                let filled =
                    headers::fill(sandbox, rule, host, &head.headers, &mut needles).await?;
                if (is_secret || permit.restricts_requests()) && filled.overrides_request() {
                    return Err(Reason::Malformed(
                        "a header rule cannot override the method or path on this host",
                    ));
                }
                injection.rule = Some((rule.clone(), filled));
            }
            injection.needles = is_secret.then(|| Arc::new(needles));
            Ok(Some(injection))
        };
        preparing
            .await
            .map_err(|reason| Refusal::under(permit, reason))
    }

    /// Whether `ready` is just what `permit` grants.
    pub fn serves(ready: Option<&Injection>, permit: &Permit) -> bool {
        let credential = ready.and_then(|ready| ready.credential.as_ref());
        let rule = ready.and_then(|ready| ready.rule.as_ref());
        permit.credential() == credential.map(|(credential, _)| credential)
            && permit.headers() == rule.map(|(rule, _)| rule)
    }

    async fn add(
        &mut self,
        sandbox: &Sandbox,
        credential: &Credential,
        host: &Hostname,
        head: &request::Parts,
        needles: &mut Needles,
    ) -> Result<(), Reason> {
        let broker = &*sandbox.broker;
        if matches!(credential.kind, CredentialKind::Gcp(_)) && google_keys::issues_key(host, head)
        {
            return Err(Reason::IssuesGoogleKey);
        }
        let token = mint::token(sandbox, credential, host).await?;
        let name = credential.secret().unwrap_or_default();
        let secret = match &token {
            Some(token) => {
                token.mask_predecessor(needles);
                Secret::of(token.value.expose())
            }
            None => secret_for(broker, name, host).await?,
        };
        needles.add_credential(&credential.kind, &secret);
        let body_kind = BodyKind::of(&head.headers)?;
        let field = body_kind.and(credential.form_field.clone());
        self.form_field = field.map(|field| (field, Secret::of(secret.expose())));
        let is_aws = matches!(credential.kind, CredentialKind::Aws(_));
        // AWS takes no key from a form, and its forms carry users' own names for things.
        self.watches_form =
            body_kind == Some(BodyKind::Form) && self.form_field.is_none() && !is_aws;
        if self.watches_form {
            form::check_uncompressed(&head.headers)?;
        }
        self.other_keys = Some(Arc::new(OtherKeys::new(credential, host)));
        let in_header = |header: &str, parts: &[&[u8]]| {
            let header = header.parse().ok().zip(sensitive(parts));
            let (header, value) = header.ok_or_else(|| has_lines(name))?;
            Ok::<_, Reason>(KeyLocation::Header(header, value))
        };
        let mut as_basic = |user: &[u8], password: &[u8]| {
            let pair = basic(user, password);
            needles.add(pair.trim_end_matches('=').as_bytes());
            in_header(AUTHORIZATION.as_str(), &[b"Basic ", pair.as_bytes()])
        };
        let location = match &credential.kind {
            CredentialKind::GitHubApp(app) if mint::takes_basic(app, host, head.uri.path()) => {
                as_basic(b"x-access-token", secret.expose())?
            }
            CredentialKind::Bearer
            | CredentialKind::OAuth2(_)
            | CredentialKind::GitHubApp(_)
            | CredentialKind::Gcp(_) => {
                in_header(AUTHORIZATION.as_str(), &[b"Bearer ", secret.expose()])?
            }
            CredentialKind::Basic { username } if username == SECRET_SLOT => {
                as_basic(secret.expose(), b"")?
            }
            CredentialKind::Basic { username } => as_basic(username.as_bytes(), secret.expose())?,
            CredentialKind::Header { header, value } => {
                let (before, after) = value.split_once(SECRET_SLOT).unwrap_or_default();
                let parts = [before.as_bytes(), secret.expose(), after.as_bytes()];
                in_header(header, &parts)?
            }
            CredentialKind::Query { parameter } => KeyLocation::Query {
                parameter: parameter.clone(),
                value: secret,
            },
            CredentialKind::Path { prefix } => KeyLocation::Path {
                prefix: prefix.clone(),
                value: secret,
            },
            CredentialKind::Aws(aws) => {
                let keys = match (&token, &aws.session_token) {
                    (Some(_), _) => mint::session_keys(&secret),
                    (None, name) => aws::Keys {
                        id: aws.access_key_id.clone().unwrap_or_default(),
                        secret,
                        session_token: match name {
                            Some(name) => Some(secret_for(broker, name, host).await?),
                            None => None,
                        },
                    },
                };
                if let Some(token) = &keys.session_token {
                    needles.add_in_header("x-amz-security-token", "", token);
                }
                KeyLocation::Signature(aws::Signer::new(aws, keys, host.as_str(), head)?)
            }
            CredentialKind::Postgres(_) => return Err(Reason::NeedsLogin),
        };
        self.credential = Some((credential.clone(), location));
        self.token = token;
        Ok(())
    }

    /// Whether [`Injection::cover`] must be given the whole body.
    pub fn needs_body(&self) -> bool {
        self.form_field.is_some() || self.signer().is_some_and(aws::Signer::needs_body)
    }

    pub fn signs_chunks(&self) -> bool {
        self.signer().is_some_and(aws::Signer::signs_chunks)
    }

    fn signer(&self) -> Option<&aws::Signer> {
        match &self.credential {
            Some((_, KeyLocation::Signature(signer))) => Some(signer),
            _ => None,
        }
    }

    /// Returns another body, if one is to be sent. `body` is empty unless it is needed.
    pub fn cover(
        &mut self,
        permit: &Permit,
        head: &request::Parts,
        body: &[u8],
    ) -> Result<Option<Zeroizing<Vec<u8>>>, Reason> {
        if let Some((_, KeyLocation::Signature(signer))) = &mut self.credential {
            signer.check_action(permit, head, body)?;
            if signer.needs_body() {
                signer.cover(body);
            }
        }
        let Some(((field, secret), keys)) = self.form_field.as_ref().zip(self.other_keys.as_ref())
        else {
            return Ok(None);
        };
        let filled = form::fill(head, body, (field, secret), keys)?;
        self.has_filled_body = filled.is_some();
        Ok(filled)
    }

    /// `head` is in its final form, for `authority`. The policy's credential has the last word.
    /// Also returns the names of the guest's own keys that were removed.
    pub fn apply(
        &self,
        head: &mut request::Parts,
        authority: &str,
    ) -> Result<(RequestFilter, Vec<String>), Reason> {
        let removed = self.other_keys.as_ref().map(|keys| keys.remove(head));
        let removed = removed.transpose()?.unwrap_or_default();
        let watched = self.other_keys.clone().filter(|_| self.watches_form);
        let mut filter = RequestFilter {
            other_keys: self.other_keys.clone(),
            form: watched.map(FormWatch::new),
            ..RequestFilter::default()
        };
        if let Some((_, filled)) = &self.rule {
            filled.apply(&mut head.headers);
            filter.headers.extend(filled.names());
        }
        match self.credential.as_ref().map(|(_, location)| location) {
            None => {}
            Some(KeyLocation::Header(name, value)) => {
                remove_lookalikes(&mut head.headers, name.as_str());
                head.headers.insert(name, value.clone());
                filter.headers.push(name.clone());
            }
            Some(KeyLocation::Query { parameter, value }) => {
                query::rewrite(&mut head.uri, &[parameter], Some((parameter, value)))?;
            }
            Some(KeyLocation::Path { prefix, value }) => {
                query::fill_path(&mut head.uri, prefix, value)?
            }
            Some(KeyLocation::Signature(signer)) => filter.chunks = signer.sign(head, authority)?,
        }
        Ok((filter, removed))
    }

    /// Notes the origin's status, so that a token which was revoked early is not used again.
    pub fn answered(&self, status: StatusCode) {
        if let (Some(token), StatusCode::UNAUTHORIZED) = (&self.token, status) {
            token.reject();
        }
    }
}

/// For the fuzzer: the kinds that parse what the guest sent.
pub(crate) fn rewrite_every_way(mut head: request::Parts, authority: &str) {
    if query::rewrite(&mut head.uri, &["key"], Some(("key", &Secret::of("ours")))).is_ok() {
        let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let keys = pairs.filter(|(name, _)| name == "key");
        assert!(keys.map(|(_, value)| value).eq(["ours"]));
    }
    let _ = query::fill_path(&mut head.uri.clone(), "/a{secret}b/", &Secret::of("ours"));
    let keys = aws::Keys {
        id: "id".into(),
        secret: Secret::of("ours"),
        session_token: None,
    };
    if let Ok(mut signer) = aws::Signer::new(&Default::default(), keys, authority, &head) {
        signer.cover(b"");
        let _ = signer.sign(&mut head, authority);
    }
}
