//! The flags of `postern up`, each of which is also a variable and a key of the config file.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::BoolishValueParser;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::personal::LastStart;
use super::policy_files::names_a_file;
use crate::home::Xdg;
use crate::{rootless, units};

/// In an ordinary user's folder of settings.
pub const CONFIG_FILE: &str = "postern.toml";

#[derive(clap::Args, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// The address for the API and all port URLs [default: 127.0.0.1:7070]
    #[arg(long, env = "POSTERN_LISTEN", value_name = "IP:PORT")]
    pub(super) listen: Option<String>,
    /// Port URLs are PORT-ID.DOMAIN [default: localhost]
    #[arg(long, env = "POSTERN_DOMAIN")]
    pub(super) domain: Option<String>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "POSTERN_WORKER", value_name = "auto|kvm|emulated")]
    pub(super) worker: Option<String>,
    /// How users reach port URLs behind a load balancer, such as https://sandboxes.example.com
    #[arg(long, env = "POSTERN_PUBLIC_URL", value_name = "URL")]
    #[serde(alias = "public_url")]
    pub(super) public_url: Option<String>,
    /// How users reach the API [default: the public URL]
    #[arg(long, env = "POSTERN_API_URL", value_name = "URL")]
    #[serde(alias = "api_url")]
    pub(super) api_url: Option<String>,
    /// Where others discover the keys of identity tokens [default: the API's URL]
    #[arg(long, env = "POSTERN_ISSUER", value_name = "URL")]
    pub(super) issuer: Option<String>,
    /// Make every sandbox's port URLs need a token
    #[arg(long, env = "POSTERN_REQUIRE_PRIVATE", value_name = "BOOL", num_args = 0..=1,
          require_equals = true, default_missing_value = "true",
          value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[serde(alias = "require_private")]
    pub(super) require_private: Option<bool>,
    /// An upstream DNS server; repeatable [default: the host's]
    #[arg(
        long,
        env = "POSTERN_RESOLVER",
        value_name = "IP[:PORT]",
        value_delimiter = ','
    )]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) resolver: Vec<String>,
    /// A PEM file of roots to trust beside the public ones; repeatable
    #[arg(long, env = "POSTERN_UPSTREAM_CA", value_name = "FILE")]
    #[serde(alias = "upstream_ca", deserialize_with = "one_or_many")]
    pub(super) upstream_ca: Vec<String>,
    /// An HTTP proxy that outbound TCP goes through
    #[arg(
        long,
        env = "POSTERN_UPSTREAM_PROXY",
        value_name = "URL",
        hide_env_values = true
    )]
    #[serde(alias = "upstream_proxy")]
    pub(super) upstream_proxy: Option<String>,
    /// Ask the upstream proxy for names and not addresses, and let it resolve what DNS here cannot
    #[arg(long, env = "POSTERN_UPSTREAM_PROXY_BY_NAME", value_name = "BOOL", num_args = 0..=1,
          require_equals = true, default_missing_value = "true",
          value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[serde(alias = "upstream_proxy_by_name")]
    pub(super) upstream_proxy_by_name: Option<bool>,
    /// The policy of sandboxes made without one [default: open]
    #[arg(long, env = "POSTERN_DEFAULT_POLICY", value_name = "POLICY")]
    #[serde(alias = "default_policy")]
    pub(super) default_policy: Option<String>,
    /// A policy that must also allow everything that any sandbox does
    #[arg(long, env = "POSTERN_CEILING", value_name = "POLICY")]
    pub(super) ceiling: Option<String>,
    /// Also append every decision to this JSON Lines file, for a SIEM
    #[arg(long, env = "POSTERN_LOG_FILE", value_name = "FILE")]
    #[serde(alias = "log_file")]
    pub(super) log_file: Option<String>,
    /// Of --log-file [default: postern]
    #[arg(long, env = "POSTERN_LOG_FORMAT", value_name = "postern|ocsf")]
    #[serde(alias = "log_format")]
    pub(super) log_format: Option<String>,
    /// How long traffic waits for a person, where its policy asks [default: 90s]
    #[arg(long, env = "POSTERN_APPROVAL_WAIT", value_name = "DUR")]
    #[serde(alias = "approval_wait")]
    pub(super) approval_wait: Option<String>,
    /// Gets a signed POST for each request that begins to wait for a person
    #[arg(
        long,
        env = "POSTERN_APPROVAL_WEBHOOK",
        value_name = "URL",
        hide_env_values = true
    )]
    #[serde(alias = "approval_webhook")]
    pub(super) approval_webhook: Option<String>,
    /// sqlite:///PATH or postgres://USER@HOST/DATABASE [default: SQLite in POSTERN_HOME]
    #[arg(
        long,
        env = "POSTERN_DATABASE",
        value_name = "URL",
        hide_env_values = true
    )]
    pub(super) database: Option<String>,
    /// Where backups and a cluster's layers go: s3://BUCKET[/PREFIX], with the usual AWS_* variables, or file:///FOLDER
    #[arg(long, env = "POSTERN_BACKUP_STORE", value_name = "URL")]
    #[serde(alias = "backup_store")]
    pub(super) backup_store: Option<String>,
    /// Where volumes live; in a cluster, a filesystem that all nodes mount [default: in the home]
    #[arg(long, env = "POSTERN_VOLUME_DIR", value_name = "DIR")]
    pub(super) volume_dir: Option<String>,
    /// In a cluster, where the other nodes reach this one [default: from --listen]
    #[arg(long, env = "POSTERN_ADVERTISE", value_name = "HOST[:PORT]")]
    pub(super) advertise: Option<String>,
    /// In a cluster, what `postern node ls` calls this node [default: the host's name]
    #[arg(long, env = "POSTERN_NODE_NAME", value_name = "NAME")]
    #[serde(alias = "node_name")]
    pub(super) node_name: Option<String>,
    /// In a cluster, how long a silent node keeps its sandboxes [default: 30s]
    #[arg(long, env = "POSTERN_LEASE", value_name = "DUR")]
    pub(super) lease: Option<String>,
    /// How many automatic versions each sandbox keeps [default: 10]
    #[arg(long, env = "POSTERN_KEEP_VERSIONS", value_name = "N")]
    #[serde(alias = "keep_versions")]
    pub(super) keep_versions: Option<usize>,
    /// How long automatic versions are kept [default: 30d]
    #[arg(long, env = "POSTERN_KEEP_FOR", value_name = "DUR|never")]
    #[serde(alias = "keep_for")]
    pub(super) keep_for: Option<String>,
    /// A sandbox that has been frozen, not paused, this long keeps only its disk [default: 14d]
    #[arg(long, env = "POSTERN_MEMORY_EXPIRY", value_name = "DUR|never")]
    #[serde(alias = "memory_expiry")]
    pub(super) memory_expiry: Option<String>,
    /// How often running sandboxes are saved, unless they were created with a period [default: 5m in a cluster, else never]
    #[arg(long, env = "POSTERN_SNAPSHOT_EVERY", value_name = "DUR|never")]
    #[serde(alias = "snapshot_every")]
    pub(super) snapshot_every: Option<String>,
    /// The memory that guests must leave the host; below it the idlest is frozen [default: 512M]
    #[arg(long, env = "POSTERN_RESERVE_MEMORY", value_name = "SIZE")]
    #[serde(alias = "reserve_memory")]
    pub(super) reserve_memory: Option<String>,
    /// The disk that guests must leave the host; below it those that write wait [default: 1G]
    #[arg(long, env = "POSTERN_RESERVE_DISK", value_name = "SIZE")]
    #[serde(alias = "reserve_disk")]
    pub(super) reserve_disk: Option<String>,
    /// What each VM may read from its disk in a second [default: 2G]
    #[arg(long, env = "POSTERN_DISK_READ_RATE", value_name = "SIZE")]
    #[serde(alias = "disk_read_rate")]
    pub(super) disk_read_rate: Option<String>,
    /// What each VM may write to its disk in a second [default: 100M]
    #[arg(long, env = "POSTERN_DISK_WRITE_RATE", value_name = "SIZE")]
    #[serde(alias = "disk_write_rate")]
    pub(super) disk_write_rate: Option<String>,
    /// The requests that each VM may make of its disk in a second [default: 20000]
    #[arg(long, env = "POSTERN_DISK_IOPS", value_name = "N")]
    #[serde(alias = "disk_iops")]
    pub(super) disk_iops: Option<NonZeroU32>,
    /// A load balancer whose X-Forwarded-* headers are believed; repeatable
    #[arg(
        long,
        env = "POSTERN_TRUSTED_PROXY",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    #[serde(alias = "trusted_proxy", deserialize_with = "one_or_many")]
    pub(super) trusted_proxy: Vec<String>,
    /// A site that may show private port URLs in a frame; repeatable
    #[arg(
        long,
        env = "POSTERN_FRAME_ANCESTOR",
        value_name = "ORIGIN",
        value_delimiter = ','
    )]
    #[serde(alias = "frame_ancestor", deserialize_with = "one_or_many")]
    pub(super) frame_ancestor: Vec<String>,
    /// Serve HTTPS with this PEM chain for DOMAIN and *.DOMAIN; reloaded when it changes
    #[arg(long, env = "POSTERN_TLS_CERT", value_name = "FILE")]
    #[serde(alias = "tls_cert")]
    pub(super) tls_cert: Option<String>,
    /// The PEM key of --tls-cert
    #[arg(long, env = "POSTERN_TLS_KEY", value_name = "FILE")]
    #[serde(alias = "tls_key")]
    pub(super) tls_key: Option<String>,
    /// Serve HTTPS with a certificate from this ACME server, renewed automatically
    #[arg(long, env = "POSTERN_ACME_DIRECTORY", value_name = "URL")]
    #[serde(alias = "acme_directory")]
    pub(super) acme_directory: Option<String>,
    /// The contact of the ACME account
    #[arg(long, env = "POSTERN_ACME_EMAIL", value_name = "ADDRESS")]
    #[serde(alias = "acme_email")]
    pub(super) acme_email: Option<String>,
    /// The DNS server that takes ACME challenges as RFC 2136 updates
    #[arg(long, env = "POSTERN_ACME_DNS_SERVER", value_name = "HOST[:PORT]")]
    #[serde(alias = "acme_dns_server")]
    pub(super) acme_dns_server: Option<String>,
    /// The TSIG key that signs those updates
    #[arg(long, env = "POSTERN_ACME_TSIG_KEY", value_name = "FILE")]
    #[serde(alias = "acme_tsig_key")]
    pub(super) acme_tsig_key: Option<String>,
    /// A program that publishes ACME challenges, in place of --acme-dns-server
    #[arg(long, env = "POSTERN_ACME_HOOK", value_name = "FILE")]
    #[serde(alias = "acme_hook")]
    pub(super) acme_hook: Option<String>,
    /// A path that neither wakes a sandbox nor keeps it awake; may end in *; repeatable
    #[arg(
        long,
        env = "POSTERN_NO_WAKE_PATH",
        value_name = "PATH",
        value_delimiter = ','
    )]
    #[serde(alias = "no_wake_path", deserialize_with = "one_or_many")]
    pub(super) no_wake_path: Vec<String>,
    /// Likewise for a part of User-Agent, in any case; repeatable
    #[arg(
        long,
        env = "POSTERN_NO_WAKE_AGENT",
        value_name = "TEXT",
        value_delimiter = ','
    )]
    #[serde(alias = "no_wake_agent", deserialize_with = "one_or_many")]
    pub(super) no_wake_agent: Vec<String>,
    /// How many requests may wait for one sandbox to wake [default: 512]
    #[arg(long, env = "POSTERN_WAKE_QUEUE", value_name = "N")]
    #[serde(alias = "wake_queue")]
    pub(super) wake_queue: Option<NonZeroUsize>,
    /// How often a minute port URLs may wake one sandbox; 0 is no limit [default: 120]
    #[arg(long, env = "POSTERN_WAKE_RATE", value_name = "N")]
    #[serde(alias = "wake_rate")]
    pub(super) wake_rate: Option<u32>,
    /// Show browsers a self-refreshing page once a wake takes this long [default: 2s]
    #[arg(long, env = "POSTERN_WAKE_PAGE_AFTER", value_name = "DUR|never")]
    #[serde(alias = "wake_page_after")]
    pub(super) wake_page_after: Option<String>,
    /// How many client connections may be open [default: 16384]
    #[arg(long, env = "POSTERN_MAX_CONNECTIONS", value_name = "N")]
    #[serde(alias = "max_connections")]
    pub(super) max_connections: Option<NonZeroUsize>,
    /// How many of them from one address, but for this host and trusted proxies [default: 1024]
    #[arg(long, env = "POSTERN_MAX_CLIENT_CONNECTIONS", value_name = "N")]
    #[serde(alias = "max_client_connections")]
    pub(super) max_client_connections: Option<NonZeroUsize>,
    /// How long a personal gateway waits without a command or a running sandbox [default: 5m]
    #[arg(long, env = "POSTERN_PERSONAL_TIMEOUT", value_name = "DUR|never")]
    #[serde(alias = "personal_timeout")]
    pub(super) personal_timeout: Option<String>,
    /// Run as a command starts it: on a free port, and only until it is unused
    #[arg(long)]
    #[serde(skip)]
    pub(super) personal: bool,
    /// A TOML file whose keys are these flags [default, but for root: ~/.config/postern/postern.toml]
    #[arg(long, env = "POSTERN_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,
    /// Only check the settings and the files that they name
    #[arg(long)]
    #[serde(skip)]
    pub check: bool,
}

