//! From one database to another.

use postern_store::{Holder, Keys, NewPolicy, Store, StoreError};

use crate::fixtures::{Backend, former, sandbox, secret, secrets_in, version, with_root};

/// With a row in every table.
async fn filled(backend: &Backend) -> Store {
    let store = with_root(backend).await;
    // A merge leaves a child stored before its parent.
    for id in ["child", "parent"] {
        let layer = version(id, Some("root"));
        store.add_version(&layer, Holder::List).await.unwrap();
    }
    let merged = version("child", Some("parent"));
    store.rewrite_version(&merged).await.unwrap();
    for (id, name) in [("a", None), ("123", Some("456")), ("ended", None)] {
        store.insert_sandbox(&sandbox(id, name)).await.unwrap();
    }
    store.delete_sandbox(&former("ended")).await.unwrap();
    store.set_admin_key("admin").await.unwrap();
    store.add_key("scoped", "key-1", "{}").await.unwrap();
    store.put_secret(&secret()).await.unwrap();
    for author in [None, Some("key-1")] {
        let policy = NewPolicy {
            name: "team",
            document: "'); DROP TABLE policies; -- é $1",
            author,
            based_on: None,
        };
        store.put_policy(&policy).await.unwrap();
    }
    let account = |_, _| Ok::<_, StoreError>("{}".to_owned());
    store.edit_accounts(&["default"], account).await.unwrap();
    for entry in ["first", "second"] {
        store
            .record_action("key-1", "default", entry)
            .await
            .unwrap();
    }
    store
}

async fn contents(store: &Store) -> Vec<String> {
    let mut lines = vec![
        format!("{:?}", store.policy_names(&Keys::All).await.unwrap()),
        format!("{:?}", store.policy("team").await.unwrap()),
        format!("{:?}", store.templates(None).await.unwrap()),
        format!("{:?}", store.former_sandbox("web").await.unwrap()),
        format!("{:?}", store.accounts_of(&Keys::All).await.unwrap()),
        format!("{:?}", store.actions(None, 10).await.unwrap()),
        format!("{:?}", store.keys().await.unwrap()),
        format!("{:?}", store.is_api_key(b"admin").await.unwrap()),
    ];
    let versions = store.versions().await.unwrap();
    lines.extend(versions.iter().map(|version| format!("{version:?}")));
    for it in secrets_in(store).await.unwrap() {
        lines.push(format!("{:?}", (it.name, it.hosts, &*it.value)));
    }
    for it in store.sandboxes().await.unwrap() {
        let row = (it.id, it.name, it.version, it.running, it.created_at);
        lines.push(format!("{row:?} {}", *it.tokens.traffic));
    }
    lines.sort();
    lines
}

#[tokio::test]
async fn everything_moves_to_postgres_and_back_and_no_outdated_copy_opens() {
    let backends = [Backend::sqlite(), Backend::postgres(), Backend::sqlite()];
    let mut store = filled(&backends[0]).await;
    let before = contents(&store).await;
    for (from, to) in backends.iter().zip(&backends[1..]) {
        let counts = store.move_into(&to.open().await).await.unwrap();
        assert!(counts.iter().all(|(_, rows)| *rows > 0), "{counts:?}");
        store.close().await;
        assert!(matches!(from.open_with("a").await, Err(StoreError::Moved)));
        store = to.open().await;
        assert_eq!(contents(&store).await, before);
    }
}

#[tokio::test]
async fn a_move_that_fails_changes_neither_side() {
    let (from, to) = (Backend::sqlite(), Backend::postgres());
    let (source, target) = (filled(&from).await, to.open().await);
    let before = contents(&source).await;
    target.put_secret(&secret()).await.unwrap();
    let refused = source.move_into(&target).await;
    assert!(matches!(refused, Err(StoreError::Occupied)));

    target.delete_secret("api").await.unwrap();
    to.edit("ALTER TABLE audit ADD CHECK (entry <> 'second')")
        .await;
    assert!(source.move_into(&target).await.is_err());
    assert!(target.versions().await.unwrap().is_empty());
    source.close().await;
    assert_eq!(contents(&from.open().await).await, before);
}
