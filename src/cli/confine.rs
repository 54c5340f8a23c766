//! What a guarded command is given and what it loses, beside its network.

use std::ffi::{CString, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, User, getgrouplist, setgroups, setresgid, setresuid};
use postern_api::guard::Grant;
use postern_netpolicy::GATEWAY_V4;
use postern_trust::{Files, JAVA_VARIABLE, java_keystore};
use tempfile::TempDir;
use tokio::process::Command;

use crate::home;

/// Where Debian's, Red Hat's and SUSE's families keep their roots.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
/// The host's proxy is out of reach, so these could only break clients.
const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];
const NO_PATH: Option<&str> = None;

/// The command as the invoking user, without capabilities or the gateway's keys.
/// The folder holds files that it needs.
pub fn command(words: &[OsString], grant: &Grant) -> Result<(Command, TempDir)> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_ascii_uppercase();
        let ours = upper.starts_with("POSTERN_") || upper == "E2B_API_KEY";
        if ours || PROXY_VARIABLES.contains(&upper.as_str()) {
            command.env_remove(name);
        }
    }
    let folder = prepare_trust(&mut command, &grant.trusted_pem);
    let folder = folder.context("cannot write the command's trusted certificates")?;
    let identity = match sudo_user()? {
        Some(user) => {
            command
                .env("HOME", &user.dir)
                .env("USER", &user.name)
                .env("LOGNAME", &user.name);
            let groups = getgrouplist(&CString::new(user.name)?, user.gid)?;
            Some((user.uid, user.gid, groups))
        }
        None => None,
    };
    command.envs(&grant.env);
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || drop_privileges(identity.as_ref())) };
    Ok((command, folder))
}

/// For the runtimes that do not read the system's roots by themselves.
fn prepare_trust(command: &mut Command, trusted_pem: &str) -> io::Result<TempDir> {
    let folder = TempDir::with_prefix("postern-trust-")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    let write = |name: &str, content: &[u8]| {
        let path = folder.path().join(name);
        fs::write(&path, content)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644)).map(|()| path)
    };
    let public = system_bundles()
        .next()
        .map(fs::read_to_string)
        .transpose()?;
    let bundle = format!("{}\n{trusted_pem}", public.unwrap_or_default());
    let files = Files {
        bundle: &write("bundle.pem", bundle.as_bytes())?,
        ours: &write("trusted.pem", trusted_pem.as_bytes())?,
        keystore: &write("trusted.jks", &java_keystore(&bundle))?,
    };
    for (name, value) in files.variables() {
        match home::variable(name).filter(|_| name == JAVA_VARIABLE) {
            Some(own_options) => command.env(name, format!("{own_options} {value}")),
            None => command.env(name, value),
        };
    }
    Ok(folder)
}

/// Gives the calling thread, and so what it starts, its own view of the files: the gateway's
/// home is empty, names resolve through the filter, and the gateway's CA is trusted.
pub fn arrange_files(home: &Path, trusted_pem: &str) -> io::Result<()> {
    let working_folder = std::env::current_dir()?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS)?;
    mount(
        NO_PATH,
        "/",
        NO_PATH,
        MsFlags::MS_REC | MsFlags::MS_SLAVE,
        NO_PATH,
    )?;
    cover(home)?;
    let mut count = 0;
    let mut replace = |target: &str, content: String| -> io::Result<()> {
        count += 1;
        let source = home.join(count.to_string());
        fs::write(&source, content)?;
        fs::set_permissions(&source, Permissions::from_mode(0o644))?;
        mount(Some(&source), target, NO_PATH, MsFlags::MS_BIND, NO_PATH)
            .map_err(|error| io::Error::other(format!("cannot replace {target}: {error}")))
    };
    replace(
        "/etc/resolv.conf",
        format!("nameserver {GATEWAY_V4}\noptions edns0\n"),
    )?;
    // Resolving through the host's daemons, over their Unix sockets, would bypass the filter.
    if let Ok(switch) = fs::read_to_string("/etc/nsswitch.conf") {
        let others = switch
            .lines()
            .filter(|line| !line.trim_start().starts_with("hosts:"));
        let lines: Vec<_> = others.chain(["hosts: files dns\n"]).collect();
        replace("/etc/nsswitch.conf", lines.join("\n"))?;
    }
    for bundle in system_bundles() {
        replace(
            bundle,
            format!("{}\n{trusted_pem}", fs::read_to_string(bundle)?),
        )?;
    }
    // Once more, to hide the copies made above.
    cover(home)?;
    let name_cache = Path::new("/var/run/nscd");
    if name_cache.is_dir() {
        cover(name_cache)?;
    }
    // A working folder inside the home would otherwise still show the real one.
    std::env::set_current_dir(working_folder)
}

fn cover(folder: &Path) -> io::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    Ok(mount(
        Some("tmpfs"),
        folder,
        Some("tmpfs"),
        flags,
        Some("mode=755,size=16m"),
    )?)
}

pub fn system_bundles() -> impl Iterator<Item = &'static str> {
    SYSTEM_BUNDLES
        .into_iter()
        .filter(|path| Path::new(path).is_file())
}

pub fn sudo_user() -> Result<Option<User>> {
    let Some(uid) = home::variable("SUDO_UID") else {
        return Ok(None);
    };
    let user = User::from_uid(Uid::from_raw(
        uid.parse().context("SUDO_UID is not a number")?,
    ))?;
    Ok(Some(user.context("SUDO_UID names no user")?))
}

fn drop_privileges(identity: Option<&(Uid, Gid, Vec<Gid>)>) -> io::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    for capability in 0..libc::c_ulong::from(u64::BITS) {
        // SAFETY: this prctl takes no pointers.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Ok(_) => {}
            // Past the last one that this kernel has.
            Err(Errno::EINVAL) => break,
            Err(error) => return Err(error.into()),
        }
    }
    if let Some((uid, gid, groups)) = identity {
        setgroups(groups)?;
        setresgid(*gid, *gid, *gid)?;
        setresuid(*uid, *uid, *uid)?;
    }
    // Root would regain its inheritable capabilities at exec, whatever the bounding set says.
    let (mut header, empty_sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the arrays have the layout of capset's header and of its two data structures.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_capset, header.as_mut_ptr(), empty_sets.as_ptr())
    })?;
    Ok(nix::sys::prctl::set_no_new_privs()?)
}
