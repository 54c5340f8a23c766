//! `postern ssh` and `postern ssh-config`. OpenSSH speaks to the sandbox's agent through the API.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use super::client::{Client, sandbox_path};
use super::setup::quoted;
use super::{forward, output};

const SUFFIX: &str = ".postern";
/// The agent takes this for the template's user.
const DEFAULT_USER: &str = "default";

/// The gateway proves whom it reaches, so the host key says nothing. And the guest is not trusted:
/// it is shown no key, asks for no password, and gets no agent or display. A connection that is
/// kept for sharing would keep its sandbox awake.
const SETTINGS: [(&str, &str); 7] = [
    ("StrictHostKeyChecking", "no"),
    ("UserKnownHostsFile", "/dev/null"),
    ("LogLevel", "ERROR"),
    ("PreferredAuthentications", "none"),
    ("ForwardAgent", "no"),
    ("ForwardX11", "no"),
    ("ControlPath", "none"),
];

#[derive(clap::Args)]
pub struct Ssh {
    /// As with ssh, it may start with USER@
    #[arg(value_name = "SB")]
    sandbox: String,
    /// [default: the template's, in `base` user]
    #[arg(long)]
    user: Option<String>,
    /// Carry one SSH connection on stdin and stdout, as ssh's ProxyCommand; SB may end in .postern
    #[arg(long, conflicts_with_all = ["user", "command"])]
    stdio: bool,
    /// As with ssh, the user's shell reads these words [default: a login shell]
    #[arg(value_name = "CMD", last = true)]
    command: Vec<OsString>,
}

impl Ssh {
    pub async fn run(self) -> Result<()> {
        let (user, sandbox) = self
            .sandbox
            .rsplit_once('@')
            .unwrap_or((DEFAULT_USER, &self.sandbox));
        let sandbox = sandbox.strip_suffix(SUFFIX).unwrap_or(sandbox);
        if self.stdio {
            return forward::carry_stdio(
                &Client::from_environment()?,
                &sandbox_path(sandbox, "/ssh"),
            )
            .await;
        }
        let proxy = proxy_command(&for_ssh(&format!("{sandbox}{SUFFIX}")))?;
        let mut ssh = Command::new("ssh");
        ssh.args([
            "-F",
            "/dev/null",
            "-l",
            self.user.as_deref().unwrap_or(user),
        ]);
        let settings = SETTINGS.into_iter().chain([("ProxyCommand", &*proxy)]);
        ssh.args(settings.map(|(name, value)| format!("-o{name}={value}")));
        let error = ssh.args(["--", "sandbox"]).args(self.command).exec();
        Err(error).context("cannot run ssh; install OpenSSH's client, or use `postern shell`")
    }
}

pub fn print_config() -> Result<()> {
    // An ssh before 9.6 would let a quote in the name, as from a git URL, reach the shell.
    output::print(format!("Host *{SUFFIX} \"!*'*\""))?;
    let proxy = proxy_command("'%n'")?;
    let own = [("ProxyCommand", &*proxy), ("User", DEFAULT_USER)];
    own.into_iter()
        .chain(SETTINGS)
        .try_for_each(|(name, value)| output::print(format!("  {name} {value}")))
}

/// `host` is as the shell is to read it.
fn proxy_command(host: &str) -> Result<String> {
    let program = std::env::current_exe().context("cannot find this binary")?;
    let program = program
        .to_str()
        .context("this binary's path is not UTF-8")?;
    Ok(format!("{} ssh --stdio {host}", for_ssh(program)))
}

/// ssh expands `%`, and a shell reads the rest.
fn for_ssh(word: &str) -> String {
    quoted(word).replace('%', "%%")
}
