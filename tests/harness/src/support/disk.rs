//! A small filesystem for a test to fill.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::statvfs;

const FILLER: &str = "filler";

/// What this thread mounts from now on is seen only by itself and what it starts, and so vanishes
/// with the test.
pub fn enter_own_mounts() {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE).unwrap();
}

/// An ext4 on a loop device, among the test's [own mounts](enter_own_mounts).
pub struct Disk(PathBuf);

impl Disk {
    pub fn mount(folder: &Path, mib: u64) -> Disk {
        enter_own_mounts();
        fs::create_dir_all(folder).unwrap();
        let image = tempfile::NamedTempFile::new_in(folder.parent().unwrap()).unwrap();
        image.as_file().set_len(mib << 20).unwrap();
        let script = r#"mkfs.ext4 -q -m 0 "$0" && mount -o loop "$0" "$1""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).args([image.path(), folder]);
        assert!(shell.status().unwrap().success());
        Disk(folder.to_owned())
    }

    pub fn free_mib(&self) -> u64 {
        let disk = statvfs(&self.0).unwrap();
        (disk.blocks_available() * disk.fragment_size()) >> 20
    }

    /// Takes all but this much, as another program would.
    pub fn leave_mib(&self, mib: u64) {
        // Guests may write between the measuring and the taking.
        let takes = |_| {
            self.empty();
            let length = self.free_mib().saturating_sub(mib).max(1) << 20;
            let mut fallocate = Command::new("fallocate");
            fallocate.args(["-l", &length.to_string()]);
            fallocate
                .arg(self.0.join(FILLER))
                .status()
                .unwrap()
                .success()
        };
        assert!((0..20).any(takes));
    }

    /// Takes every block that is left.
    pub fn fill(&self) {
        if !self.0.join(FILLER).exists() {
            self.leave_mib(4);
        }
        let mut filler = File::options()
            .append(true)
            .open(self.0.join(FILLER))
            .unwrap();
        // A sync gives back blocks that were only promised.
        for _ in 0..3 {
            let full =
                std::iter::repeat_with(|| filler.write_all(&[1; 4096])).find_map(Result::err);
            assert_eq!(full.unwrap().kind(), ErrorKind::StorageFull);
            filler.sync_all().unwrap();
        }
    }

    /// Gives back what `leave_mib` and `fill` took.
    pub fn empty(&self) {
        let _ = fs::remove_file(self.0.join(FILLER));
        File::open(&self.0).unwrap().sync_all().unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // If it is a home, nothing can find its VMs afterwards.
        super::gateway::kill_workers(&self.0);
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}
