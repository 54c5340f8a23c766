//! `postern secret`.

use std::io::{BufRead, IsTerminal, Read, stdin};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use postern_api::wire::{self, SecretSource, VaultSource};
use postern_broker::Secret;
use postern_netpolicy::Policy;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::json;
use zeroize::Zeroizing;

use super::client::{Client, encode};
use super::output::{self, Format};
use super::owners::ListOptions;
use super::personal::Start;

/// Above the gateway's own limit, so that it is the gateway that explains.
const MAX_READ: u64 = 64 * 1024;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a secret, read from stdin; it is never shown again
    Set(Box<Set>),
    /// List secrets and their hosts
    Ls(ListOptions),
    /// Delete a secret; requests that need it then fail
    Rm { name: String },
}

#[derive(clap::Args)]
pub struct Set {
    name: String,
    /// A host that it may be sent to, or *.DOMAIN; repeatable [default, for a provider's name: its hosts]
    #[arg(long, num_args = 1..)]
    host: Vec<String>,
    /// Read it from this file on the gateway's host, for every request
    #[arg(long, value_name = "PATH", conflicts_with = "vault")]
    file: Option<PathBuf>,
    /// Read it from this KV entry of Vault or OpenBao; stdin then gives Vault's token
    #[arg(long, value_name = "URL", requires = "field")]
    vault: Option<String>,
    /// The field of the Vault entry
    #[arg(long, requires = "vault")]
    field: Option<String>,
    /// The Vault namespace
    #[arg(long, requires = "vault")]
    namespace: Option<String>,
    /// Read Vault's token from this file on the gateway's host
    #[arg(long, value_name = "PATH", requires = "vault")]
    token_file: Option<PathBuf>,
    /// Reuse Vault's answer for this long [default: ask for every request]
    #[arg(long, value_name = "DUR", requires = "vault", value_parser = crate::units::duration)]
    cache: Option<Duration>,
}

#[derive(Serialize)]
struct NewSecret<'a> {
    value: &'a str,
    hosts: &'a [String],
    source: SecretSource,
}

impl Set {
    async fn run(self, client: &Client) -> Result<()> {
        let hosts = self.hosts()?;
        let source = self.source()?;
        let prompt = if self.vault.is_some() {
            "Vault's token"
        } else {
            "Value"
        };
        let text = match self.file.or(self.token_file) {
            Some(_) => Zeroizing::default(),
            None => (read_value(prompt).await).context("cannot read the secret from stdin")?,
        };
        let value = Secret::from_text(text.as_bytes());
        let secret = NewSecret {
            value: str::from_utf8(value.expose())?,
            hosts: &hosts,
            source,
        };
        client
            .submit(Method::PUT, &path(&self.name), &secret)
            .await?;
        if secret.source == SecretSource::Store && value.is_short() {
            eprintln!(
                "Warning: the secret is so short that ordinary data could hold it, so replies are \
                 masked only where they show the whole credential; prefer a long random one."
            );
        }
        if secret.value.contains('\n') {
            eprintln!("Note: the secret has several lines, so no header can carry it.");
        }
        if self.vault.is_some_and(|url| url.starts_with("http://")) {
            eprintln!("Warning: Vault's token and the secret travel unencrypted; prefer https://.");
        }
        Ok(())
    }

    fn hosts(&self) -> Result<Vec<String>> {
        if !self.host.is_empty() {
            return Ok(self.host.clone());
        }
        let name = self.name.rsplit('/').next().unwrap_or_default();
        let hosts = Policy::provider(name).and_then(|it| it.hosts_by_secret().remove(name));
        hosts.map(Vec::from_iter).with_context(|| {
            let providers = Policy::provider_names().join(", ");
            format!("give the hosts that it may be sent to with --host; only {providers} need none")
        })
    }

    fn source(&self) -> Result<SecretSource> {
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        if let Some(path) = absolute(&self.file)? {
            return Ok(SecretSource::File { path });
        }
        let Some((url, field)) = self.vault.clone().zip(self.field.clone()) else {
            return Ok(SecretSource::Store);
        };
        let cache = self.cache.unwrap_or_default().as_secs();
        Ok(SecretSource::Vault(VaultSource {
            url,
            field,
            namespace: self.namespace.clone(),
            token_file: absolute(&self.token_file)?,
            cache_seconds: cache.try_into().context("--cache is too long")?,
        }))
    }
}

fn path(name: &str) -> String {
    format!("/secrets/{}", encode(name))
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment;
        match self {
            Command::Set(set) => set.run(&Client::find(Start::Always)?).await,
            Command::Ls(ListOptions { owners, format }) => {
                list(client()?.get(&owners.added_to("/secrets")).await?, format)
            }
            Command::Rm { name } => client()?.delete(&path(&name)).await.map(drop),
        }
    }
}

fn list(secrets: Vec<wire::SecretListing>, format: Format) -> Result<()> {
    if format.json {
        let row = |it: wire::SecretListing| json!({"name": it.name, "hosts": it.hosts, "source": it.source, "updated": it.updated_at});
        return output::print_json(&Vec::from_iter(secrets.into_iter().map(row)));
    }
    let row = |it: wire::SecretListing| {
        let hosts = match &it.hosts[..] {
            [] => "(header rules)".into(),
            hosts => hosts.join(","),
        };
        let source = match it.source {
            SecretSource::Store => "stored".into(),
            SecretSource::File { path } => path.display().to_string(),
            SecretSource::Vault(vault) => format!("{}#{}", vault.url, vault.field),
        };
        [it.name, hosts, source, output::time(it.updated_at)]
    };
    let header = ["NAME", "HOSTS", "SOURCE", "UPDATED"];
    output::print_table(header, secrets, row)
}

pub async fn read_value(prompt: &str) -> Result<Zeroizing<String>> {
    if !stdin().is_terminal() {
        let mut value = Zeroizing::new(String::new());
        stdin().take(MAX_READ).read_to_string(&mut value)?;
        return Ok(value);
    }
    let normal = tcgetattr(stdin())?;
    let mut silent = normal.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    tcsetattr(stdin(), SetArg::TCSANOW, &silent)?;
    eprint!("{prompt} (hidden): ");
    let typed = tokio::task::spawn_blocking(|| {
        let mut value = Zeroizing::new(String::new());
        let mut input = stdin().lock().take(MAX_READ);
        // The rest of a pasted key would otherwise go to the shell, and into its history.
        while input.read_line(&mut value)? > 0 && is_unfinished(&value) {}
        std::io::Result::Ok(value)
    });
    // Ctrl-C must not leave the terminal silent.
    let typed = tokio::select! {
        typed = typed => Some(typed),
        _ = tokio::signal::ctrl_c() => None,
    };
    tcsetattr(stdin(), SetArg::TCSANOW, &normal)?;
    eprintln!();
    Ok(typed.context("interrupted")???)
}

/// Whether it is the start of a PEM block or a JSON object.
fn is_unfinished(text: &str) -> bool {
    let is_open_json = || serde_json::from_str::<IgnoredAny>(text).is_err_and(|it| it.is_eof());
    text.matches("-----BEGIN ").count() > text.matches("-----END ").count()
        || (text.starts_with('{') && is_open_json())
}
