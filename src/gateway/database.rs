//! A home's database: opening it with the home's keys, and moving it elsewhere.

use anyhow::{Context, Result, ensure};
use postern_store::{MasterKey, Store, StoreError, hex, random_bytes};

use crate::home::{self, Home};

const FILE: &str = "postern.db";

/// For a gateway that is no node.
pub(super) async fn claim(store: &Store, home: &Home) -> Result<()> {
    if store.cluster_id().await?.is_some() {
        return Err(StoreError::Clustered.into());
    }
    Ok(store.claim_for_home(&home_id(home)?).await?)
}

/// Call once the database is this home's to use, so that a stranger's key replaces no other.
pub(super) async fn set_admin_key(store: &Store, home: &Home) -> Result<()> {
    let admin_key = home.read_or_create(home::ADMIN_KEY, Store::generate_api_key)?;
    Ok(store.set_admin_key(&admin_key).await?)
}

pub(super) fn home_id(home: &Home) -> Result<String> {
    let id = home.read_or_create(home::ID, || hex(&random_bytes::<16>()).into())?;
    Ok(id.to_string())
}

/// Returns the number of rows of each table.
pub async fn relocate(from: Option<&str>, to: &str) -> Result<Vec<(&'static str, usize)>> {
    let home = Home::from_environment();
    let admin_key = home.read(home::ADMIN_KEY).with_context(|| {
        let home = home.path().display();
        format!("no gateway's home can be read at {home}; use sudo, or set POSTERN_HOME")
    })?;
    let _claim = home.claim()?;
    ensure!(
        from.is_some() || home.path().join(FILE).exists(),
        "the home has no {FILE}; give the present database with --from"
    );
    let source = open(from, &home).await;
    let source = source.context("the present database")?;
    ensure!(
        source.is_api_key(admin_key.as_bytes()).await?,
        "the present database is not the one that this home last ran with; check --from"
    );
    let target = open(Some(to), &home).await;
    let target = target.context("the new database")?;
    let counts = source.move_into(&target).await?;
    claim(&target, &home).await?;
    source.close().await;
    target.close().await;
    Ok(counts)
}

/// `None` is the SQLite file in the home, which the caller has claimed.
pub(super) async fn open(url: Option<&str>, home: &Home) -> Result<Store> {
    let master_key = match home::variable("POSTERN_MASTER_KEY") {
        Some(hex) => MasterKey::from_hex(&hex).context("POSTERN_MASTER_KEY")?,
        None => {
            let hex = home.read_or_create(home::MASTER_KEY, MasterKey::generate_hex)?;
            MasterKey::from_hex(&hex).context(home::MASTER_KEY)?
        }
    };
    let own = Store::sqlite_url(&home.path().join(FILE));
    Ok(Store::open(url.unwrap_or(&own), master_key).await?)
}
