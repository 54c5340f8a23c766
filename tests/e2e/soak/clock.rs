//! A wall clock that only one gateway sees, by libfaketime.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use chrono::TimeDelta;

use crate::support::Gateway;

const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";

pub struct FakeClock(PathBuf);

impl FakeClock {
    pub fn new(gateway: &Gateway) -> FakeClock {
        assert!(Path::new(LIBRARY).exists(), "install libfaketime");
        let clock = FakeClock(gateway.path("clock-offset"));
        clock.set(TimeDelta::zero());
        clock
    }

    /// From the true time. The gateway follows within 2 seconds.
    pub fn set(&self, offset: TimeDelta) {
        let draft = self.0.with_extension("new");
        fs::write(&draft, format!("{:+}\n", offset.num_seconds())).unwrap();
        fs::rename(draft, &self.0).unwrap();
    }

    pub fn start(&self, gateway: &mut Gateway, mut up: Command) {
        up.env("LD_PRELOAD", LIBRARY);
        up.env("FAKETIME_TIMESTAMP_FILE", &self.0);
        up.envs([
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("NO_FAKE_STAT", "1"),
            // So that the baseline compares memory in use, and not what awaits the allocator's purge.
            ("MIMALLOC_PURGE_DELAY", "0"),
        ]);
        gateway.up_as(up);
        // The library would leave these behind if the gateway is killed.
        for name in ["faketime_shm", "sem.faketime_sem"] {
            let _ = fs::remove_file(format!("/dev/shm/{name}_{}", gateway.pid()));
        }
    }
}
