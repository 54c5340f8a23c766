//! The CPU time that a VMM spends on a transfer: in its vCPUs, and in the threads of its devices.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;

use crate::measure::{Samples, Target, report, time};

/// In milliseconds for each MiB, a round each.
pub struct Cost {
    pid: u32,
    vcpus: Samples,
    devices: Samples,
}

struct Thread {
    is_vcpu: bool,
    cpu_ms: f64,
}

impl Cost {
    pub fn of(pid: u32) -> Cost {
        Cost {
            pid,
            vcpus: Samples::default(),
            devices: Samples::default(),
        }
    }

    /// `transfer` returns the MiB that it moved, and this returns how many that is a second.
    pub fn rate_of(&mut self, transfer: impl FnOnce() -> f64) -> f64 {
        let (before, mut mib) = (self.threads(), 0.0);
        let ms = time(|| mib = transfer());
        let mut spent = [0.0; 2];
        for (id, thread) in self.threads() {
            let earlier = before.get(&id).map_or(0.0, |thread| thread.cpu_ms);
            spent[usize::from(thread.is_vcpu)] += thread.cpu_ms - earlier;
        }
        self.devices.0.push(spent[0] / mib);
        self.vcpus.0.push(spent[1] / mib);
        mib * 1000.0 / ms
    }

    pub fn report_beside(&self, peer: &str, theirs: &Cost) {
        for (what, ours, theirs) in [
            ("its vCPU", &self.vcpus, &theirs.vcpus),
            ("its devices", &self.devices, &theirs.devices),
        ] {
            let [ours, theirs] = [ours, theirs].map(Samples::without_warm_up);
            let what = format!("CPU of {what}: ms a MiB");
            report(&what, &ours, &[(peer, &theirs, Target::None)]);
        }
    }

    fn threads(&self) -> HashMap<OsString, Thread> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
        // QEMU ends idle disk threads, perhaps just now.
        let describe = |task: fs::DirEntry| {
            let read = |name| fs::read_to_string(task.path().join(name)).ok();
            let (name, counts) = (read("comm")?, read("schedstat")?);
            let thread = Thread {
                is_vcpu: name.contains("vcpu") || name.starts_with("CPU "),
                cpu_ms: counts.split(' ').next()?.parse::<f64>().ok()? / 1e6,
            };
            Some((task.file_name(), thread))
        };
        tasks.flatten().filter_map(describe).collect()
    }
}
