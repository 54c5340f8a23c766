//! `postern guard`: asks the local gateway for a namespace and runs a command in it.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;
use postern_api::guard::{Answer, Grant};
use postern_api::wire::CreateSandbox;
use postern_netpolicy::Namespace;
use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};

use super::client::Client;
use super::{blocked, confine, create, output};
use crate::home::Home;

const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Guard {
    #[command(flatten)]
    common: create::Common,
    /// The program and its arguments; no shell reads them
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Guard {
    pub async fn run(self) -> Result<ExitCode> {
        let request = self.common.request()?;
        ensure!(
            nix::unistd::geteuid().is_root(),
            "`guard` needs root to enter a namespace; use sudo, and the command still runs as you"
        );
        let (home, client, started) = (Home::from_environment(), Client::local()?, Instant::now());
        let mut gateway = (home.with_guard_socket(|path| UnixStream::connect(path)))
            .context("cannot reach a gateway on this host; is `postern up` running?")?;
        let (grant, namespace) = ask(&mut gateway, &request)?;

        let (mut command, files) = confine::command(&self.command, &grant)?;
        let runtime = tokio::runtime::Handle::current();
        let spawned = Namespace::from(namespace).run_blocking(|| {
            confine::arrange_files(home.path(), &grant.trusted_pem)?;
            super::browser_trust::arrange(files.path(), &grant.trusted_pem);
            let _runtime = runtime.enter();
            Ok(command.spawn())
        });
        let code = match spawned.context("cannot confine the command")? {
            Ok(child) => supervise(child).await?,
            Err(error) => {
                let program = self.command[0].to_string_lossy();
                eprintln!(
                    "postern: cannot run {}: {error}",
                    output::one_line(&program)
                );
                if error.kind() == ErrorKind::NotFound {
                    NOT_FOUND
                } else {
                    CANNOT_RUN
                }
            }
        };
        // Waiting for the teardown frees the name for the next command, and completes the log.
        let _ = release(gateway);
        blocked::report(&client, &grant.id, started).await;
        Ok(code.into())
    }
}

fn ask(gateway: &mut UnixStream, request: &CreateSandbox) -> Result<(Grant, OwnedFd)> {
    gateway.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    let namespace = receive_descriptor(gateway)?;
    let mut line = String::new();
    BufReader::new(gateway).read_line(&mut line)?;
    let answer: Answer = serde_json::from_str(&line).context("the gateway did not answer")?;
    let grant = answer.map_err(|refusal| anyhow!(refusal))?;
    Ok((grant, namespace.context("the gateway sent no namespace")?))
}

fn receive_descriptor(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    let descriptor = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::ScmRights(descriptors) => descriptors.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just made this descriptor for us, and nothing else owns it.
    Ok(descriptor.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }))
}

/// Waits for the command, passing on the signals meant to end it.
async fn supervise(mut child: Child) -> Result<u8> {
    let pid = Pid::from_raw(
        child
            .id()
            .context("the command has no process id")?
            .try_into()?,
    );
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let status = loop {
        let signal = tokio::select! {
            status = child.wait() => break status?,
            _ = terminations.recv() => Signal::SIGTERM,
            _ = hangups.recv() => Signal::SIGHUP,
            _ = interrupts.recv() => Signal::SIGINT,
        };
        // A terminal has sent its Ctrl-C to the command already.
        if signal != Signal::SIGINT || !in_foreground() {
            let _ = kill(pid, signal);
        }
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code
        .and_then(|code| u8::try_from(code).ok())
        .unwrap_or(u8::MAX))
}

fn in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| nix::unistd::tcgetpgrp(terminal) == Ok(nix::unistd::getpgrp()))
}

fn release(mut gateway: UnixStream) -> io::Result<usize> {
    gateway.set_read_timeout(Some(TEARDOWN_PATIENCE))?;
    gateway.shutdown(Shutdown::Write)?;
    gateway.read(&mut [0])
}
