//! A host with as much memory to spare as a test says.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::mount::{MsFlags, mount};

use super::{Gateway, enter_own_mounts};

/// `/proc/meminfo` as the test's own processes see it.
pub struct Meminfo(File);

impl Meminfo {
    pub fn replace(gateway: &Gateway) -> Meminfo {
        let path = gateway.path("meminfo");
        let meminfo = Meminfo(File::create(&path).unwrap());
        meminfo.set_available(16_000);
        enter_own_mounts();
        let none = None::<&str>;
        mount(Some(&path), "/proc/meminfo", none, MsFlags::MS_BIND, none).unwrap();
        meminfo
    }

    pub fn set_available(&self, mib: u64) {
        let text = format!("MemTotal: 16777216 kB\nMemAvailable: {:9} kB\n", mib << 10);
        self.0.write_all_at(text.as_bytes(), 0).unwrap();
    }
}
