//! A volume's files, without a sandbox: E2B's routes, and the trees of `postern cp`.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use chrono::DateTime;
use futures_util::TryStreamExt;
use postern_protocol::client::{body_of_file, body_of_writer};
use postern_protocol::files::{ChunkReader, Received};
use postern_volumes::{Entry, Fidelity, Files, Ownership, VolumePath};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;

use crate::error::parse_body;
use crate::wire::VolumeEntry;
use crate::{Api, ApiError, Caller, Created, Reply, Route, Scope};

/// Where a volume's token does in place of a key.
pub(crate) const CONTENT_PATH: &str = "/volumecontent/";
const BYTES: &str = "application/octet-stream";
const TAR: &str = "application/x-tar";
const MAX_LISTED: usize = 100_000;

/// The volume that `{id}` names, opened, and the `path` of the query.
struct Content {
    files: Arc<Files>,
    asked: Asked,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Asked {
    /// From the volume's root. No symbolic link is followed.
    path: String,
    /// Of a listing; 1 unless given.
    depth: Option<usize>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// Make the folders on the way, and replace a file. True for a file unless given.
    force: Option<bool>,
    /// What a tree is called if `path` is a folder, or ends in a slash.
    name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewOwnership {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

pub(super) fn routes() -> Vec<Route> {
    let [path, dir, file, tree] =
        ["path", "dir", "file", "tree"].map(|it| format!("{CONTENT_PATH}{{id}}/{it}"));
    let routes = [
        Route::get(&path, Scope::Exec, show)
            .about("Describe a file or folder of a volume")
            .reply::<VolumeEntry>(200),
        Route::patch(&path, Scope::Exec, change)
            .about("Set the owner or mode of a volume's file")
            .body::<NewOwnership>()
            .reply::<VolumeEntry>(200)
            .audited_as_use(),
        Route::delete(&path, Scope::Exec, remove)
            .about("Delete a volume's file, or a folder with its content")
            .audited_as_use(),
        Route::get(&dir, Scope::Exec, list)
            .about("List a volume's folder")
            .reply::<Vec<VolumeEntry>>(200),
        Route::post(&dir, Scope::Exec, make_folder)
            .about("Make a folder in a volume")
            .reply::<VolumeEntry>(201)
            .audited_as_use(),
        Route::get(&file, Scope::Exec, read)
            .about("Read a volume's file")
            .reply_as(200, BYTES)
            .audited_as_use(),
        Route::put(&file, Scope::Exec, write)
            .about("Write a volume's file, whole or not at all")
            .body_as(BYTES)
            .reply::<VolumeEntry>(201)
            .audited_as_use(),
        Route::get(&tree, Scope::Exec, pack)
            .about("Read a volume's file or folder as a tar stream")
            .reply_as(200, TAR)
            .audited_as_use(),
        Route::put(&tree, Scope::Exec, unpack)
            .about("Write such a stream into a volume")
            .body_as(BYTES)
            .reply::<serde_json::Value>(200)
            .audited_as_use(),
    ];
    routes.map(Route::query::<Asked>).into()
}

pub(crate) fn token_purpose(volume_id: &str) -> String {
    format!("volume token {volume_id}")
}

async fn show(content: Content) -> Reply<Json<VolumeEntry>> {
    content
        .run(|files, asked| describe(&files.entry(&asked.path())?))
        .await
        .map(Json)
}

async fn change(content: Content, body: Bytes) -> Reply<Json<VolumeEntry>> {
    let NewOwnership { uid, gid, mode } = parse_body(&body)?;
    let ownership = Ownership { uid, gid, mode };
    content
        .run(move |files, asked| describe(&files.set_ownership(&asked.path(), ownership)?))
        .await
        .map(Json)
}

async fn remove(content: Content) -> Reply<StatusCode> {
    content
        .run(|files, asked| files.remove(&asked.path()))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list(content: Content) -> Reply<Json<Vec<VolumeEntry>>> {
    let listing = content.run(|files, asked| {
        let mut entries = Vec::new();
        files.list(&asked.path(), asked.depth.unwrap_or(1), |entry| {
            if entries.len() == MAX_LISTED {
                let problem = format!(
                    "it has over {MAX_LISTED} entries; ask for less depth, or use `postern cp`"
                );
                return Err(io::Error::new(ErrorKind::InvalidInput, problem));
            }
            describe(entry).map(|it| entries.push(it))
        })?;
        entries.sort_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
        Ok(entries)
    });
    listing.await.map(Json)
}

async fn make_folder(content: Content) -> Created<VolumeEntry> {
    let making = content.run(|files, asked| {
        describe(&files.make_folder(&asked.path(), asked.ownership(), asked.force == Some(true))?)
    });
    Ok((StatusCode::CREATED, Json(making.await?)))
}

async fn read(content: Content) -> Reply<impl IntoResponse> {
    let opening = content.run(|files, asked| match files.entry(&asked.path())? {
        entry if entry.is_file() => Ok(entry.file),
        _ => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is not an ordinary file",
        )),
    });
    Ok((
        [(header::CONTENT_TYPE, BYTES)],
        Body::new(body_of_file(opening.await?)),
    ))
}

async fn write(content: Content, body: Body) -> Created<VolumeEntry> {
    let body = reader_of(body);
    let writing = content.run(|files, asked| {
        describe(&files.write_file(
            &asked.path(),
            asked.ownership(),
            asked.force != Some(false),
            body,
        )?)
    });
    Ok((StatusCode::CREATED, Json(writing.await?)))
}

async fn pack(content: Content) -> Reply<impl IntoResponse> {
    let (files, path) = (content.files.clone(), content.asked.path());
    content
        .run(|files, asked| files.entry(&asked.path()))
        .await?;
    let (mut writer, body) = body_of_writer();
    on_thread(move || files.pack(&path, Fidelity::Copy, &mut writer))?;
    Ok(([(header::CONTENT_TYPE, TAR)], Body::new(body)))
}

async fn unpack(content: Content, body: Body) -> Reply<Json<Received>> {
    let body = reader_of(body);
    let unpacking = content.run(|files, asked| {
        let is_folder = asked.path.ends_with('/')
            || files
                .entry(&asked.path())
                .is_ok_and(|it| it.metadata.is_dir());
        files.unpack(
            &asked.path(),
            asked.name.as_deref().filter(|_| is_folder),
            Fidelity::Copy,
            body,
        )
    });
    Ok(Json(Received {
        left_out: unpacking.await?,
    }))
}

impl FromRequestParts<Arc<Api>> for Content {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Reply<Content> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, api).await;
        let volume = api
            .volume(
                &caller,
                &path.map_err(|it| ApiError::invalid(it.body_text()))?["id"],
            )
            .await?;
        let Query(asked) =
            Query::try_from_uri(&parts.uri).map_err(|it| ApiError::invalid(it.body_text()))?;
        let files = api.volumes.with(move |all| all.open(&volume)).await?;
        Ok(Content { files, asked })
    }
}

