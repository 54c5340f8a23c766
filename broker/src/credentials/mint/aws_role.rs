//! Asks AWS for a role's keys, in a session that is named after the sandbox.

use postern_netpolicy::Aws;
use serde::Deserialize;

use super::order::{Bought, Evidence, FORM, Order, form, post, secret_in};
use crate::Secret;
use crate::credentials::aws::{Keys, Signer};

/// The least that STS grants.
const SESSION_SECONDS: &[u8] = b"900";
/// That of the global endpoint.
const USUAL_REGION: &str = "us-east-1";
/// Anything else in a refusal could quote the request.
const ERROR_CODES: [&str; 10] = [
    "AccessDenied",
    "ExpiredToken",
    "ExpiredTokenException",
    "IDPCommunicationError",
    "IDPRejectedClaim",
    "InvalidClientTokenId",
    "InvalidIdentityToken",
    "RegionDisabledException",
    "SignatureDoesNotMatch",
    "ValidationError",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Reply {
    #[serde(alias = "AssumeRoleWithWebIdentityResult")]
    assume_role_result: Session,
    error: Refusal,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Session {
    credentials: Credentials,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    code: String,
}

/// The token has the key's id, the key and the session token on a line each.
pub(super) async fn ask(order: &Order, aws: &Aws, proof: Secret) -> Result<Bought, String> {
    let role = aws.role.as_ref().ok_or("it has no role")?;
    let mut fields: Vec<(&str, &[u8])> = match &order.evidence {
        Evidence::Secret { .. } => vec![("Action", b"AssumeRole")],
        Evidence::Identity { .. } => vec![
            ("Action", b"AssumeRoleWithWebIdentity"),
            ("WebIdentityToken", proof.expose()),
        ],
    };
    fields.extend([
        ("Version", &b"2011-06-15"[..]),
        ("RoleArn", role.arn.as_bytes()),
        ("RoleSessionName", order.sandbox.as_bytes()),
        ("DurationSeconds", SESSION_SECONDS),
    ]);
    fields.extend(
        role.external_id
            .iter()
            .map(|id| ("ExternalId", id.as_bytes())),
    );
    let body = form(&fields);
    let mut request = post(&role.token_url, FORM);
    if let Some(id) = &aws.access_key_id {
        let keys = Keys {
            id: id.clone(),
            secret: proof,
            session_token: order.evidence.second().map(|it| Secret::of(it.expose())),
        };
        let region = match role.token_url.host.as_str() {
            "sts.amazonaws.com" => USUAL_REGION,
            _ => aws.region.as_deref().unwrap_or(USUAL_REGION),
        };
        request = Signer::sign_own(keys, region, "sts", request, body.expose())
            .ok_or("the request cannot be signed")?;
    }
    let (status, reply) = order.call(request, body).await?;
    let reply: Reply = quick_xml::de::from_reader(reply.expose()).unwrap_or_default();
    if !status.is_success() {
        let code = ERROR_CODES.iter().find(|code| reply.error.code == **code);
        let code = code.map(|code| format!(", {code}")).unwrap_or_default();
        return Err(format!("it answered {status}{code}"));
    }
    let given = reply.assume_role_result.credentials;
    let lines = [
        given.access_key_id,
        given.secret_access_key,
        given.session_token,
    ]
    .map(Secret::of);
    let is_usable = |line: &Secret| secret_in(str::from_utf8(line.expose()).ok()).is_some();
    let token = Secret::of(lines.each_ref().map(Secret::expose).join(&b'\n'));
    Bought::until(
        lines.iter().all(is_usable).then_some(token),
        Some(&given.expiration),
    )
}

pub(in crate::credentials) fn session_keys(token: &Secret) -> Keys {
    let mut lines = token.expose().split(|byte| *byte == b'\n');
    let mut line = || lines.next().unwrap_or_default();
    Keys {
        id: String::from_utf8_lossy(line()).into(),
        secret: Secret::of(line()),
        session_token: Some(Secret::of(line())),
    }
}
