//! What both engines must do alike.

use std::process::Command;
use std::sync::Arc;

use chrono::Utc;
use postern_store::{Holder, Keys, StoreError};
use tokio::task::JoinSet;

use crate::fixtures::{Backend, former, sandbox, secret, secrets_in, template, version, with_root};

macro_rules! on_both_engines {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Backend::sqlite()).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$test(super::Backend::postgres()).await;
            }
        }
    )*};
}

on_both_engines!(
    secrets_tokens_and_keys_survive_a_reopen_and_are_never_stored_plain,
    a_wrong_master_key_or_a_newer_schema_is_refused,
    editing_the_database_cannot_redirect_a_secret,
    names_are_unique_but_optional,
    a_version_lives_exactly_as_long_as_something_needs_it,
    a_database_of_the_first_schema_opens_whole,
    writers_at_once_lose_nothing,
    a_name_with_a_nul_is_just_not_found,
    tokens_are_bounded_for_each_owner,
);

async fn secrets_tokens_and_keys_survive_a_reopen_and_are_never_stored_plain(backend: Backend) {
    let store = with_root(&backend).await;
    store.put_secret(&secret()).await.unwrap();
    store.insert_sandbox(&sandbox("a", None)).await.unwrap();
    store.set_admin_key("plain-old-key").await.unwrap();
    store.set_admin_key("plain-api-key").await.unwrap();
    store.close().await;

    let has = |text: &str| {
        let mut grep = Command::new("grep");
        let found = grep.args(["-q", text]).args(backend.files()).status();
        found.unwrap().success()
    };
    assert!(has("api.example.test") && !has("plain-"));
    let store = backend.open().await;
    let secrets = secrets_in(&store).await.unwrap();
    assert_eq!(secrets[0].value, secret().value);
    assert_eq!(secrets[0].hosts, secret().hosts);
    let sandboxes = store.sandboxes().await.unwrap();
    assert_eq!(*sandboxes[0].tokens.traffic, "plain-traffic-token");
    assert!(store.is_api_key(b"plain-api-key").await.unwrap());
    assert!(!store.is_api_key(b"plain-old-key").await.unwrap());
}

async fn a_wrong_master_key_or_a_newer_schema_is_refused(backend: Backend) {
    backend.open().await.close().await;
    let wrong = backend.open_with("b").await;
    assert!(matches!(wrong, Err(StoreError::WrongMasterKey)));

    backend.edit("INSERT INTO migrations VALUES (999)").await;
    let newer = backend.open_with("a").await;
    assert!(matches!(
        newer,
        Err(StoreError::NewerSchema { found: 999, .. })
    ));
}

async fn editing_the_database_cannot_redirect_a_secret(backend: Backend) {
    let store = backend.open().await;
    store.put_secret(&secret()).await.unwrap();
    backend
        .edit("UPDATE secrets SET hosts = 'other.example.test'")
        .await;
    assert!(matches!(secrets_in(&store).await, Err(name) if name == "api"));
}

async fn names_are_unique_but_optional(backend: Backend) {
    let store = with_root(&backend).await;
    for (id, name) in [("a", None), ("b", None), ("c", Some("web"))] {
        store.insert_sandbox(&sandbox(id, name)).await.unwrap();
    }
    let twin = store.insert_sandbox(&sandbox("d", Some("web"))).await;
    assert!(matches!(twin, Err(StoreError::NameTaken)));
}

async fn a_version_lives_exactly_as_long_as_something_needs_it(backend: Backend) {
    let store = with_root(&backend).await;
    store.insert_sandbox(&sandbox("a", None)).await.unwrap();
    let frozen = Holder::Sandbox {
        id: "a",
        running: false,
    };
    for layer in [
        version("1", Some("root")),
        version("2", Some("1")),
        version("3", Some("2")),
    ] {
        assert!(store.add_version(&layer, frozen).await.unwrap().is_empty());
    }
    assert!(!store.sandboxes().await.unwrap()[0].running);
    assert!(
        store
            .unlist_versions(&["2".into()])
            .await
            .unwrap()
            .is_empty(),
        "3 lies on it"
    );
    let merged = store.rewrite_version(&version("3", Some("root"))).await;
    assert_eq!(merged.unwrap(), ["2"], "1 is still listed");
    assert!(store.is_version_shared("root", "a").await.unwrap());
    assert!(!store.is_version_shared("3", "a").await.unwrap());

    let rebuilt = version("new-root", None);
    let released = store
        .add_version(&rebuilt, Holder::Template(&template("2")))
        .await;
    assert!(
        released.unwrap().is_empty(),
        "the sandbox still needs the old root"
    );
    let templates = store.templates(None).await.unwrap();
    assert_eq!((templates.len(), &templates[0].row), (1, &template("2")));

    let former = former("a");
    let released = store.delete_sandbox(&former).await.unwrap();
    assert_eq!(released, ["3", "1", "root"]);
    assert_eq!(store.former_sandbox("web").await.unwrap(), Some(former));
    assert_eq!(store.versions().await.unwrap(), [rebuilt]);
}

