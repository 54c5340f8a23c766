//! Firecracker with no jailer, driven through its API.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use postern_harness::Process;
use serde_json::{Value, json};

use crate::agent;
use crate::bare::{Wire, guest_mac};
use crate::guest::{self, KERNEL_ARGUMENTS, MACHINE};

/// Names the binary.
pub const VARIABLE: &str = "FIRECRACKER";
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Firecracker {
    pub process: Process,
    /// Holds its disk, its snapshot and its socket.
    folder: PathBuf,
}

impl Firecracker {
    /// Boots the guest, and leaves a whole snapshot of it in `folder`.
    pub fn prepare(root: &Path, folder: &Path) {
        let wire = Wire::unopened();
        let vmm = Firecracker::start(&wire, folder);
        let size = json!({"vcpu_count": MACHINE.cpus, "mem_size_mib": MACHINE.memory_mib});
        vmm.call("PUT /machine-config", size);
        let boot = json!({
            "kernel_image_path": root.join("vmlinux"),
            "initrd_path": root.join("initramfs"),
            "boot_args": KERNEL_ARGUMENTS,
        });
        vmm.call("PUT /boot-source", boot);
        let disk = json!({
            "drive_id": "disk",
            "path_on_host": folder.join("disk"),
            "is_root_device": false,
            "is_read_only": false,
            // As with Postern, the guest's flushes reach the host's disk.
            "cache_type": "Writeback",
        });
        vmm.call("PUT /drives/disk", disk);
        let card = json!({"iface_id": "net", "host_dev_name": "tap0", "guest_mac": guest_mac()});
        vmm.call("PUT /network-interfaces/net", card);
        vmm.call("PUT /actions", json!({"action_type": "InstanceStart"}));
        guest::start_servers(&wire);
        vmm.save("Full");
    }

    /// Tracking makes the next snapshot small, and costs time until then.
    pub fn restore(wire: &Wire, folder: &Path, tracks_changes: bool) -> Firecracker {
        let vmm = Firecracker::start(wire, folder);
        let snapshot = json!({
            "snapshot_path": folder.join("state"),
            "mem_backend": {"backend_type": "File", "backend_path": folder.join("memory")},
            "track_dirty_pages": tracks_changes,
            "resume_vm": true,
        });
        vmm.call("PUT /snapshot/load", snapshot);
        vmm
    }

    /// Leaves the guest paused. A `Diff` is written over the snapshot that it was restored from.
    pub fn save(&self, kind: &str) {
        self.call("PATCH /vm", json!({"state": "Paused"}));
        let snapshot = json!({
            "snapshot_type": kind,
            "snapshot_path": self.folder.join("state"),
            "mem_file_path": self.folder.join("memory"),
        });
        self.call("PUT /snapshot/create", snapshot);
    }

    pub fn resume(&self) {
        self.call("PATCH /vm", json!({"state": "Resumed"}));
    }

    fn start(wire: &Wire, folder: &Path) -> Firecracker {
        let _ = std::fs::remove_file(folder.join("api"));
        let mut command = wire.namespace.command(std::env::var_os(VARIABLE).unwrap());
        command.arg("--api-sock").arg(folder.join("api"));
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Firecracker {
            process: Process::spawn(&mut command).unwrap(),
            folder: folder.into(),
        }
    }

    fn call(&self, route: &str, body: Value) {
        let began = Instant::now();
        let stream = loop {
            match UnixStream::connect(self.folder.join("api")) {
                Ok(stream) => break stream,
                Err(error) => assert!(began.elapsed() < START_TIMEOUT, "{error}"),
            }
            std::thread::sleep(Duration::from_millis(1));
        };
        let head = format!("{route} HTTP/1.1");
        let answer = agent::exchange(stream, &head, body.to_string().as_bytes(), "\r\n\r\n");
        assert!(answer.starts_with("HTTP/1.1 204"), "{route}: {answer}");
    }
}
