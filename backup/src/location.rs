//! From `--backup-store` to an object store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore};
use postern_sandboxes::{Context, Error, Result};

use crate::Backups;

const STEP: &str = "cannot use --backup-store";
/// For one chunk, over a slow line.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

impl Backups {
    /// `url` is `file:///FOLDER`, or `s3://BUCKET[/PREFIX]` with the usual `AWS_*` variables.
    pub fn open(url: &str, upstream_ca: &[PathBuf]) -> Result<Backups> {
        let store: Arc<dyn ObjectStore> = match url.split_once("://") {
            Some(("file", folder)) if folder.starts_with('/') => {
                let mut private = std::fs::DirBuilder::new();
                std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
                private.recursive(true).create(folder).context(STEP)?;
                Arc::new(
                    LocalFileSystem::new_with_prefix(folder)
                        .context(STEP)?
                        .with_fsync(true)
                        .with_automatic_cleanup(true),
                )
            }
            Some(("s3", place)) if !place.is_empty() && !place.contains('@') => {
                let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
                let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
                let bucket = builder
                    .with_client_options(client_options(upstream_ca)?)
                    .build();
                Arc::new(PrefixStore::new(bucket.context(STEP)?, prefix))
            }
            _ => {
                return Err(Error::Invalid(
                    "--backup-store takes s3://BUCKET[/PREFIX] or file:///FOLDER".into(),
                ));
            }
        };
        Ok(Backups { store })
    }
}

fn client_options(upstream_ca: &[PathBuf]) -> Result<ClientOptions> {
    #[expect(
        deprecated,
        reason = "ring is the provider that the front door builds on"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Whoever spelt the endpoint with http:// has said so already.
    let endpoints = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"].map(std::env::var);
    let is_plain = endpoints
        .iter()
        .flatten()
        .any(|url| url.starts_with("http://"));
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain)
        .with_timeout(REQUEST_TIMEOUT);
    for path in upstream_ca {
        let certificates =
            Certificate::from_pem_bundle(&std::fs::read(path).context(STEP)?).context(STEP)?;
        options = certificates
            .into_iter()
            .fold(options, ClientOptions::with_root_certificate);
    }
    Ok(options)
}
