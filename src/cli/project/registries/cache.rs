//! The clients' last answers, since asking them takes a second.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::{Registry, ask_host, cargo};
use crate::cli::project::accepted::sha256;
use crate::home::{Xdg, make_private_folder};

const FILE: &str = "registries-v1.json";
/// For the settings that the fingerprint misses, and for a mirror's address.
const MAX_AGE: Duration = Duration::from_secs(3600);
const VARIABLES: [&str; 6] = ["CARGO_", "GO", "NPM_CONFIG_", "PATH", "PIP_", "VIRTUAL_ENV"];
const SETTINGS: [&str; 6] = [
    ".config/go/env",
    ".config/pip/pip.conf",
    ".npmrc",
    ".pip/pip.conf",
    "/etc/npmrc",
    "/etc/pip.conf",
];

/// As [`ask_host`], unless nothing that they depend on has changed lately.
pub fn of_host() -> Vec<Registry> {
    let (path, fingerprint) = (Xdg::Cache.folder().join(FILE), fingerprint());
    let age = path
        .metadata()
        .ok()
        .and_then(|it| it.modified().ok()?.elapsed().ok());
    let cached = fs::read(&path)
        .ok()
        .filter(|_| age.is_some_and(|age| age < MAX_AGE));
    let cached = cached.and_then(|it| serde_json::from_slice::<(String, Vec<Registry>)>(&it).ok());
    if let Some((_, registries)) = cached.filter(|(known, _)| *known == fingerprint) {
        return registries;
    }
    let registries = ask_host();
    // A cache that is missing or cut short only has them asked again.
    if make_private_folder(&Xdg::Cache.folder()).is_ok() {
        let _ = fs::write(
            path,
            serde_json::json!((fingerprint, &registries)).to_string(),
        );
    }
    registries
}

fn fingerprint() -> String {
    let is_relevant = |name: &str| {
        VARIABLES
            .iter()
            .any(|it| name.to_uppercase().starts_with(it))
    };
    let variables = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_relevant));
    let mut variables = Vec::from_iter(variables);
    variables.sort();
    let home = std::env::home_dir().unwrap_or_default();
    let cargos = ["config.toml", "registry/index"].map(|name| cargo::home().join(name));
    let files = SETTINGS
        .map(|name| home.join(name))
        .into_iter()
        .chain(cargos);
    let stamps = Vec::from_iter(
        files.map(|path: PathBuf| path.metadata().and_then(|it| it.modified()).ok()),
    );
    sha256(format!("{variables:?}{stamps:?}").as_bytes())
}
