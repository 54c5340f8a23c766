//! A personal gateway: one that an ordinary user's command starts, and that ends when unused.
//!
//! Each command holds a shared lock on a file of the home. The gateway ends only while it holds
//! that lock alone, so none finds it gone in the middle of its work.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use postern_api::Api;
use postern_sandboxes::State;

use super::config::origin;
use crate::home::{self, Home};

/// Its time of modification is that of the last command.
const CLIENTS: &str = "clients.lock";
const LAST_START: &str = "last-start";
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// How the last gateway of a home was started.
#[derive(Clone, Copy, PartialEq)]
pub enum LastStart {
    ByCommand,
    ByHand,
    /// With flags or variables, such as a ceiling, which one that a command starts would lack.
    WithOwnSettings,
}

impl LastStart {
    fn as_str(self) -> &'static str {
        match self {
            LastStart::ByCommand => "v1:by a command",
            LastStart::ByHand => "v1:by hand",
            LastStart::WithOwnSettings => "v1:with own settings",
        }
    }

    pub(super) fn note(self, home: &Home) -> Result<()> {
        home.write(LAST_START, self.as_str())
    }
}

/// What cannot be read counts as the case in which no command starts a gateway.
pub fn last_start(home: &Home) -> LastStart {
    match home.read(LAST_START) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => LastStart::ByCommand,
        Ok(noted) if *noted == LastStart::ByCommand.as_str() => LastStart::ByCommand,
        Ok(noted) if *noted == LastStart::ByHand.as_str() => LastStart::ByHand,
        _ => LastStart::WithOwnSettings,
    }
}

/// Keeps the home's gateway from ending while the file is open. Waits for one that is ending.
pub fn keep_alive(home: &Home) -> io::Result<File> {
    let clients = home.lock_file(CLIENTS)?;
    clients.lock_shared()?;
    clients.set_modified(SystemTime::now())?;
    Ok(clients)
}

/// The port that it last had, so that links go on working, or else any. Not the usual one, which
/// the machine's own gateway may want.
pub(super) fn address(home: &Home) -> SocketAddr {
    let url = home.read(home::URL).ok().and_then(|url| origin(&url).ok());
    let on_loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let last = url.and_then(|url| url.port_u16()).map(on_loopback);
    let last = last.filter(|address| TcpListener::bind(address).is_ok());
    last.unwrap_or(on_loopback(0))
}

/// Returns once nothing has run for `timeout`. Commands wait while the returned file is open.
pub(super) async fn unused(api: &Api, home: &Home, timeout: Duration) -> Result<File> {
    let clients = home.lock_file(CLIENTS).context(CLIENTS)?;
    let mut last_command = None;
    let mut used = Instant::now();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let is_alone = clients.try_lock().is_ok();
        let stamp = Some(clients.metadata()?.modified()?);
        if !is_alone || stamp != last_command || is_at_work(api) {
            last_command = stamp;
            used = Instant::now();
        } else if used.elapsed() >= timeout {
            return Ok(clients);
        }
        clients.unlock()?;
    }
}

fn is_at_work(api: &Api) -> bool {
    let mut sandboxes = api.sandboxes.list().into_iter();
    sandboxes.any(|it| it.state() == State::Running)
        || !api.builds.list().is_empty()
        || api.templates.progress().is_some()
}
