//! A web server that this machine's settings name, and the rule that lets a sandbox read it.

use std::net::IpAddr;
use std::process::{Command, Stdio};

use postern_netpolicy::{Host, is_internal};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The gateway's name for its host's loopback.
const LOOPBACK: &str = "host.postern.internal";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Server {
    /// With the scheme, and the port unless that is the scheme's own.
    pub origin: String,
    host_and_port: String,
    is_internal: bool,
}

impl Server {
    /// `None` unless it is HTTP or HTTPS. Any user and password stay behind.
    pub fn of(url: &Url) -> Option<Server> {
        let host = url
            .host_str()
            .filter(|_| matches!(url.scheme(), "http" | "https"))?;
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        // Nor may a `*` in a name become a wildcard.
        address
            .map(drop)
            .or_else(|| host.parse::<Host>().ok().map(drop))?;
        let is_loopback = host == "localhost" || address.is_some_and(|it| it.is_loopback());
        let host = if is_loopback { LOOPBACK } else { host };
        let port = url.port().map(|port| format!(":{port}"));
        Some(Server {
            origin: format!("{}://{host}{}", url.scheme(), port.unwrap_or_default()),
            host_and_port: format!("{host}:{}", url.port_or_known_default()?),
            is_internal: false,
        })
    }

    /// Asks this host's resolver whether a company's own server is meant.
    pub fn located(mut self) -> Server {
        let name = self.host_and_port.rsplit_once(':').unwrap_or_default().0;
        if name != LOOPBACK
            && !self.is_github()
            && name.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
        {
            let found = ask(&["getent", "ahosts", name]).unwrap_or_default();
            let words = found
                .lines()
                .filter_map(|line| line.split_whitespace().next());
            self.is_internal = words.flat_map(str::parse).any(is_internal);
        }
        self
    }

    pub fn is_github(&self) -> bool {
        self.origin == "https://github.com"
    }

    /// A line of `allow`.
    pub fn rule(&self, methods: &str, path: Option<&str>) -> String {
        let paths = path.map(|path| format!(", paths: [{}]", json!(path)));
        let internal = if self.is_internal {
            ", internal: true"
        } else {
            ""
        };
        let (host, paths) = (json!(self.host_and_port), paths.unwrap_or_default());
        format!("  - {{host: {host}, methods: [{methods}]{paths}{internal}}}\n")
    }
}

/// What a program prints, if it is installed and succeeds in good time. It runs outside the
/// repository, so that no file there can change its answer.
pub fn ask(command: &[&str]) -> Option<String> {
    let mut program = Command::new("timeout");
    program
        .args(["--signal=KILL", "30"])
        .args(command)
        .current_dir("/");
    let output = program.stdin(Stdio::null()).output().ok()?;
    String::from_utf8(output.stdout)
        .ok()
        .filter(|_| output.status.success())
}
