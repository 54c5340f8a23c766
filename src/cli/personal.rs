//! Starts an ordinary user's gateway when a command finds none.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::gateway::personal::{LastStart, keep_alive, last_start};
use crate::home::{Home, Xdg};
use crate::rootless;

const LOG: &str = "gateway.log";
/// Held by the one command that is starting a gateway.
const STARTING: &str = "start.lock";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_LOG_BYTES: u64 = 4 << 20;
const QUOTED_LINES: usize = 5;

static KEPT_ALIVE: OnceLock<File> = OnceLock::new();

/// When a command starts a gateway.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Always,
    /// It has nothing to show or change unless a gateway has run here before.
    IfUsedBefore,
    Never,
}

/// On success the address in the home is that of a running gateway, if the home is the user's own.
/// The key must not go to whoever has taken the port of one that has ended.
pub fn ensure(home: &Home, start: Start) -> Result<()> {
    let is_new = !home.path().exists();
    let is_own = rootless::is_ordinary_user() && (is_new || home.is_own());
    if !is_own || (start != Start::Always && !home.has_been_used()) {
        return Ok(());
    }
    if KEPT_ALIVE.get().is_none() {
        home.create()?;
        let _ = KEPT_ALIVE.set(keep_alive(home).context("cannot lock the gateway's home")?);
    }
    if home.connect().is_ok() {
        return Ok(());
    }
    ensure!(
        start != Start::Never,
        "your gateway is not running; the next command that needs it starts it"
    );
    wait_for_gateway(home)
}

/// Unless the user ran it themselves, and so may have stopped it on purpose.
pub fn restart(home: &Home) -> Result<()> {
    if KEPT_ALIVE.get().is_some() && last_start(home) == LastStart::ByCommand {
        wait_for_gateway(home)?;
    }
    Ok(())
}

fn wait_for_gateway(home: &Home) -> Result<()> {
    let starting = home.lock_file(STARTING)?;
    starting.lock()?;
    let deadline = Instant::now() + START_TIMEOUT;
    let mut started: Option<Child> = None;
    while home.connect().is_err() {
        match &mut started {
            // One that is starting, upgrading or stopping has the home but no socket.
            None if home.is_claimed() => {}
            None => started = Some(spawn(home)?),
            Some(gateway) => {
                let is_starting = gateway.try_wait()?.is_none();
                ensure!(
                    is_starting,
                    "your gateway did not start: {}",
                    last_words(home)
                );
            }
        }
        let log = home.path().join(LOG);
        ensure!(
            Instant::now() < deadline,
            "your gateway does not answer; see {}",
            log.display()
        );
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn spawn(home: &Home) -> Result<Child> {
    ensure!(
        last_start(home) != LastStart::WithOwnSettings,
        "your gateway is not running, and it last had settings of its own; start it again with \
         `postern up`. For commands to start it, put the settings in {} and run `postern up` once \
         without any",
        Xdg::Config
            .folder()
            .join(crate::gateway::CONFIG_FILE)
            .display()
    );
    let path = home.path().join(LOG);
    if fs::metadata(&path).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs::rename(&path, path.with_extension("log.1"))?;
    }
    let log = File::options().append(true).create(true).open(&path)?;
    let mut up = Command::new(std::env::current_exe()?);
    up.args(["up", "--personal"]).current_dir("/");
    up.env("POSTERN_HOME", home.path());
    up.env("POSTERN_CACHE", crate::home::cache());
    up.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    let detach = || {
        nix::unistd::setsid()?;
        // A pipe that it inherited would keep whoever reads this command's output waiting.
        // SAFETY: the call takes no pointers, and closes nothing before the `exec`.
        unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as libc::c_int) };
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { up.pre_exec(detach) };
    up.spawn().context("cannot start your gateway")
}

fn last_words(home: &Home) -> String {
    let log = fs::read_to_string(home.path().join(LOG)).unwrap_or_default();
    let lines = Vec::from_iter(log.lines().rev().take(QUOTED_LINES));
    let failure = lines.iter().find_map(|line| line.strip_prefix("postern: "));
    failure.map_or_else(|| lines.join("\n"), str::to_owned)
}
