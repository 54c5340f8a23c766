//! As much of Google's metadata server as its libraries need to believe that they hold a token.

use http::{HeaderValue, StatusCode};
use postern_netpolicy::{CredentialKind, Rules};
use serde_json::json;

use super::answers::{Answer, uncached};

pub(super) const FLAVOR: (&str, &str) = ("metadata-flavor", "Google");
const UNNAMED_ACCOUNT: &str = "sandbox@postern.internal";
const TOKEN_SECONDS: u32 = 3600;

pub(super) fn answer(rules: &Rules, path: &str) -> Answer {
    let document = document(rules, path);
    let is_json = document.as_ref().is_some_and(|it| it.starts_with('{'));
    let content_type = if is_json {
        "application/json"
    } else {
        "application/text"
    };
    let status = document
        .as_ref()
        .map_or(StatusCode::NOT_FOUND, |_| StatusCode::OK);
    let mut answer = uncached(content_type, document.unwrap_or_default().into());
    *answer.status_mut() = status;
    answer
        .headers_mut()
        .insert(FLAVOR.0, HeaderValue::from_static(FLAVOR.1));
    answer
}

fn document(rules: &Rules, path: &str) -> Option<String> {
    let mut credentials = rules.policy().credentials();
    let (credential, gcp) = credentials.find_map(|credential| match &credential.kind {
        CredentialKind::Gcp(gcp) => Some((credential, gcp)),
        _ => None,
    })?;
    let account = gcp.service_account.as_ref();
    let account = account.map_or(UNNAMED_ACCOUNT, |(name, _)| name);
    let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
    let segments = segments
        .strip_prefix(&["computeMetadata", "v1"])
        .unwrap_or(&segments);
    Some(match segments {
        [] | ["instance"] => String::new(),
        ["project", "project-id"] => gcp.project.clone()?,
        ["universe", "universe-domain" | "universe_domain"] => "googleapis.com".into(),
        ["instance", "service-accounts", _] => {
            json!({"aliases": ["default"], "email": account, "scopes": gcp.scopes}).to_string()
        }
        ["instance", "service-accounts", _, "email"] => account.into(),
        ["instance", "service-accounts", _, "token"] => json!({
            "access_token": credential.placeholder(),
            "expires_in": TOKEN_SECONDS,
            "token_type": "Bearer",
        })
        .to_string(),
        _ => return None,
    })
}