impl Options {
    pub(super) fn kind_of_start(&self) -> LastStart {
        if self.personal {
            LastStart::ByCommand
        } else if self.config.is_some() || json!(self) != json!(Options::default()) {
            LastStart::WithOwnSettings
        } else {
            LastStart::ByHand
        }
    }

    /// Takes from the config file each setting that no flag or variable gives.
    pub(super) fn with_file(self) -> Result<Options> {
        let users = Some(Xdg::Config.folder().join(CONFIG_FILE));
        let users =
            users.filter(|path| rootless::is_ordinary_user() && path.symlink_metadata().is_ok());
        let Some(path) = self.config.as_ref().or(users.as_ref()) else {
            return Ok(self);
        };
        let mut merged = json!(Options::read(path)?);
        let given: Map<String, Value> = serde_json::from_value(json!(self))?;
        for (key, value) in given {
            if !value.is_null() && value != json!([]) {
                merged[key] = value;
            }
        }
        Ok(serde_json::from_value(merged)?)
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
        let policy_files = policies.filter(|policy| names_a_file(policy, folder));
        for file in policy_files
            .chain(&mut options.upstream_ca)
            .chain(&mut options.log_file)
            .chain(&mut options.volume_dir)
            .chain(&mut options.tls_cert)
            .chain(&mut options.tls_key)
            .chain(&mut options.acme_tsig_key)
            .chain(&mut options.acme_hook)
        {
            *file = folder.join(&*file).to_string_lossy().into_owned();
        }
        Ok(options)
    }
}

pub(super) fn period(flag: &str, given: Option<String>, default: &str) -> Result<Option<Duration>> {
    units::duration_or_never(given.as_deref().unwrap_or(default))
        .map_err(|problem| anyhow!("{flag}: {problem}"))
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
