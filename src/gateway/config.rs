//! The settings of `postern up`. A flag beats a variable, which beats the config file.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use http::Uri;
use postern_broker::UpstreamProxy;
use postern_netpolicy::Hostname;
use postern_sandboxes::{Reserves, Retention};
use postern_vmm_worker::WorkerKind;
use serde::{Deserialize, Deserializer};

use crate::cli::units;

const DEFAULT_LISTEN: &str = "127.0.0.1:7070";

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// The address for the API and all port URLs [default: 127.0.0.1:7070]
    #[arg(long, env = "POSTERN_LISTEN", value_name = "IP:PORT")]
    listen: Option<String>,
    /// Port URLs are PORT-ID.DOMAIN [default: localhost]
    #[arg(long, env = "POSTERN_DOMAIN")]
    domain: Option<String>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "POSTERN_WORKER", value_name = "auto|kvm|emulated")]
    worker: Option<String>,
    /// How users reach port URLs behind a load balancer, such as https://sandboxes.example.com
    #[arg(long, env = "POSTERN_PUBLIC_URL", value_name = "URL")]
    #[serde(alias = "public_url")]
    public_url: Option<String>,
    /// How users reach the API [default: the public URL]
    #[arg(long, env = "POSTERN_API_URL", value_name = "URL")]
    #[serde(alias = "api_url")]
    api_url: Option<String>,
    /// Make every sandbox's port URLs need a token
    #[arg(long, env = "POSTERN_REQUIRE_PRIVATE", value_name = "BOOL", num_args = 0..=1,
          require_equals = true, default_missing_value = "true",
          value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[serde(alias = "require_private")]
    require_private: Option<bool>,
    /// An upstream DNS server; repeatable [default: the host's]
    #[arg(
        long,
        env = "POSTERN_RESOLVER",
        value_name = "IP[:PORT]",
        value_delimiter = ','
    )]
    #[serde(deserialize_with = "one_or_many")]
    resolver: Vec<String>,
    /// A PEM file of roots to trust beside the public ones; repeatable
    #[arg(long, env = "POSTERN_UPSTREAM_CA", value_name = "FILE")]
    #[serde(alias = "upstream_ca", deserialize_with = "one_or_many")]
    upstream_ca: Vec<String>,
    /// An HTTP proxy that outbound TCP goes through
    #[arg(
        long,
        env = "POSTERN_UPSTREAM_PROXY",
        value_name = "URL",
        hide_env_values = true
    )]
    #[serde(alias = "upstream_proxy")]
    upstream_proxy: Option<String>,
    /// The policy of sandboxes made without one [default: open]
    #[arg(long, env = "POSTERN_DEFAULT_POLICY", value_name = "POLICY")]
    #[serde(alias = "default_policy")]
    default_policy: Option<String>,
    /// A policy that must also allow everything that any sandbox does
    #[arg(long, env = "POSTERN_CEILING", value_name = "POLICY")]
    ceiling: Option<String>,
    /// Also append every decision to this JSON Lines file, for a SIEM
    #[arg(long, env = "POSTERN_LOG_FILE", value_name = "FILE")]
    #[serde(alias = "log_file")]
    log_file: Option<String>,
    /// [default: SQLite in POSTERN_HOME]
    #[arg(
        long,
        env = "POSTERN_DATABASE",
        value_name = "URL",
        hide_env_values = true
    )]
    database: Option<String>,
    /// Where backups go: s3://BUCKET[/PREFIX], with the usual AWS_* variables, or file:///FOLDER
    #[arg(long, env = "POSTERN_BACKUP_STORE", value_name = "URL")]
    #[serde(alias = "backup_store")]
    backup_store: Option<String>,
    /// How many automatic versions each sandbox keeps [default: 10]
    #[arg(long, env = "POSTERN_KEEP_VERSIONS", value_name = "N")]
    #[serde(alias = "keep_versions")]
    keep_versions: Option<usize>,
    /// How long versions are kept, snapshots too [default: 30d]
    #[arg(long, env = "POSTERN_KEEP_FOR", value_name = "DUR|never")]
    #[serde(alias = "keep_for")]
    keep_for: Option<String>,
    /// A sandbox that has been frozen this long keeps only its disk [default: 14d]
    #[arg(long, env = "POSTERN_MEMORY_EXPIRY", value_name = "DUR|never")]
    #[serde(alias = "memory_expiry")]
    memory_expiry: Option<String>,
    /// Start no VM that would leave the host less memory than this [default: 512M]
    #[arg(long, env = "POSTERN_RESERVE_MEMORY", value_name = "SIZE")]
    #[serde(alias = "reserve_memory")]
    reserve_memory: Option<String>,
    /// Start no VM, snapshot, build or restore with less disk free than this [default: 1G]
    #[arg(long, env = "POSTERN_RESERVE_DISK", value_name = "SIZE")]
    #[serde(alias = "reserve_disk")]
    reserve_disk: Option<String>,
    /// A TOML file whose keys are these flags
    #[arg(long, env = "POSTERN_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

