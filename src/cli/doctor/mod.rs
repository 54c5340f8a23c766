//! `postern doctor`: tries what the gateway will need, and names the remedy for what fails.

mod trial;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use postern_api::wire;
use postern_netpolicy::Link;
use postern_templates::BaseImage;
use postern_versions::set_aside_in;
use postern_vmm_worker::{Platform, WorkerKind};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::Client;
use super::output::{self, Format};
use super::personal::Start;
use crate::gateway::worker::{choose, lacks};
use crate::home::{self, Home};
use crate::rootless;
use crate::units::show_bytes;

/// The base image and one booted template.
const MIN_FREE_BYTES: u64 = 4 << 30;
const MAX_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    format: Format,
    /// Leave out the trial of a real VM
    #[arg(long)]
    no_vm: bool,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Note,
    Fail,
}

type Outcome = Result<(Status, String)>;

/// `entered` is how an ordinary user's entry into a user namespace went.
pub async fn run(Doctor { format, no_vm }: Doctor, entered: Result<()>) -> Result<ExitCode> {
    let outcomes = [
        ("root", entered.map(|()| root())),
        ("worker", worker()),
        ("network", network().await),
        ("base image", base_image()),
        ("home", free_space(Home::from_environment().path())),
        ("cache", free_space(&home::cache())),
        ("set aside", Ok(set_aside())),
        ("gateway", Ok(gateway().await)),
        ("database", database().await),
        ("vm", vm(no_vm).await),
    ];
    let findings = outcomes.map(|(check, outcome)| {
        let (status, detail) = outcome.unwrap_or_else(|error| (Status::Fail, format!("{error:#}")));
        Finding {
            check,
            status,
            detail,
        }
    });
    let failed = findings
        .iter()
        .any(|finding| finding.status == Status::Fail);
    if format.json {
        output::print_json(&findings)?;
    } else {
        let row = |finding: Finding| {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Note => "note",
                Status::Fail => "FAIL",
            };
            [finding.check.into(), status.into(), finding.detail]
        };
        output::print_table(["CHECK", "STATUS", "DETAIL"], findings.into(), row)?;
    }
    Ok(u8::from(failed).into())
}

fn root() -> (Status, String) {
    if rootless::is_ordinary_user() {
        return (Status::Ok, "not needed: user namespaces work".into());
    }
    (Status::Ok, "running as root".into())
}

fn worker() -> Outcome {
    let choice = choose(None)?;
    // It fails for a QEMU that is too old.
    Platform::here(choice.kind)?;
    let lack = lacks();
    let status = match choice.kind {
        WorkerKind::Kvm if lack.is_none() => Status::Ok,
        _ => Status::Note,
    };
    let lack = lack.map(|it| format!(". Also, {it}")).unwrap_or_default();
    Ok((status, format!("{}: {}{lack}", choice.kind, choice.reason)))
}

async fn vm(is_left_out: bool) -> Outcome {
    let untried = |why: &str| Ok((Status::Note, format!("not tried: {why}")));
    let cache = home::cache();
    match (choose(None), BaseImage::cached(&cache)) {
        _ if is_left_out => untried("--no-vm was given"),
        (Err(_), _) => untried("no worker can run"),
        (_, None) => untried("run `postern prepare` first"),
        (Ok(choice), Some(image)) => Ok((
            Status::Ok,
            trial::boot_save_and_restore(choice.kind, &image, &cache).await?,
        )),
    }
}

/// Makes a real sandbox network, with no guest in it, and takes it down again.
async fn network() -> Outcome {
    // The worker's check names what a tap lacks.
    let tap = rootless::vm_obstacle().is_none().then_some(Link::Tap);
    let works = match tap {
        Some(_) => "namespaces, taps, veth and nftables work",
        None => "namespaces, veth and nftables work",
    };
    for link in tap.into_iter().chain([Link::Veth]) {
        let log = tempfile::tempdir()?;
        trial::closed_network(log.path(), link).await?.close().await;
    }
    Ok((Status::Ok, works.into()))
}

fn base_image() -> Outcome {
    if let Some(image) = BaseImage::cached(&home::cache()) {
        return Ok((Status::Ok, format!("{} is built", image.id)));
    }
    BaseImage::check_host(&home::cache())?;
    Ok((
        Status::Note,
        "not built yet; the first `create` or `postern prepare` builds it".into(),
    ))
}

fn free_space(folder: &Path) -> Outcome {
    let volume = folder.ancestors().find_map(|folder| statvfs(folder).ok());
    let volume = volume.with_context(|| format!("cannot examine {}", folder.display()))?;
    let free = volume.blocks_available() * volume.fragment_size();
    let detail = format!("{} has {} free", folder.display(), show_bytes(free));
    ensure!(
        free >= MIN_FREE_BYTES,
        "{detail}; make room for {}",
        show_bytes(MIN_FREE_BYTES)
    );
    Ok((Status::Ok, detail))
}

fn set_aside() -> (Status, String) {
    let paths = set_aside_in(Home::from_environment().path());
    if paths.is_empty() {
        return (Status::Ok, "nothing is".into());
    }
    let names = Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
    let detail = format!(
        "{}; the gateway's log says why. A start brings back what its database knows, and the rest is yours to delete",
        first_few(&names)
    );
    (Status::Note, detail)
}

async fn database() -> Outcome {
    let Ok(damage) = ask::<Vec<String>>("/gateway/damage").await else {
        let detail = "only a running gateway can check it, for an admin";
        return Ok((Status::Note, detail.into()));
    };
    ensure!(
        damage.is_empty(),
        "{}; replace or delete each",
        first_few(&damage)
    );
    Ok((Status::Ok, "every row that was read is whole".into()))
}

fn first_few(items: &[String]) -> String {
    let (shown, more) = items.split_at(items.len().min(MAX_SHOWN));
    match more.len() {
        0 => shown.join("; "),
        more => format!("{}; and {more} more", shown.join("; ")),
    }
}

async fn gateway() -> (Status, String) {
    match ask::<wire::Gateway>("/gateway").await {
        Ok(gateway) => (
            Status::Ok,
            format!("{} answers at {}", gateway.version, gateway.api_url),
        ),
        Err(error) => (Status::Note, error.to_string()),
    }
}

async fn ask<T: DeserializeOwned>(path: &str) -> Result<T> {
    Client::find(Start::Never)?.get(path).await
}
