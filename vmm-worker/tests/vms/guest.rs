//! The guests' process 1: mounts the base image and runs a shell command for each connection.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount};
use postern_harness::lab;

pub const ADDRESS: &str = "192.0.2.2:7000";

pub fn write_initramfs(base: &Path, to: &Path) -> Result<()> {
    let program = std::env::current_exe()?;
    let mut files = vec![("init".into(), program.clone())];
    for library in lab::shared_libraries(&program)? {
        files.push((library.strip_prefix("/")?.to_owned(), library));
    }
    for module in fs::read_dir(base.join("boot-modules"))? {
        let module = module?;
        files.push((Path::new("modules").join(module.file_name()), module.path()));
    }

    let mut archive = File::create(to)?;
    // The worker is not root, and must manage with a file that only root can read.
    archive.set_permissions(fs::Permissions::from_mode(0o600))?;
    for (name, source) in files {
        let folders: Vec<_> = name.ancestors().skip(1).collect();
        for folder in folders.iter().rev().skip(1) {
            archive.write_all(&cpio_entry(folder, 0o040_755, &[]))?;
        }
        archive.write_all(&cpio_entry(&name, 0o100_755, &fs::read(source)?))?;
    }
    Ok(archive.write_all(&cpio_entry(Path::new("TRAILER!!!"), 0, &[]))?)
}

fn cpio_entry(name: &Path, mode: usize, data: &[u8]) -> Vec<u8> {
    let name = format!("{}\0", name.display());
    let fields = [0, mode, 0, 0, 1, 0, data.len(), 0, 0, 0, 0, name.len(), 0];
    let fields = fields.map(|field| format!("{field:08x}")).concat();
    let mut entry = format!("070701{fields}{name}").into_bytes();
    entry.resize(entry.len().next_multiple_of(4), 0);
    entry.extend_from_slice(data);
    entry.resize(entry.len().next_multiple_of(4), 0);
    entry
}

pub fn init() -> Result<()> {
    let modules = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path()));
    let mut modules = modules.collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        nix::kmod::init_module(&fs::read(module)?, c"")?;
    }
    for (source, target, kind) in [
        ("dev", "/dev", "devtmpfs"),
        ("/dev/vda", "/root", "ext4"),
        ("dev", "/root/dev", "devtmpfs"),
        ("proc", "/root/proc", "proc"),
        ("sys", "/root/sys", "sysfs"),
        ("memory", "/root/run", "tmpfs"),
    ] {
        fs::create_dir_all(target)?;
        mount(
            Some(source),
            target,
            Some(kind),
            MsFlags::MS_NOATIME,
            None::<&str>,
        )?;
    }
    std::os::unix::fs::chroot("/root")?;
    std::env::set_current_dir("/")?;
    let network = "ip address add 192.0.2.2/30 dev eth0 && ip link set eth0 up";
    ensure!(shell(network).status()?.success());

    // A request is a command, a zero byte and its input. The answer is its output, then its status.
    for stream in TcpListener::bind(ADDRESS)?.incoming() {
        let mut stream = stream?;
        let mut command = Vec::new();
        let mut byte = [0];
        while stream.read(&mut byte)? == 1 && byte != [0] {
            command.extend(byte);
        }
        let end = || stream.try_clone().map(OwnedFd::from).map(Stdio::from);
        let mut command = shell(&String::from_utf8(command)?);
        let status = command
            .stdin(end()?)
            .stdout(end()?)
            .stderr(end()?)
            .status()?;
        stream.write_all(&[status.success().into()])?;
    }
    Ok(())
}

fn shell(script: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-ec", script])
        .env("PATH", "/usr/sbin:/usr/bin");
    shell
}
