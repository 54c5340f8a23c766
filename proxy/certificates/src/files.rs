//! A certificate that someone else keeps in files.
//!
//! Contents are polled, because that also sees swapped links, mounts and network filesystems.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::AsyncReadExt;
use zeroize::Zeroizing;

use crate::certificate::Certificate;
use crate::served::Served;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const REMINDER_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const MAX_FILE: u64 = 1024 * 1024;

/// The chain and the key, or why they cannot be read.
type Contents = Result<[Zeroizing<Vec<u8>>; 2], String>;

pub(crate) struct Files {
    chain: PathBuf,
    key: PathBuf,
    served: Arc<Served>,
    loaded: Contents,
}

impl Files {
    pub async fn load(chain: PathBuf, key: PathBuf, served: Arc<Served>) -> Result<Files> {
        let loaded = read_both(&chain, &key).await;
        let files = Files {
            chain,
            key,
            served,
            loaded,
        };
        files.adopt(&files.loaded)?;
        Ok(files)
    }

    pub async fn follow(mut self) {
        let mut previous = self.loaded.clone();
        let mut complained = false;
        let mut next_reminder = Instant::now();
        loop {
            if Instant::now() >= next_reminder && self.warn_of_expiry() {
                next_reminder = Instant::now() + REMINDER_INTERVAL;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            let contents = read_both(&self.chain, &self.key).await;
            // Files are taken once they rest: a chain cut between two certificates looks whole.
            if contents != previous {
                (previous, complained) = (contents, false);
            } else if contents != self.loaded {
                match self.adopt(&contents) {
                    Ok(()) => self.loaded = contents,
                    Err(_) if complained => {}
                    Err(error) => {
                        complained = true;
                        self.served.failures.inc();
                        tracing::warn!("keeping the current certificate: {error:#}");
                    }
                }
            }
        }
    }

    fn adopt(&self, contents: &Contents) -> Result<()> {
        let [chain, key] = contents.as_ref().map_err(|reason| anyhow!("{reason}"))?;
        let origin = self.chain.display().to_string();
        let new = Certificate::from_pem(chain, key)
            .with_context(|| format!("cannot use {origin} with {}", self.key.display()))?;
        let old_is_valid = self.served.current().is_some_and(|old| old.is_valid_now());
        ensure!(
            new.is_valid_now() || !old_is_valid,
            "{origin} is valid only {}",
            new.validity()
        );
        self.served.replace(new, &origin);
        Ok(())
    }

    /// Whether the certificate is in the last tenth of its life.
    fn warn_of_expiry(&self) -> bool {
        let Some(current) = self.served.current() else {
            return false;
        };
        let near = SystemTime::now() + current.lifetime() / 10 > current.not_after;
        if near {
            let (file, validity) = (self.chain.display(), current.validity());
            tracing::warn!("replace {file}: the certificate is valid only {validity}");
        }
        near
    }
}

async fn read_both(chain: &Path, key: &Path) -> Contents {
    let failure = |path: &Path, error| format!("cannot read {}: {error}", path.display());
    Ok([
        read(chain).await.map_err(|error| failure(chain, error))?,
        read(key).await.map_err(|error| failure(key, error))?,
    ])
}

async fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let metadata = tokio::fs::metadata(path).await?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_FILE, "it is larger than 1 MiB");
    // With room to spare, growing leaves no copy of the key behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 64));
    let file = tokio::fs::File::open(path).await?;
    file.take(MAX_FILE).read_to_end(&mut bytes).await?;
    Ok(bytes)
}
