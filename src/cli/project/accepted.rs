//! Which content of a repository's `postern.yaml` the user has accepted. That is noted outside the
//! repository, so that neither a clone nor an agent can widen its own policy.

use std::fs;
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdin};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use postern_common::text::multi_line;
use postern_netpolicy::Policy;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::FILE;
use crate::git::Repository;
use crate::home::{Xdg, make_private_folder};
use crate::terminal::notify;

/// Starts a receipt, whose rest is the policy with its includes inlined.
const FORMAT: &str = "v1:";

/// `None` if the repository has never had such a file. Asks the user about one that is new or changed.
pub fn load_accepted(repository: &Repository) -> Result<Option<Policy>> {
    let path = repository.root.join(FILE);
    let receipt = match fs::read_to_string(receipt_path(repository)) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        receipt => Some(receipt.context("cannot read the policy that you last accepted")?),
    };
    let last = receipt
        .as_ref()
        .map(|it| it.strip_prefix(FORMAT).unwrap_or_default());
    if path.symlink_metadata().is_err() {
        // Deleting the file must not widen the policy either.
        let Some(last) = last else { return Ok(None) };
        notify(&format!(
            "{FILE} is gone, so the run has the policy that you last accepted; `postern policy accept` ends that"
        ));
        return Ok(Some(Policy::restore(FILE, last.into())?));
    }
    ensure!(path.is_file(), "{} is no file", path.display());
    let policy = Policy::load(&path)?;
    if last == Some(policy.text()) {
        return Ok(Some(policy));
    }
    let is_accepted = stdin().is_terminal() && stderr().is_terminal() && ask(&policy)?;
    ensure!(
        is_accepted,
        "this repository's {FILE} is new or has changed, and you have not accepted it; read it and \
         run `postern policy accept`, or give --policy"
    );
    accept(repository, &policy)?;
    Ok(Some(policy))
}

pub(super) fn accept(repository: &Repository, policy: &Policy) -> Result<()> {
    let path = receipt_path(repository);
    make_private_folder(&path.with_file_name(""))?;
    let receipt = format!("{FORMAT}{}", policy.text());
    fs::write(&path, receipt).with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn forget(repository: &Repository) -> Result<()> {
    fs::remove_file(receipt_path(repository))
        .with_context(|| format!("this repository has no {FILE}; `postern policy init` writes one"))
}

fn ask(policy: &Policy) -> Result<bool> {
    let rules = multi_line(&in_full(policy));
    eprint!(
        "This repository's {FILE} is new or has changed. In full, it says:\n\n{rules}\nRun under it? [y/N] "
    );
    stderr().flush()?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// What would be enforced, which comments and included files cannot disguise. A rule is a line.
pub(super) fn in_full(policy: &Policy) -> String {
    let mut text = String::new();
    for (key, value) in json!(policy.document()).as_object().into_iter().flatten() {
        match value {
            _ if key == "tests" => {}
            Value::Array(rules) => {
                text += &format!("{key}:\n");
                text.extend(rules.iter().map(|rule| format!("  - {rule}\n")));
            }
            other => text += &format!("{key}: {other}\n"),
        }
    }
    text
}

fn receipt_path(repository: &Repository) -> PathBuf {
    let name = sha256(repository.root.as_os_str().as_bytes());
    Xdg::State.folder().join("accepted").join(name)
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}
