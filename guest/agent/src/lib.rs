//! PID 1 in the VM: boots it, then runs commands and handles files for the gateway.
//!
//! The agent is static and relies on nothing in the root filesystem. It runs on one thread,
//! and hands whatever may wait for a disk to others.

mod addresses;
mod body;
mod boot;
mod clock;
mod console;
mod devices;
mod disk;
mod files;
mod filesystem;
mod jobs;
mod mounts;
mod netlink;
mod observe;
mod process;
mod rpc;
mod server;
mod sftp;
mod ssh;
mod state;
mod tunnel;
mod users;
mod wake;

use std::io;

use nix::sys::reboot::{RebootMode, reboot};
use postern_protocol::AGENT_PORT;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use addresses::{GATEWAY_V4, GUEST_V4};
use console::{Step, log};
pub use server::serve;
pub use state::Config;
pub use wake::Kernel;

/// Boots the machine and serves the gateway. On a fatal error or SIGTERM it powers off.
///
/// The kernel exempts PID 1 from the OOM killer. Lowering `oom_score_adj` as well would only pass
/// that immunity on to the commands.
pub fn run_as_init() -> ! {
    if std::process::id() != 1 {
        if std::env::args_os()
            .nth(1)
            .is_some_and(|it| it == sftp::NAME)
        {
            std::process::exit(sftp::serve_stdio().is_err().into());
        }
        log("this program only runs as PID 1 of a sandbox");
        std::process::exit(2);
    }
    match std::panic::catch_unwind(boot_and_serve) {
        Ok(Ok(())) => log("told to stop"),
        Ok(Err(error)) => log(format_args!("fatal: {error}")),
        Err(_) => log("fatal: the agent panicked"),
    }
    nix::unistd::sync();
    let _ = nix::sys::termios::tcdrain(io::stderr());
    let Err(error) = reboot(RebootMode::RB_POWER_OFF);
    log(format_args!("cannot power off: {error}"));
    std::process::exit(1)
}

fn boot_and_serve() -> io::Result<()> {
    boot::boot()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind((GUEST_V4, AGENT_PORT)).await;
        let listener = listener.step("listen")?;
        log("ready");
        let config = Config {
            gateway: GATEWAY_V4.into(),
            root: "/".into(),
            kernel: Box::new(wake::Linux),
        };
        let mut terminations = signal(SignalKind::terminate())?;
        tokio::select! {
            served = serve(listener, config) => served.map(|never| match never {}),
            _ = terminations.recv() => Ok(()),
        }
    })
}
