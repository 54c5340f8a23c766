//! Where a home's master key comes from, and whether a copy is kept elsewhere.

use std::io::ErrorKind::{NotADirectory, NotFound};

use anyhow::{Context, Result, bail, ensure};
use postern_store::MasterKey;
use zeroize::Zeroizing;

use crate::home::{self, Home};

const VARIABLE: &str = "POSTERN_MASTER_KEY";
/// Holds `v1:` and the id of the key that is known to have a copy outside the home.
const RECEIPT: &str = "master.key.exported";

/// `None` if there is neither the variable nor the file.
pub(super) fn find(home: &Home) -> Result<Option<MasterKey>> {
    if let Some(hex) = home::variable(VARIABLE).map(Zeroizing::new) {
        return MasterKey::from_hex(&hex).map(Some).context(VARIABLE);
    }
    let key = read_file(home)?.map(|hex| MasterKey::from_hex(&hex));
    key.transpose().context(home::MASTER_KEY)
}

/// Only for a database that no gateway has used.
pub(super) fn create(home: &Home) -> Result<MasterKey> {
    let hex = home.read_or_create(home::MASTER_KEY, MasterKey::generate_hex)?;
    MasterKey::from_hex(&hex).context(home::MASTER_KEY)
}

pub(super) fn missing(home: &Home) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is missing or empty, and the database was made with a master key; put the file back \
         from your copy, or set {VARIABLE} to the key",
        home.path().join(home::MASTER_KEY).display()
    )
}

/// Read anew each time, since an export does not tell the gateway.
pub(super) fn is_kept_elsewhere(home: &Home, key_id: &str) -> bool {
    home::variable(VARIABLE).is_some() || receipt(home).is_some_and(|id| id == key_id)
}

/// Call once the database has accepted the key. It keeps [`export`] from handing out a file that
/// the variable has replaced.
pub(super) fn note_accepted(home: &Home) -> Result<()> {
    let Some(id) = find(home)?.map(|key| key.id()) else {
        return Ok(());
    };
    let is_noted = receipt(home).map(|noted| noted == id);
    if home::variable(VARIABLE).is_some() {
        if is_noted != Some(true) && home.path().join(home::MASTER_KEY).exists() {
            home.write(RECEIPT, &format!("v1:{id}"))?;
        }
    } else if is_noted == Some(false) {
        std::fs::remove_file(home.path().join(RECEIPT)).context(RECEIPT)?;
    }
    Ok(())
}

/// Notes the export only once `print` has succeeded.
pub fn export(home: &Home, print: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let path = home.path().join(home::MASTER_KEY);
    let path = path.display();
    let hex = read_file(home).context("use sudo, or set POSTERN_HOME")?;
    let Some(hex) = hex else {
        bail!(
            "there is no {path}; run this on the gateway's host, with its POSTERN_HOME. A gateway \
             that is given {VARIABLE} stores no key and needs no export"
        );
    };
    let id = MasterKey::from_hex(&hex).context(home::MASTER_KEY)?.id();
    ensure!(
        receipt(home).is_none_or(|noted| noted == id),
        "{path} is not the key that the gateway last ran with; keep that one, which is its \
         {VARIABLE} if it is given one"
    );
    print(&hex)?;
    home.write(RECEIPT, &format!("v1:{id}"))
}

fn read_file(home: &Home) -> Result<Option<Zeroizing<String>>> {
    match home.read(home::MASTER_KEY) {
        Ok(hex) => Ok(Some(hex).filter(|hex| !hex.is_empty())),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        Err(error) => Err(error).with_context(|| {
            let path = home.path().join(home::MASTER_KEY);
            format!("cannot read {}", path.display())
        }),
    }
}

fn receipt(home: &Home) -> Option<String> {
    Some(home.read(RECEIPT).ok()?.strip_prefix("v1:")?.to_owned())
}
