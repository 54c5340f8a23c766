//! The `code-interpreter` template: its image, with this release's server on top.

use std::io::{self, Seek, Write};
use std::time::Duration;

use postern_archive::Placement;
use postern_common::names::{DEFAULT_OWNER, TemplateRef, VersionId, new_id};
use postern_common::{Context, Result};
use postern_sandboxes::{BuildSpec, Defaults, Requester};
use postern_tenants::PolicyChoice;

use crate::Templates;
use crate::builtin::Base;
use crate::definition::{CODE_INTERPRETER, Definition, Readiness, Template};
use crate::hashing::sha256;
use crate::image::{DISK, Derived};

const FOLDER: &str = "/opt/postern/interpreter";
/// `start` has the server make this once the libraries are imported.
const READY_FILE: &str = "/run/lock/postern-interpreter.ready";

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../../guest/interpreter/", $path)))),*]
    };
}

const SERVER: &[(&str, &str)] = embed![
    "start",
    "postern_interpreter/__init__.py",
    "postern_interpreter/__main__.py",
    "postern_interpreter/bash_kernel.sh",
    "postern_interpreter/contexts.py",
    "postern_interpreter/kernel.py",
    "postern_interpreter/languages.py",
    "postern_interpreter/node_kernel.cjs",
    "postern_interpreter/routes.py",
    "postern_interpreter/wire.py",
    "postern_interpreter/python/__init__.py",
    "postern_interpreter/python/cells.py",
    "postern_interpreter/python/channel.py",
    "postern_interpreter/python/charts.py",
    "postern_interpreter/python/randomness.py",
    "postern_interpreter/python/results.py",
    "postern_interpreter/python/shell.py",
    "postern_interpreter/python/zygote.py",
];
const INSTALL_TIMEOUT: Duration = Duration::from_secs(3600);

impl Templates {
    pub(crate) async fn import_interpreter(&self, base: &Base) -> Result<()> {
        let progress = self.progress.clone();
        let report = move |step: &str| progress.report(step);
        let image = self
            .derived_image(&Derived::INTERPRETER, base, report)
            .await?;

        let server = pack_server().context("cannot pack the interpreter")?;
        let hash = &sha256(&server)[..16];
        let template = Template {
            name: TemplateRef::from_raw(CODE_INTERPRETER),
            fingerprint: format!("{}-{}-{hash}", base.fingerprint, image.id),
            version: VersionId::from_raw(""),
            definition: Definition::of_interpreter(),
        };
        let (row, bare_row) = (template.row("")?, template.row("image")?);
        if self.version_of(&row).await?.is_some() {
            return Ok(());
        }

        self.progress.report("Installing the code interpreter");
        let files = base.boot_files(image.folder.join(DISK));
        let bare = self.services.versions.import_root(&bare_row, files).await?;
        let spec = BuildSpec {
            id: BuildSpec::id_of(&new_id()),
            template: TemplateRef::from_raw("(built in)"),
            is_boot: false,
            requester: Requester {
                owner: DEFAULT_OWNER.into(),
                key: None,
                key_expires_at: None,
            },
            policy: PolicyChoice::none(),
            machine: template.definition.machine,
            base: None,
            timeout: INSTALL_TIMEOUT,
        };
        let build = self.services.builds.begin(spec).await?;
        let mut vm = build.boot(&bare, &Defaults::default()).await?;
        let installed = async {
            let stream = in_file(&server).context("cannot write a temporary file")?;
            let placement = Placement {
                destination: FOLDER.into(),
                ..Placement::default()
            };
            vm.unpack(stream, &placement, None).await?;
            vm.save_step(&row).await.map(drop)
        };
        let installed = installed.await;
        vm.close().await;
        installed
    }
}

impl Definition {
    pub(crate) fn of_interpreter() -> Definition {
        let wait = format!("until [ -e {READY_FILE} ]; do sleep 1; done");
        Definition {
            defaults: Defaults {
                start: Some(vec![format!("{FOLDER}/start")]),
                ..Defaults::default()
            },
            ready: Some(Readiness::Command(vec!["sh".into(), "-c".into(), wait])),
            ..Definition::of_base()
        }
    }
}

/// A tar file. The same sources give the same bytes.
fn pack_server() -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, text) in SERVER {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(if text.starts_with("#!") { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, text.as_bytes())?;
    }
    archive.into_inner()
}

fn in_file(bytes: &[u8]) -> io::Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
