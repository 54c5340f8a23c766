//! Signs a request afresh with AWS Signature Version 4.

mod actions;
mod chunks;

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::{SigningParams, generate_signing_key};
use chrono::{DateTime, Utc};
use http::header::{AUTHORIZATION, CONTENT_ENCODING};
use http::request;
use postern_netpolicy::{Aws, Permit};

use super::fields::{remove_lookalikes, sensitive};
use super::query;
use crate::Secret;
use crate::gate::Reason;
use chunks::hash;
pub(crate) use chunks::{ChunkSigner, MAX_CHUNK};

const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const SIGNED_CHUNKS: [&str; 2] = [
    "STREAMING-AWS4-HMAC-SHA256-PAYLOAD",
    "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER",
];
/// These have one endpoint for all regions, and take only that endpoint's region.
const GLOBAL_SERVICES: [&str; 18] = [
    "account",
    "budgets",
    "ce",
    "cloudfront",
    "cur",
    "ecr-public",
    "globalaccelerator",
    "health",
    "iam",
    "networkmanager",
    "organizations",
    "pricing",
    "route53",
    "route53domains",
    "savingsplans",
    "shield",
    "support",
    "waf",
];
/// What the guest's own signature consists of, in headers and in a presigned URL.
const SIGNATURE_HEADERS: [&str; 4] = [
    "authorization",
    "x-amz-date",
    "x-amz-region-set",
    "x-amz-security-token",
];
const SIGNATURE_PARAMETERS: [&str; 8] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-region-set",
    "x-amz-security-token",
    "x-amz-signature",
    "x-amz-signedheaders",
];
const VERSION_2_PARAMETERS: [&str; 3] = ["AWSAccessKeyId", "Expires", "Signature"];

pub(super) struct Keys {
    pub id: String,
    pub secret: Secret,
    pub session_token: Option<Secret>,
}

pub(super) struct Signer {
    keys: Keys,
    region: String,
    service: String,
    /// A hash, or one of the words that stand for none. `None` until the body has been read.
    payload: Option<String>,
}

impl Signer {
    pub fn new(aws: &Aws, keys: Keys, host: &str, head: &request::Parts) -> Result<Signer, Reason> {
        let (signed_region, signed_service) = guests_scope(head).unzip();
        let service = aws.service.clone().or(signed_service);
        let is_global = host == "sts.amazonaws.com"
            || (service.as_deref()).is_some_and(|it| GLOBAL_SERVICES.contains(&it));
        let global_region = signed_region.clone().filter(|_| is_global);
        let region = global_region.or(aws.region.clone()).or(signed_region);
        let (region, service) = region.zip(service).ok_or(Reason::Signing(
            "it has no Version 4 signature to take the region and service from; \
             give the credential a `region` and a `service`",
        ))?;
        let stated = head.headers.get(PAYLOAD_HEADER);
        let payload = match stated.map(|value| value.to_str().unwrap_or_default()) {
            Some(word @ (UNSIGNED | "STREAMING-UNSIGNED-PAYLOAD-TRAILER")) => Some(word),
            Some(hash) if hash.len() == 64 && hash.bytes().all(|b| b.is_ascii_hexdigit()) => {
                Some(hash)
            }
            Some(word) if SIGNED_CHUNKS.contains(&word) => Some(word),
            Some(_) => {
                return Err(Reason::Signing(
                    "its body is signed in a way that cannot be repeated; turn off payload signing \
                     in the client, or use Signature Version 4 and not 4a",
                ));
            }
            None => is_s3(&service).then_some(UNSIGNED),
        };
        Ok(Signer {
            keys,
            region,
            service,
            payload: payload.map(str::to_owned),
        })
    }

    /// For a request that the gateway makes for itself.
    pub fn sign_own(
        keys: Keys,
        region: &str,
        service: &str,
        mut request: request::Builder,
        body: &[u8],
    ) -> Option<request::Builder> {
        let signer = Signer {
            keys,
            region: region.into(),
            service: service.into(),
            payload: Some(hash(body)),
        };
        let url = request.uri_ref()?.clone();
        let (mut head, ()) = http::Request::post(&url).body(()).ok()?.into_parts();
        head.headers = request.headers_ref()?.clone();
        signer.sign(&mut head, url.authority()?.as_str()).ok()?;
        *request.headers_mut()? = head.headers;
        Some(request)
    }

    pub fn needs_body(&self) -> bool {
        self.payload.is_none() || actions::is_named_in_body(&self.service)
    }

    pub fn signs_chunks(&self) -> bool {
        (self.payload.as_deref()).is_some_and(|it| SIGNED_CHUNKS.contains(&it))
    }

    pub fn cover(&mut self, body: &[u8]) {
        self.payload = Some(hash(body));
    }

