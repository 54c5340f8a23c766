//! The calls to Google whose answer is a key or a signature, which the guest would then hold.

use http::request;
use percent_encoding::percent_decode_str;
use postern_netpolicy::Hostname;

use super::query;
use crate::http::head::may_act_as;

/// The services whose every answer is one.
const TOKEN_SERVICES: [&str; 2] = ["iamcredentials", "sts"];
/// By service, the ends of the paths at which a POST asks for one, in REST and in gRPC.
const POSTS: [(&str, &[&str]); 5] = [
    (
        "apikeys",
        &["/keys", "/createkey", "/getkeystring", "/batch"],
    ),
    (
        "iam",
        &[
            "/keys",
            "/keys:upload",
            "signblob",
            "signjwt",
            "/createserviceaccountkey",
            "/uploadserviceaccountkey",
            "/batch",
        ],
    ),
    ("sqladmin", &["generateephemeralcert", "/createephemeral"]),
    ("storage", &["/hmackeys", "/createhmackey"]),
    ("www", &["/hmackeys"]),
];

pub(super) fn issues_key(host: &Hostname, head: &request::Parts) -> bool {
    let Some(labels) = host.as_str().strip_suffix(".googleapis.com") else {
        return false;
    };
    // As in `content-iam`, `sts.eu.rep` and `BUCKET.storage`.
    let is = |service: &str| labels.split(['.', '-']).any(|word| word == service);
    let is_storage = labels == "storage" || labels.ends_with(".storage");
    let is = |service: &str| is(service) && (service == "storage" || !is_storage);
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    let path = path.trim_end_matches('/').to_lowercase();
    let mut posts = POSTS
        .iter()
        .filter(|(service, _)| is(service))
        .flat_map(|(_, ends)| *ends);
    let mut parameters = query::pairs(head.uri.query().unwrap_or_default().as_bytes());
    TOKEN_SERVICES.iter().any(|service| is(service))
        || (may_act_as(head, "POST") && posts.any(|end| path.ends_with(end)))
        || (is("apikeys") && path.ends_with("/keystring"))
        // Storage's XML API, which also takes the action from a form.
        || (is("storage") && path.is_empty() && may_act_as(head, "POST") && labels == "storage")
        || (is("storage") && parameters.any(|(_, value)| value.eq_ignore_ascii_case("CreateAccessKey")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_refused(line: &str) -> bool {
        let (method, url) = line.split_once(' ').unwrap();
        let url = format!("https://{}", url.replacen('/', ".googleapis.com/", 1));
        let request = http::Request::builder().method(method).uri(url);
        let (head, ()) = request.body(()).unwrap().into_parts();
        issues_key(&head.uri.host().unwrap().parse().unwrap(), &head)
    }

    #[test]
    fn keys_are_refused_under_each_of_their_names_and_data_is_not() {
        for line in [
            "POST content-iamcredentials/v1/a:generateAccessToken",
            "POST sts.europe-west1.rep/v1/token",
            "POST iam/v1/projects/a/serviceAccounts/b/%4beys/",
            "POST iam/google.iam.admin.v1.IAM/CreateServiceAccountKey",
            "POST storage/?Action=CreateAccessKey&UserName=a",
            "POST storage/storage/v1/projects/a/hmacKeys",
            "GET apikeys/v2/projects/a/locations/global/keys/b/keyString",
        ] {
            assert!(is_refused(line), "{line}");
        }
        for line in [
            "GET iam/v1/projects/a/serviceAccounts/b/keys",
            "GET my-sts.storage/keys",
            "POST storage/upload/storage/v1/b/a/o?name=keys",
        ] {
            assert!(!is_refused(line), "{line}");
        }
    }
}