pub struct Config {
    pub listen: SocketAddr,
    pub domain: String,
    pub worker: Option<WorkerKind>,
    public_url: Option<Uri>,
    api_url: Option<Uri>,
    pub require_private: bool,
    pub resolvers: Vec<SocketAddr>,
    pub upstream_ca: Vec<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub default_policy: String,
    pub ceiling: Option<String>,
    pub log_file: Option<PathBuf>,
    pub database: Option<String>,
    pub backup_store: Option<String>,
    pub retention: Retention,
    pub reserves: Reserves,
}

/// How the gateway is reached, once its port is known.
pub struct Addresses {
    pub local_url: String,
    pub api_url: String,
    pub scheme: String,
    /// With the port, unless it is the scheme's own.
    pub domain: String,
}

impl Options {
    pub fn resolve(self) -> Result<Config> {
        let file = match &self.config {
            Some(path) => Options::read(path)?,
            None => Options::default(),
        };
        let either = |flags: Vec<String>, file| if flags.is_empty() { file } else { flags };
        let listen = self.listen.or(file.listen);
        let listen = listen.as_deref().unwrap_or(DEFAULT_LISTEN);
        let public_url = self.public_url.or(file.public_url);
        let public_url = public_url
            .as_deref()
            .map(origin)
            .transpose()
            .context("--public-url")?;
        let api_url = self.api_url.or(file.api_url);
        let public_host = public_url.as_ref().and_then(Uri::host).map(str::to_owned);
        let domain = self.domain.or(file.domain).or(public_host);
        let domain = domain.as_deref().unwrap_or("localhost");
        let resolvers = either(self.resolver, file.resolver);
        let upstream_ca = either(self.upstream_ca, file.upstream_ca);
        let upstream_proxy = self.upstream_proxy.or(file.upstream_proxy);
        Ok(Config {
            listen: (listen.parse()).map_err(|_| {
                anyhow!(
                    "--listen takes an IP address and port, like {DEFAULT_LISTEN}, not {listen:?}"
                )
            })?,
            domain: (domain.parse::<Hostname>())
                .map_err(|_| anyhow!("--domain takes a DNS name with no port, not {domain:?}"))?
                .to_string(),
            worker: worker(self.worker.or(file.worker).as_deref())?,
            public_url,
            api_url: api_url
                .as_deref()
                .map(origin)
                .transpose()
                .context("--api-url")?,
            require_private: self
                .require_private
                .or(file.require_private)
                .unwrap_or(false),
            resolvers: resolvers
                .iter()
                .map(|r| resolver(r))
                .collect::<Result<_>>()?,
            upstream_ca: upstream_ca.into_iter().map(PathBuf::from).collect(),
            upstream_proxy: (upstream_proxy.map(|url| url.parse()).transpose())
                .map_err(|error| anyhow!("--upstream-proxy: {error}"))?,
            default_policy: (self.default_policy.or(file.default_policy)).unwrap_or("open".into()),
            ceiling: self.ceiling.or(file.ceiling),
            log_file: self.log_file.or(file.log_file).map(PathBuf::from),
            database: self.database.or(file.database),
            backup_store: self.backup_store.or(file.backup_store),
            retention: Retention {
                count: self.keep_versions.or(file.keep_versions).unwrap_or(10),
                age: period("--keep-for", self.keep_for.or(file.keep_for), "30d")?,
                memory: period(
                    "--memory-expiry",
                    self.memory_expiry.or(file.memory_expiry),
                    "14d",
                )?,
            },
            reserves: Reserves {
                memory: size(
                    "--reserve-memory",
                    self.reserve_memory.or(file.reserve_memory),
                    "512M",
                )?,
                disk: size(
                    "--reserve-disk",
                    self.reserve_disk.or(file.reserve_disk),
                    "1G",
                )?,
            },
        })
    }

    /// Paths in the file are relative to it, since a service's working folder is arbitrary.
    fn read(path: &Path) -> Result<Options> {
        let step = || format!("cannot use the config file {}", path.display());
        let bytes = std::fs::read(path).with_context(step)?;
        let text = String::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'));
        let text = text
            .context("it is not UTF-8; save it as that")
            .with_context(step)?;
        let text = text.trim_start_matches('\u{feff}');
        // The parser's own message quotes the line, which may hold a password.
        let explain = |error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().matches('\n').count() + 1;
            anyhow!(
                "line {line}: {} (the format is TOML: key = \"value\")",
                error.message()
            )
        };
        let mut options: Options = toml::from_str(text).map_err(explain).with_context(step)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let policies = [&mut options.default_policy, &mut options.ceiling];
        let policies = policies.into_iter().flatten();
        let policy_files = policies.filter(|policy| crate::cli::names_a_file(policy, folder));
        for file in policy_files
            .chain(&mut options.upstream_ca)
            .chain(&mut options.log_file)
        {
            *file = folder.join(&*file).to_string_lossy().into_owned();
        }
        Ok(options)
    }
}

