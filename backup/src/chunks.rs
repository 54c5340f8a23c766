//! A sparse file as chunks that are named by their content.
//!
//! A chunk holds the blocks that are not zero from one 16 MiB window of a file, each as its offset
//! (8 bytes) and length (4), little-endian, and its data. It is named by the SHA-256 of that, and
//! stored under zstd.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt};
use postern_sandboxes::{Context, Error, Result, blocking, for_each_block};
use postern_store::hex;
use ring::digest::{SHA256, digest};
use tokio::sync::mpsc;

use crate::STEP;

const WINDOW: u64 = 16 << 20;
const MAX_CHUNK: usize = 2 * WINDOW as usize;
const AT_ONCE: usize = 4;
const ZSTD_LEVEL: i32 = 1;

/// Returns the file's chunks, and adds the size of those that the store lacked to `uploaded`.
pub async fn upload(
    store: &Arc<dyn ObjectStore>,
    path: &Path,
    uploaded: &mut u64,
) -> Result<Vec<String>> {
    let file = File::open(path).context("cannot read a layer")?;
    let (sender, mut chunks) = mpsc::channel(1);
    let cutting = blocking(move || {
        cut(&file, |chunk| {
            sender.blocking_send(chunk).map_err(io::Error::other)
        })
    });
    let sending = stream::poll_fn(move |context| chunks.poll_recv(context))
        .map(|chunk| put(store.clone(), chunk));
    let (cut, sent) = tokio::join!(cutting, sending.buffered(AT_ONCE).try_collect::<Vec<_>>());
    let (hashes, sizes): (_, Vec<u64>) = sent?.into_iter().unzip();
    cut?.context("cannot read a layer")?;
    *uploaded += sizes.iter().sum::<u64>();
    Ok(hashes)
}

pub async fn all_exist(store: &Arc<dyn ObjectStore>, hashes: Vec<String>) -> Result<bool> {
    let checks = stream::iter(hashes).map(|hash| exists(store.clone(), hash));
    checks
        .buffered(4 * AT_ONCE)
        .try_all(std::future::ready)
        .await
}

pub async fn download(
    store: &Arc<dyn ObjectStore>,
    hashes: &[String],
    path: &Path,
    size: u64,
) -> Result<()> {
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path);
    let file = file.and_then(|file| file.set_len(size).map(|()| Arc::new(file)));
    let file = file.context("cannot write a layer")?;
    let fetches =
        stream::iter(hashes.to_vec()).map(|hash| get(store.clone(), hash, file.clone(), size));
    fetches.buffer_unordered(AT_ONCE).try_collect().await
}

fn cut(file: &File, mut emit: impl FnMut(Vec<u8>) -> io::Result<()>) -> io::Result<()> {
    let (mut chunk, mut window) = (Vec::new(), 0);
    for_each_block(file, |offset, block| {
        if std::mem::replace(&mut window, offset / WINDOW) != window && !chunk.is_empty() {
            emit(std::mem::take(&mut chunk))?;
        }
        chunk.extend_from_slice(&offset.to_le_bytes());
        chunk.extend_from_slice(&(block.len() as u32).to_le_bytes());
        chunk.extend_from_slice(block);
        Ok(())
    })?;
    if chunk.is_empty() {
        Ok(())
    } else {
        emit(chunk)
    }
}

async fn put(store: Arc<dyn ObjectStore>, chunk: Vec<u8>) -> Result<(String, u64)> {
    let (hash, chunk) = blocking(move || (hash_of(&chunk), chunk)).await?;
    if exists(store.clone(), hash.clone()).await? {
        return Ok((hash, 0));
    }
    let packed = blocking(move || zstd::bulk::compress(&chunk, ZSTD_LEVEL)).await?;
    let packed = packed.context("cannot compress a layer")?;
    let size = packed.len() as u64;
    store.put(&key(&hash), packed.into()).await.context(STEP)?;
    Ok((hash, size))
}

async fn exists(store: Arc<dyn ObjectStore>, hash: String) -> Result<bool> {
    match store.head(&key(&hash)).await {
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        found => found.map(|_| true).context(STEP),
    }
}

async fn get(store: Arc<dyn ObjectStore>, hash: String, file: Arc<File>, size: u64) -> Result<()> {
    let packed = store
        .get(&key(&hash))
        .await
        .context(STEP)?
        .bytes()
        .await
        .context(STEP)?;
    blocking(move || {
        let damaged = || Error::Failed(format!("{} in the backup store is damaged", key(&hash)));
        let chunk = zstd::bulk::decompress(&packed, MAX_CHUNK).ok();
        let chunk = chunk
            .filter(|chunk| hash_of(chunk) == hash)
            .ok_or_else(damaged)?;
        let mut rest = &chunk[..];
        while !rest.is_empty() {
            let (offset, block) = next_block(&mut rest, size).ok_or_else(damaged)?;
            file.write_all_at(block, offset)
                .context("cannot write a layer")?;
        }
        Ok(())
    })
    .await?
}

fn next_block<'a>(rest: &mut &'a [u8], size: u64) -> Option<(u64, &'a [u8])> {
    let offset = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
    let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
    let block = rest.split_off(..length as usize)?;
    (offset.checked_add(length.into())? <= size).then_some((offset, block))
}

fn hash_of(chunk: &[u8]) -> String {
    hex(digest(&SHA256, chunk).as_ref())
}

fn key(hash: &str) -> object_store::path::Path {
    object_store::path::Path::from_iter(["chunks", hash])
}
