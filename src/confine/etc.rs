//! A confined command's `/etc`: links to the host's entries, and a few files of its own.
//!
//! Mounts over the host's files would not last, since the kernel drops them when a DHCP client or
//! a VPN replaces the file.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use postern_netpolicy::GATEWAY_V4;

use super::mounts::{self, Tree};
use super::spec::Account;

/// The host's `/etc`, as deep as that so that its relative links hold.
pub const HOSTS: &str = "/.etc";
const FIREFOX: &str = "/etc/firefox";
/// Any of these shows that Firefox is installed.
const FIREFOX_FOLDERS: [&str; 4] = [
    FIREFOX,
    "/etc/firefox-esr",
    "/usr/lib/firefox",
    "/usr/lib64/firefox",
];

pub fn show_hosts(tree: Tree) -> io::Result<()> {
    fs::create_dir(HOSTS)?;
    tree.attach(Path::new(HOSTS))
}

/// Needs the command's `/dev` and its system folders.
pub fn finish(account: &Account) -> io::Result<()> {
    if account.uid.is_root() {
        cover_secrets(Path::new(HOSTS))?;
    }
    make_room_for_firefox()
}

pub fn fill(account: &Account) -> io::Result<()> {
    let hosts = |name| fs::read_to_string(Path::new(HOSTS).join(name)).unwrap_or_default();
    // The host's daemons for names and accounts are out of reach.
    let switch = "passwd: files\ngroup: files\nhosts: files dns\n";
    let mut own = vec![
        ("nsswitch.conf", switch.to_owned()),
        (
            "resolv.conf",
            format!("nameserver {GATEWAY_V4}\noptions edns0\n"),
        ),
    ];
    let (Account { uid, gid, name, .. }, accounts) = (account, hosts("passwd"));
    let is_users = |line: &str| line.split(':').nth(2) == Some(&uid.to_string());
    if !accounts.lines().any(is_users) {
        let home = account.home.display();
        own.push((
            "passwd",
            format!("{accounts}{name}:x:{uid}:{gid}::{home}:/bin/sh\n"),
        ));
    }
    link_entries(
        Path::new(HOSTS),
        Path::new("/etc"),
        &Vec::from_iter(own.iter().map(|it| it.0)),
    )?;
    for (name, content) in own {
        fs::write(Path::new("/etc").join(name), content)?;
    }
    Ok(())
}

/// Where Firefox's policies can be written, if it is installed.
pub fn firefox_policies() -> Option<PathBuf> {
    let link = Path::new("/").join(postern_trust::policies::FIREFOX);
    fs::read_link(link)
        .ok()
        .filter(|it| it.starts_with(super::trust::FOLDER))
}

fn make_room_for_firefox() -> io::Result<()> {
    if !FIREFOX_FOLDERS.iter().any(|it| Path::new(it).exists()) {
        return Ok(());
    }
    let _ = fs::remove_file(FIREFOX);
    link_entries(
        &Path::new(HOSTS).join("firefox"),
        Path::new(FIREFOX),
        &["policies"],
    )?;
    let link = Path::new("/").join(postern_trust::policies::FIREFOX);
    fs::create_dir(link.with_file_name(""))?;
    symlink(Path::new(super::trust::FOLDER).join("policies.json"), link)
}

fn link_entries(from: &Path, into: &Path, except: &[&str]) -> io::Result<()> {
    fs::create_dir_all(into)?;
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if !except.iter().any(|it| OsStr::new(it) == name) {
            // A link stays as it is, since programs read the time zone's name from one.
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let target = if is_link {
                fs::read_link(entry.path())?
            } else {
                entry.path()
            };
            symlink(target, into.join(name))?;
        }
    }
    Ok(())
}

/// What only root may read, since this command is root's.
fn cover_secrets(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        let Some(metadata) = (!is_link).then(|| entry.metadata().ok()).flatten() else {
            continue;
        };
        if metadata.permissions().mode() & libc::S_IROTH == 0 {
            mounts::cover(&entry.path())?;
        } else if metadata.is_dir() {
            cover_secrets(&entry.path())?;
        }
    }
    Ok(())
}
