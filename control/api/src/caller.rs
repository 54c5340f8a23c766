//! Who is calling, and what that key may see.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use chrono::Utc;
use futures_util::FutureExt;
use postern_common::Error;
use postern_common::names::{Qualified, SandboxId, TemplateRef};
use postern_sandboxes::Sandbox;
use postern_store::KeyHolder;
use postern_tenants::{ADMIN_KEY, ApiKeys, Key};
use tokio_util::task::AbortOnDropHandle;

use crate::volumes::{CONTENT_PATH, token_purpose};
use crate::{Api, ApiError, Reply, Scope};

const KEY_HINT: &str = "`sudo postern env` on its host prints the key";

#[derive(Clone)]
pub(crate) struct Caller(pub Arc<Key>);

/// The sandbox that `{id}` in the route's path names, if the caller may see it.
pub(crate) struct PathSandbox(pub Arc<Sandbox>);

/// Whose things a list shows: one owner's, or with `None` everyone's.
pub(crate) struct Owners(pub Option<String>);

impl Caller {
    /// `what` names the thing that needs the scope.
    pub fn require(&self, scope: Scope, what: &str) -> Reply<()> {
        if self.has(scope) {
            return Ok(());
        }
        Err(ApiError::forbidden(format!(
            "{what} needs a key with the scope {scope}; an admin can make one with `postern key create --scope {scope}`"
        )))
    }

    pub fn require_unlimited(&self) -> Reply<()> {
        match self.sandboxes {
            None => Ok(()),
            Some(_) => Err(ApiError::forbidden(
                "this key is limited to certain sandboxes, and can only act on those",
            )),
        }
    }

    pub fn sees(&self, sandbox: &Sandbox) -> bool {
        let is_within_reach = match &self.sandboxes {
            Some(granted) => granted.contains(&sandbox.id),
            None => self.owner == sandbox.owner || self.has(Scope::Admin),
        };
        // A bound key could otherwise get out through a sandbox with a wider policy.
        let binding = self.policy.as_ref();
        is_within_reach && binding.is_none_or(|bound| sandbox.is_bound_to(bound))
    }

    /// Whether a list of these owners' sandboxes shows it. A limited key lists its own, whoever owns them.
    pub fn lists(&self, sandbox: &Sandbox, owners: &Owners) -> bool {
        (self.sandboxes.is_some() || owners.include(&sandbox.owner)) && self.sees(sandbox)
    }

    /// Whether it may know of what has ended, where only the owner is left to judge by.
    pub fn sees_all_of(&self, owner: &str) -> bool {
        self.has(Scope::Admin)
            || (self.owner == owner && self.sandboxes.is_none() && self.policy.is_none())
    }

    /// The stored name of what this caller calls `name`. An admin may say `OWNER/NAME`.
    pub fn qualified(&self, name: &str) -> Reply<Qualified> {
        match name.split_once('/') {
            None => Ok(Qualified::new(&self.owner, name)),
            Some((owner, bare))
                if !bare.contains('/') && (owner == self.owner || self.has(Scope::Admin)) =>
            {
                postern_common::names::check_name("owner", owner)?;
                Ok(Qualified::new(owner, bare))
            }
            Some(_) => {
                Err(Error::NotFound(format!("{name:?} was not found; a name has no '/'")).into())
            }
        }
    }

    pub fn template(&self, name: &str) -> Reply<TemplateRef> {
        self.qualified(name).map(TemplateRef::from)
    }

    /// The reverse of [`Caller::qualified`].
    pub fn shown(&self, qualified: &str) -> String {
        match qualified.split_once('/') {
            Some((owner, name)) if owner == self.owner => name.into(),
            _ => qualified.into(),
        }
    }

    /// Even an admin's lists hold only its own owner's unless it asks, since scripts delete what
    /// they list.
    pub fn owners(&self, asked: Option<&str>) -> Reply<Owners> {
        match asked.filter(|owner| *owner != self.owner) {
            None => Ok(Owners(Some(self.owner.clone()))),
            Some(owner) => {
                self.require(Scope::Admin, "looking at another owner")?;
                Ok(Owners(Some(owner.to_owned()).filter(|it| it != "*")))
            }
        }
    }
}

impl Owners {
    pub fn include(&self, owner: &str) -> bool {
        self.0.as_ref().is_none_or(|only| only == owner)
    }
}

impl Deref for Caller {
    type Target = Arc<Key>;

    fn deref(&self) -> &Arc<Key> {
        &self.0
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Caller> {
        let caller = parts.extensions.get().cloned();
        caller.ok_or_else(|| ApiError::internal("the route checks no key"))
    }
}

impl Deref for PathSandbox {
    type Target = Arc<Sandbox>;

    fn deref(&self) -> &Arc<Sandbox> {
        &self.0
    }
}

impl FromRequestParts<Arc<Api>> for PathSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Reply<PathSandbox> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, api).await;
        let path = path.map_err(|refusal| ApiError::new(refusal.status(), refusal.body_text()))?;
        api.sandbox(&caller, &path["id"]).map(PathSandbox)
    }
}

