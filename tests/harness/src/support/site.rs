//! What the nodes of a cluster share: PostgreSQL, a backup store, a folder for volumes and a master key.

use std::path::PathBuf;
use std::process::Command;

use crate::{Postgres, World};

use super::{Gateway, Started, make_bucket, start_s3, use_s3};

pub const NODES: [&str; 3] = ["ash", "birch", "cedar"];
const S3_SECRET: &str = "made-up-key-5d1c77e2";

pub struct Site<'world> {
    world: &'world World,
    pub postgres: Postgres,
    s3: Option<Started>,
    lease: &'static str,
}

impl<'world> Site<'world> {
    pub const DATABASE: &'static str = "192.0.2.5";

    pub fn with_folder(world: &'world World, lease: &'static str) -> Self {
        let postgres = Postgres::start(world.internet(), None).unwrap();
        std::fs::create_dir_all(world.dir().join("store")).unwrap();
        Site {
            world,
            postgres,
            s3: None,
            lease,
        }
    }

    pub fn with_s3(world: &'world World, lease: &'static str) -> Self {
        let s3 = Some(start_s3(world, S3_SECRET));
        make_bucket(world, S3_SECRET, "layers");
        Site {
            s3,
            ..Site::with_folder(world, lease)
        }
    }

    /// The backup store, unless that is S3.
    pub fn folder(&self) -> PathBuf {
        self.world.dir().join("store")
    }

    pub fn master_key() -> String {
        "5e".repeat(32)
    }

    pub fn database_url(&self) -> String {
        format!(
            "postgres://postgres:{}@{}/postgres?sslmode=disable",
            Postgres::PASSWORD,
            Site::DATABASE
        )
    }

    /// The first of [`NODES`], each on a host of its own.
    pub fn nodes<const N: usize>(&self) -> [Gateway<'world>; N] {
        std::array::from_fn(|index| {
            let mut node = self
                .stopped(NODES[index])
                .on(self.world.add_host().unwrap().0);
            self.up(&mut node);
            node
        })
    }

    /// On the world's first host.
    pub fn stopped(&self, name: &str) -> Gateway<'world> {
        let flags = [
            "--listen",
            "0.0.0.0:7070",
            "--node-name",
            name,
            "--lease",
            self.lease,
        ];
        Gateway::stopped(self.world, &flags)
    }

    pub fn up(&self, node: &mut Gateway) {
        node.up_as(self.up_command(node));
    }

    pub fn up_command(&self, node: &Gateway) -> Command {
        let mut up = node.up_command();
        up.env("POSTERN_DATABASE", self.database_url());
        up.env("POSTERN_MASTER_KEY", Site::master_key());
        up.env("POSTERN_VOLUME_DIR", self.world.dir().join("volumes"));
        match self.s3 {
            Some(_) => use_s3(self.world, &mut up, S3_SECRET, "layers"),
            None => drop(up.env(
                "POSTERN_BACKUP_STORE",
                format!("file://{}", self.folder().display()),
            )),
        }
        up
    }
}
