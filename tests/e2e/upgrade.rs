//! Homes that the last release wrote.
//!
//! `content` has the release fill a home, and checks what today's gateway makes of it. `live` does
//! that with the release's binary and real VMs. `fixtures` does it with homes that are committed.

mod content;
mod fixtures;
mod live;
mod release;

use std::process::Command;

use postern_harness::World;

use crate::support::{Gateway, NODES, Site};

/// Where a gateway keeps its rows and its backups.
enum Setup<'world> {
    Sqlite(&'world World),
    Cluster(Site<'world>),
}

impl<'world> Setup<'world> {
    fn cluster(world: &'world World) -> Setup<'world> {
        Setup::Cluster(Site::with_folder(world, "30s"))
    }

    fn name(&self) -> &'static str {
        match self {
            Setup::Sqlite(_) => "sqlite",
            Setup::Cluster(_) => "cluster",
        }
    }

    fn stopped(&self) -> Gateway<'world> {
        std::fs::create_dir_all(self.store()).unwrap();
        match self {
            Setup::Sqlite(world) => Gateway::stopped(world, &[]),
            Setup::Cluster(site) => site.stopped(NODES[0]),
        }
    }

    fn store(&self) -> std::path::PathBuf {
        match self {
            Setup::Sqlite(world) => world.dir().join("store"),
            Setup::Cluster(site) => site.folder(),
        }
    }

    fn up_command(&self, gateway: &Gateway) -> Command {
        if let Setup::Cluster(site) = self {
            return site.up_command(gateway);
        }
        let mut up = gateway.up_command();
        up.arg(format!("--backup-store=file://{}", self.store().display()));
        up
    }
}