async fn a_database_of_the_first_schema_opens_whole(backend: Backend) {
    let store = backend.open().await;
    store.set_admin_key("old-admin").await.unwrap();
    store.put_secret(&secret()).await.unwrap();
    store.close().await;
    // The same rows, in tables that only the first migration has shaped.
    let first_schema = concat!(
        "CREATE TABLE old_settings AS SELECT * FROM settings;
         CREATE TABLE old_keys AS SELECT hash, created_at FROM api_keys;
         CREATE TABLE old_secrets AS SELECT name, hosts, source, sealed, updated_at FROM secrets;
         DROP TABLE nodes; DROP TABLE guards; DROP TABLE strandings; DROP TABLE loose_places;
         DROP TABLE affinities; DROP TABLE policy_revisions;
         DROP TABLE settings; DROP TABLE api_keys; DROP TABLE secrets; DROP TABLE policies;
         DROP TABLE templates; DROP TABLE sandboxes; DROP TABLE versions;
         DROP TABLE former_sandboxes; DROP TABLE accounts; DROP TABLE audit;
         DELETE FROM migrations WHERE version > 1;",
        include_str!("../../migrations/0001_first.sql"),
        "INSERT INTO settings SELECT * FROM old_settings;
         INSERT INTO api_keys SELECT * FROM old_keys;
         INSERT INTO secrets SELECT * FROM old_secrets;
         INSERT INTO former_sandboxes VALUES ('a', 'web', '{}', 1)"
    );
    backend.edit(first_schema).await;

    let store = backend.open().await;
    assert!(matches!(
        store.key_holder(b"old-admin").await.unwrap(),
        Some(postern_store::KeyHolder::Admin)
    ));
    assert_eq!(secrets_in(&store).await.unwrap()[0].value, secret().value);
    assert_eq!(
        store.former_sandbox("web").await.unwrap().unwrap().owner,
        "default"
    );
    store.add_key("scoped", "key-1", "{}").await.unwrap();
    store.set_admin_key("new-admin").await.unwrap();
    assert!(
        store.is_api_key(b"scoped").await.unwrap()
            && !store.is_api_key(b"old-admin").await.unwrap()
    );
}

async fn writers_at_once_lose_nothing(backend: Backend) {
    const WRITERS: usize = 24;
    let store = Arc::new(with_root(&backend).await);
    let mut writers = JoinSet::new();
    for id in (0..WRITERS).map(|number| number.to_string()) {
        store.insert_sandbox(&sandbox(&id, None)).await.unwrap();
    }
    let released = store.delete_build("base", "1").await.unwrap();
    assert!(released.is_empty());
    for id in (0..WRITERS).map(|number| number.to_string()) {
        let store = store.clone();
        writers.spawn(async move {
            store.record_action("key", "default", &id).await.unwrap();
            store.delete_sandbox(&former(&id)).await.unwrap()
        });
    }
    // Exactly one of them is the last to need it.
    assert_eq!(writers.join_all().await.concat(), ["root"]);
    assert_eq!(store.actions(None, 100).await.unwrap().len(), WRITERS);
}

async fn a_name_with_a_nul_is_just_not_found(backend: Backend) {
    let (store, name) = (with_root(&backend).await, "base\0");
    assert!(store.templates(Some(name)).await.unwrap().is_empty());
    assert!(store.former_sandbox(name).await.unwrap().is_none());
    assert!(store.former_ids(name).await.unwrap().is_empty());
    assert!(store.actions(Some(name), 1).await.unwrap().is_empty());
    assert!(!store.has_key(name).await.unwrap() && !store.delete_key(name).await.unwrap());
    store.delete_policy(name).await.unwrap();
    store.delete_secret(name).await.unwrap();
    store.delete_templates(name, Utc::now()).await.unwrap();
    assert_eq!(store.templates(Some("base")).await.unwrap().len(), 1);
}

async fn tokens_are_bounded_for_each_owner(backend: Backend) {
    let store = backend.open().await;
    let fill = match backend {
        Backend::Sqlite(_) => "INSERT INTO settings VALUES ('tokens a_b/big', zeroblob(135000000))",
        Backend::Postgres(_) => {
            "INSERT INTO settings VALUES ('tokens a_b/big', repeat('x', 135000000))"
        }
    };
    backend.edit(fill).await;
    let refused = store.try_lock_tokens("a_b/api").await;
    assert!(matches!(refused, Err(StoreError::TooManyTokens(_))));
    for other in ["api", "a-b/api", "a/api"] {
        assert!(store.try_lock_tokens(other).await.unwrap().is_some());
    }
}

#[tokio::test]
async fn a_secret_with_columns_of_other_types_fails_no_other() {
    let backend = Backend::sqlite();
    let store = backend.open().await;
    store.put_secret(&secret()).await.unwrap();
    let odd = "INSERT INTO secrets VALUES ('odd', x'ff', CAST(x'ff' AS TEXT), '', 'soon', '{}')";
    backend.edit(odd).await;
    let rows = store.secrets_named(&Keys::All).await.unwrap();
    assert!(matches!(&rows[..], [Ok(_), Err(damaged)] if damaged.name == "odd"));
}
