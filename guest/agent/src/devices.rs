//! Devices that wakes and commands need. They stay open, since root can delete or replace their nodes.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use crate::Step;

pub(crate) static NULL: Device = Device::at("/dev/null");
pub(crate) static RANDOM: Device = Device::at("/dev/urandom");

pub(crate) struct Device {
    path: &'static str,
    file: OnceLock<File>,
}

impl Device {
    const fn at(path: &'static str) -> Device {
        let file = OnceLock::new();
        Device { path, file }
    }

    /// For reading. The first call opens it.
    pub(crate) fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = File::open(self.path).step(format_args!("open {}", self.path))?;
        Ok(self.file.get_or_init(|| file))
    }
}
