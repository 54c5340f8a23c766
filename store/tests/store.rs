use chrono::Utc;
use postern_store::{
    FormerSandbox, Holder, MasterKey, SandboxRow, SecretRow, Store, StoreError, TemplateRow,
    Tokens, VersionRow,
};
use tempfile::TempDir;

fn url(dir: &TempDir) -> String {
    Store::sqlite_url(&dir.path().join("odd name?#%é.db"))
}

async fn open_with(dir: &TempDir, digit: &str) -> Result<Store, StoreError> {
    Store::open(&url(dir), MasterKey::from_hex(&digit.repeat(64)).unwrap()).await
}

async fn open(dir: &TempDir) -> Store {
    open_with(dir, "a").await.unwrap()
}

async fn edit_behind_its_back(dir: &TempDir, statement: &'static str) {
    let pool = sqlx::AnyPool::connect(&url(dir)).await.unwrap();
    sqlx::query(statement).execute(&pool).await.unwrap();
    pool.close().await;
}

fn version(id: &str, parent: Option<&str>) -> VersionRow {
    VersionRow {
        id: id.into(),
        parent: parent.map(Into::into),
        sandbox: parent.map(|_| "a".into()),
        listed: parent.is_some(),
        details: "{}".into(),
    }
}

fn template(fingerprint: &str) -> TemplateRow {
    TemplateRow {
        name: "base".into(),
        variant: String::new(),
        definition: "{}".into(),
        fingerprint: fingerprint.into(),
    }
}

fn sandbox(id: &str, name: Option<&str>) -> SandboxRow {
    SandboxRow {
        id: id.into(),
        name: name.map(Into::into),
        version: "root".into(),
        running: true,
        settings: "{}".into(),
        policy: "{}".into(),
        egress: "{}".into(),
        tokens: Tokens {
            traffic: "plain-traffic-token".to_owned().into(),
            access: "plain-access-token".to_owned().into(),
        },
        created_at: Utc::now(),
    }
}

fn secret() -> SecretRow {
    SecretRow {
        source: "store".into(),
        details: "{}".into(),
        name: "api".into(),
        hosts: vec!["api.example.test".into(), "*.example.test".into()],
        value: b"plain-secret-value".to_vec().into(),
        updated_at: Utc::now(),
    }
}

async fn with_root(dir: &TempDir) -> Store {
    let store = open(dir).await;
    let root = version("root", None);
    store
        .add_version(&root, Holder::Template(&template("1")))
        .await
        .unwrap();
    store
}

#[tokio::test]
async fn secrets_tokens_and_keys_survive_a_reopen_and_are_never_stored_plain() {
    let dir = TempDir::new().unwrap();
    let store = with_root(&dir).await;
    store.put_secret(&secret()).await.unwrap();
    store.insert_sandbox(&sandbox("a", None)).await.unwrap();
    store.set_admin_key("plain-old-key").await.unwrap();
    store.set_admin_key("plain-api-key").await.unwrap();
    store.close().await;

    for file in std::fs::read_dir(dir.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!bytes.windows(6).any(|window| window == b"plain-"));
    }
    let store = open(&dir).await;
    let secrets = store.secrets().await.unwrap();
    assert_eq!(secrets[0].value, secret().value);
    assert_eq!(secrets[0].hosts, secret().hosts);
    let sandboxes = store.sandboxes().await.unwrap();
    assert_eq!(*sandboxes[0].tokens.traffic, "plain-traffic-token");
    assert!(store.is_api_key(b"plain-api-key").await.unwrap());
    assert!(!store.is_api_key(b"plain-old-key").await.unwrap());
}

#[tokio::test]
async fn a_wrong_master_key_or_a_newer_schema_is_refused() {
    let dir = TempDir::new().unwrap();
    open(&dir).await.close().await;
    let wrong = open_with(&dir, "b").await;
    assert!(matches!(wrong, Err(StoreError::WrongMasterKey)));

    edit_behind_its_back(&dir, "INSERT INTO migrations VALUES (999)").await;
    let newer = open_with(&dir, "a").await;
    assert!(matches!(
        newer,
        Err(StoreError::NewerSchema { found: 999, .. })
    ));
}

#[tokio::test]
async fn editing_the_database_cannot_redirect_a_secret() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir).await;
    store.put_secret(&secret()).await.unwrap();
    edit_behind_its_back(&dir, "UPDATE secrets SET hosts = 'other.example.test'").await;
    assert!(matches!(store.secrets().await, Err(StoreError::Damaged(_))));
}

#[tokio::test]
async fn names_are_unique_but_optional() {
    let dir = TempDir::new().unwrap();
    let store = with_root(&dir).await;
    for (id, name) in [("a", None), ("b", None), ("c", Some("web"))] {
        store.insert_sandbox(&sandbox(id, name)).await.unwrap();
    }
    let twin = store.insert_sandbox(&sandbox("d", Some("web"))).await;
    assert!(matches!(twin, Err(StoreError::NameTaken)));
}

#[tokio::test]
async fn a_version_lives_exactly_as_long_as_something_needs_it() {
    let dir = TempDir::new().unwrap();
    let store = with_root(&dir).await;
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

    let former = FormerSandbox {
        id: "a".into(),
        name: Some("web".into()),
        policy: "{}".into(),
        owner: "default".into(),
    };
    let released = store.delete_sandbox(&former).await.unwrap();
    assert_eq!(released, ["3", "1", "root"]);
    assert_eq!(store.former_sandbox("web").await.unwrap(), Some(former));
    assert_eq!(store.versions().await.unwrap(), [rebuilt]);
}

#[tokio::test]
async fn a_database_of_the_first_schema_opens_whole() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir).await;
    store.set_admin_key("old-admin").await.unwrap();
    store.put_secret(&secret()).await.unwrap();
    store.close().await;
    // The same rows, in a file that only the first migration has shaped.
    let current = dir.path().join("current.db");
    std::fs::rename(dir.path().join("odd name?#%é.db"), &current).unwrap();
    let pool = sqlx::AnyPool::connect(&format!("{}?mode=rwc", url(&dir)))
        .await
        .unwrap();
    let mut connection = pool.acquire().await.unwrap();
    sqlx::raw_sql(include_str!("../migrations/0001_first.sql"))
        .execute(&mut *connection)
        .await
        .unwrap();
    sqlx::query("ATTACH $1 AS current")
        .bind(current.to_str().unwrap())
        .execute(&mut *connection)
        .await
        .unwrap();
    let copy =
        "CREATE TABLE migrations (version BIGINT PRIMARY KEY); INSERT INTO migrations VALUES (1);
        INSERT INTO settings SELECT * FROM current.settings;
        INSERT INTO api_keys SELECT hash, created_at FROM current.api_keys;
        INSERT INTO secrets SELECT name, hosts, source, sealed, updated_at FROM current.secrets;
        INSERT INTO former_sandboxes VALUES ('a', 'web', '{}', 1)";
    sqlx::raw_sql(copy).execute(&mut *connection).await.unwrap();
    drop(connection);
    pool.close().await;

    let store = open(&dir).await;
    assert!(matches!(
        store.key_holder(b"old-admin").await.unwrap(),
        Some(postern_store::KeyHolder::Admin)
    ));
    assert_eq!(store.secrets().await.unwrap()[0].value, secret().value);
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
