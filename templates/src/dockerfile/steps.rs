//! The instructions that change a disk. Each is looked up in the cache, or run in a VM and saved.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;

use postern_archive::{Placement, confined, pack, summarise};
use postern_sandboxes::{Command, Context, Defaults, Error, Result, Workbench, blocking, new_id};
use serde_json::{Value, json};

use super::words::Variables;
use crate::build::{Build, Stage};
use crate::cached_steps::key_of;
use crate::hashing::Hasher;
use crate::metered::Metered;
use crate::oci::decompressed;

/// A chain may have 128 layers.
const FLATTEN_EVERY: usize = 32;
const ARCHIVES: [&str; 7] = [
    ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".txz", ".tar.bz2",
];
const STEP: &str = "cannot copy";

pub(super) struct Steps<'a> {
    build: &'a Build<'a>,
    pub stage: Stage,
    /// Running from the first step that the cache lacks.
    bench: Option<Workbench>,
    taken: usize,
    /// Whether the steps from here on run even if the cache has them.
    pub is_forced: bool,
}

#[derive(Clone)]
pub(super) struct Copy {
    pub sources: Vec<String>,
    pub placement: Placement,
    pub chown: Option<String>,
}

impl<'a> Steps<'a> {
    pub fn new(build: &'a Build<'a>, stage: Stage) -> Steps<'a> {
        Steps {
            build,
            stage,
            bench: None,
            taken: 0,
            is_forced: false,
        }
    }

    pub async fn finish(self) -> Stage {
        if let Some(bench) = self.bench {
            bench.close().await;
        }
        self.stage
    }

    pub async fn run(&mut self, words: Vec<String>, env: Variables) -> Result<()> {
        let config = &self.stage.config;
        let command = Command {
            words,
            env,
            user: config.user.clone().or(Some("root".into())),
            workdir: config.working_dir.clone().or(Some("/".into())),
        };
        self.run_command(command).await
    }

    pub async fn run_command(&mut self, command: Command) -> Result<()> {
        let (running, log) = (self.build.running, self.build.log);
        let revision = running.revision();
        let rules = running.rules();
        let what = json!([
            "run",
            command.words,
            command.env,
            command.user,
            command.workdir,
            rules.policy().document()
        ]);
        let Some(bench) = self.begin(what).await? else {
            return Ok(());
        };
        match log.follow(bench, bench.start(&command).await?).await? {
            0 => {
                // It did not run under the policy in its key, so no other build may take it for that.
                if running.revision() != revision {
                    self.stage.key = key_of(json!(new_id()));
                }
                self.save().await
            }
            code => Err(Error::Invalid(format!(
                "the command exited with {code}; `postern log {} --denied` shows what the policy blocked",
                bench.id
            ))),
        }
    }

    pub async fn make_folder(&mut self, destination: PathBuf) -> Result<()> {
        let copy = Copy {
            sources: Vec::new(),
            placement: Placement {
                destination,
                ..Placement::default()
            },
            chown: self.stage.config.user.clone(),
        };
        self.place(self.temporary()?, "", copy).await
    }

    pub async fn copy(&mut self, mut copy: Copy, from: Option<Stage>) -> Result<()> {
        let Some(from) = from else {
            copy.chown.get_or_insert("0".into());
            let (stream, hash) = self.pack_context(&mut copy).await?;
            return self.place(stream, &hash, copy).await;
        };
        let (build, mut stream) = (self.build, self.temporary()?);
        let what = json!([
            "copy from",
            from.key,
            copy.sources,
            copy.placement,
            copy.chown
        ]);
        let Some(bench) = self.begin(what).await? else {
            return Ok(());
        };
        let source = open(build, &from.version).await?;
        let packed = source
            .pack(&copy.sources, build.disk_bytes(), &stream)
            .await;
        source.close().await;
        packed?;
        let summary = stream
            .rewind()
            .and_then(|()| summarise(BufReader::new(&stream), io::sink()));
        copy.placement.may_rename &= summary.context(STEP)?.is_one_file;
        stream.rewind().context(STEP)?;
        bench
            .unpack(stream, &copy.placement, copy.chown.as_deref())
            .await?;
        self.save().await
    }

    /// As `copy`, but a tar file is unpacked.
    pub async fn add(&mut self, copy: Copy) -> Result<()> {
        let is_archive = |source: &String| ARCHIVES.iter().any(|ending| source.ends_with(ending));
        let (archives, sources): (Vec<_>, Vec<_>) =
            copy.sources.iter().cloned().partition(is_archive);
        for archive in archives {
            let (context, mut stream) = (self.build.upload(), self.temporary()?);
            let mut meter = self.build.meter(self.build.disk_bytes())?;
            let inflate = move || {
                let plain = decompressed(confined(&context, || File::open(archive))?)?;
                io::copy(&mut Metered(plain, &mut meter), &mut stream)?;
                digest(stream)
            };
            let (stream, hash, _) = blocking(inflate).await?.context(STEP)?;
            let placement = Placement {
                may_rename: false,
                ..copy.placement.clone()
            };
            self.place(
                stream,
                &hash,
                Copy {
                    placement,
                    ..copy.clone()
                },
            )
            .await?;
        }
        match sources.is_empty() {
            true => Ok(()),
            false => self.copy(Copy { sources, ..copy }, None).await,
        }
    }

    async fn pack_context(&self, copy: &mut Copy) -> Result<(File, String)> {
        let (context, sources, stream) =
            (self.build.upload(), copy.sources.clone(), self.temporary()?);
        // A sparse file in an upload takes its whole size once it is packed.
        let mut meter = self.build.meter(self.build.disk_bytes())?;
        let packing = move || {
            confined(&context, || {
                let mut writer = BufWriter::new(Metered(&stream, &mut meter));
                pack(&sources, &mut writer).and_then(|()| writer.flush())
            })?;
            digest(stream)
        };
        let (stream, hash, is_one_file) = blocking(packing)
            .await?
            .context("cannot copy from the context")?;
        copy.placement.may_rename &= is_one_file;
        Ok((stream, hash))
    }

    async fn place(&mut self, stream: File, hash: &str, copy: Copy) -> Result<()> {
        let Some(bench) = self
            .begin(json!(["copy", hash, copy.placement, copy.chown]))
            .await?
        else {
            return Ok(());
        };
        bench
            .unpack(stream, &copy.placement, copy.chown.as_deref())
            .await?;
        self.save().await
    }

    /// Moves the stage's key on by `what`. `None` if the cache has the result.
    async fn begin(&mut self, what: Value) -> Result<Option<&Workbench>> {
        self.build.running.check()?;
        // With the owner, whose secrets a step may have used.
        self.stage.key = key_of(json!([self.stage.key, self.build.owner, what]));
        self.taken += 1;
        if self.bench.is_none() {
            if !self.is_forced
                && let Some(version) = self.build.cached(&self.stage.key).await?
            {
                self.stage.version = version;
                return self.build.log.line("  cached").await.map(|()| None);
            }
            self.bench = Some(open(self.build, &self.stage.version).await?);
        }
        Ok(self.bench.as_ref())
    }

    async fn save(&mut self) -> Result<()> {
        if let Some(bench) = &mut self.bench {
            self.stage.version = bench.save_step(&self.build.hold_row()).await?;
            self.build
                .keep(&self.stage.key, &self.stage.version)
                .await?;
        }
        if self.taken.is_multiple_of(FLATTEN_EVERY) {
            self.build
                .templates
                .host
                .flatten(&self.stage.version)
                .await?;
        }
        Ok(())
    }

    fn temporary(&self) -> Result<File> {
        tempfile::tempfile_in(self.build.scratch).context(STEP)
    }
}

async fn open(build: &Build<'_>, version: &str) -> Result<Workbench> {
    build.running.boot(version, &Defaults::default()).await
}

/// The stream from its start, its hash, and whether it is one file.
fn digest(mut stream: File) -> io::Result<(File, String, bool)> {
    let mut hasher = Hasher::default();
    stream.rewind()?;
    let summary = summarise(BufReader::new(&stream), &mut hasher)?;
    stream.rewind()?;
    Ok((stream, hasher.finish(), summary.is_one_file))
}
