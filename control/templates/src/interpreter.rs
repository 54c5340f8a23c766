//! The `code-interpreter` template: its image, with this release's server on top.

use std::io::{self, Seek, Write};

use postern_archive::Placement;
use postern_netpolicy::Rules;
use postern_sandboxes::{BuildVm, Context, DEFAULT_OWNER, Defaults, Result, blocking};
use ring::digest::{SHA256, digest};

use crate::builtin::Base;
use crate::catalog::{Definition, Template};
use crate::image::InterpreterImage;
use crate::launching::Readiness;
use crate::{CODE_INTERPRETER, Templates};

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

impl Templates {
    pub(crate) async fn import_interpreter(&self, base: &Base) -> Result<()> {
        let (cache, progress) = (self.builtins.cache.clone(), self.progress.clone());
        let from = base.image.clone();
        let prepare =
            move || InterpreterImage::ensure(&cache, &from, &|step| progress.report(step));
        let image = blocking(prepare)
            .await?
            .context("cannot build the code-interpreter image")?;

        let server = pack_server().context("cannot pack the interpreter")?;
        let hash = hex::encode(&digest(&SHA256, &server).as_ref()[..8]);
        let template = Template {
            name: CODE_INTERPRETER.into(),
            fingerprint: format!("{}-{}-{hash}", base.fingerprint, image.id),
            version: String::new(),
            definition: Definition::of_interpreter(),
        };
        let (row, bare_row) = (template.row("")?, template.row("image")?);
        if self.version_of(&row).await?.is_some() {
            return Ok(());
        }

        self.progress.report("Installing the code interpreter");
        let bare = self
            .host
            .import_root(&bare_row, base.boot_files(image.disk))
            .await?;
        let rules = Rules::new(self.host.policies.named("none")?, None);
        let machine = template.definition.machine;
        let mut bench = BuildVm::open(
            &self.host,
            &bare,
            machine,
            DEFAULT_OWNER,
            rules,
            &Defaults::default(),
        )
        .await?;
        let installed = async {
            let stream = in_file(&server).context("cannot write a temporary file")?;
            let placement = Placement {
                destination: FOLDER.into(),
                ..Placement::default()
            };
            bench.unpack(stream, &placement, None).await?;
            bench.save_step(&row).await.map(drop)
        };
        let installed = installed.await;
        bench.close().await;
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
