//! The steps that make the base image's files.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::statvfs::{FsFlags, statvfs};

use super::error::{ImageError, cannot};
use super::kernel;
use super::tool::{self, Tool};
use crate::hashing::sha256;

/// Raised whenever the image's content or the layout of its folder changes; older ones are rebuilt.
pub(super) const RECIPE: u32 = 1;

pub(crate) const DISK: &str = "disk.raw";
pub(super) const VMLINUX: &str = "vmlinux";
pub(super) const VMLINUZ: &str = "vmlinuz";
pub(super) const MODULES: &str = "modules";
pub(super) const BOOT_MODULES: &str = "boot-modules";

const SUITE: &str = "trixie";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Either one verifies the suite.
const SIGNERS: [&str; 2] = [
    "Archive Automatic Signing Key (12/bookworm)",
    "Archive Automatic Signing Key (13/trixie)",
];
/// Ubuntu 22.04 has only this release's key, and this release's packages have the next one's.
const EARLIER_SUITE: &str = "bullseye";
const EARLIER_SIGNER: &str = "Archive Automatic Signing Key (11/bullseye)";
const UNPACK_KEYRING: &str =
    r#"dpkg-deb --extract "$0"/var/cache/apt/archives/debian-archive-keyring_*.deb "$0""#;
pub(super) const DISK_BYTES: u64 = (crate::definition::DEFAULT_DISK_MIB as u64) << 20;
const SCRIPT: &str = include_str!("recipe.sh");
/// Runs the script `$1` in the image `$0`, with the host's own device files, since a user namespace
/// can make none. The mounts end with the tool's namespace.
const ENTER: &str = r#"mount -t proc proc "$0/proc"
mount -t tmpfs -o mode=755 tmpfs "$0/dev"
for device in full null random urandom zero; do
    touch "$0/dev/$device"
    mount --bind "/dev/$device" "$0/dev/$device"
done
ln -s /proc/self/fd "$0/dev/fd"
exec chroot "$0" /bin/sh -c "$1" recipe "$2""#;

/// Programs that the build runs on the host, each with its package.
const PROGRAMS: [(&str, &str); 4] = [
    ("debootstrap", "debootstrap"),
    ("mke2fs", "e2fsprogs"),
    ("unshare", "util-linux"),
    ("chroot", "coreutils"),
];

const DPKG_SETTINGS: &str = "\
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/locale/*/LC_MESSAGES/*.mo
";

pub(super) const DOWNLOAD_REMEDY: &str = "\nCheck the free disk space, and that this machine reaches Debian's \
    archive (http_proxy is honoured).";
const BOOTSTRAP_REMEDY: &str = "\nCheck that this machine reaches Debian's archive (http_proxy is \
    honoured). If a key or the release is unknown, install newer debian-archive-keyring and \
    debootstrap packages.";

/// `cache` is where the image is to be built.
pub(super) fn check_host(cache: &Path) -> Result<(), ImageError> {
    check_packages()?;
    if !has_key_of(&SIGNERS)? && !has_key_of(&[EARLIER_SIGNER])? {
        return Err(ImageError::OldKeyring);
    }
    let volume = cache.ancestors().find_map(|folder| statvfs(folder).ok());
    if volume.is_some_and(|it| it.flags().contains(FsFlags::ST_NOEXEC)) {
        return Err(ImageError::NoExec(cache.into()));
    }
    Ok(())
}

fn has_key_of(signers: &[&str]) -> Result<bool, ImageError> {
    let keys = fs::read(KEYRING).map_err(cannot("read", Path::new(KEYRING)))?;
    // A key's name stands in the file as text.
    let keys = String::from_utf8_lossy(&keys);
    Ok(signers.iter().any(|name| keys.contains(name)))
}

fn check_packages() -> Result<(), ImageError> {
    let mut absent = Vec::from(PROGRAMS);
    absent.retain(|(program, _)| !tool::is_installed(program));
    if !Path::new(KEYRING).exists() {
        absent.push(("Debian's signing keys", "debian-archive-keyring"));
    }
    if absent.is_empty() {
        return Ok(());
    }
    let (missing, packages): (Vec<_>, Vec<_>) = absent.into_iter().unzip();
    Err(ImageError::Missing {
        missing: missing.join(" and "),
        packages: packages.join(" "),
    })
}

