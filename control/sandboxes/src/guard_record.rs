//! What the next gateway needs in order to serve a guarded command again.
//!
//! The record is a file in memory that `postern guard` holds open and the gateway rewrites at each
//! change. It therefore outlasts any gateway, needs no room on a disk, and vanishes with the
//! command. An empty record says that the sandbox has ended.
//!
//! `guard` may be another user's, so it gets a descriptor that can neither read nor write, to a
//! file that only the gateway's user can open. That is why the content can be trusted.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};

use chrono::{DateTime, Utc};
use nix::sys::memfd::{MFdFlags, memfd_create};
use postern_broker::EgressState;
use postern_common::names::SandboxId;
use postern_common::{Context, Error, Result};
use postern_netpolicy::Namespace;
use postern_tenants::PolicyChoice;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Sandbox, Settings};

const FORMAT: u32 = 1;
const NAME: &str = "postern-guard";
/// Far more than the largest policies, settings and network state together.
const MAX_RECORD_BYTES: u64 = 256 << 20;

pub(crate) struct GuardRecord {
    file: File,
    /// The inode of the command's network namespace.
    namespace: u64,
}

/// Later releases read this, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedGuard {
    format: u32,
    pub id: SandboxId,
    pub name: Option<String>,
    pub created_at: DateTime<Utc>,
    pub settings: Settings,
    pub policy: PolicyChoice,
    pub traffic_token: String,
    pub access_token: String,
    pub egress: EgressState,
    namespace: u64,
}

impl GuardRecord {
    pub fn create(namespace: &Namespace) -> Result<GuardRecord> {
        Ok(GuardRecord {
            file: new_file().context("cannot make the command's record")?,
            namespace: inode_of(namespace)?,
        })
    }

    /// Fails unless the record was made for `namespace`, so that no other has its links changed.
    pub fn open(file: OwnedFd, namespace: &Namespace) -> Result<(GuardRecord, SavedGuard)> {
        const STEP: &str = "cannot read the command's record";
        let file = reopen(file.into()).context(STEP)?;
        let length = file.metadata().context(STEP)?.len().min(MAX_RECORD_BYTES);
        let mut text = Zeroizing::new(vec![0; length as usize]);
        file.read_exact_at(&mut text, 0).context(STEP)?;
        let namespace = inode_of(namespace)?;
        // The parser's own message could quote a token.
        let saved = serde_json::from_slice::<SavedGuard>(&text).ok();
        let saved = saved.filter(|it| it.format == FORMAT);
        let saved = saved.filter(|it| it.namespace == namespace && it.settings.vm.is_none());
        let unfit = || format!("{STEP}, which may be a newer release's; run the command again");
        let saved = saved.ok_or_else(|| Error::Invalid(unfit()))?;
        Ok((GuardRecord { file, namespace }, saved))
    }

    /// Empties it first, so that a failure or a crash never leaves an earlier policy or token.
    pub fn save(&self, sandbox: &Sandbox, egress: EgressState) -> Result<()> {
        const STEP: &str = "cannot write the command's record";
        let access = sandbox.access();
        let text = serde_json::to_vec(&SavedGuard {
            format: FORMAT,
            id: sandbox.id.clone(),
            name: sandbox.name.clone(),
            created_at: sandbox.created_at,
            settings: sandbox.settings(),
            policy: sandbox.policy(),
            traffic_token: access.traffic_token.expose().to_owned(),
            access_token: access.access_token.expose().to_owned(),
            egress,
            namespace: self.namespace,
        });
        self.clear()?;
        let text = Zeroizing::new(text.context(STEP)?);
        self.file.write_all_at(&text, 0).context(STEP)
    }

    pub fn clear(&self) -> Result<()> {
        let cleared = self.file.set_len(0);
        cleared.context("cannot empty the command's record")
    }

    pub fn share(&self) -> Result<OwnedFd> {
        let mut options = File::options();
        options.read(true).custom_flags(nix::libc::O_PATH);
        let shared = options.open(path_of(&self.file)).map(OwnedFd::from);
        shared.context("cannot share the command's record")
    }
}

fn new_file() -> io::Result<File> {
    let file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}

/// Opens for writing only what [`new_file`] made: anyone can present a handle to any file.
fn reopen(handle: File) -> io::Result<File> {
    let describe = |file: &File| {
        let metadata = file.metadata()?;
        let name = fs::read_link(path_of(file))?;
        io::Result::Ok((name, metadata.dev(), metadata.uid(), metadata.mode()))
    };
    if describe(&handle)? != describe(&new_file()?)? {
        return Err(io::Error::other("no gateway made it"));
    }
    let mut options = File::options();
    options.read(true).write(true).open(path_of(&handle))
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn inode_of(namespace: &Namespace) -> Result<u64> {
    let file = namespace.as_fd().try_clone_to_owned().map(File::from);
    let metadata = file.and_then(|file| file.metadata());
    Ok(metadata.context("cannot identify the namespace")?.ino())
}
