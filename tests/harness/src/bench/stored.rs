//! A gateway's database, opened beside it or while it is stopped.

use std::fs;
use std::path::PathBuf;

use postern_store::{Holder, MasterKey, Store, VersionRow};
use serde_json::Value;

use crate::support::{Counter, Gateway};

pub async fn open(gateway: &Gateway<'_>) -> Store {
    let key = fs::read_to_string(gateway.home().join("master.key")).unwrap();
    let url = Store::sqlite_url(&gateway.home().join("postern.db"));
    let store = Store::open(&url, MasterKey::from_hex(key.trim()).unwrap());
    store.await.unwrap()
}

/// The versions that a sandbox rests on, root first.
pub async fn lineage(store: &Store, id: &str) -> Vec<VersionRow> {
    let (sandboxes, versions) = (
        store.sandboxes().await.unwrap(),
        store.versions().await.unwrap(),
    );
    let tip = &sandboxes.iter().find(|row| row.id == id).unwrap().version;
    let find = |id: &String| versions.iter().find(|row| row.id == *id).cloned();
    let rows = std::iter::successors(find(tip), |row| find(row.parent.as_ref()?));
    Vec::from_iter(rows).into_iter().rev().collect()
}

pub fn folder(gateway: &Gateway, version: &VersionRow) -> PathBuf {
    let details: Value = serde_json::from_str(&version.details).unwrap();
    let name = details["layer"]["folder"].as_str().unwrap();
    gateway.home().join("versions").join(name)
}

/// Leaves the gateway stopped with `count` frozen sandboxes, and returns the first. Freezing each
/// would take hours, so the rest are copies of its rows, with hard links to its files.
pub fn fill(gateway: &mut Gateway, count: usize) -> String {
    let first = gateway.run("create");
    Counter::start(gateway, &first);
    gateway.stop();
    gateway.world().run(async {
        let store = open(gateway).await;
        let version = lineage(&store, &first).await.pop().unwrap();
        let folder = folder(gateway, &version);
        let name = folder.file_name().unwrap().to_str().unwrap();
        let mut row = store.sandboxes().await.unwrap().remove(0);
        for number in 1..count {
            row.id = format!("copy{number:016}");
            let own = folder.with_file_name(&row.id);
            fs::create_dir(&own).unwrap();
            for file in fs::read_dir(&folder).unwrap().flatten() {
                fs::hard_link(file.path(), own.join(file.file_name())).unwrap();
            }
            let copy = VersionRow {
                id: row.id.clone(),
                sandbox: Some(row.id.clone()),
                details: version.details.replace(name, &row.id),
                ..version.clone()
            };
            store.add_version(&copy, Holder::List).await.unwrap();
            row.version = copy.id;
            store.insert_sandbox(&row).await.unwrap();
        }
        store.close().await;
    });
    first
}
