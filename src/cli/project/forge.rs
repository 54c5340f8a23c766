//! A repository's remotes as a sandbox can use them: over the web, and without credentials.

use anyhow::Result;
use reqwest::Url;

use super::server::{Server, ask};
use crate::git::Repository;

pub struct Remote {
    pub name: String,
    server: Server,
    path: String,
}

impl Remote {
    pub fn url(&self) -> String {
        format!("{}{}", self.server.origin, self.path)
    }

    pub(super) fn forge(&self) -> Server {
        self.server.clone().located()
    }

    /// `None` for a local folder or a remote helper. `host_of` resolves an alias of ssh's.
    fn parse(name: &str, address: &str, host_of: impl Fn(&str) -> String) -> Option<Remote> {
        let url = match address.split_once(':')? {
            (_, rest) if rest.starts_with("//") => Url::parse(address),
            (host, path) if !host.contains('/') && !path.starts_with(':') => {
                Url::parse(&format!("ssh://{host}/{}", path.trim_start_matches('/')))
            }
            _ => return None,
        };
        let mut url = url.ok()?;
        if matches!(url.scheme(), "ssh" | "git" | "git+ssh") {
            let host = host_of(url.host_str().filter(|host| !host.starts_with('-'))?);
            // Forges offer ssh on port 443 under these names.
            let site = host.strip_prefix("ssh.").or(host.strip_prefix("altssh."));
            let site = site.filter(|it| matches!(*it, "github.com" | "gitlab.com"));
            url = Url::parse(&format!("https://{}{}", site.unwrap_or(&host), url.path())).ok()?;
        }
        Some(Remote {
            name: name.into(),
            server: Server::of(&url)?,
            path: url.path().into(),
        })
    }
}

pub fn remotes_of(repository: &Repository) -> Result<Vec<Remote>> {
    let listed = repository.git(["remote", "--verbose"]).output()?;
    let host_of = |alias: &str| {
        let settings = ask(&["ssh", "-G", alias]).unwrap_or_default();
        let host = settings
            .lines()
            .find_map(|line| line.strip_prefix("hostname "));
        host.unwrap_or(alias).to_owned()
    };
    let listed = String::from_utf8_lossy(&listed);
    let fetched = listed
        .lines()
        .filter_map(|line| line.split_once(" (fetch)")?.0.split_once('\t'));
    Ok(fetched
        .filter_map(|(name, address)| Remote::parse(name, address, host_of))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_becomes_a_web_address_without_credentials() {
        let host_of = |alias: &str| alias.replace("work", "ssh.github.com");
        for (address, expected) in [
            (
                "https://me:token@git.example.test/a/b.git?key=1",
                Some("https://git.example.test/a/b.git"),
            ),
            (
                "git@git.example.test:a/b.git",
                Some("https://git.example.test/a/b.git"),
            ),
            (
                "ssh://git@git.example.test:2222/a/b",
                Some("https://git.example.test/a/b"),
            ),
            ("work:a/b", Some("https://github.com/a/b")),
            (
                "http://localhost:3000/a",
                Some("http://host.postern.internal:3000/a"),
            ),
            ("https://*.example.test/a", None),
            ("ext::sh -c true", None),
            ("file:///srv/a", None),
            ("../a:b", None),
            ("-oProxyCommand=x:a", None),
        ] {
            let remote = Remote::parse("origin", address, host_of);
            assert_eq!(remote.map(|it| it.url()).as_deref(), expected, "{address}");
        }
    }
}
