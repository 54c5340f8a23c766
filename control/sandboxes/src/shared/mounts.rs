//! Which volumes a sandbox may mount, and where.

use std::path::Path;
use std::sync::Arc;

use postern_common::names::{Qualified, check_name};
use postern_common::text::{is_unprintable, truncate};
use postern_common::{Error, Result};
use postern_netpolicy::{Layer, Record};
use postern_protocol::volumes::VolumeMount;
use postern_volumes::Greeted;
use tokio::net::TcpStream;

use crate::{Sandbox, Sandboxes};

const MAX_MOUNTS: usize = 8;
const MAX_PATH_BYTES: usize = 1024;
const KERNELS_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];
/// Only root can bind a lower port.
const FIRST_USERS_PORT: u16 = 1024;
const MAX_LOGGED_CHARS: usize = 64;

impl Sandbox {
    pub fn mounts(&self) -> Vec<VolumeMount> {
        self.status.lock().settings.volumes.clone()
    }
}

impl Sandboxes {
    /// `id` is that of the network from which the connection came.
    pub(super) async fn serve_mount(self: Arc<Self>, id: String, stream: TcpStream) {
        let Some(sandbox) = self.local(&id) else {
            return;
        };
        let is_roots = stream
            .peer_addr()
            .is_ok_and(|it| it.port() < FIRST_USERS_PORT);
        // A VM's other users would pass over the permissions that its kernel checks.
        if !is_roots && sandbox.settings().vm.is_some() {
            return self.log_refusal(&id, "a volume", "only the guest's root may mount one");
        }
        let Ok(greeted) = Greeted::read(stream).await else {
            return;
        };
        let mut mounts = sandbox.mounts().into_iter();
        let Some(mount) = mounts.find(|it| it.name == greeted.volume()) else {
            let target = format!("volume {:?}", truncate(greeted.volume(), MAX_LOGGED_CHARS));
            self.log_refusal(&id, &target, "it is not among the sandbox's volumes");
            return greeted.refuse().await;
        };
        let name = Qualified::new(&sandbox.owner, &mount.name);
        let volumes = self.services.volumes.catalog.clone();
        if let Err(error) = greeted
            .serve(volumes, name, sandbox.id.clone(), mount.read_only)
            .await
        {
            tracing::debug!("sandbox {id}: volume {}: {error}", mount.name);
        }
    }

    fn log_refusal(&self, id: &str, target: &str, outcome: &str) {
        let mut record = Record::denial(id, Layer::Tcp, target.to_owned(), "built-in");
        record.outcome = Some(outcome.into());
        self.services.log.record(record);
    }
}

pub(super) fn check(mounts: &[VolumeMount]) -> Result<()> {
    let refuse = |problem: String| Err(Error::Invalid(problem));
    if mounts.len() > MAX_MOUNTS {
        return refuse(format!("a sandbox mounts at most {MAX_MOUNTS} volumes"));
    }
    for (index, VolumeMount { name, path, .. }) in mounts.iter().enumerate() {
        check_name("volume", name)?;
        if path.len() > MAX_PATH_BYTES || path.contains(is_unprintable) {
            return refuse(format!(
                "the path of volume {name} must be printable, and at most {MAX_PATH_BYTES} bytes"
            ));
        }
        let place = Path::new(path);
        if !place.is_absolute() || place.parent().is_none() || place.iter().any(|it| it == "..") {
            return refuse(format!(
                "volume {name} cannot be mounted at {path:?}; give a folder's whole path, such as /data"
            ));
        }
        if let Some(folder) = KERNELS_FOLDERS.iter().find(|it| place.starts_with(it)) {
            return refuse(format!(
                "{folder} is the kernel's; mount volume {name} elsewhere"
            ));
        }
        for other in &mounts[..index] {
            if other.name == *name {
                return refuse(format!(
                    "volume {name} is given twice; mount it once, and link to it"
                ));
            }
            if place.starts_with(&other.path) || Path::new(&other.path).starts_with(place) {
                return refuse(format!(
                    "{} and {path} overlap; mount the volumes side by side",
                    other.path
                ));
            }
        }
    }
    Ok(())
}
