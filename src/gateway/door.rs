//! The front door's share of the settings: TLS, proxies, frames, waking and limits.

use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use http::Uri;
use postern_broker::Authority;
use postern_certificates::{Acme, Certificates, SharedStore, Solver, Source};
use postern_proxy::{Limits, PublicUrl, Settings, WakeRules};
use postern_store::{Store, StoreError};
use zeroize::Zeroizing;

use super::config::{Config, Options, period};
use crate::home::Home;

pub struct Door {
    settings: Settings,
    source: Option<Source>,
}

impl Door {
    pub(super) fn resolve(flags: &Options, file: &Options) -> Result<Door> {
        let list = |field: fn(&Options) -> &Vec<String>| {
            let given = if field(flags).is_empty() { file } else { flags };
            field(given).iter().map(|item| item.trim())
        };
        let count = |field: fn(&Options) -> Option<NonZeroUsize>, default| {
            field(flags)
                .or(field(file))
                .map_or(default, NonZeroUsize::get)
        };
        let range = |text: &str| {
            let range = text
                .parse()
                .or_else(|_| text.parse::<IpAddr>().map(Into::into));
            range.map_err(|_| anyhow!("--trusted-proxy takes an IP address or range, not {text:?}"))
        };
        let ancestor = |text: &str| {
            let ancestor = text.parse();
            ancestor.map_err(|wanted| anyhow!("--frame-ancestor takes {wanted}, not {text:?}"))
        };
        let path = |text: &str| {
            ensure!(
                text.starts_with('/') && !text.trim_end_matches('*').contains(['*', '?']),
                "--no-wake-path takes a path like /robots.txt or /status/*, not {text:?}"
            );
            Ok(text.to_owned())
        };
        let agent = |text: &str| {
            ensure!(
                !text.is_empty(),
                "--no-wake-agent takes a part of a User-Agent, like UptimeRobot"
            );
            Ok(text.to_owned())
        };
        let (waking, limits) = (WakeRules::default(), Limits::default());
        let page_after = flags
            .wake_page_after
            .clone()
            .or(file.wake_page_after.clone());
        let settings = Settings {
            trusted_proxies: list(|o| &o.trusted_proxy)
                .map(range)
                .collect::<Result<_>>()?,
            frame_ancestors: list(|o| &o.frame_ancestor)
                .map(ancestor)
                .collect::<Result<_>>()?,
            waking: WakeRules {
                queue: count(|o| o.wake_queue, waking.queue),
                per_minute: flags
                    .wake_rate
                    .or(file.wake_rate)
                    .map_or(waking.per_minute, NonZeroU32::new),
                page_after: period("--wake-page-after", page_after, "2s")?,
                ignored_paths: list(|o| &o.no_wake_path).map(path).collect::<Result<_>>()?,
                ignored_agents: list(|o| &o.no_wake_agent)
                    .map(agent)
                    .collect::<Result<_>>()?,
            },
            limits: Limits {
                connections: count(|o| o.max_connections, limits.connections),
                connections_per_client: count(
                    |o| o.max_client_connections,
                    limits.connections_per_client,
                ),
                ..limits
            },
            ..Settings::default()
        };
        let source = source(flags, file)?;
        Ok(Door { settings, source })
    }

    pub fn has_tls(&self) -> bool {
        self.source.is_some()
    }
}

