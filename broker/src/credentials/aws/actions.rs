//! The AWS actions whose answer is a key, which the guest would then hold.

use http::request;
use percent_encoding::percent_decode_str;

use crate::credentials::query;

/// By the service's signing name. A request names one in `X-Amz-Target`, `Action` or its path.
const BY_NAME: [(&str, &[&str]); 10] = [
    (
        "cognito-identity",
        &[
            "GetCredentialsForIdentity",
            "GetOpenIdTokenForDeveloperIdentity",
        ],
    ),
    ("ecr", &["GetAuthorizationToken"]),
    ("ecr-public", &["GetAuthorizationToken"]),
    (
        "iam",
        &[
            "CreateAccessKey",
            "CreateLoginProfile",
            "CreateServiceSpecificCredential",
            "ResetServiceSpecificCredential",
            "UpdateLoginProfile",
            "UploadSSHPublicKey",
            "UploadSigningCertificate",
        ],
    ),
    (
        "lakeformation",
        &[
            "GetTemporaryGluePartitionCredentials",
            "GetTemporaryGlueTableCredentials",
        ],
    ),
    (
        "lightsail",
        &["CreateBucketAccessKey", "GetInstanceAccessDetails"],
    ),
    (
        "redshift",
        &["GetClusterCredentials", "GetClusterCredentialsWithIAM"],
    ),
    ("redshift-serverless", &["GetCredentials"]),
    ("ssm", &["CreateActivation"]),
    (
        "sts",
        &[
            "AssumeRole",
            "AssumeRoot",
            "GetDelegatedAccessToken",
            "GetFederationToken",
            "GetSessionToken",
            "GetWebIdentityToken",
        ],
    ),
];
/// The service, the action, and the part of the URL that asks for it.
const BY_URL: [(&str, &str, &str); 4] = [
    (
        "codeartifact",
        "GetAuthorizationToken",
        "/authorization-token",
    ),
    (
        "eks-auth",
        "AssumeRoleForPodIdentity",
        "/assume-role-for-pod-identity",
    ),
    ("s3", "GetDataAccess", "/accessgrantsinstance/dataaccess"),
    ("s3express", "CreateSession", "?session"),
];

/// Whether the service can take the action's name from a request's body.
pub(super) fn is_named_in_body(service: &str) -> bool {
    ["iam", "redshift", "sts"].contains(&service)
}

/// Those that any reading of the request asks for, as `service:Action`.
pub(super) fn issuing_keys(service: &str, head: &request::Parts, body: &[u8]) -> Vec<String> {
    let path = percent_decode_str(head.uri.path())
        .decode_utf8_lossy()
        .to_lowercase();
    let in_url = head.uri.query().unwrap_or_default().as_bytes();
    let is_named = |action: &str| {
        let is_action = |word: &str| word.trim().eq_ignore_ascii_case(action);
        let targets = head.headers.get_all("x-amz-target").iter();
        let mut parameters = query::pairs(in_url).chain(query::pairs(body));
        targets
            .filter_map(|it| it.to_str().ok())
            .flat_map(|it| it.split(['.', ',']))
            .any(is_action)
            || path.split('/').any(is_action)
            || parameters.any(|(name, value)| {
                ["action", "operation"].contains(&&*name.trim().to_lowercase()) && is_action(&value)
            })
    };
    let is_in_url = |part: &str| match part.strip_prefix('?') {
        Some(flag) => query::pairs(in_url).any(|(name, _)| name.eq_ignore_ascii_case(flag)),
        None => path.contains(part),
    };
    let named = BY_NAME.iter().filter(|(own, _)| *own == service);
    let named = named
        .flat_map(|(_, actions)| *actions)
        .filter(|action| is_named(action));
    let by_url = BY_URL
        .iter()
        .filter(|(own, _, part)| *own == service && is_in_url(part));
    let actions = named.chain(by_url.map(|(_, action, _)| action));
    actions
        .map(|action| format!("{service}:{action}"))
        .collect()
}
