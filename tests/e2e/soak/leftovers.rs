//! What a gateway without sandboxes holds, before and after.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::guard::SPARE_DESCRIPTORS;
use crate::support::{Gateway, Run, kib_of, wait_until};

/// What the allocator keeps for each thread after the greedy tenant's bodies and policies, and the
/// log's memory of ended sandboxes.
const SPARE_KIB: u64 = 32 << 10;

#[derive(Debug)]
pub struct Baseline {
    descriptors: usize,
    /// A namespace lasts only while a descriptor, a socket or a process holds it.
    namespaces_and_sockets: usize,
    versions: usize,
    memory_kib: u64,
}

impl Baseline {
    pub fn take(gateway: &Gateway) -> Baseline {
        // Pooled and lingering connections close within this.
        std::thread::sleep(Duration::from_secs(5));
        Baseline::now(gateway)
    }

    fn now(gateway: &Gateway) -> Baseline {
        Baseline {
            descriptors: gateway.descriptors(),
            namespaces_and_sockets: gateway.kernel_objects().len(),
            versions: gateway.entries("versions").len(),
            memory_kib: kib_of(gateway.pid(), "status", "RssAnon:"),
        }
    }

    pub fn is_regained(&self, gateway: &Gateway, ids: &[String]) {
        println!("before: {self:?}\nafter:  {:?}", Baseline::take(gateway));
        wait_until("the gateway is back at its baseline", || {
            let now = Baseline::now(gateway);
            now.descriptors <= self.descriptors + 2 * SPARE_DESCRIPTORS
                && now.namespaces_and_sockets <= self.namespaces_and_sockets + 2 * SPARE_DESCRIPTORS
                && now.versions == self.versions
                && now.memory_kib <= self.memory_kib + SPARE_KIB
        });
        assert!(gateway.entries("runs").is_empty());

        let is_ours = |text: &str| ids.iter().any(|id| text.contains(id));
        let child = format!("PPid:\t{}\n", gateway.pid());
        let mut children = Vec::new();
        for process in fs::read_dir("/proc").unwrap().flatten() {
            let read = |name| fs::read_to_string(process.path().join(name)).unwrap_or_default();
            let status = read("status");
            assert!(!is_ours(&read("cgroup")), "{status}");
            children.extend(status.contains(&child).then(|| read("cmdline")));
        }
        // One process may be waiting for the next VM.
        assert!(
            children.len() <= 1 && children.iter().all(|it| it.contains("(spare)")),
            "{children:?}"
        );

        // Its status is ignored, since other tests' cgroups vanish under it.
        let mut find = Command::new("find");
        let cgroups = find.args(["/sys/fs/cgroup", "-type", "d"]).finish().stdout;
        assert!(!cgroups.is_empty() && !is_ours(&cgroups), "{cgroups}");
    }
}
