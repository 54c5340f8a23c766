//! Asks GitHub for a token of an app's installation.

use chrono::Utc;
use http::StatusCode;
use http::header::AUTHORIZATION;
use postern_netpolicy::{GitHubApp, Hostname};
use serde_json::{Value, json};

use super::order::{Bought, Order, post, secret_in};
use crate::credentials::fields::sensitive;
use crate::{Secret, SigningKey};

/// GitHub refuses a JWT from its future, or one that lasts beyond ten minutes from its present.
const CLOCK_DRIFT: i64 = 60;
const JWT_LIFETIME: i64 = 300;

pub(super) fn terms(app: &GitHubApp) -> Value {
    json!(["github-app", url(app), app.app_id, narrowing(app)])
}

pub(super) async fn ask(order: &Order, app: &GitHubApp, pem: &Secret) -> Result<Bought, String> {
    let key = SigningKey::from_pem(pem.expose())
        .ok_or("its secret is not an RSA key in PEM form; set it to the app's private key file")?;
    let now = Utc::now().timestamp();
    let issuer = (app.app_id.parse::<u64>()).map_or(json!(app.app_id), |number| json!(number));
    let jwt =
        key.sign(&json!({"iss": issuer, "iat": now - CLOCK_DRIFT, "exp": now + JWT_LIFETIME}))?;
    let bearer = sensitive(&[b"Bearer ", jwt.expose()]).ok_or("its JWT fits no header")?;
    let request = post(url(app), "application/json").header(AUTHORIZATION, bearer);
    let body = Secret::of(narrowing(app).to_string());
    let (status, reply) = order.call_for_json(request, body).await?;
    let remedy = match status {
        StatusCode::CREATED => {
            return Bought::until(
                secret_in(reply["token"].as_str()),
                reply["expires_at"].as_str(),
            );
        }
        StatusCode::UNAUTHORIZED => "; check `app_id`, the key and the gateway's clock",
        StatusCode::NOT_FOUND => "; check `installation_id`",
        StatusCode::UNPROCESSABLE_ENTITY => {
            "; the installation lacks one of the `repositories` or `permissions`"
        }
        _ => "",
    };
    Err(format!("it answered {status}{remedy}"))
}

/// Git and LFS take the token as a password, and the API as a bearer's.
pub(in crate::credentials) fn takes_basic(app: &GitHubApp, host: &Hostname, path: &str) -> bool {
    let api_host = app.api_url.host.as_str();
    match api_host.strip_prefix("api.") {
        Some(web_host) => host.as_str() == web_host,
        None => host.as_str() == api_host && !path.starts_with("/api/"),
    }
}

fn url(app: &GitHubApp) -> String {
    format!(
        "{}/app/installations/{}/access_tokens",
        app.api_url, app.installation_id
    )
}

fn narrowing(app: &GitHubApp) -> Value {
    let mut narrowing = json!({"permissions": app.permissions});
    if let Some(names) = app.repository_names() {
        narrowing["repositories"] = json!(names);
    }
    narrowing
}