/// Fills `into` and returns the image's id.
pub(super) fn build(
    scratch: &Path,
    into: &Path,
    progress: &dyn Fn(&str),
) -> Result<String, ImageError> {
    let started = Instant::now();
    let root = scratch.join("root");
    progress("Building the base image. This happens once and takes a few minutes");

    progress("[1/4] Installing a minimal Debian 13");
    configure_dpkg(&root)?;
    debootstrap(&find_keyring(scratch)?)
        .args([SUITE.as_ref(), root.as_path()])
        .run("debootstrap", BOOTSTRAP_REMEDY)?;

    progress("[2/4] Installing Python, Node, git and other tools");
    recipe(&root, "packages").run("installing packages", DOWNLOAD_REMEDY)?;

    progress("[3/4] Fetching the kernel");
    recipe(&root, "kernel").run("fetching the kernel", DOWNLOAD_REMEDY)?;
    take_kernel(&root.join("outside"), into)?;

    progress("[4/4] Writing the disk");
    recipe(&root, "settings").run("configuring the image", "")?;
    write_disk(&root, &into.join(DISK), DISK_BYTES)?;

    let seconds = started.elapsed().as_secs();
    progress(&format!("Built the base image in {seconds} s"));
    identify(&into.join(DISK), RECIPE)
}

/// One that verifies the suite: the host's, or else a later one that the host's verifies.
fn find_keyring(scratch: &Path) -> Result<PathBuf, ImageError> {
    if has_key_of(&SIGNERS)? {
        return Ok(KEYRING.into());
    }
    const STEP: &str = "fetching Debian's newer keys";
    let folder = scratch.join("keys");
    debootstrap(Path::new(KEYRING))
        .args(["--download-only", EARLIER_SUITE])
        .args([&folder])
        .run(STEP, BOOTSTRAP_REMEDY)?;
    Tool::new("sh")
        .args(["-ec", UNPACK_KEYRING])
        .args([&folder])
        .run(STEP, "")?;
    Ok(folder.join(KEYRING.trim_start_matches('/')))
}

fn debootstrap(keyring: &Path) -> Tool {
    // Without a named keyring, debootstrap goes on unverified when it finds none.
    // As in a container, it mounts the host's device files if it may not make its own.
    Tool::new("env")
        .args(["container=lxc", "debootstrap"])
        .args(["--variant=minbase", "--arch=amd64", "--keyring"])
        .args([keyring])
}

/// For the length of the build.
pub(super) fn configure_dpkg(root: &Path) -> Result<(), ImageError> {
    let settings = root.join("etc/dpkg/dpkg.cfg.d");
    fs::create_dir_all(&settings).map_err(cannot("create", &settings))?;
    for folder in settings.ancestors().take_while(|f| f.starts_with(root)) {
        // Whatever the caller's umask: these folders are part of the image.
        let mode = fs::Permissions::from_mode(0o755);
        fs::set_permissions(folder, mode).map_err(cannot("set the mode of", folder))?;
    }
    fs::write(settings.join("postern-build"), DPKG_SETTINGS).map_err(cannot("write to", &settings))
}

pub(super) fn recipe(root: &Path, step: &str) -> Tool {
    Tool::new("sh")
        .args(["-ec", ENTER])
        .args([root])
        .args([&format!("SUITE={SUITE}\n{SCRIPT}"), step])
}

fn take_kernel(outside: &Path, into: &Path) -> Result<(), ImageError> {
    for name in [VMLINUZ, MODULES, BOOT_MODULES] {
        let path = outside.join(name);
        fs::rename(&path, into.join(name)).map_err(cannot("move", &path))?;
    }
    fs::remove_dir(outside).map_err(cannot("remove", outside))?;
    let (vmlinuz, vmlinux) = (into.join(VMLINUZ), into.join(VMLINUX));
    let bz_image = fs::read(&vmlinuz).map_err(cannot("read", &vmlinuz))?;
    fs::write(&vmlinux, kernel::extract_elf(&bz_image)?).map_err(cannot("write", &vmlinux))
}

pub(crate) fn write_disk(root: &Path, disk: &Path, size: u64) -> Result<(), ImageError> {
    File::create(disk)
        .and_then(|file| file.set_len(size))
        .map_err(cannot("create", disk))?;
    // Lazy initialisation would have every guest write the inode tables into its own layer.
    Tool::new("mke2fs")
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1"])
        .args(["-E", "lazy_itable_init=0,lazy_journal_init=0", "-d"])
        .args([root, disk])
        .run("mke2fs", "\nCheck the free disk space.")
}

/// The first block holds the filesystem's random UUID, which stands in for 10 GiB of content.
pub(super) fn identify(disk: &Path, recipe: u32) -> Result<String, ImageError> {
    let mut first_block = [0; 4096];
    File::open(disk)
        .and_then(|mut file| file.read_exact(&mut first_block))
        .map_err(cannot("read", disk))?;
    Ok(format!("{recipe}-{}", &sha256(&first_block)[..16]))
}
