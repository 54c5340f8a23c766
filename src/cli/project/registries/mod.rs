//! The package registries that a machine's clients are set up for. Postern knows none itself, so a
//! company's mirror is found just as a public registry is.

mod cache;
mod cargo;

use std::collections::BTreeMap;
use std::fmt::Write;

use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::server::{Server, ask};
use crate::confine::find_program;
pub use cache::of_host;

/// Pip has no command that prints its defaults, or the host of its default index's files.
const ASK_PIP: &str = "\
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command('install').parse_args([])
print('index-url', options.index_url)
for url in options.extra_index_urls: print('extra-index-url', url)
if PyPI.simple_url in [url.rstrip('/') for url in [options.index_url, *options.extra_index_urls]]:
    print('files', 'https://' + PyPI.file_storage_domain)";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PackageClient {
    Npm,
    Pip,
    Go,
    Cargo,
    Apt,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Registry {
    pub client: PackageClient,
    /// The client's own word for it.
    setting: String,
    server: Server,
    path: String,
}

impl PackageClient {
    /// Those that every built-in template has.
    pub const IN_GUEST: [PackageClient; 3] =
        [PackageClient::Npm, PackageClient::Pip, PackageClient::Apt];

    pub fn name(self) -> &'static str {
        match self {
            PackageClient::Npm => "npm",
            PackageClient::Pip => "pip",
            PackageClient::Go => "go",
            PackageClient::Cargo => "cargo",
            PackageClient::Apt => "apt",
        }
    }

    /// The command that prints its registries. Cargo has none.
    pub fn question(self) -> &'static [&'static str] {
        match self {
            PackageClient::Npm => &["npm", "config", "list", "--json", "--no-update-notifier"],
            PackageClient::Pip => &["python3", "-I", "-c", ASK_PIP],
            PackageClient::Go => &["go", "env", "-json", "GOPROXY", "GOSUMDB"],
            PackageClient::Apt => &[
                "apt-get",
                "indextargets",
                "--no-release-info",
                "--format",
                "source $(REPO_URI)",
            ],
            PackageClient::Cargo => &[],
        }
    }

    /// From the answer to its [`PackageClient::question`].
    pub fn registries_in(self, answer: &str) -> Vec<Registry> {
        let object = || serde_json::from_str::<Map<String, Value>>(answer).unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut settings = Vec::new();
        match self {
            PackageClient::Npm => {
                let is_registry = |key: &str| key == "registry" || key.ends_with(":registry");
                let named = object().into_iter().filter(|(key, _)| is_registry(key));
                settings.extend(named.map(|(key, url)| (key, text(&url))));
            }
            PackageClient::Go => {
                let setting = |key| object().get(key).map(text).unwrap_or_default();
                let (proxies, checksums) = (setting("GOPROXY"), setting("GOSUMDB"));
                settings.extend(
                    proxies
                        .split([',', '|'])
                        .map(|url| ("GOPROXY".into(), url.into())),
                );
                // A name with its key, and perhaps a URL of its own.
                let name = checksums.split('+').next().filter(|it| it.contains('.'));
                let own_url = checksums.split_once(' ').map(|(_, url)| url.to_owned());
                let url = own_url.or(name.map(|name| format!("https://{name}")));
                settings.extend(url.map(|url| ("GOSUMDB".into(), url)));
            }
            _ => {
                let lines = answer.lines().filter_map(|line| line.split_once(' '));
                settings.extend(lines.map(|(key, url)| (key.to_owned(), url.to_owned())));
                settings.dedup();
            }
        }
        let registry = |(setting, url): (String, String)| Registry::new(self, setting, &url);
        settings.into_iter().filter_map(registry).collect()
    }
}

impl Registry {
    fn new(client: PackageClient, setting: String, url: &str) -> Option<Registry> {
        let url = Url::parse(url).ok()?;
        Some(Registry {
            client,
            setting,
            server: Server::of(&url)?,
            path: url.path().trim_end_matches('/').replace('*', "%2A"),
        })
    }

