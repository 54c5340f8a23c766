//! `postern up`: joins the parts into a gateway, and takes them apart in the right order.

mod assembly;
mod backups;
mod check;
pub mod config;
pub mod database;
mod ingress;
mod ingress_settings;
mod leases;
pub mod master_key;
mod node;
mod options;
pub mod personal;
pub mod policy_files;
mod systemd;
mod telemetry;
mod upgrade;
mod volumes;
mod webhook;
pub mod worker;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use postern_api::Api;
use postern_proxy::{FrontDoor, FrontDoorConfig};
use postern_vmm_worker::WorkerKind;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

use crate::home::{self, Home};
use crate::rootless;
use assembly::assemble;
use config::Config;
use leases::ForIngress;
pub use options::{CONFIG_FILE, Options};
use policy_files::PolicySources;
use telemetry::Telemetry;
use upgrade::Successor;

/// How long replies that are already under way get once the sandboxes are frozen.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_secs(2);
/// For the VMs of a node that has lost its lease for good to be paused.
const HALT_GRACE: Duration = Duration::from_secs(2);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(options: Options) -> Result<()> {
    let only_checks = options.check;
    let start = options.kind_of_start();
    let config = options.resolve()?;
    let sources = PolicySources {
        default: config.default_policy.clone(),
        ceiling: config.ceiling.clone(),
    };
    if only_checks {
        return check::run(&config, &sources).await;
    }
    start_logging();
    raise_descriptor_limit();
    let mut terminations = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;
    let mut upgrades = signal(SignalKind::user_defined2())?;
    let successor = Successor::locate().context("cannot find this binary")?;

    let home = Home::from_environment();
    check::before_start(&config, &home).await?;
    let _claim = home.claim()?;
    let listener = upgrade::listen(config.listen).with_context(|| cannot_listen(config.listen))?;
    let bound = listener.local_addr()?;
    let stamps = sources.stamps();
    let certificates = ingress::certificates(&config, &home).await?;
    let authority = ingress::port_authority(&config, &home)?;
    let root = authority
        .as_ref()
        .map(|it| it.constrained_pem(&config.domain));
    let (api, advertised) = assemble(&config, &home, bound, &sources, root.transpose()?).await?;
    let telemetry = Telemetry::start(config.signals, &api, &config.upstream_ca)?;
    if rootless::is_ordinary_user() {
        start.note(&home)?;
    }
    // Before the socket, which tells a command that this address is the gateway's.
    home.write(home::URL, &config.addresses(bound).local_url)?;
    let guards = home.with_guard_socket(|path| {
        let _ = std::fs::remove_file(path);
        UnixListener::bind(path)
    });
    let guards = guards.context("cannot open the socket for `postern guard`")?;
    let users_guards = api.info.guard_socket.as_ref();
    let users_guards = users_guards.map(|name| UnixListener::bind(format!("\0{name}")));
    let users_guards = users_guards.transpose();
    let users_guards = users_guards.context("cannot open the socket for other users' `guard`")?;

    let ingress_config = FrontDoorConfig {
        domain: config.domain.clone(),
        api: api.connection_handler(),
    };
    if let Some(certificates) = &certificates {
        certificates.register_metrics(&api.metrics)?;
        ingress::share(certificates, &api.store);
    }
    let ingress = FrontDoor::new(
        ingress_config,
        Arc::new(ForIngress(api.clone())),
        &api.metrics,
    )
    .with_settings(ingress::settings(&config, certificates, authority))
    .with_cluster(api.cluster().map(|it| it.clone() as _));
    let accepting = TcpListener::from_std(listener.try_clone()?)?;
    let ingress = tokio::spawn(ingress.serve(accepting, api.closing.clone()));
    for listener in [guards].into_iter().chain(users_guards) {
        tokio::spawn(postern_api::guard::serve(api.clone(), listener));
    }
    tokio::spawn(sources.follow(stamps, hangups, api.clone()));
    print_banner(&api, advertised.as_deref(), &config, &home);
    systemd::notify(systemd::READY);

    let mut stop = async || {
        tokio::select! {
            _ = terminations.recv() => {}
            _ = interrupts.recv() => {}
        }
    };
    let upgrade_asked = async {
        loop {
            upgrades.recv().await;
            match successor.check().await {
                Ok(()) => return,
                Err(error) => tracing::error!("not upgrading: {error:#}"),
            }
        }
    };
    let lease_lost = async {
        match api.cluster() {
            Some(cluster) => cluster.lease().is_lost_for_good().await,
            None => std::future::pending().await,
        }
    };
    let unused = async {
        match config.end_when_unused {
            Some(timeout) => personal::unused(&api, &home, timeout).await,
            None => std::future::pending().await,
        }
    };
    let mut _commands_wait = None;
    tokio::select! {
            lock = unused => {
                _commands_wait = Some(lock?);
                tracing::info!("ending, since nothing uses this gateway");
                drop(listener);
            }
            error = lease_lost => {
                tokio::time::sleep(HALT_GRACE).await;
                return Err(error.into());
            }
            () = stop() => drop(listener),
            true = async { upgrade::predecessor_was_to_stop() } => drop(listener),
            () = upgrade_asked => {
                hand_on(&api, ingress).await;
                telemetry.close().await;
                // The successor would not know to reap it.
    drop(api.host.take_spare_worker());
    return successor.exec(&listener, stop().now_or_never().is_some());
            }
        }
    systemd::notify(systemd::STOPPING);
    tracing::info!("freezing the running sandboxes; signal again to leave them running");
    let frozen = tokio::select! {
        frozen = save_and_stop(&api) => frozen,
        () = stop() => return Ok(()),
    };
    api.closing.cancel();
    let _ = tokio::time::timeout(LAST_REPLIES_TIMEOUT, ingress).await;
    api.log.flush().await;
    api.audit.flush().await;
    api.store.close().await;
    telemetry.close().await;
    frozen.context("a sandbox is left running without a network, until the next start adopts it")
}

