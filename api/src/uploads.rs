//! The files of builds. E2B's SDKs send those of each `COPY` ahead, to a URL that takes no key.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, routing};
use futures_util::StreamExt;
use postern_sandboxes::{Context, Error, new_id};
use schemars::JsonSchema;
use serde::Serialize;
use tempfile::TempDir;

use crate::venue::PassedOn;
use crate::{Api, ApiError, Caller, Created, Reply, Route, Scope, Shared, Venue, lock};

const LARGEST_UPLOAD: u64 = 16 << 30;
/// How much may be written before the room on the disk is checked again.
const BETWEEN_CHECKS: u64 = 64 << 20;
const KEPT_FOR: Duration = Duration::from_secs(3600);
const MOST_PER_OWNER: usize = 2000;
const FILE: &str = "upload";
const STEP: &str = "cannot store the upload";

/// By the secret part of their URL.
#[derive(Default)]
pub(crate) struct Uploads(Mutex<HashMap<String, Slot>>);

struct Slot {
    owner: String,
    hash: String,
    /// The key that asked for it, until its one upload begins.
    offered_to: Option<Caller>,
    bytes: u64,
    /// A build that uses it keeps it.
    folder: Option<Arc<TempDir>>,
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
        .at(Venue::Builder)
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
    Path((_, hash)): Path<(String, String)>,
) -> Created<UploadUrl> {
    if hash.len() > 128 {
        return Err(ApiError::invalid("a hash has at most 128 characters"));
    }
    api.sandboxes.host.accounts.admit_storage(&caller.owner)?;
    let node = api.cluster().map(|it| format!("{}.", it.lease().node()));
    let token = node.unwrap_or_default() + &new_id() + &new_id();
    let mut slots = lock(&api.transient.uploads.0);
    // A new slot, so that the files last another hour.
    let earlier = slots
        .extract_if(|_, slot| {
            slot.owner == caller.owner && slot.hash == hash && slot.folder.is_some()
        })
        .last();
    let (folder, bytes) = earlier.map_or((None, 0), |(_, slot)| (slot.folder, slot.bytes));
    if slots
        .values()
        .filter(|slot| slot.owner == caller.owner)
        .count()
        >= MOST_PER_OWNER
    {
        return Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many uploads are waiting; each is dropped after an hour",
        ));
    }
    let offer = UploadUrl {
        present: folder.is_some(),
        url: format!("{}/uploads/{token}", api.info.api_url),
    };
    slots.insert(
        token.clone(),
        Slot {
            owner: caller.owner.clone(),
            hash,
            offered_to: Some(caller.clone()),
            bytes,
            folder,
        },
    );
    let api = api.0.clone();
    tokio::spawn(async move {
        tokio::time::sleep(KEPT_FOR).await;
        lock(&api.transient.uploads.0).remove(&token);
    });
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
    let body = request.into_body();
    let uploads = &api.transient.uploads;
    let caller = lock(&uploads.0)
        .get_mut(&token)
        .and_then(|slot| slot.offered_to.take());
    if !api.is_live(&caller.ok_or_else(unknown)?).await {
        return Err(unknown().into());
    }
    let (folder, _) = api.spool(body, |bytes| uploads.grow(&token, bytes)).await?;
    lock(&api.transient.uploads.0)
        .get_mut(&token)
        .ok_or_else(unknown)?
        .folder = Some(Arc::new(folder));
    Ok(StatusCode::OK.into_response())
}

impl Uploads {
    /// Notes the size of a slot, and returns that of all of its owner's.
    fn grow(&self, token: &str, bytes: u64) -> u64 {
        let mut slots = lock(&self.0);
        let Some(slot) = slots.get_mut(token) else {
            return bytes;
        };
        slot.bytes = bytes;
        let owner = slot.owner.clone();
        slots
            .values()
            .filter(|slot| slot.owner == owner)
            .map(|slot| slot.bytes)
            .sum()
    }

    /// The file lasts as long as the folder is held.
    pub fn find(&self, owner: &str, hash: &str) -> Option<(Arc<TempDir>, PathBuf)> {
        let slots = lock(&self.0);
        let mut own = slots
            .values()
            .filter(|slot| slot.owner == owner && slot.hash == hash);
        let folder = own.find_map(|slot| slot.folder.clone())?;
        let path = folder.path().join(FILE);
        Some((folder, path))
    }
}

impl Api {
    /// Writes a body to a file in a new folder. The file stays readable once the folder is dropped.
    /// `total` turns the size so far into what counts against the limit.
    pub(crate) async fn spool(
        &self,
        body: Body,
        total: impl Fn(u64) -> u64,
    ) -> Reply<(TempDir, File)> {
        let host = &self.sandboxes.host;
        let folder = host.scratch(BETWEEN_CHECKS)?;
        let mut file = File::create_new(folder.path().join(FILE)).context(STEP)?;
        let (mut pieces, mut size) = (body.into_data_stream(), 0);
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|_| ApiError::invalid("the upload was cut off"))?;
            let before = size;
            size += piece.len() as u64;
            if total(size) > LARGEST_UPLOAD {
                return Err(ApiError::invalid(
                    "a build's upload, or an owner's COPY uploads of the last hour, take at most 16 GiB; see .dockerignore",
                ));
            }
            if size / BETWEEN_CHECKS != before / BETWEEN_CHECKS {
                host.scratch(BETWEEN_CHECKS)?;
            }
            file.write_all(&piece).context(STEP)?;
        }
        file.rewind().context(STEP)?;
        Ok((folder, file))
    }
}
