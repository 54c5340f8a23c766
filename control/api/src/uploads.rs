//! The files of builds. E2B's SDKs send those of each `COPY` ahead, to a URL that takes no key.
//!
//! An SDK names an upload by a hash that only it can compute. So the name means that content only
//! to the key that sent it, and only for the template that it was sent for.

mod spool;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, routing};
use parking_lot::Mutex;
use postern_sandboxes::{Error, new_id};
use postern_templates::split_tag;
use schemars::JsonSchema;
use serde::Serialize;

use crate::route_target::PassedOn;
use crate::{ApiError, Caller, Created, Reply, Route, RouteTarget, Scope, Shared};
pub(crate) use spool::{FirstLine, Spooled, refuse_upload};

const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_SLOTS_PER_OWNER: usize = 2000;
const MAX_NAME_LENGTH: usize = 128;

#[derive(Default)]
pub(crate) struct Uploads {
    /// By the secret part of their URL.
    slots: Mutex<HashMap<String, Slot>>,
    ledger: Arc<spool::Ledger>,
}

#[derive(PartialEq)]
struct Name {
    key: String,
    /// Qualified, without a tag.
    template: String,
    hash: String,
}

struct Slot {
    name: Name,
    owner: String,
    offered_at: Instant,
    /// The key that asked for it, until its one upload begins.
    offered_to: Option<Caller>,
    /// A build that uses it keeps it.
    upload: Option<Arc<Spooled>>,
    /// Ends with the slot.
    _expiry: tokio_util::task::AbortOnDropHandle<()>,
}

#[derive(Serialize, JsonSchema)]
struct UploadUrl {
    present: bool,
    /// Takes a tar file by `PUT`, for an hour.
    url: String,
}

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/templates/{name}/files/{hash}",
            Scope::Create,
            "Get a URL for the files of a COPY step",
            offer,
        )
        .at(RouteTarget::Builder)
        .also_needs(Scope::Exec)
        .reply::<UploadUrl>(201),
        Route::new(
            Method::PUT,
            "/uploads/{token}",
            None,
            "Send the files of a COPY step",
            routing::put(receive),
        )
        .body_as("application/octet-stream")
        .reply::<()>(200),
    ]
}

async fn offer(
    api: Shared,
    caller: Caller,
    Path((template, hash)): Path<(String, String)>,
) -> Created<UploadUrl> {
    if hash.len().max(split_tag(&template).0.len()) > MAX_NAME_LENGTH {
        return Err(ApiError::invalid(
            "a hash or a template's name has at most 128 characters",
        ));
    }
    let name = Name::of(&caller, &caller.qualified(&template)?, &hash);
    api.sandboxes.host.accounts.admit_storage(&caller.owner)?;
    let node = api.cluster().map(|it| format!("{}.", it.lease().node()));
    let token = node.unwrap_or_default() + &new_id() + &new_id();
    let mut slots = api.transient.uploads.slots.lock();
    // A new slot, so that the files last another hour.
    let earlier = slots.extract_if(|_, slot| slot.name == name && slot.upload.is_some());
    let upload = newest(earlier.map(|(_, slot)| (slot.offered_at, slot.upload)));
    let own = slots.values().filter(|slot| slot.owner == caller.owner);
    if own.count() >= MAX_SLOTS_PER_OWNER {
        return Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many uploads are waiting; each is dropped after an hour, or by `postern template prune`",
        ));
    }
    let offer = UploadUrl {
        present: upload.is_some(),
        url: format!("{}/uploads/{token}", api.info.api_url),
    };
    let (api, expired) = (Arc::downgrade(&api.0), token.clone());
    let expiry = tokio::spawn(async move {
        tokio::time::sleep(KEPT_FOR).await;
        if let Some(api) = api.upgrade() {
            api.transient.uploads.slots.lock().remove(&expired);
        }
    });
    let slot = Slot {
        name,
        owner: caller.owner.clone(),
        offered_at: Instant::now(),
        offered_to: Some(caller.clone()),
        upload,
        _expiry: tokio_util::task::AbortOnDropHandle::new(expiry),
    };
    slots.insert(token, slot);
    Ok((StatusCode::CREATED, Json(offer)))
}

async fn receive(api: Shared, Path(token): Path<String>, request: Request) -> Reply<Response> {
    let unknown = || Error::NotFound("this upload URL has expired; start the build again".into());
    if let (Some(cluster), Some((node, _))) = (api.cluster(), token.split_once('.'))
        && request.extensions().get::<PassedOn>().is_none()
        && let Some(tunnel) = cluster.api_of_node(node).await.map_err(|_| unknown())?
    {
        return api.pass_on(tunnel, request).await;
    }
    let slots = &api.transient.uploads.slots;
    let caller = slots
        .lock()
        .get_mut(&token)
        .and_then(|slot| slot.offered_to.take());
    let caller = caller.ok_or_else(unknown)?;
    if !api.is_live(&caller).await {
        return Err(unknown().into());
    }
    let upload = api.spool(&caller, request, None).await?;
    slots.lock().get_mut(&token).ok_or_else(unknown)?.upload = Some(Arc::new(upload));
    Ok(StatusCode::OK.into_response())
}

impl Uploads {
    /// The last that this key sent under this hash, for this qualified template.
    pub fn find(&self, caller: &Caller, template: &str, hash: &str) -> Option<Arc<Spooled>> {
        let (name, slots) = (Name::of(caller, template, hash), self.slots.lock());
        let own = slots.values().filter(|slot| slot.name == name);
        newest(own.map(|slot| (slot.offered_at, slot.upload.clone())))
    }

    /// Those of this owner, or with `None` all. A running build keeps its own.
    pub fn clear(&self, owner: Option<&str>) {
        self.slots
            .lock()
            .retain(|_, slot| owner.is_some_and(|owner| slot.owner != owner));
    }
}

impl Name {
    fn of(caller: &Caller, template: &str, hash: &str) -> Name {
        Name {
            key: caller.id.clone(),
            template: split_tag(template).0.into(),
            hash: hash.into(),
        }
    }
}

fn newest(uploads: impl Iterator<Item = (Instant, Option<Arc<Spooled>>)>) -> Option<Arc<Spooled>> {
    let sent = uploads.filter(|(_, upload)| upload.is_some());
    sent.max_by_key(|(offered_at, _)| *offered_at)?.1
}
