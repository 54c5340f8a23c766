//! The keys that sign identity tokens. Each is published for a period before it signs, so that
//! verifiers have it by then, and for one after, so that its last tokens stay good.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::future::BoxFuture;
use postern_broker::SigningKey;
use postern_common::{Context, Error, Result};
use postern_store::Store;
use rsa::pkcs8::EncodePrivateKey;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::timeout;
use zeroize::{Zeroize, Zeroizing};

const FORMAT: u32 = 1;
const KEY_BITS: usize = 2048;
const PERIOD: TimeDelta = TimeDelta::days(7);
/// How long another node's rotation can go unnoticed.
const CACHE_LIFETIME: Duration = Duration::from_secs(2);
/// With the database, while there are keys to go on with.
const PATIENCE: Duration = Duration::from_millis(500);
const PURPOSE: &str = "identity keys";

#[derive(Clone)]
pub struct Issuer {
    store: Arc<Store>,
    url: String,
    known: Arc<parking_lot::Mutex<Option<Known>>>,
    /// Held to read or change the row.
    turn: Arc<Mutex<()>>,
}

/// With the time of the last look at the database.
type Known = (Instant, Arc<KeyRing>);

pub struct KeyRing {
    /// The one that signs, its successor, and perhaps its predecessor.
    pub keys: Vec<Arc<SigningKey>>,
    pub rotated_at: DateTime<Utc>,
    /// The row that it was read from.
    sealed: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rotation {
    /// The tokens that were signed stay good.
    Gradual,
    /// No key that was ever published is used or published again.
    Revoking,
}

/// Each key is PKCS #8, in hexadecimal and in the order of [`KeyRing::keys`].
#[derive(Serialize, Deserialize)]
struct Document {
    format: u32,
    rotated_at: DateTime<Utc>,
    keys: Vec<String>,
}

impl Issuer {
    pub fn new(store: Arc<Store>, url: String) -> Issuer {
        Issuer {
            store,
            url,
            known: Arc::default(),
            turn: Arc::default(),
        }
    }

    /// Makes the first keys when they are first wanted, and rotates them when that is due.
    pub async fn ring(&self) -> Result<Arc<KeyRing>> {
        let fresh = || {
            self.known
                .lock()
                .clone()
                .filter(|(read, _)| read.elapsed() < CACHE_LIFETIME)
        };
        if let Some((_, ring)) = fresh() {
            return Ok(ring);
        }
        let refreshing = async {
            let turn = self.turn.clone().lock_owned().await;
            if let Some((_, ring)) = fresh() {
                return Ok(ring);
            }
            // In a task of its own, or callers that hang up could start any number of searches.
            let issuer = self.clone();
            let refresh = tokio::spawn(async move { issuer.refresh(turn).await });
            refresh.await.context("cannot read the identity keys")?
        };
        let Some((_, known)) = self.known.lock().clone() else {
            return refreshing.await;
        };
        // Sandboxes keep their identity while the database is away.
        let refreshed = timeout(PATIENCE, refreshing).await;
        Ok(refreshed
            .ok()
            .and_then(Result::ok)
            .unwrap_or_else(|| self.remember(known)))
    }

    async fn refresh(&self, _turn: OwnedMutexGuard<()>) -> Result<Arc<KeyRing>> {
        let known = self.known.lock().clone().map(|(_, ring)| ring);
        let ring = self.current(known).await?;
        *self.known.lock() = Some((Instant::now(), ring.clone()));
        Ok(ring)
    }

    /// Goes on with what it has for another while.
    fn remember(&self, ring: Arc<KeyRing>) -> Arc<KeyRing> {
        let mut known = self.known.lock();
        let (read, ring) = known.get_or_insert((Instant::now(), ring));
        *read = Instant::now();
        ring.clone()
    }

    pub async fn rotate(&self, rotation: Rotation) -> Result<Arc<KeyRing>> {
        let turn = self.turn.clone().lock_owned().await;
        let before = self.store.identity_keys().await?;
        if !self.replace(before.as_deref(), rotation).await? {
            return Err(Error::Conflict(
                "another node has just rotated the keys; try again".into(),
            ));
        }
        self.refresh(turn).await
    }

