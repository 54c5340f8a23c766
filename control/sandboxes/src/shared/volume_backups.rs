//! A volume's backup: a tar file of its content, stored as the one layer of a sandbox's would be.

use std::fs::File;
use std::io::{BufReader, BufWriter};

use postern_common::names::{Qualified, new_id};
use postern_common::{Context, Error, Result};
use postern_versions::backup::{Backup, Backups, Opened};
use postern_versions::{Checksum, Layer};
use postern_volumes::{Fidelity, Files, Volume, VolumePath, Volumes};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::Sandboxes;

const ARCHIVE: &str = "volume.tar";

#[derive(Serialize, Deserialize)]
struct Portable {
    /// For lists.
    name: String,
    volume: Volume,
    layer: Layer,
}

pub(crate) fn is_of_volume(json: &RawValue) -> bool {
    serde_json::from_str::<Portable>(json.get()).is_ok()
}

impl Sandboxes {
    /// As of one moment. Its writers wait until it has been copied to the home's disk.
    pub async fn back_up_volume(&self, backups: &Backups, volume: Volume) -> Result<Backup> {
        backups.check_key()?;
        let (host, source) = (self.services.host.clone(), volume.clone());
        let copy = move |all: &Volumes| {
            let (files, scratch) = (all.open(&source)?, host.scratch(all.used_bytes(&source))?);
            let packed = File::create_new(scratch.path().join(ARCHIVE)).and_then(|archive| {
                files.pack(
                    &VolumePath::new("/"),
                    Fidelity::Backup,
                    &mut BufWriter::new(&archive),
                )?;
                Checksum::of(&archive)
            });
            Ok((scratch, packed.context("cannot copy the volume")?))
        };
        let (scratch, checksum) = self.services.volumes.with(copy).await?;
        let layer = Layer {
            folder: new_id(),
            worker: None,
            is_memory_base: false,
            memory_bytes: 0,
            disk_bytes: checksum.size,
            freed_bytes: 0,
            files: [(ARCHIVE.into(), checksum)].into(),
        };
        let portable = Portable {
            name: volume.name.bare().into(),
            volume,
            layer,
        };
        let json = to_raw_value(&portable).context("cannot encode the volume")?;
        backups
            .save(
                &portable.volume.id,
                json,
                &[(&portable.layer, scratch.path())],
            )
            .await
    }

    /// As a new volume of its former owner's. `name` replaces its own.
    pub async fn restore_volume(&self, backup: &Opened, name: Option<String>) -> Result<Volume> {
        let Ok(Portable { volume, layer, .. }) = serde_json::from_str(backup.sandbox.get()) else {
            return Err(Error::Invalid(
                "that is not a volume's backup; use `postern restore`".into(),
            ));
        };
        let scratch = self.services.host.scratch(layer.bytes())?;
        backup.download(&layer, scratch.path()).await?;
        let fill = move |files: &Files| {
            let archive = File::open(scratch.path().join(ARCHIVE))?;
            if layer.files.get(ARCHIVE) != Some(&Checksum::of(&archive)?) {
                return Err(std::io::Error::other(
                    "the backup does not match its checksum",
                ));
            }
            // Finding its holes has moved the position.
            let archive = BufReader::new(File::open(scratch.path().join(ARCHIVE))?);
            files
                .unpack(&VolumePath::new("/"), None, Fidelity::Backup, archive)
                .map(drop)
        };
        let name = name.map_or(volume.name.clone(), |it| {
            Qualified::new(volume.name.owner(), &it)
        });
        self.services
            .volumes
            .create(name, Some(volume.size), volume.binding, fill)
            .await
    }
}