impl Content {
    async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&Files, &Asked) -> io::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let outcome = on_thread(move || {
            work(&self.files, &self.asked).map_err(|it| explain(&self.asked.path, &it))
        })?;
        outcome
            .await
            .map_err(|_| ApiError::internal("the request failed; the gateway's log says why"))?
    }
}

impl Asked {
    fn path(&self) -> VolumePath {
        VolumePath::new(&self.path)
    }

    fn ownership(&self) -> Ownership {
        Ownership {
            uid: self.uid,
            gid: self.gid,
            mode: self.mode,
        }
    }
}

/// Not of the runtime's pool, which slow clients could fill. Each owner's requests are bounded.
fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Reply<oneshot::Receiver<T>> {
    let (result, outcome) = oneshot::channel();
    let started = std::thread::Builder::new().spawn(move || drop(result.send(work())));
    started.map_err(|error| ApiError::internal(format!("cannot start a thread: {error}")))?;
    Ok(outcome)
}

/// For a thread that may block.
fn reader_of(body: Body) -> impl Read + Send {
    let (runtime, mut pieces) = (tokio::runtime::Handle::current(), body.into_data_stream());
    let cut_off = |error| {
        io::Error::new(
            ErrorKind::UnexpectedEof,
            format!("the upload was cut off: {error}"),
        )
    };
    ChunkReader::new(move || runtime.block_on(pieces.try_next()).map_err(cut_off))
}

fn explain(path: &str, error: &io::Error) -> ApiError {
    let (status, cause) = match error.kind() {
        ErrorKind::NotFound => (
            StatusCode::NOT_FOUND,
            "it was not found in the volume".into(),
        ),
        ErrorKind::AlreadyExists => (StatusCode::CONFLICT, "it exists already".into()),
        ErrorKind::StorageFull | ErrorKind::FileTooLarge => (
            StatusCode::PAYLOAD_TOO_LARGE,
            "the volume, or the disk under it, is full; delete files, or use a larger one".into(),
        ),
        ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::DirectoryNotEmpty
        | ErrorKind::InvalidInput
        | ErrorKind::InvalidData
        | ErrorKind::InvalidFilename
        | ErrorKind::UnexpectedEof
        | ErrorKind::Other => (StatusCode::BAD_REQUEST, error.to_string()),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    };
    ApiError::new(status, format!("{path:?}: {cause}"))
}

fn describe(entry: &Entry) -> io::Result<VolumeEntry> {
    let (metadata, path, target) = (&entry.metadata, entry.shown_path(), entry.target()?);
    let time =
        |seconds, nanos: i64| DateTime::from_timestamp(seconds, nanos as u32).unwrap_or_default();
    let kind = match () {
        () if metadata.is_dir() => "directory",
        () if entry.is_file() => "file",
        () if target.is_some() => "symlink",
        () => "unknown",
    };
    let (uid, gid) = entry.owner();
    Ok(VolumeEntry {
        name: path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        kind: kind.into(),
        path: path.to_string_lossy().into(),
        size: metadata.len(),
        mode: entry.permissions(),
        uid,
        gid,
        atime: time(metadata.atime(), metadata.atime_nsec()),
        mtime: time(metadata.mtime(), metadata.mtime_nsec()),
        ctime: time(metadata.ctime(), metadata.ctime_nsec()),
        target: target.map(|it| String::from_utf8_lossy(&it).into()),
    })
}
