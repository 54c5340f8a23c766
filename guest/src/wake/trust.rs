//! Adds the gateway's certificate authorities to those that the image already trusts.

use std::fs;
use std::io;
use std::path::Path;

use postern_trust::{Files, java_keystore};

use crate::files;
use crate::process::Environment;
use crate::rpc::Error;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// Our certificates alone. It also tells the next change what to take out of the bundle.
const OURS: &str = "etc/postern/trusted.pem";
const KEYSTORE: &str = "etc/postern/trusted.jks";
const SUDOERS: &str = "etc/sudoers.d/postern-trust";

struct Store {
    /// Every trusted certificate, in one file.
    bundle: &'static str,
    /// Where the distribution's tool finds local additions when it rebuilds the bundle.
    anchors: &'static str,
}

/// Red Hat, SUSE, then Debian and Alpine, whose bundle's path the others may offer as an alias.
const STORES: [Store; 3] = [
    Store {
        bundle: "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        anchors: "etc/pki/ca-trust/source/anchors",
    },
    Store {
        bundle: "var/lib/ca-certificates/ca-bundle.pem",
        anchors: "etc/pki/trust/anchors",
    },
    Store {
        bundle: "etc/ssl/certs/ca-certificates.crt",
        anchors: "usr/local/share/ca-certificates",
    },
];

/// The certificates in `pem`, each ending in a newline. Text around them is dropped.
pub(super) fn split(pem: &str) -> Result<Vec<String>, Error> {
    let invalid = || Error::invalid("trustedPem must be PEM certificates, or empty");
    let mut certificates = Vec::new();
    for block in pem.split(BEGIN).skip(1) {
        let (body, _) = block.split_once(END).ok_or_else(invalid)?;
        let lines: Vec<_> = body.split_whitespace().collect();
        certificates.push(format!("{BEGIN}\n{}\n{END}\n", lines.join("\n")));
    }
    if certificates.is_empty() && !pem.trim().is_empty() {
        return Err(invalid());
    }
    Ok(certificates)
}

/// Replaces the certificates installed before. Returns the variables that point clients at them.
pub(super) fn install(root: &Path, certificates: &[String]) -> io::Result<Environment> {
    let [.., default] = &STORES;
    let exists = |store: &&Store| root.join(store.bundle).exists();
    let store = STORES.iter().find(exists).unwrap_or(default);
    let (ours, bundle) = (root.join(OURS), root.join(store.bundle));
    let previous = split(&files::read(&ours)?).unwrap_or_default();

    // One a file, as update-ca-certificates requires.
    let anchor = |index| root.join(format!("{}/postern-{index}.crt", store.anchors));
    for (index, certificate) in certificates.iter().enumerate() {
        files::replace(&anchor(index), certificate, 0o644)?;
    }
    for index in certificates.len()..previous.len() {
        let _ = fs::remove_file(anchor(index));
    }
    update_bundle(&bundle, &previous, certificates)?;
    files::replace(&ours, &certificates.concat(), 0o644)?;
    if certificates.is_empty() {
        return Ok(Environment::new());
    }

    let keystore = root.join(KEYSTORE);
    files::write(&keystore, &java_keystore(&files::read(&bundle)?), 0o644)?;
    let variables = Files {
        bundle: &bundle,
        ours: &ours,
        keystore: &keystore,
    }
    .variables();
    let names = Vec::from_iter(variables.iter().map(|(name, _)| *name)).join(" ");
    let sudoers = format!("Defaults env_keep += \"{names}\"\n");
    files::replace(&root.join(SUDOERS), &sudoers, 0o440)?;
    Ok(variables
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect())
}

fn update_bundle(path: &Path, previous: &[String], wanted: &[String]) -> io::Result<()> {
    let mut bundle = files::read(path)?;
    if previous == wanted && wanted.iter().all(|one| bundle.contains(one)) {
        return Ok(());
    }
    for certificate in previous {
        // Only our copy, the last: an operator's upstream CA may be a public root as well.
        if let Some(start) = bundle.rfind(certificate) {
            bundle.replace_range(start..start + certificate.len(), "");
        }
    }
    if !bundle.is_empty() && !bundle.ends_with('\n') {
        bundle.push('\n');
    }
    bundle.push_str(&wanted.concat());
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    files::replace(&target, &bundle, 0o644)
}