    pub(super) fn rule(&self) -> String {
        // A Python index keeps its files beside its `simple`.
        let folder = match self.path.rsplit_once('/') {
            Some((parent, last))
                if self.client == PackageClient::Pip && last.ends_with("simple") =>
            {
                parent
            }
            _ => &self.path,
        };
        let paths = (!folder.is_empty()).then(|| format!("{folder}/**"));
        self.server.rule("GET, HEAD", paths.as_deref())
    }

    fn url(&self) -> String {
        format!("{}{}/", self.server.origin, self.path)
    }
}

pub fn ask_host() -> Vec<Registry> {
    let of_client = |client: PackageClient| {
        let question = client.question();
        let found = match question.first().map(|program| find_program(program)) {
            None => cargo::registries(),
            Some(Some(_)) => client.registries_in(&ask(question).unwrap_or_default()),
            Some(None) => Vec::new(),
        };
        let locate = |it: Registry| Registry {
            server: it.server.located(),
            ..it
        };
        Vec::from_iter(found.into_iter().map(locate))
    };
    std::thread::scope(|scope| {
        let clients = [
            PackageClient::Npm,
            PackageClient::Pip,
            PackageClient::Go,
            PackageClient::Cargo,
        ];
        let asking = clients.map(|client| scope.spawn(move || of_client(client)));
        asking
            .into_iter()
            .flat_map(|it| it.join().unwrap_or_default())
            .collect()
    })
}

/// The files below a sandbox's home that point its clients at these registries.
pub fn settings_files(registries: &[Registry]) -> BTreeMap<String, String> {
    let of = |client, setting: &str| {
        let own = registries
            .iter()
            .filter(|it| it.client == client && it.setting == setting);
        Vec::from_iter(own.map(Registry::url))
    };
    // An audit is a POST, which no rule allows.
    let mut npm = String::from("audit=false\nfund=false\nupdate-notifier=false\n");
    for registry in registries
        .iter()
        .filter(|it| it.client == PackageClient::Npm)
    {
        let _ = writeln!(npm, "{}={}", registry.setting, registry.url());
    }
    let mut files = BTreeMap::from([(".npmrc".into(), npm)]);
    if let [index, ..] = &of(PackageClient::Pip, "index-url")[..] {
        let extra = of(PackageClient::Pip, "extra-index-url");
        let all = extra.iter().chain([index]);
        let plain = all.filter_map(|url| url.strip_prefix("http://")?.split('/').next());
        let pip = format!(
            "[global]\nindex-url = {index}\nextra-index-url = {}\ntrusted-host = {}\n",
            extra.join(" "),
            Vec::from_iter(plain).join(" ")
        );
        files.insert(".config/pip/pip.conf".into(), pip);
        files.insert(
            ".config/uv/uv.toml".into(),
            format!("index-url = {index:?}\nextra-index-url = {extra:?}\n"),
        );
    }
    let proxies = of(PackageClient::Go, "GOPROXY");
    if !proxies.is_empty() {
        files.insert(
            ".config/go/env".into(),
            format!("GOPROXY={}\n", proxies.join(",")),
        );
    }
    files.extend(cargo::settings_file(registries));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_opened_as_far_as_its_own_paths_and_loses_its_password() {
        let pip = PackageClient::Pip
            .registries_in("index-url https://me:word@m.example.test/py/simple\n");
        let go = r#"{"GOPROXY": "https://m.example.test/go|direct", "GOSUMDB": "off"}"#;
        let all = [pip, PackageClient::Go.registries_in(go)].concat();
        let rule = |path| {
            format!(
                "  - {{host: \"m.example.test:443\", methods: [GET, HEAD], paths: [\"{path}/**\"]}}\n"
            )
        };
        assert_eq!(
            Vec::from_iter(all.iter().map(Registry::rule)),
            ["/py", "/go"].map(rule)
        );
        let files = settings_files(&all);
        assert!(files[".config/pip/pip.conf"].contains("= https://m.example.test/py/simple/\n"));
        assert!(files.values().all(|it| !it.contains("word")));
    }
}