impl Api {
    pub(crate) async fn identify(&self, path: &str, headers: &HeaderMap) -> Reply<Caller> {
        let Some(presented) = presented_key(headers) else {
            let why = format!("this route needs an API key in X-API-Key; {KEY_HINT}");
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, why));
        };
        if let Some((volume, _)) = path
            .strip_prefix(CONTENT_PATH)
            .and_then(|it| it.split_once('/'))
            && let Ok(token) = str::from_utf8(presented)
            && let holder @ Some(_) = self
                .store
                .token_holder(token, &token_purpose(volume))
                .await?
        {
            return self.caller_of(holder);
        }
        self.identify_key(presented).await
    }

    pub(crate) async fn identify_key(&self, presented: &[u8]) -> Reply<Caller> {
        let mut holder = self.store.key_holder(presented).await;
        if holder.is_err() && self.outlasts_outage().await {
            holder = self.store.key_holder(presented).await;
        }
        self.caller_of(holder?)
    }

    fn caller_of(&self, holder: Option<KeyHolder>) -> Reply<Caller> {
        let refusal = |why: &str| ApiError::new(StatusCode::UNAUTHORIZED, why);
        let unknown = || format!("the API key is not valid for this gateway; {KEY_HINT}");
        let key = match holder.ok_or_else(|| refusal(&unknown()))? {
            KeyHolder::Admin => Some(Key::admin()),
            KeyHolder::Scoped((id, details)) => self.keys.decode(&id, &details),
        };
        let damaged = "the API key's record is damaged; ask an admin for a new one";
        let key = key.ok_or_else(|| refusal(damaged))?;
        if let Some(end) = key.expires_at.filter(|end| *end <= Utc::now()) {
            let why = format!("the API key expired at {end}; ask an admin for a new one");
            return Err(refusal(&why));
        }
        Ok(Caller(key.into()))
    }

    /// Whether the caller's key still works.
    pub(crate) async fn is_live(&self, caller: &Caller) -> bool {
        let exists = async {
            match self.store.has_key(&caller.id).await {
                Ok(exists) => exists,
                Err(_) => self.outlasts_outage().await,
            }
        };
        caller.expires_at.is_none_or(|end| Utc::now() < end)
            && (caller.id == ADMIN_KEY || exists.await)
    }

    /// As [`Api::is_live`], but the answer may be a moment old.
    async fn was_just_live(&self, caller: &Caller) -> bool {
        let asking = self.is_live(caller);
        self.keys.was_just_live(&caller.id, asking).await
    }

    /// A node waits for a database that has failed, for as long as its sandboxes may run.
    async fn outlasts_outage(&self) -> bool {
        match self.cluster() {
            Some(cluster) => cluster.lease().outlasts_outage().await,
            None => false,
        }
    }

    /// Returns once the caller's key has been deleted or has expired.
    pub(crate) async fn revoked(&self, caller: &Caller) {
        if caller.id == ADMIN_KEY {
            return std::future::pending().await;
        }
        while self.was_just_live(caller).await {
            tokio::time::sleep(ApiKeys::RECHECK_EVERY).await;
        }
    }

    /// The same for a key that was just checked, so that a short request costs no query. It is a
    /// task, since a stalled body is not polled, and would keep the database's connection.
    pub(crate) fn watch_key(self: &Arc<Api>, caller: &Caller) -> impl Future<Output = ()> + use<> {
        let api = self.clone();
        let caller = caller.clone();
        let watcher = tokio::spawn(async move {
            tokio::time::sleep(ApiKeys::RECHECK_EVERY).await;
            api.revoked(&caller).await;
        });
        AbortOnDropHandle::new(watcher).map(drop)
    }

    /// Returns once the key has ended, or the sandbox has left the policy that the key is bound to.
    pub(crate) async fn shut_out(&self, caller: &Caller, sandbox: &Sandbox) {
        while caller.sees(sandbox) && self.was_just_live(caller).await {
            tokio::time::sleep(ApiKeys::RECHECK_EVERY).await;
        }
    }

    /// By id or name. One that the caller may not see is not found.
    pub(crate) fn sandbox(&self, caller: &Caller, reference: &str) -> Reply<Arc<Sandbox>> {
        let is_seen = |sandbox: &Arc<Sandbox>| caller.sees(sandbox);
        let by_id = |id: &str| self.sandboxes.by_id(id).filter(is_seen);
        let found = by_id(reference).or_else(|| match &caller.sandboxes {
            Some(granted) => granted
                .iter()
                .filter_map(|id| by_id(id))
                .find(|sandbox| sandbox.name.as_deref() == Some(reference)),
            None => self
                .sandboxes
                .by_name(&caller.qualified(reference).ok()?)
                .filter(is_seen),
        });
        Ok(found.ok_or_else(|| Error::no_sandbox(reference))?)
    }

    /// Newest first.
    pub(crate) fn sandboxes_of(&self, caller: &Caller, owners: &Owners) -> Vec<Arc<Sandbox>> {
        let mut all = self.sandboxes.list();
        all.retain(|sandbox| caller.lists(sandbox, owners));
        all
    }

    /// The id, owner and policy of a sandbox that has ended.
    pub(crate) async fn former(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Reply<(SandboxId, String, postern_tenants::PolicyChoice)> {
        for key in [&*caller.qualified(reference)?, reference] {
            match self.sandboxes.recall(key).await {
                Ok(former) if caller.sees_all_of(&former.1) => return Ok(former),
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Error::no_sandbox(reference).into())
    }
}

/// Prometheus and most HTTP clients find a bearer token easier than a header of our own, and a
/// browser's WebSocket can send neither.
pub(crate) fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let value = |name| Some(headers.get::<header::HeaderName>(name)?.as_bytes());
    let bearer = || value(header::AUTHORIZATION)?.strip_prefix(b"Bearer ");
    let subprotocol = || {
        let mut offered = value(header::SEC_WEBSOCKET_PROTOCOL)?.split(|byte| *byte == b',');
        offered.find_map(|protocol| protocol.trim_ascii().strip_prefix(b"key."))
    };
    value(header::HeaderName::from_static("x-api-key"))
        .or_else(bearer)
        .or_else(subprotocol)
}