async fn save_and_stop(api: &Api) -> postern_common::Result<()> {
    let Some(cluster) = api.cluster() else {
        return api.sandboxes.shut_down().await;
    };
    cluster.begin_leaving();
    api.sandboxes.shut_down().await?;
    if let Err(error) = cluster.leave().await {
        tracing::warn!("the other nodes must wait for this one's lease to end: {error}");
    }
    Ok(())
}

fn cannot_listen(address: SocketAddr) -> String {
    format!("cannot listen on {address}; choose another address with --listen")
}

/// The front door first, so that requests in progress can still wake their sandboxes.
async fn hand_on(api: &Api, ingress: JoinHandle<()>) {
    systemd::notify(systemd::RELOADING);
    tracing::info!("upgrading; the VMs run on");
    api.closing.cancel();
    let _ = ingress.await;
    if let Some(cluster) = api.cluster() {
        cluster.begin_leaving();
    }
    // The successor recovers from whatever is left undone, as after a crash.
    match tokio::time::timeout(HANDOVER_TIMEOUT, api.sandboxes.hand_on()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("cannot store a sandbox's latest state: {error}"),
        Err(_) => tracing::warn!("not waiting any longer for a sandbox's transition"),
    }
    api.log.flush().await;
    api.audit.flush().await;
    api.store.close().await;
}

fn start_logging() {
    use tracing::level_filters::LevelFilter;
    use tracing_subscriber::{filter::Targets, prelude::*};
    let level = home::variable("POSTERN_LOG_LEVEL").and_then(|level| level.parse().ok());
    // Libraries are kept quiet because their messages can quote requests.
    let ours = Targets::new().with_target("postern", level.unwrap_or(LevelFilter::INFO));
    let format = tracing_subscriber::fmt::layer().with_target(false);
    let format = format
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(format)
        .with(ours)
        .init();
}

/// The usual soft limit of 1024 is a few dozen sandboxes.
fn raise_descriptor_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

fn print_banner(api: &Api, advertised: Option<&str>, config: &Config, home: &Home) {
    let info = &api.info;
    let worker = info.worker.as_deref().unwrap_or("none");
    eprintln!("Postern {}", info.version);
    eprintln!("  API        {}", info.api_url);
    eprintln!("  Port URLs  {}://PORT-ID.{}", info.scheme, info.domain);
    eprintln!("  Home       {}", home.path().display());
    if let (Some(cluster), Some(address)) = (api.cluster(), advertised) {
        eprintln!(
            "  Node       {} at {address}",
            cluster.name_of(cluster.lease().node())
        );
        if address
            .parse::<SocketAddr>()
            .is_ok_and(|it| it.ip().is_loopback())
        {
            eprintln!(
                "             Nodes on other hosts cannot reach that; see --listen and --advertise."
            );
        }
    }
    eprintln!("  Worker     {worker}: {}", info.worker_reason);
    if worker == WorkerKind::Emulated.to_string() {
        eprintln!("             An emulated VM is slow, and it is not a hardened boundary.");
    }
    if let Some(lack) = &info.worker_lacks {
        eprintln!("  Warning    {lack}");
    }
    if !config.listen.ip().is_loopback() && info.scheme == "http" {
        eprintln!("  Warning    Keys and tokens cross the network unencrypted; see --tls-cert.");
    }
    if std::io::stderr().is_terminal() {
        let first = if rootless::is_ordinary_user() {
            ""
        } else {
            "eval \"$(sudo postern env)\" && "
        };
        eprintln!("In another terminal: {first}postern create");
    }
}
