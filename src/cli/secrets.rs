//! `postern secret`.

use std::io::{BufRead, IsTerminal, Read, stdin};

use anyhow::{Context, Result};
use http::Method;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use postern_api::wire;
use serde::Serialize;
use zeroize::Zeroizing;

use super::client::{Client, encode};
use super::output::{self, Format};

/// Above the gateway's own limit, so that it is the gateway that explains.
const MOST_READ: u64 = 64 * 1024;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a secret, read from stdin; it is never shown again
    Set {
        name: String,
        /// A host that it may be sent to, or *.DOMAIN; repeatable
        #[arg(long, required = true, num_args = 1..)]
        host: Vec<String>,
    },
    /// List secrets and their hosts
    Ls(Format),
    /// Delete a secret; requests that need it then fail
    Rm { name: String },
}

#[derive(Serialize)]
struct NewSecret<'a> {
    value: &'a str,
    hosts: &'a [String],
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let path = |name: &str| format!("/secrets/{}", encode(name));
        match self {
            Command::Set { name, host } => {
                let text = read_value()
                    .await
                    .context("cannot read the secret from stdin")?;
                // `echo` and editors add a line end, and some a byte-order mark.
                let value = text
                    .trim_start_matches('\u{feff}')
                    .trim_end_matches(['\r', '\n']);
                let secret = NewSecret {
                    value,
                    hosts: &host,
                };
                client
                    .submit(Method::PUT, &path(&name), &secret)
                    .await
                    .map(drop)
            }
            Command::Ls(format) => {
                let secrets: Vec<wire::SecretListing> = client.get("/secrets").await?;
                if format.json {
                    return output::print_json(&secrets);
                }
                let row = |s: wire::SecretListing| {
                    [s.name, s.hosts.join(","), output::time(s.updated_at)]
                };
                output::print_table(
                    ["NAME", "HOSTS", "UPDATED"],
                    secrets.into_iter().map(row).collect(),
                )
            }
            Command::Rm { name } => client.act(Method::DELETE, &path(&name)).await.map(drop),
        }
    }
}

async fn read_value() -> Result<Zeroizing<String>> {
    if !stdin().is_terminal() {
        let mut value = Zeroizing::new(String::new());
        stdin().take(MOST_READ).read_to_string(&mut value)?;
        return Ok(value);
    }
    let normal = tcgetattr(stdin())?;
    let mut silent = normal.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    tcsetattr(stdin(), SetArg::TCSANOW, &silent)?;
    eprint!("Value (hidden): ");
    let typed = tokio::task::spawn_blocking(|| {
        let mut value = Zeroizing::new(String::new());
        stdin().lock().read_line(&mut value).map(|_| value)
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
