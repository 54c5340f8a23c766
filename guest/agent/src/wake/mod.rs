//! `POST /init`: brings a booted or restored machine up to date.
//!
//! It is on the path of every wake, so it starts no process and skips what has not changed. No
//! file that it cannot read or write fails it, so that a full or damaged disk can be mended from
//! within; the next call tries that file again.

mod browsers;
pub(crate) mod hosts;
mod kernel;
mod published;
mod sockets;
mod trust;
mod volumes;

use std::path::Path;
use std::time::Duration;

use postern_protocol::machine::Init;
use postern_protocol::process::Environment;

pub use kernel::Kernel;
pub(crate) use kernel::Linux;

use crate::console::log;
use crate::rpc::{Error, check_environment};
use trust::Trust;
use volumes::Volumes;

const ENTROPY_BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

/// For commands that name no user or folder, from the template's `USER` and `WORKDIR`.
#[derive(Clone, Default)]
pub(crate) struct Defaults {
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// What the last `/init` left in force.
#[derive(Default)]
pub(crate) struct Settings {
    hostname: String,
    has_host_files: bool,
    trust: Option<Trust>,
    pub defaults: Defaults,
    pub volumes: Volumes,
    env: Environment,
    /// The variables in the file, and its owner.
    published: Option<(Environment, Option<String>)>,
}

impl Settings {
    /// Changes nothing unless the whole request is valid.
    pub(crate) fn apply(
        &mut self,
        init: Init,
        root: &Path,
        kernel: &dyn Kernel,
    ) -> Result<(), Error> {
        let time = init.time.parse().map(Duration::from_nanos);
        let time = time.map_err(|_| Error::invalid("time must be Unix nanoseconds"))?;
        if !ENTROPY_BYTES.contains(&init.entropy.0.len()) {
            return Err(Error::invalid("entropy must be 32 to 4096 bytes"));
        }
        hosts::check(&init.hostname)?;
        check_environment(&init.env)?;
        let certificates = trust::split(&init.trusted_pem)?;

        kernel.set_clock(time).map_err(Error::internal)?;
        kernel.reseed(&init.entropy.0).map_err(Error::internal)?;
        if init.drop_connections {
            // After the reseed, since the programs that lose a connection will connect again at once.
            kernel.abort_connections().unwrap_or_else(log);
        }
        self.env = init.env;
        self.defaults.user = init.user;
        self.defaults.workdir = init.workdir;
        if self.hostname != init.hostname {
            kernel
                .set_hostname(&init.hostname)
                .map_err(Error::internal)?;
            self.hostname = init.hostname;
            self.has_host_files = false;
        }
        if !self.has_host_files {
            self.has_host_files = hosts::write(root, &self.hostname).map_err(log).is_ok();
        }
        if !(self.trust.as_ref()).is_some_and(|trust| trust.is_installed(&certificates)) {
            self.trust = Some(Trust::install(root, certificates));
        }
        let current = (self.environment(), self.defaults.user.clone());
        if self.published.as_ref() != Some(&current) {
            let written = published::write(root, &current.0, current.1.as_deref());
            self.published = written.map_err(log).ok().map(|()| current);
        }
        // This fails the call, since programs would write to the disk in place of the volume.
        self.volumes.apply(init.volumes).map_err(Error::invalid)
    }

    /// The variables that every command gets.
    pub(crate) fn environment(&self) -> Environment {
        let trust = self.trust.iter().flat_map(|trust| trust.variables.clone());
        trust.chain(self.env.clone()).collect()
    }
}
