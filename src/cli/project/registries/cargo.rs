//! Cargo's registries. It has no stable command that names them, so its own files are read: its
//! settings for a mirror, and its cache for its default and for where each index has its downloads.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::{PackageClient, Registry};

const DEFAULT_SOURCE: &str = "crates-io";
/// The settings of a mirror and of a further registry, whose name follows.
const REPLACEMENT: &str = "replacement";
const NAMED: &str = "registries.";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    source: BTreeMap<String, Source>,
    registries: BTreeMap<String, Source>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Source {
    replace_with: Option<String>,
    #[serde(alias = "index")]
    registry: Option<String>,
}

#[derive(Deserialize)]
struct Index {
    dl: String,
}

pub fn home() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cargo");
    std::env::var_os("CARGO_HOME").map_or_else(default, PathBuf::from)
}

pub fn registries() -> Vec<Registry> {
    let text = ["config.toml", "config"].map(|name| fs::read_to_string(home().join(name)));
    let text = text.into_iter().flatten().next().unwrap_or_default();
    let config: Config = toml::from_str(&text).unwrap_or_default();
    let registry = |setting: String, source: &Source| {
        let url = source.registry.as_ref()?.strip_prefix("sparse+")?;
        Registry::new(PackageClient::Cargo, setting, url)
    };
    let mirror = config
        .source
        .get(DEFAULT_SOURCE)
        .and_then(|it| it.replace_with.as_ref());
    let mirror = mirror.and_then(|name| config.source.get(name).or(config.registries.get(name)));
    let mut found = Vec::from_iter(mirror.and_then(|it| registry(REPLACEMENT.into(), it)));
    let named = config.registries.iter();
    found.extend(named.filter_map(|(name, it)| registry(format!("{NAMED}{name}"), it)));

    let mut cached = Vec::from_iter(
        fs::read_dir(home().join("registry/index"))
            .into_iter()
            .flatten()
            .flatten(),
    );
    cached.sort_by_key(fs::DirEntry::file_name);
    for folder in cached {
        // A sparse index is cached as HOST-HASH.
        let name = folder.file_name().to_string_lossy().into_owned();
        let index = fs::read(folder.path().join("config.json")).unwrap_or_default();
        let (Some((host, _)), Ok(Index { dl })) =
            (name.rsplit_once('-'), serde_json::from_slice(&index))
        else {
            continue;
        };
        let is_set = found
            .iter()
            .any(|it| it.server.origin.split([':', '/']).nth(3) == Some(host));
        if !is_set && (mirror.is_some() || folder.path().join(".git").exists()) {
            continue;
        }
        let index = (!is_set).then(|| format!("https://{host}"));
        let downloads = dl.split('{').next().unwrap_or_default();
        let urls = index.as_deref().into_iter().chain([downloads]);
        found.extend(
            urls.filter_map(|url| Registry::new(PackageClient::Cargo, "cached".into(), url)),
        );
    }
    found
}

pub fn settings_file(registries: &[Registry]) -> Option<(String, String)> {
    let mut text = String::new();
    for registry in registries
        .iter()
        .filter(|it| it.client == PackageClient::Cargo)
    {
        let url = format!("sparse+{}", registry.url());
        if registry.setting == REPLACEMENT {
            let _ = writeln!(
                text,
                "source.{DEFAULT_SOURCE}.replace-with = \"mirror\"\nsource.mirror.registry = {url:?}"
            );
        } else if let Some(name) = registry.setting.strip_prefix(NAMED) {
            let _ = writeln!(text, "registries.{name:?}.index = {url:?}");
        }
    }
    (!text.is_empty()).then(|| (".cargo/config.toml".into(), text))
}