impl Config {
    pub fn addresses(&self, bound: SocketAddr) -> Addresses {
        let mut local = bound;
        match bound.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => local.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(ip) if ip.is_unspecified() => local.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let local_url = format!("http://{local}");
        let (scheme, port) = match &self.public_url {
            Some(url) => (url.scheme_str().unwrap_or("http"), url.port_u16()),
            None => ("http", Some(bound.port()).filter(|port| *port != 80)),
        };
        let api_url = self.api_url.as_ref().or(self.public_url.as_ref());
        let api_url = api_url.map(|url| url.to_string().trim_end_matches('/').to_owned());
        Addresses {
            api_url: api_url.unwrap_or_else(|| local_url.clone()),
            local_url,
            scheme: scheme.to_owned(),
            domain: match port {
                Some(port) => format!("{}:{port}", self.domain),
                None => self.domain.clone(),
            },
        }
    }
}

/// A URL that is only a scheme, a host and perhaps a port.
pub fn origin(text: &str) -> Result<Uri> {
    let url: Uri = text.parse().unwrap_or_default();
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.path() == "/"
            && url.query().is_none()
            && !text.contains('@'),
        "expected a URL with no path or user, like https://postern.example.com"
    );
    Ok(url)
}

fn period(flag: &str, given: Option<String>, default: &str) -> Result<Option<Duration>> {
    let limit = units::limit(given.as_deref().unwrap_or(default));
    Ok(limit
        .map_err(|problem| anyhow!("{flag}: {problem}"))?
        .duration())
}

fn size(flag: &str, given: Option<String>, default: &str) -> Result<u64> {
    let mib = units::mebibytes(given.as_deref().unwrap_or(default));
    Ok(u64::from(mib.map_err(|problem| anyhow!("{flag}: {problem}"))?) << 20)
}

fn worker(text: Option<&str>) -> Result<Option<WorkerKind>> {
    match text {
        None | Some("auto") => Ok(None),
        Some(text) => match text.parse() {
            Ok(kind) => Ok(Some(kind)),
            Err(_) => bail!("--worker takes auto, kvm or emulated, not {text:?}"),
        },
    }
}

fn resolver(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let on_dns_port = |ip| SocketAddr::new(ip, 53);
    (text.parse().or_else(|_| text.parse().map(on_dns_port)))
        .map_err(|_| anyhow!("--resolver takes IP or IP:PORT, not {text:?}"))
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Given {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Given::deserialize(deserializer)? {
        Given::One(one) => vec![one],
        Given::Many(many) => many,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_file(text: &str, flags: Options) -> Result<Config> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("postern.toml");
        std::fs::write(&path, text).unwrap();
        let config = Some(path);
        Options { config, ..flags }.resolve()
    }

    #[test]
    fn a_flag_beats_the_file_and_the_file_beats_the_default() {
        let text = "\u{feff}listen = '127.0.0.1:1'\r\ndomain = 'Boxes.Example.Test'\r\n\
                    resolver = '192.0.2.53'\r\nupstream_ca = ['ca.pem']\r\nceiling = 'none'\r\n";
        let listen = Some("127.0.0.1:2".into());
        let config = with_file(
            text,
            Options {
                listen,
                ..Options::default()
            },
        )
        .unwrap();
        assert_eq!(config.listen.port(), 2);
        assert_eq!(config.domain, "boxes.example.test");
        assert_eq!(config.resolvers, ["192.0.2.53:53".parse().unwrap()]);
        assert!(config.upstream_ca[0].is_absolute());
        assert_eq!(config.ceiling.as_deref(), Some("none"));
        assert_eq!(config.default_policy, "open");
    }

    #[test]
    fn an_unknown_key_is_refused_with_its_line_but_without_its_value() {
        let text = "domain = 'a.test'\nupstream-prxy = 'http://me:hunter2@proxy.example.test'\n";
        let error = format!("{:#}", with_file(text, Options::default()).err().unwrap());
        assert!(
            error.contains("line 2") && error.contains("upstream-prxy"),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn links_follow_the_public_url() {
        let text = "public-url = 'https://boxes.example.test'";
        let config = with_file(text, Options::default()).unwrap();
        let addresses = config.addresses("0.0.0.0:7070".parse().unwrap());
        assert_eq!(addresses.scheme, "https");
        assert_eq!(addresses.domain, "boxes.example.test");
        assert_eq!(addresses.api_url, "https://boxes.example.test");
        assert_eq!(addresses.local_url, "http://127.0.0.1:7070");
    }
}
