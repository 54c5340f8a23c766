//! The coding agents that `run` knows: those that Postern ships, and the user's own files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use postern_common::names::check_name;
use postern_netpolicy::Policy;
use serde::Deserialize;

use crate::home::Xdg;

const FORMAT: u32 = 1;
const SHIPPED: [(&str, &str); 4] = [
    ("claude", include_str!("agents/claude.toml")),
    ("codex", include_str!("agents/codex.toml")),
    ("gemini", include_str!("agents/gemini.toml")),
    ("opencode", include_str!("agents/opencode.toml")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CodingAgent {
    version: u32,
    pub program: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub provider: Option<String>,
    /// A shell command, for a sandbox that lacks the program.
    pub install: Option<String>,
    /// A pattern below the home that matches once there is a conversation to resume.
    #[serde(default)]
    pub history: String,
    /// The arguments that resume it, separated by spaces. `${session}` is the newest match's name,
    /// without its extension.
    #[serde(default)]
    pub resume: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Written below the home unless they exist. `${folder}` is the copy's path, in quotes.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
}

impl CodingAgent {
    /// The user's file of that name comes before a shipped one.
    pub fn named(name: &str) -> Result<CodingAgent> {
        let path = folder().join(format!("{name}.toml"));
        let own = check_name("agent", name).map(|()| fs::read_to_string(&path));
        let step = || format!("cannot use {}", path.display());
        match (own, SHIPPED.iter().find(|(shipped, _)| *shipped == name)) {
            (Ok(Ok(text)), _) => CodingAgent::parse(&text).with_context(step),
            (Ok(Err(error)), _) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(step)
            }
            (_, Some((_, text))) => CodingAgent::parse(text),
            (_, None) => bail!(
                "{name:?} is no agent; those are {}. Any other command goes after `--`",
                Vec::from_iter(CodingAgent::names()).join(", ")
            ),
        }
    }

    pub fn names() -> BTreeSet<String> {
        let files = fs::read_dir(folder()).into_iter().flatten().flatten();
        let own =
            files.filter_map(|it| Some(it.file_name().to_str()?.strip_suffix(".toml")?.into()));
        own.chain(SHIPPED.map(|(name, _)| name.into())).collect()
    }

    fn parse(text: &str) -> Result<CodingAgent> {
        let agent: CodingAgent = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(
            agent.version == FORMAT,
            "this release reads `version = {FORMAT}`"
        );
        if let Some(provider) = &agent.provider {
            let known = Policy::provider_names();
            ensure!(
                known.contains(&provider.as_str()),
                "{provider:?} is no provider; those are {}. For another service, leave it out and \
                 allow that in postern.yaml",
                known.join(", ")
            );
        }
        for name in agent.files.keys() {
            let is_plain = Path::new(name)
                .components()
                .all(|it| matches!(it, Component::Normal(_)));
            ensure!(
                is_plain && !name.is_empty(),
                "{name:?} is no path below the home"
            );
        }
        Ok(agent)
    }
}

fn folder() -> PathBuf {
    Xdg::Config.folder().join("agents")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shipped_agent_has_a_provider_and_files_that_parse() {
        for (name, text) in SHIPPED {
            let agent = CodingAgent::parse(text).unwrap();
            assert!(
                agent.provider.is_some() && agent.install.is_some(),
                "{name}"
            );
            for (path, content) in agent.files {
                let content = content.replace("${folder}", r#""/a \"b\"""#);
                match path.ends_with(".toml") {
                    true => drop(toml::from_str::<serde_json::Value>(&content).unwrap()),
                    false => drop(serde_json::from_str::<serde_json::Value>(&content).unwrap()),
                }
            }
        }
    }

    #[test]
    fn a_file_as_editors_save_it_is_read_and_a_wrong_one_names_its_fault() {
        let parse = |rest| CodingAgent::parse(&format!("\u{feff}program = 'a'\r\n{rest}\r\n"));
        assert_eq!(parse("version = 1").unwrap().program, "a");
        for (rest, expected) in [
            ("version = 2", "version = 1"),
            ("version = 1\nprovder = 'openai'", "provder"),
            ("version = 1\nprovider = 'other'", "anthropic"),
            ("version = 1\nfiles = {'../a' = ''}", "below the home"),
        ] {
            let error = parse(rest).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
