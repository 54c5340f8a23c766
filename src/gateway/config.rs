//! The settings of `postern up`. A flag beats a variable, which beats the config file.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::Uri;
use postern_broker::UpstreamProxy;
use postern_netpolicy::{Hostname, LogFormat};
use postern_sandboxes::{Reserves, Retention};
use postern_vmm_worker::{DiskRates, WorkerKind};

use super::ingress_settings::IngressSettings;
use super::node::NodeSettings;
use super::options::{Options, period};
use super::personal;
use super::telemetry::Signals;
use super::webhook;
use crate::home::Home;
use crate::units;

const MAX_APPROVAL_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_DISK_RATE: u64 = 1 << 40;
const DEFAULT_LISTEN: &str = "127.0.0.1:7070";

pub struct Config {
    pub listen: SocketAddr,
    pub domain: String,
    pub worker: Option<WorkerKind>,
    pub(super) public_url: Option<Uri>,
    pub(super) api_url: Option<Uri>,
    pub issuer: Option<String>,
    pub require_private: bool,
    pub resolvers: Vec<SocketAddr>,
    pub upstream_ca: Vec<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub default_policy: String,
    pub ceiling: Option<String>,
    pub log_file: Option<PathBuf>,
    pub log_format: LogFormat,
    pub signals: Signals,
    pub approval_wait: Duration,
    pub approval_webhook: Option<reqwest::Url>,
    pub database: Option<String>,
    pub backup_store: Option<String>,
    pub volume_dir: Option<PathBuf>,
    pub retention: Retention,
    pub reserves: Reserves,
    pub disk_rates: DiskRates,
    pub snapshot_every: Option<Duration>,
    /// For a personal gateway.
    pub end_when_unused: Option<Duration>,
    pub ingress: IngressSettings,
    pub(super) node: NodeSettings,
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
        let is_personal = self.personal;
        let mut options = self.with_file()?;
        if is_personal && options.listen.is_none() {
            options.listen = Some(personal::address(&Home::from_environment()).to_string());
        }
        let unused = period("--personal-timeout", options.personal_timeout.take(), "5m")?;
        let ingress = IngressSettings::resolve(&options)?;
        let node = NodeSettings::resolve(&options)?;
        let listen = options.listen.as_deref().unwrap_or(DEFAULT_LISTEN);
        let url = |given: Option<String>| given.as_deref().map(origin).transpose();
        let public_url = url(options.public_url).context("--public-url")?;
        let public_host = public_url.as_ref().and_then(Uri::host).map(str::to_owned);
        let domain = options.domain.or(public_host).unwrap_or("localhost".into());
        let by_name = options.upstream_proxy_by_name == Some(true);
        let resolvers = options.resolver.iter().map(|it| resolver(it));
        // A lost node takes its running sandboxes back to their last version.
        let usual_period = if node.is_node { "5m" } else { "never" };
        let usual = DiskRates::default();
        Ok(Config {
            upstream_proxy: upstream_proxy(options.upstream_proxy, by_name)?,
            snapshot_every: period("--snapshot-every", options.snapshot_every, usual_period)?,
            end_when_unused: unused.filter(|_| is_personal),
            ingress,
            node,
            listen: (listen.parse()).map_err(|_| {
                anyhow!(
                    "--listen takes an IP address and port, like {DEFAULT_LISTEN}, not {listen:?}"
                )
            })?,
            domain: (domain.parse::<Hostname>())
                .map_err(|_| anyhow!("--domain takes a DNS name with no port, not {domain:?}"))?
                .to_string(),
            worker: worker(options.worker.as_deref())?,
            public_url,
            api_url: url(options.api_url).context("--api-url")?,
            issuer: options.issuer.as_deref().map(issuer).transpose()?,
            require_private: options.require_private == Some(true),
            resolvers: resolvers.collect::<Result<_>>()?,
            upstream_ca: options.upstream_ca.into_iter().map(PathBuf::from).collect(),
            default_policy: options.default_policy.unwrap_or("open".into()),
            ceiling: options.ceiling,
            log_format: log_format(options.log_format.as_deref(), options.log_file.is_some())?,
            log_file: options.log_file.map(PathBuf::from),
            // The variables of the shell that happens to start a personal gateway are not meant for it.
            signals: if is_personal {
                Signals::default()
            } else {
                Signals::from_environment()?
            },
            approval_wait: approval_wait(options.approval_wait.as_deref())?,
            approval_webhook: options
                .approval_webhook
                .as_deref()
                .map(webhook::parse_url)
                .transpose()?,
            database: options.database,
            backup_store: options.backup_store,
            volume_dir: options.volume_dir.map(PathBuf::from),
            retention: Retention {
                count: options.keep_versions.unwrap_or(10),
                age: period("--keep-for", options.keep_for, "30d")?,
                memory: period("--memory-expiry", options.memory_expiry, "14d")?,
            },
            disk_rates: DiskRates {
                read_bytes: rate("--disk-read-rate", options.disk_read_rate, usual.read_bytes)?,
                written_bytes: rate(
                    "--disk-write-rate",
                    options.disk_write_rate,
                    usual.written_bytes,
                )?,
                requests: options
                    .disk_iops
                    .map_or(usual.requests, |it| it.get().into()),
            },
            reserves: Reserves {
                memory: size("--reserve-memory", options.reserve_memory, "512M")?,
                disk: size("--reserve-disk", options.reserve_disk, "1G")?,
            },
        })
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
            None if self.ingress.has_tls() => {
                ("https", Some(bound.port()).filter(|port| *port != 443))
            }
            None => ("http", Some(bound.port()).filter(|port| *port != 80)),
        };
        let api_url = self.api_url.as_ref().or(self.public_url.as_ref());
        let api_url = api_url.map(|url| url.to_string().trim_end_matches('/').to_owned());
        let domain = match port {
            Some(port) => format!("{}:{port}", self.domain),
            None => self.domain.clone(),
        };
        Addresses {
            api_url: api_url.unwrap_or_else(|| match self.ingress.has_tls() {
                true => format!("https://{domain}"),
                false => local_url.clone(),
            }),
            local_url,
            scheme: scheme.to_owned(),
            domain,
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

fn size(flag: &str, given: Option<String>, default: &str) -> Result<u64> {
    let mib = units::mebibytes(given.as_deref().unwrap_or(default));
    Ok(u64::from(mib.map_err(|problem| anyhow!("{flag}: {problem}"))?) << 20)
}

fn rate(flag: &str, given: Option<String>, default: u64) -> Result<u64> {
    match given.map_or(Ok(default), |given| size(flag, None, &given))? {
        bytes @ 1..=MAX_DISK_RATE => Ok(bytes),
        _ => Err(anyhow!(
            "{flag} takes 1M to 1024G, which is as good as no limit"
        )),
    }
}

fn log_format(given: Option<&str>, has_file: bool) -> Result<LogFormat> {
    match given {
        None | Some("postern") => Ok(LogFormat::Postern),
        Some("ocsf") if has_file => Ok(LogFormat::Ocsf),
        Some("ocsf") => Err(anyhow!("--log-format is that of --log-file; give that too")),
        Some(other) => Err(anyhow!("--log-format takes postern or ocsf, not {other:?}")),
    }
}

/// Verifiers compare it letter by letter, so it stays as it was written.
fn issuer(text: &str) -> Result<String> {
    let is_fit =
        |url: Uri| matches!(url.scheme_str(), Some("https" | "http")) && url.host().is_some();
    ensure!(
        text.parse().is_ok_and(is_fit) && !text.contains(['?', '#', '@']),
        "--issuer takes a URL with no user or query, like https://id.example.com/postern"
    );
    Ok(text.trim_end_matches('/').into())
}

fn approval_wait(given: Option<&str>) -> Result<Duration> {
    match units::duration(given.unwrap_or("90s")) {
        Ok(wait) if wait <= MAX_APPROVAL_WAIT => Ok(wait),
        Ok(_) => Err(anyhow!(
            "--approval-wait takes at most 24h; a request stays listed after its wait"
        )),
        Err(problem) => Err(anyhow!("--approval-wait: {problem}")),
    }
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

fn upstream_proxy(url: Option<String>, by_name: bool) -> Result<Option<UpstreamProxy>> {
    let Some(url) = url else {
        anyhow::ensure!(!by_name, "--upstream-proxy-by-name needs --upstream-proxy");
        return Ok(None);
    };
    let mut proxy: UpstreamProxy = url
        .parse()
        .map_err(|error| anyhow!("--upstream-proxy: {error}"))?;
    proxy.is_asked_by_name = by_name;
    Ok(Some(proxy))
}

fn resolver(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let on_dns_port = |ip| SocketAddr::new(ip, 53);
    (text.parse().or_else(|_| text.parse().map(on_dns_port)))
        .map_err(|_| anyhow!("--resolver takes IP or IP:PORT, not {text:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::ingress;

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

    #[test]
    fn with_tls_everyone_but_the_local_cli_gets_https() {
        let text = "domain = 'boxes.example.test'\ntls-cert = 'chain.pem'\ntls-key = 'key.pem'";
        let config = with_file(text, Options::default()).unwrap();
        let addresses = config.addresses("0.0.0.0:443".parse().unwrap());
        assert_eq!(addresses.scheme, "https");
        assert_eq!(addresses.domain, "boxes.example.test");
        assert_eq!(addresses.api_url, "https://boxes.example.test");
        assert_eq!(addresses.local_url, "http://127.0.0.1:443");
    }

    #[test]
    fn the_wait_before_the_waking_page_keeps_its_milliseconds() {
        for (text, expected) in [("300ms", Some(Duration::from_millis(300))), ("never", None)] {
            let text = format!("wake-page-after = '{text}'");
            let config = with_file(&text, Options::default()).unwrap();
            assert_eq!(
                ingress::settings(&config, None, None).waking.page_after,
                expected
            );
        }
    }

    #[test]
    fn settings_that_cannot_work_name_their_flag() {
        for (text, expected) in [
            ("tls-cert = 'chain.pem'", "--tls-key"),
            (
                "tls-cert = 'a'\ntls-key = 'b'\nacme-directory = 'https://ca.test'",
                "not both",
            ),
            ("acme-directory = 'https://ca.test'", "--acme-hook"),
            ("acme-email = 'ops@example.test'", "--acme-directory"),
            ("trusted-proxy = 'balancer'", "--trusted-proxy"),
            ("frame-ancestor = ['*']", "--frame-ancestor"),
            ("no-wake-path = 'robots.txt'", "--no-wake-path"),
            ("no-wake-agent = ' '", "--no-wake-agent"),
            ("wake-page-after = 'soon'", "--wake-page-after"),
            ("wake-page-after = '200years'", "say never"),
            ("wake-queue = 0", "nonzero"),
            ("lease = '1s'", "--lease"),
            ("lease = 'never'", "--lease"),
            ("advertise = 'http://a.test'", "--advertise"),
            ("advertise = '0.0.0.0'", "--advertise"),
            ("node-name = 'a b'", "--node-name"),
            ("advertise = 'a.test'", "--backup-store"),
        ] {
            let error = format!("{:#}", with_file(text, Options::default()).err().unwrap());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