    /// `body` is empty unless [`Signer::needs_body`].
    pub fn check_action(
        &self,
        permit: &Permit,
        head: &request::Parts,
        body: &[u8],
    ) -> Result<(), Reason> {
        let is_in_body = actions::is_named_in_body(&self.service);
        if is_in_body && head.headers.contains_key(CONTENT_ENCODING) {
            return Err(Reason::Signing(
                "its action cannot be read in a compressed body",
            ));
        }
        let body = if is_in_body { body } else { &[] };
        query::check_pair_count(body)?;
        let asked = actions::issuing_keys(&self.service, head, body);
        let refused = asked.into_iter().find(|it| !permit.names_aws_action(it));
        refused.map_or(Ok(()), |action| Err(Reason::IssuesKey(action)))
    }

    /// Returns what signs the body, if that is signed chunk by chunk.
    pub fn sign(
        &self,
        head: &mut request::Parts,
        authority: &str,
    ) -> Result<Option<ChunkSigner>, Reason> {
        let mut settings = SigningSettings::default();
        if is_s3(&self.service) {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        if head.headers.remove(PAYLOAD_HEADER).is_some() || is_s3(&self.service) {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        for name in SIGNATURE_HEADERS {
            remove_lookalikes(&mut head.headers, name);
        }
        query::rewrite(&mut head.uri, &SIGNATURE_PARAMETERS, None)?;
        if parameter(head, "AWSAccessKeyId").is_some() {
            query::rewrite(&mut head.uri, &VERSION_2_PARAMETERS, None)?;
        }
        let now = SystemTime::now();
        let signed = self.signature(head, authority, settings, now);
        let (added, seed) = signed.ok_or(Reason::Signing("a header or the URL is not text"))?;
        head.headers.extend(added);
        Ok(self.signs_chunks().then(|| self.chunk_signer(&seed, now)))
    }

    fn chunk_signer(&self, seed: &str, now: SystemTime) -> ChunkSigner {
        let (region, service) = (&self.region, &self.service);
        let secret = String::from_utf8_lossy(self.keys.secret.expose());
        let key = generate_signing_key(&secret, now, region, service);
        let time = DateTime::<Utc>::from(now);
        let scope = format!("{}/{region}/{service}/aws4_request", time.format("%Y%m%d"));
        let time = time.format("%Y%m%dT%H%M%SZ").to_string();
        ChunkSigner::new(key.as_ref(), &time, &scope, seed)
    }

    fn signature(
        &self,
        head: &request::Parts,
        authority: &str,
        settings: SigningSettings,
        now: SystemTime,
    ) -> Option<(http::HeaderMap, String)> {
        let text = |secret: &Secret| String::from_utf8_lossy(secret.expose()).into_owned();
        let session_token = self.keys.session_token.as_ref().map(text);
        let key_id = &self.keys.id;
        let secret = text(&self.keys.secret);
        let identity = Credentials::new(key_id, secret, session_token, None, "postern").into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(&self.service)
            .time(now)
            .settings(settings);
        let mut headers = vec![("host", authority)];
        for (name, value) in &head.headers {
            let name = name.as_str();
            if name.starts_with("x-amz-") || ["content-md5", "content-type"].contains(&name) {
                headers.push((name, str::from_utf8(value.as_bytes()).ok()?));
            }
        }
        let url = format!("https://{authority}{}", head.uri.path_and_query()?);
        let body = SignableBody::Precomputed(self.payload.clone()?);
        let request = SignableRequest::new(head.method.as_str(), url, headers.into_iter(), body);
        let signed = sign(request.ok()?, &params.build().ok()?.into()).ok()?;
        let header = |(name, value): (&str, &str)| {
            let name: http::HeaderName = name.parse().ok()?;
            Some((name, sensitive(&[value.as_bytes()])?))
        };
        let headers: Option<_> = signed.output().headers().map(header).collect();
        Some((headers?, signed.signature().into()))
    }
}

fn is_s3(service: &str) -> bool {
    ["s3", "s3express", "s3-object-lambda", "s3-outposts"].contains(&service)
}

/// The region and service in `Credential=KEY/DATE/REGION/SERVICE/aws4_request`.
fn guests_scope(head: &request::Parts) -> Option<(String, String)> {
    let in_header = || {
        let authorization = head.headers.get(AUTHORIZATION)?.to_str().ok()?;
        let (_, rest) = authorization.split_once("Credential=")?;
        rest.split([',', ' ']).next().map(str::to_owned)
    };
    let credential = in_header().or_else(|| parameter(head, "X-Amz-Credential"))?;
    let is_word = |word: &str| {
        (1..=64).contains(&word.len())
            && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    match credential.split('/').collect::<Vec<_>>()[..] {
        [_, _, region, service, "aws4_request"] if is_word(region) && is_word(service) => {
            Some((region.into(), service.to_ascii_lowercase()))
        }
        _ => None,
    }
}

fn parameter(head: &request::Parts, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(head.uri.query()?.as_bytes());
    let (_, value) = pairs.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.into_owned())
}