    async fn current(&self, known: Option<Arc<KeyRing>>) -> Result<Arc<KeyRing>> {
        let read = |sealed: String| match &known {
            Some(known) if known.sealed == sealed => Ok(known.clone()),
            _ => self.read(sealed).map(Arc::new),
        };
        let ring = self.store.identity_keys().await?.map(read).transpose()?;
        if let Some(ring) = ring
            .as_ref()
            .filter(|ring| Utc::now() < ring.next_rotation())
        {
            return Ok(ring.clone());
        }
        // If another node gets there first, its keys serve as well.
        self.replace(ring.as_ref().map(|ring| &*ring.sealed), Rotation::Gradual)
            .await?;
        read(self.store.identity_keys().await?.ok_or_else(damaged)?)
    }

    /// False if the row is no longer `before`.
    async fn replace(&self, before: Option<&str>, rotation: Rotation) -> Result<bool> {
        let keys = match before.filter(|_| rotation == Rotation::Gradual) {
            Some(sealed) => {
                let old = self.open(sealed)?;
                vec![old.keys[1].clone(), generate().await?, old.keys[0].clone()]
            }
            None => <[_; 2]>::from(tokio::try_join!(generate(), generate())?).into(),
        };
        let document = Document {
            format: FORMAT,
            rotated_at: Utc::now(),
            keys,
        };
        let plain =
            Zeroizing::new(serde_json::to_vec(&document).context("cannot encode the keys")?);
        let sealed = self.store.seal(PURPOSE, &plain);
        Ok(self.store.replace_identity_keys(before, &sealed).await?)
    }

    fn open(&self, sealed: &str) -> Result<Document> {
        let plain = self.store.unseal(PURPOSE, sealed).map_err(|_| damaged())?;
        let document = serde_json::from_slice::<Document>(&plain).ok();
        document
            .filter(|it| it.format == FORMAT && it.keys.len() >= 2)
            .ok_or_else(damaged)
    }

    fn read(&self, sealed: String) -> Result<KeyRing> {
        let document = self.open(&sealed)?;
        let key = |text| SigningKey::from_pkcs8(&Zeroizing::new(hex::decode(text).ok()?));
        let keys = document.keys.iter().map(|text| key(text).map(Arc::new));
        Ok(KeyRing {
            keys: keys.collect::<Option<_>>().ok_or_else(damaged)?,
            rotated_at: document.rotated_at,
            sealed,
        })
    }
}

impl KeyRing {
    pub fn next_rotation(&self) -> DateTime<Utc> {
        self.rotated_at + PERIOD
    }
}

impl Drop for Document {
    fn drop(&mut self) {
        self.keys.zeroize();
    }
}

impl postern_broker::Issuer for Issuer {
    fn url(&self) -> &str {
        &self.url
    }

    fn signing_key(&self) -> BoxFuture<'_, std::result::Result<Arc<SigningKey>, String>> {
        Box::pin(async {
            let ring = self.ring().await.map_err(|error| {
                tracing::warn!("cannot read the identity keys: {error}");
                "its keys cannot be read; `postern identity` says why"
            })?;
            Ok(ring.keys[0].clone())
        })
    }
}

async fn generate() -> Result<String> {
    let generating = tokio::task::spawn_blocking(|| {
        let key = rsa::PrivateKey::new(&mut getrandom::SysRng, KEY_BITS).ok()?;
        Some(hex::encode(key.to_pkcs8_der().ok()?.as_bytes()))
    });
    let key = generating.await.ok().flatten();
    key.ok_or_else(|| Error::Failed("cannot make a key for identity tokens".into()))
}

fn damaged() -> Error {
    Error::Failed(
        "the identity keys are damaged, or need a newer Postern; \
         `postern identity rotate --revoke` replaces them"
            .into(),
    )
}
