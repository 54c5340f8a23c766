//! Runs a command on this host with files, processes and a network of its own.
//!
//! Three processes take part. This one talks to the gateway and the terminal. Its child, the
//! [`keeper`], makes the namespaces. The keeper's child is [`init`], process 1 in them, which
//! builds the command's [`view`] of the files, starts it, and clears up after it even if this
//! process is killed.

mod channel;
mod etc;
mod init;
mod keeper;
mod mounts;
mod protection;
mod relay;
mod restrict;
mod sockets;
mod spec;
mod tools;
mod trust;
mod view;
mod volumes;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use postern_netpolicy::Namespace;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::terminal::notify;
use channel::{Order, Report};
use relay::{Pty, Relay};
pub use spec::{Account, Share, Spec, is_shareable};
pub use tools::find_program;
pub use trust::system_bundles;

/// Dropping it ends the command, and waits until that has been cleared up.
pub struct Confined {
    channel: BufReader<tokio::net::UnixStream>,
    /// The start of a report that is still arriving.
    line: Vec<u8>,
    pty: Option<Pty>,
    keeper: Keeper,
}

/// `None` once there is nothing left to wait for.
struct Keeper(Option<Pid>);

impl Confined {
    /// Has its namespaces and its view made, without waiting for them.
    pub fn prepare(spec: Spec) -> Result<Confined> {
        let (ours, theirs) = UnixStream::pair()?;
        let (pty, slave) = match spec.redirection {
            Some(_) => None,
            None => Pty::open(&spec.account).context("cannot make a terminal")?,
        }
        .unzip();
        let keeper = Keeper(Some(keeper::fork(spec, theirs, slave)?));
        ours.set_nonblocking(true)?;
        Ok(Confined {
            channel: BufReader::new(ours.try_into()?),
            line: Vec::new(),
            pty,
            keeper,
        })
    }

    /// The network namespace that was made for it, which has no link yet.
    pub async fn network(&mut self) -> Result<Namespace> {
        self.receive().await?;
        let keeper = self.keeper.0.context("the command has ended")?;
        match Namespace::of_process(keeper.as_raw().cast_unsigned()) {
            Ok(namespace) => Ok(namespace),
            // If it has ended, it has said why.
            Err(error) => Err(self.receive().await.err().unwrap_or(error.into())),
        }
    }

    /// Starts the command, passes on the signals meant for it, and returns its exit code. By then
    /// every process that it started has ended.
    pub async fn run(&mut self, env: BTreeMap<String, String>, trusted_pem: String) -> Result<u8> {
        let catch = |number: Signal| signal(SignalKind::from_raw(number as i32));
        let mut terminations = catch(Signal::SIGTERM)?;
        let mut hangups = catch(Signal::SIGHUP)?;
        let mut interrupts = catch(Signal::SIGINT)?;
        let mut quits = catch(Signal::SIGQUIT)?;
        let mut suspensions = catch(Signal::SIGTSTP)?;
        let relay = self.pty.take().map(Relay::start).transpose()?;
        self.send(Order::Start { env, trusted_pem }).await;
        loop {
            let order = tokio::select! {
                report = self.receive() => match report? {
                    Report::Exited(code) => {
                        self.keeper.0 = None;
                        return Ok(code);
                    }
                    Report::Ready => continue,
                    Report::Notice(notice) => {
                        notify(&notice);
                        continue;
                    }
                    // The user's own Ctrl-Z comes back as a signal. Nothing else may stop this job.
                    Report::Stopped if relay.as_ref().is_some_and(Relay::pass_on_suspension) => continue,
                    _ => Order::ToJob(libc::SIGCONT),
                },
                _ = terminations.recv() => Order::ToCommand(libc::SIGTERM),
                _ = hangups.recv() => Order::ToCommand(libc::SIGHUP),
                _ = interrupts.recv() => Order::ToJob(libc::SIGINT),
                _ = quits.recv() => Order::ToJob(libc::SIGQUIT),
                _ = suspensions.recv() => {
                    self.send(Order::ToJob(libc::SIGTSTP)).await;
                    relay::suspend(relay.as_ref())?;
                    Order::ToJob(libc::SIGCONT)
                }
            };
            self.send(order).await;
        }
    }

    /// If it cannot be sent, the next report says why.
    async fn send(&mut self, order: Order) {
        let _ = self.channel.write_all(&channel::line(&order)).await;
    }

    /// Cancel-safe.
    async fn receive(&mut self) -> Result<Report> {
        let _ = self.channel.read_until(b'\n', &mut self.line).await;
        let report = serde_json::from_slice(&std::mem::take(&mut self.line));
        match report.map_err(|_| anyhow!("the process that confines the command was killed"))? {
            Report::Failed(cause) => bail!("cannot confine the command: {cause}"),
            report => Ok(report),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The channel has been closed by now, since its field comes first.
        let _ = self.0.map(|keeper| waitpid(keeper, None));
    }
}
