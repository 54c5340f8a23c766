//! Pulls an image over the OCI distribution protocol.
//!
//! It does not use a registry client, because every address that a registry, a token URL or a
//! redirect leads to must pass the policy's check on internal addresses.

use std::io::{Seek, Write};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use oci_spec::distribution::Reference;
use postern_common::{Context, Error, Result};
use postern_sandboxes::Pull;
use tokio::time::{sleep, timeout};

use super::{Descriptor, MAX_DOCUMENT, Manifest};
use crate::Login;
use crate::build::Build;
use crate::hashing::{Hasher, sha256};
use crate::metered::Metered;
use crate::stage::Stage;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 5;
/// Of a download, in a row and without progress.
const MAX_FAILURES: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(500);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const STEP: &str = "cannot pull the image";

struct Registry<'a> {
    pull: Pull<'a>,
    reference: &'a Reference,
    /// Up to the repository.
    url: String,
    login: Option<&'a Login>,
    authorization: Option<HeaderValue>,
}

impl Build<'_> {
    pub async fn pull(&self, name: &str) -> Result<Stage> {
        let reference = parse(name)?;
        self.log.line(format!("Pulling {name}")).await?;
        let host = reference.resolve_registry();
        let is_local = matches!(host.split(':').next(), Some("localhost" | "127.0.0.1"));
        let scheme = if is_local { "http" } else { "https" };
        let logins = &self.recipe.logins;
        let mut registry = Registry {
            pull: self.running.pull(),
            reference: &reference,
            url: format!("{scheme}://{host}/v2/{}", reference.repository()),
            login: logins.get(reference.registry()).or(logins.get(host)),
            authorization: None,
        };
        let (manifest, document) = self.running.unless_ended(registry.describe()).await?;
        let hashes = manifest.layers.iter().map(|it| it.hash().map(String::from));
        let hashes = hashes.collect::<Result<Vec<_>>>()?;
        let fetching = async {
            // Moved in, so that the pull ends with its last layer.
            let mut registry = registry;
            let mut files = Vec::new();
            let mut meter = self.meter(u64::MAX)?;
            for (number, layer) in (1..).zip(&manifest.layers) {
                let (count, mib) = (manifest.layers.len(), layer.size.div_ceil(1 << 20));
                self.log
                    .line(format!("  layer {number} of {count}, {mib} MiB"))
                    .await?;
                let mut file =
                    tempfile::tempfile_in(self.services.host.scratch(layer.size)?).context(STEP)?;
                let mut into = Metered(&file, &mut meter);
                registry.blob(layer, self.disk_bytes(), &mut into).await?;
                files.push(file.rewind().map(|()| file).context(STEP)?);
            }
            Ok(files)
        };
        self.root_from(&document, &hashes, fetching).await
    }
}

