//! Asks Google for an access token, with a service account's key or an identity token.

use chrono::Utc;
use http::header::AUTHORIZATION;
use postern_netpolicy::Gcp;
use serde::Deserialize;
use serde_json::json;
use zeroize::Zeroizing;

use super::oauth::{JWT_BEARER, access_token, exchange_of, submit};
use super::order::{Bought, FORM, Order, post, secret_in};
use crate::credentials::fields::sensitive;
use crate::{Secret, SigningKey};

const EVERYTHING: &str = "https://www.googleapis.com/auth/cloud-platform";
const JWT_LIFETIME: i64 = 600;
const NOT_A_KEY: &str = "its secret is not a service account's key; set it to the whole JSON file";

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
}

pub(super) async fn ask(order: &Order, gcp: &Gcp, proof: &Secret) -> Result<Bought, String> {
    let scopes = match &gcp.scopes[..] {
        [] => &[EVERYTHING.into()],
        scopes => scopes,
    };
    let (request, scope) = (post(&gcp.token_url, FORM), scopes.join(" "));
    let Some(provider) = &gcp.workload_provider else {
        let assertion = assertion(gcp, proof, &scope)?;
        let fields = [
            ("grant_type", JWT_BEARER),
            ("assertion", assertion.expose()),
        ];
        return access_token(&submit(order, request, &fields).await?);
    };
    let audience = format!("//iam.googleapis.com/{provider}");
    let scope = gcp.service_account.as_ref().map_or(&*scope, |_| EVERYTHING);
    let mut fields = exchange_of(proof);
    fields.extend([
        ("audience", audience.as_bytes()),
        ("scope", scope.as_bytes()),
    ]);
    let federated = access_token(&submit(order, request, &fields).await?)?;
    let Some((account, url)) = &gcp.service_account else {
        return Ok(federated);
    };
    let bearer = sensitive(&[b"Bearer ", federated.value.expose()]);
    let request = post(url, "application/json");
    let request = request.header(AUTHORIZATION, bearer.ok_or("its token fits no header")?);
    let body = Secret::of(json!({"scope": scopes}).to_string());
    let (status, reply) = order.call_for_json(request, body).await?;
    if !status.is_success() {
        return Err(format!(
            "acting as {account} was answered {status}; the identity needs roles/iam.workloadIdentityUser on it"
        ));
    }
    Bought::until(
        secret_in(reply["accessToken"].as_str()),
        reply["expireTime"].as_str(),
    )
}

fn assertion(gcp: &Gcp, key_file: &Secret, scope: &str) -> Result<Secret, String> {
    let file: KeyFile = serde_json::from_slice(key_file.expose()).map_err(|_| NOT_A_KEY)?;
    let key = SigningKey::from_pem(Zeroizing::new(file.private_key).as_bytes());
    let key = key.ok_or(NOT_A_KEY)?.known_as(file.private_key_id);
    let now = Utc::now().timestamp();
    key.sign(&json!({
        "iss": file.client_email,
        "scope": scope,
        "aud": gcp.token_url.to_string(),
        "iat": now,
        "exp": now + JWT_LIFETIME,
    }))
}
