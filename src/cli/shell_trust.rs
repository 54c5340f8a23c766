//! The variables that make a shell's programs trust port URLs under the gateway's own authority.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nix::sys::stat::{Mode, umask};
use postern_trust::pem_blocks;
use ring::digest::{SHA256, digest};
use tempfile::NamedTempFile;

use crate::confine::system_bundles;
use crate::home;

/// What follows this line in a bundle is from an earlier `postern env`.
const MARKER: &str = "# Postern's port URLs\n";

/// Writes a bundle for each variable, with the roots that it names now and `authority`.
pub fn variables(authority: &str) -> Result<Vec<(&'static str, String)>> {
    let folder = home::cache().join("trust");
    // What `sudo postern env` writes, the user's shell must read.
    let mask = umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let made = fs::create_dir_all(&folder);
    umask(mask);
    made.with_context(|| format!("cannot make {}", folder.display()))?;

    let public = home::variable("SSL_CERT_FILE").or(system_bundles().next().map(String::from));
    let public = public.context("this host has no bundle of roots; name one in SSL_CERT_FILE")?;
    let mut variables = Vec::new();
    // Node adds its file to its own roots. For the others it replaces them.
    for (variable, default) in [
        ("SSL_CERT_FILE", Some(&public)),
        ("REQUESTS_CA_BUNDLE", Some(&public)),
        ("NODE_EXTRA_CA_CERTS", None),
    ] {
        let current = home::variable(variable).or(default.cloned());
        let read = |path| fs::read_to_string(&path).with_context(|| format!("cannot read {path}"));
        let roots = current.map(read).transpose()?.unwrap_or_default();
        let bundle = bundle(&roots, authority);
        // Named by its content, since other shells and users still trust the earlier ones.
        let hash = digest(&SHA256, bundle.as_bytes());
        let path = folder.join(URL_SAFE_NO_PAD.encode(hash) + ".pem");
        let written = replace(&folder, &path, &bundle);
        written.with_context(|| format!("cannot write {}", path.display()))?;
        variables.push((variable, path.display().to_string()));
    }
    Ok(variables)
}

/// Certificates alone, since all may read the result and `roots` could hold a key.
fn bundle(roots: &str, authority: &str) -> String {
    let own = roots.split(MARKER).next().unwrap_or_default();
    let blocks = pem_blocks(own).chain([MARKER.to_owned()]);
    blocks.chain(pem_blocks(authority)).collect()
}

fn replace(folder: &Path, path: &Path, content: &str) -> Result<()> {
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(content.as_bytes())?;
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    draft.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_keeps_the_users_roots_and_drops_keys_and_an_earlier_authority() {
        let block = |kind, body| format!("-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n");
        let [own, old, new] = ["own", "old", "new"].map(|body| block("CERTIFICATE", body));
        let first = bundle(&(block("PRIVATE KEY", "key") + &own), &old);
        assert_eq!(bundle(&first, &new), format!("{own}{MARKER}{new}"));
    }
}
