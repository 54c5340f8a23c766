//! Asks an OAuth 2 server for an access token.

use std::time::Duration;

use http::header::AUTHORIZATION;
use http::request;
use postern_netpolicy::{GrantType, OAuth2};
use serde_json::{Value, json};

use super::order::{Bought, FORM, Order, encoded, form, post, secret_in};
use crate::Secret;
use crate::credentials::fields::{basic, sensitive};

pub(super) const JWT_BEARER: &[u8] = b"urn:ietf:params:oauth:grant-type:jwt-bearer";
const JWT_OF_CLIENT: &[u8] = b"urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
/// For a server that does not say.
const USUAL_LIFETIME: u64 = 300;
/// RFC 6749, section 5.2, and RFC 8693. Anything else in a refusal could quote the request.
const ERROR_CODES: [&str; 7] = [
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "invalid_target",
    "unauthorized_client",
    "unsupported_grant_type",
];

pub(super) fn terms(oauth: &OAuth2, client_fingerprint: Option<String>) -> Value {
    json!([
        oauth.token_url.to_string(),
        oauth.client_id,
        oauth.scopes,
        oauth.audience,
        oauth.grant == GrantType::ClientCredentials,
        client_fingerprint,
    ])
}

pub(super) async fn ask(
    order: &Order,
    oauth: &OAuth2,
    proof: &Secret,
    refresh_token: &mut Option<Secret>,
) -> Result<Bought, String> {
    let scope = oauth.scopes.join(" ");
    let mut client_secret = order.evidence.second();
    let mut fields: Vec<(&str, &[u8])> = match oauth.grant {
        GrantType::ClientCredentials if order.evidence.is_identity() => vec![
            ("grant_type", b"client_credentials"),
            ("client_assertion_type", JWT_OF_CLIENT),
            ("client_assertion", proof.expose()),
        ],
        GrantType::ClientCredentials => {
            client_secret = Some(proof);
            vec![("grant_type", b"client_credentials")]
        }
        GrantType::RefreshToken { .. } => vec![
            ("grant_type", b"refresh_token"),
            ("refresh_token", proof.expose()),
        ],
        GrantType::TokenExchange => exchange_of(proof),
        GrantType::JwtBearer => vec![("grant_type", JWT_BEARER), ("assertion", proof.expose())],
    };
    fields.extend((!scope.is_empty()).then_some(("scope", scope.as_bytes())));
    fields.extend(oauth.audience.iter().map(|it| ("audience", it.as_bytes())));
    let mut request = post(&oauth.token_url, FORM);
    match (&oauth.client_id, client_secret) {
        (Some(id), Some(secret)) if !oauth.client_in_body => {
            let pair = basic(
                encoded(id.as_bytes()).as_bytes(),
                encoded(secret.expose()).as_bytes(),
            );
            let value = sensitive(&[b"Basic ", pair.as_bytes()]);
            request = request.header(
                AUTHORIZATION,
                value.ok_or("the client's id fits no header")?,
            );
        }
        (id, secret) => {
            fields.extend(id.iter().map(|id| ("client_id", id.as_bytes())));
            fields.extend(secret.map(|secret| ("client_secret", secret.expose())));
        }
    }
    let reply = submit(order, request, &fields).await?;
    // Also if the rest of the reply is of no use, since the last one is spent.
    if let Some((last, next)) = refresh_token
        .as_mut()
        .zip(secret_in(reply["refresh_token"].as_str()))
    {
        *last = next;
    }
    access_token(&reply)
}

/// The fields of RFC 8693 that offer a JWT.
pub(super) fn exchange_of(token: &Secret) -> Vec<(&str, &[u8])> {
    vec![
        (
            "grant_type",
            b"urn:ietf:params:oauth:grant-type:token-exchange",
        ),
        ("subject_token", token.expose()),
        (
            "subject_token_type",
            b"urn:ietf:params:oauth:token-type:jwt",
        ),
        (
            "requested_token_type",
            b"urn:ietf:params:oauth:token-type:access_token",
        ),
    ]
}

pub(super) async fn submit(
    order: &Order,
    request: request::Builder,
    fields: &[(&str, &[u8])],
) -> Result<Value, String> {
    let (status, reply) = order.call_for_json(request, form(fields)).await?;
    match ERROR_CODES.iter().find(|code| reply["error"] == **code) {
        Some(code) => Err(format!("it answered {status}, {code}")),
        None if !status.is_success() => Err(format!("it answered {status}")),
        None => Ok(reply),
    }
}

pub(super) fn access_token(reply: &Value) -> Result<Bought, String> {
    let value = secret_in(reply["access_token"].as_str());
    let stated = &reply["expires_in"];
    let seconds = stated.as_u64().or_else(|| stated.as_str()?.parse().ok());
    Ok(Bought {
        value: value.ok_or("its reply has no usable access_token")?,
        lifetime: Duration::from_secs(seconds.unwrap_or(USUAL_LIFETIME)),
    })
}
