//! API keys: their records, and whether one still works.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::{Mutex, MutexGuard};
use postern_common::names::{DEFAULT_OWNER, Qualified, SandboxId};
use postern_common::{Clock, Error, Result};
use postern_store::Store;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// The id of the gateway's own key.
pub const ADMIN_KEY: &str = "admin";
const MAX_KEYS: usize = 100_000;
/// How many expired keys go at once, when there is no room for a new one.
const PURGE_BATCH: usize = 100;
const KIND: &str = "API key";

pub struct ApiKeys {
    store: Arc<Store>,
    clock: Clock,
    /// Those found to exist since a moment ago, so that a key's many streams ask the database once.
    recent: Mutex<(Instant, HashSet<String>)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Read,
    Create,
    Exec,
    Policy,
    Secrets,
    Approve,
    Admin,
}

impl Scope {
    pub const ALL: [Scope; 7] = [
        Scope::Read,
        Scope::Create,
        Scope::Exec,
        Scope::Policy,
        Scope::Secrets,
        Scope::Approve,
        Scope::Admin,
    ];
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Stored as it is, under the database's schema version.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub id: String,
    pub name: Option<String>,
    pub owner: String,
    /// With `admin`, all of them.
    pub scopes: Vec<Scope>,
    pub expires_at: Option<DateTime<Utc>>,
    /// The ids of the only sandboxes that it sees, whoever owns them.
    #[schemars(with = "Option<Vec<String>>")]
    pub sandboxes: Option<Vec<SandboxId>>,
    /// The policy that it is bound to.
    #[schemars(with = "Option<String>")]
    pub policy: Option<Qualified>,
    /// Null for the gateway's own key.
    pub created_at: Option<DateTime<Utc>>,
    /// Its record cannot be read, so it opens nothing and only its id is known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub damaged: bool,
}

impl Key {
    pub fn admin() -> Key {
        Key {
            id: ADMIN_KEY.into(),
            owner: DEFAULT_OWNER.into(),
            scopes: Scope::ALL.into(),
            ..Key::default()
        }
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope)
    }
}

impl ApiKeys {
    /// A stream can outlast its key by twice this.
    pub const RECHECK_EVERY: Duration = Duration::from_secs(1);

    pub fn new(store: Arc<Store>, clock: Clock) -> ApiKeys {
        let recent = Mutex::new((Instant::now(), HashSet::new()));
        ApiKeys {
            store,
            clock,
            recent,
        }
    }

    /// With those that are damaged.
    pub async fn list(&self) -> Result<Vec<Key>> {
        let read = |(id, details): (String, Vec<u8>)| {
            self.decode(&id, &details).unwrap_or_else(|| Key {
                id,
                damaged: true,
                ..Key::default()
            })
        };
        Ok(self.store.keys().await?.into_iter().map(read).collect())
    }

    pub async fn readable(&self) -> Result<Vec<Key>> {
        let mut keys = self.list().await?;
        keys.retain(|key| !key.damaged);
        Ok(keys)
    }

    /// Reports a row that cannot be read.
    pub fn decode(&self, id: &str, details: &[u8]) -> Option<Key> {
        let key = serde_json::from_slice::<Key>(details).ok();
        // Under another id, deleting it would not end its streams and tokens.
        let mut key = key.filter(|key| key.id == id && key.id != ADMIN_KEY);
        // Also those that a later release adds.
        if let Some(admin) = key.as_mut().filter(|key| key.has(Scope::Admin)) {
            admin.scopes = Scope::ALL.into();
        }
        if key.is_none() {
            let cause = "its record cannot be read; `postern key rm` deletes it";
            self.store.report_damage(KIND, id, cause);
        }
        key
    }

    /// Returns the secret, of which only a hash is stored.
    pub async fn add(&self, key: &Key) -> Result<Zeroizing<String>> {
        self.make_room().await?;
        let secret = Store::generate_api_key();
        let record = serde_json::json!(key).to_string();
        self.store.add_key(&secret, &key.id, &record).await?;
        Ok(secret)
    }

    /// Says whether it existed.
    pub async fn remove(&self, id: &str) -> Result<bool> {
        let existed = self.store.delete_key(id).await?;
        self.store.clear_damage(KIND, id);
        Ok(existed)
    }

    /// As `ask` answers, or answered a moment ago.
    pub async fn was_just_live(&self, id: &str, ask: impl Future<Output = bool>) -> bool {
        if self.recent().1.contains(id) {
            return true;
        }
        let is_live = ask.await;
        if is_live {
            self.recent().1.insert(id.to_owned());
        }
        is_live
    }

    fn recent(&self) -> MutexGuard<'_, (Instant, HashSet<String>)> {
        let mut recent = self.recent.lock();
        if recent.0.elapsed() >= ApiKeys::RECHECK_EVERY {
            *recent = (Instant::now(), HashSet::new());
        }
        recent
    }

    async fn make_room(&self) -> Result<()> {
        if self.store.count_keys().await? < MAX_KEYS {
            return Ok(());
        }
        let mut expired = self.readable().await?;
        expired.retain(|key| self.has_surely_expired(key));
        if expired.is_empty() {
            return Err(Error::CapReached(format!(
                "there are {MAX_KEYS} keys already; `postern key rm` deletes one"
            )));
        }
        for key in expired.iter().take(PURGE_BATCH) {
            self.store.delete_key(&key.id).await?;
            tracing::info!(
                "deleted the expired key {}: there were {MAX_KEYS} keys",
                key.id
            );
        }
        Ok(())
    }

    /// By its age, so that a wall clock that is ahead deletes none.
    fn has_surely_expired(&self, key: &Key) -> bool {
        let Some((start, end)) = key.created_at.zip(key.expires_at) else {
            return false;
        };
        let lifetime = (end - start).to_std();
        lifetime.is_ok_and(|lifetime| self.clock.age(start) > lifetime)
    }
}