impl Registry<'_> {
    /// The image's manifest and its configuration.
    async fn describe(&mut self) -> Result<(Manifest, Vec<u8>)> {
        let name = self.reference.digest().or(self.reference.tag());
        let mut manifest = self.manifest(name.unwrap_or("latest")).await?;
        if manifest.config.is_none() {
            let name = format!("sha256:{}", manifest.choose()?.hash()?);
            manifest = self.manifest(&name).await?;
        }
        let config = manifest.config.as_ref();
        let config = config.ok_or(Error::Invalid("the image has no configuration".into()))?;
        let mut document = Vec::new();
        self.blob(config, MAX_DOCUMENT as u64, &mut document)
            .await?;
        Ok((manifest, document))
    }

    async fn manifest(&mut self, name: &str) -> Result<Manifest> {
        let bytes = whole(self.get(&format!("manifests/{name}"), 0).await?).await?;
        if name.contains(':') && name != format!("sha256:{}", sha256(&bytes)) {
            return Err(mismatch(name));
        }
        Manifest::parse(&bytes)
    }

    async fn blob(
        &mut self,
        part: &Descriptor,
        limit: u64,
        into: &mut (impl Write + Send),
    ) -> Result<()> {
        if part.size > limit {
            return Err(Error::Invalid(
                "the image is larger than the disk; raise --disk".into(),
            ));
        }
        let path = format!("blobs/sha256:{}", part.hash()?);
        let (mut hasher, mut received, mut failures) = (Hasher::default(), 0, 0);
        loop {
            let before = received;
            let take = |data: &[u8]| {
                received += data.len() as u64;
                if received > part.size {
                    return Err(mismatch(&part.digest));
                }
                hasher.update(data);
                into.write_all(data).context(STEP)
            };
            let Err(error) = self.download(&path, before, take).await? else {
                break;
            };
            failures = if received > before { 0 } else { failures + 1 };
            if received == part.size && received > 0 {
                break;
            }
            if failures == MAX_FAILURES {
                return Err(error);
            }
            sleep(FIRST_DELAY * (1 << failures)).await;
        }
        if hasher.finish() != part.hash()? {
            return Err(mismatch(&part.digest));
        }
        Ok(())
    }

    /// Gives `take` the bytes from `offset` on. Another try may mend the inner error.
    async fn download(
        &mut self,
        path: &str,
        offset: u64,
        mut take: impl FnMut(&[u8]) -> Result<()> + Send,
    ) -> Result<Result<()>> {
        let response = match self.get(path, offset).await {
            Err(error @ Error::Failed(_)) => return Ok(Err(error)),
            response => response?,
        };
        // A registry may ignore the range. One that sends a wrong part fails the digest.
        let is_rest = response.status() == StatusCode::PARTIAL_CONTENT;
        let mut known = if is_rest { 0 } else { offset };
        let mut body = response.into_body();
        loop {
            let frame = timeout(SILENCE_TIMEOUT, body.frame()).await.context(STEP);
            let data = match frame.and_then(|it| it.transpose().context(STEP)) {
                Ok(Some(frame)) => frame.into_data().unwrap_or_default(),
                ended => return Ok(ended.map(drop)),
            };
            let skipped = known.min(data.len() as u64);
            known -= skipped;
            take(&data[skipped as usize..])?;
        }
    }

    async fn get(&mut self, path: &str, offset: u64) -> Result<Response<Incoming>> {
        let url = format!("{}/{path}", self.url);
        let mut response = self
            .follow(&url, self.authorization.as_ref(), offset)
            .await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = header(&response, WWW_AUTHENTICATE);
            self.authorization = self.answer(challenge.unwrap_or_default()).await?;
            response = self
                .follow(&url, self.authorization.as_ref(), offset)
                .await?;
        }
        let (image, host) = (self.reference, self.reference.registry());
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::NOT_FOUND => Err(Error::NotFound(format!(
                "the registry has no image {image}"
            ))),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::Invalid(format!(
                "the registry refused {image}; check the name, and give --login USER@{host} with the password on stdin"
            ))),
            other => Err(unwilling(host, other)),
        }
    }

    /// The authorization that a `WWW-Authenticate` header asks for.
    async fn answer(&self, challenge: &str) -> Result<Option<HeaderValue>> {
        let pair = |login: &Login| STANDARD.encode(format!("{}:{}", login.user, *login.password));
        let basic = self
            .login
            .and_then(|login| sensitive(&format!("Basic {}", pair(login))));
        let parameter = |name: &str| {
            let (_, rest) = challenge.split_once(&format!("{name}=\""))?;
            Some(rest.split_once('"')?.0)
        };
        let is_bearer = challenge.to_ascii_lowercase().starts_with("bearer");
        let Some(realm) = parameter("realm").filter(|_| is_bearer) else {
            return Ok(basic);
        };
        let scope = format!("repository:{}:pull", self.reference.repository());
        let pairs = [("scope", &*scope)]
            .into_iter()
            .chain(parameter("service").map(|service| ("service", service)));
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .finish();
        let separator = if realm.contains('?') { '&' } else { '?' };
        let url = format!("{realm}{separator}{query}");
        let response = self.follow(&url, basic.as_ref(), 0).await?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            return Err(unwilling("the registry's token server", status));
        }
        let reply = whole(response).await?;
        let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
        let token = reply["token"].as_str().or(reply["access_token"].as_str());
        Ok(token.and_then(|token| sensitive(&format!("Bearer {token}"))))
    }

    /// The authorization stays with the first host.
    async fn follow(
        &self,
        url: &str,
        authorization: Option<&HeaderValue>,
        offset: u64,
    ) -> Result<Response<Incoming>> {
        let first: Uri = url.parse().context(STEP)?;
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            if url.scheme_str() != Some("https") && self.url.starts_with("https") {
                return Err(Error::Failed(format!(
                    "{STEP}: the registry points at a URL without TLS"
                )));
            }
            let mut request = Request::get(&url).header(ACCEPT, MANIFEST_TYPES);
            if let Some(value) = authorization.filter(|_| url.authority() == first.authority()) {
                request = request.header(AUTHORIZATION, value);
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let response = Box::pin(self.pull.ask(request)).await?;
            // Answering a stranger's challenge would hand it the login.
            if response.status() == StatusCode::UNAUTHORIZED && url.authority() != first.authority()
            {
                return Err(Error::Failed(format!(
                    "{STEP}: the host that the registry redirects to wants a login of its own"
                )));
            }
            let location = header(&response, LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let mut next = location.parse::<Uri>().context(STEP)?.into_parts();
            if next.authority.is_none() {
                (next.scheme, next.authority) = (url.scheme().cloned(), url.authority().cloned());
            }
            url = Uri::from_parts(next).context(STEP)?;
        }
        Err(Error::Failed(format!("{STEP}: too many redirects")))
    }
}

async fn whole(response: Response<Incoming>) -> Result<Vec<u8>> {
    let body = Limited::new(response.into_body(), MAX_DOCUMENT).collect();
    let body = timeout(SILENCE_TIMEOUT, body).await.context(STEP)?;
    let body = body.map_err(|error| Error::Failed(format!("{STEP}: {error}")))?;
    Ok(body.to_bytes().into())
}

fn header(response: &Response<Incoming>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn unwilling(server: &str, status: StatusCode) -> Error {
    let remedy = match status {
        StatusCode::TOO_MANY_REQUESTS => "; try again later, or give --login for a higher limit",
        _ => "",
    };
    Error::Failed(format!("{STEP}: {server} answered {status}{remedy}"))
}

fn mismatch(digest: &str) -> Error {
    Error::Failed(format!(
        "{STEP}: what the registry sent does not match {digest:?}"
    ))
}

/// The host whose login an image needs.
pub fn registry_of(image: &str) -> Result<String> {
    Ok(parse(image)?.registry().to_owned())
}

fn parse(name: &str) -> Result<Reference> {
    name.parse().map_err(|error| {
        Error::Invalid(format!(
            "{name:?} is not an image's name ({error}); a file starts with ./"
        ))
    })
}