fn source(flags: &Options, file: &Options) -> Result<Option<Source>> {
    let one = |field: fn(&Options) -> &Option<String>| field(flags).clone().or(field(file).clone());
    let files = match (one(|o| &o.tls_cert), one(|o| &o.tls_key)) {
        (Some(chain), Some(key)) => Some(Source::Files {
            chain: chain.into(),
            key: key.into(),
        }),
        (None, None) => None,
        _ => bail!("give both --tls-cert and --tls-key"),
    };
    let email = one(|o| &o.acme_email);
    let solver = (
        one(|o| &o.acme_dns_server),
        one(|o| &o.acme_tsig_key),
        one(|o| &o.acme_hook),
    );
    let Some(directory) = one(|o| &o.acme_directory) else {
        ensure!(
            email.is_none() && solver == (None, None, None),
            "the --acme-* settings need --acme-directory, the URL of a certificate authority"
        );
        return Ok(files);
    };
    ensure!(
        files.is_none(),
        "give --tls-cert or --acme-directory, not both"
    );
    let solver = match solver {
        (Some(server), Some(key_file), None) => Solver::Rfc2136 {
            server,
            key_file: key_file.into(),
        },
        (None, None, Some(hook)) => Solver::Hook(hook.into()),
        _ => bail!(
            "--acme-directory needs either --acme-dns-server with --acme-tsig-key, or --acme-hook"
        ),
    };
    Ok(Some(Source::Acme(Acme {
        directory,
        email,
        extra_roots: Vec::new(),
        resolvers: Vec::new(),
        solver,
    })))
}

/// `None` without TLS.
pub(super) async fn certificates(
    config: &Config,
    home: &Home,
) -> Result<Option<Arc<Certificates>>> {
    let Some(mut source) = config.door.source.clone() else {
        return Ok(None);
    };
    if let Source::Acme(acme) = &mut source {
        acme.extra_roots.clone_from(&config.upstream_ca);
        acme.resolvers.clone_from(&config.resolvers);
    }
    let folder = home.path().join("certificates");
    Certificates::start(source, certified_names(config), folder, config.node.is_node)
        .await
        .map(Some)
}

/// What signs for port URLs, unless the gateway or a proxy before it has a certificate.
pub(super) fn port_authority(config: &Config, home: &Home) -> Result<Option<Authority>> {
    if config.door.has_tls() || config.public_url.as_ref().is_some_and(is_https) {
        return Ok(None);
    }
    Ok(Some(Authority::open(&home.path().join("ca"))?))
}

/// Call once the gateway has joined its cluster, if it has one.
pub(super) fn share(certificates: &Certificates, store: &Arc<Store>) {
    certificates.share_through(Arc::new(InDatabase(store.clone())));
}

struct InDatabase(Arc<Store>);

impl SharedStore for InDatabase {
    fn load<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Zeroizing<Vec<u8>>>>> {
        Box::pin(async move {
            match self.0.shared(name).await {
                // A node's own certificate, or the next order, replaces it.
                Err(StoreError::Damaged(_)) => Ok(None),
                loaded => Ok(loaded?),
            }
        })
    }

    fn save<'a>(&'a self, name: &'a str, content: &'a [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { Ok(self.0.share(name, content).await?) })
    }

    fn try_lock<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Box<dyn Send>>>> {
        Box::pin(async move { Ok(self.0.try_lock(name).await?.map(|it| Box::new(it) as _)) })
    }
}

pub(super) async fn check(config: &Config) -> Result<()> {
    match &config.door.source {
        Some(source) => source.check(&certified_names(config)).await,
        None => Ok(()),
    }
}

fn certified_names(config: &Config) -> Vec<String> {
    let domain = &config.domain;
    let mut names = vec![domain.clone(), format!("*.{domain}")];
    let api_url = config.api_url.as_ref().filter(|url| is_https(url));
    if let Some(host) = api_url.and_then(Uri::host).map(str::to_ascii_lowercase) {
        let is_covered =
            host == *domain || host.split_once('.').is_some_and(|(_, rest)| rest == domain);
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if !is_covered && !is_address {
            names.push(host);
        }
    }
    names
}

pub(super) fn settings(
    config: &Config,
    certificates: Option<Arc<Certificates>>,
    authority: Option<Authority>,
) -> Settings {
    Settings {
        fallback_certificates: authority.map(|it| it.into_resolver(&config.domain)),
        certificates: certificates.map(|certificates| certificates as _),
        public_url: config.public_url.as_ref().map(|url| PublicUrl {
            is_https: is_https(url),
            port: url.port_u16(),
        }),
        ..config.door.settings.clone()
    }
}

fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}
