//! What a confined command is given.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{Gid, Uid, User, getegid, geteuid, getgrouplist};
use postern_netpolicy::Namespace;
use postern_protocol::volumes::VolumeMount;

use super::tools;
use crate::git::{Lister, Listing, Reader};
use crate::home::{Home, Xdg};
use crate::way::Way;

/// The folders of the system that a command sees, read-only. No service keeps a socket in them.
pub(super) const SYSTEM: [&str; 19] = [
    "/bin",
    "/gnu/store",
    "/home/linuxbrew",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/nix/var/nix/profiles",
    "/opt",
    "/run/current-system",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
    "/var/cache/fontconfig",
    "/var/lib/ca-certificates",
    "/var/lib/dpkg",
    "/var/lib/rpm",
];
/// The command has its own of these.
pub(super) const TEMPORARY: [&str; 4] = ["/dev/shm", "/run", "/tmp", "/var/tmp"];
/// For an account whose home is a folder of the system.
const STAND_IN_HOME: &str = "/home/user";

/// They say who and where the user is, and hold no secret.
const KEPT_VARIABLES: [&str; 9] = [
    "COLORTERM",
    "LANG",
    "LANGUAGE",
    "NO_COLOR",
    "PATH",
    "SHELL",
    "TERM",
    "TERM_PROGRAM",
    "TZ",
];

pub struct Spec {
    pub command: Vec<OsString>,
    /// Shown to it wherever that is installed: the first word of `command`, or what that starts.
    pub program: OsString,
    pub account: Account,
    /// The working folder, as the command sees it.
    pub folder: PathBuf,
    /// A later one covers an earlier one at the same place.
    pub shares: Vec<Share>,
    pub volumes: Vec<VolumeMount>,
    /// Read-only even within a writable share, as is whatever git would run there.
    pub protected: Vec<PathBuf>,
    /// The gateway's variables are added to these.
    pub env: BTreeMap<OsString, OsString>,
    /// These come before the gateway's.
    pub own_env: BTreeMap<OsString, OsString>,
    /// The process id and the home of an ordinary user's gateway.
    pub gateway: Option<(u32, PathBuf)>,
    /// `None` for a new one.
    pub network: Option<Namespace>,
    pub(super) asked_ahead: Option<Listing>,
    /// Its stdin, stdout and stderr, in place of the caller's.
    pub redirection: Option<[File; 3]>,
}

pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    pub name: String,
    pub home: PathBuf,
    /// For the user who called sudo, whom root must first become.
    pub(super) groups: Option<Vec<Gid>>,
    pub(super) sudo_user: Option<User>,
}

/// A file or folder of the host that the command sees.
pub struct Share {
    pub source: PathBuf,
    /// `None` for the host's own path. What git would run is protected only there, since
    /// nothing on the host uses the others.
    pub target: Option<PathBuf>,
    pub is_writable: bool,
}

impl Account {
    pub fn new(sudo_user: Option<User>) -> Result<Account> {
        let sudo_user = sudo_user.filter(|user| geteuid().is_root() && !user.uid.is_root());
        let (uid, gid, name, home, groups) = match &sudo_user {
            Some(user) => {
                let groups = getgrouplist(&CString::new(&*user.name)?, user.gid)?;
                let home = Some(user.dir.clone());
                (
                    user.uid,
                    user.gid,
                    Some(user.name.clone()),
                    home,
                    Some(groups),
                )
            }
            None => {
                let name = User::from_uid(geteuid())?.map(|user| user.name);
                (geteuid(), getegid(), name, std::env::home_dir(), None)
            }
        };
        let is_usable = |home: &PathBuf| {
            let holds_system = SYSTEM.iter().any(|it| Path::new(it).starts_with(home));
            home.is_absolute()
                && !holds_system
                && !home.ends_with("sbin")
                && !home.starts_with("/dev")
        };
        Ok(Account {
            uid,
            gid,
            name: name.unwrap_or("user".into()),
            home: home.filter(is_usable).unwrap_or(STAND_IN_HOME.into()),
            groups,
            sudo_user,
        })
    }

    /// A link that an earlier command may have left to lead out of its folder. None has had the
    /// system or the top of the home, unless the user said so.
    pub fn doubtful_link<'a>(&self, way: &'a Way) -> Option<&'a Path> {
        let home = Way::to(&self.home).end;
        let is_out_of_reach = |folder: &Path| {
            let is_top = ["", ".config", ".local", ".local/share"]
                .iter()
                .any(|it| folder == home.join(it));
            let is_others = folder
                .metadata()
                .is_ok_and(|it| it.uid() != self.uid.as_raw() && it.mode() & 0o022 == 0);
            let is_system = SYSTEM
                .iter()
                .chain(&["/etc", "/run"])
                .any(|it| folder.starts_with(it));
            is_top
                || is_others
                || (is_system && !folder.starts_with(&home))
                || !is_shareable(folder, self)
        };
        let is_doubtful = |link: &&PathBuf| {
            let folder = link.parent().unwrap_or(link);
            !is_out_of_reach(folder) && !Way::to(link).end.starts_with(folder)
        };
        way.links.iter().find(is_doubtful).map(PathBuf::as_path)
    }

    /// Postern's own files, which hold its keys and decide what later commands may do.
    pub(super) fn hidden(&self) -> Vec<PathBuf> {
        let own = Xdg::ALL.map(|it| it.folder_of(&self.home)).into_iter();
        let all = own.chain([
            Home::from_environment().path().into(),
            "/etc/postern".into(),
        ]);
        all.flat_map(|folder| folder.canonicalize()).collect()
    }
}

impl Share {
    pub fn in_place(source: PathBuf, is_writable: bool) -> Share {
        Share {
            source,
            target: None,
            is_writable,
        }
    }
}

impl Spec {
    /// With `shares`, the system and the user's tools, and a clean environment.
    pub fn new(
        command: Vec<OsString>,
        account: Account,
        folder: PathBuf,
        shares: Vec<Share>,
    ) -> Spec {
        let is_kept = |name: &str| {
            KEPT_VARIABLES.contains(&name) || name.starts_with("LC_") || tools::is_locator(name)
        };
        let inherited = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_kept));
        let mut env = BTreeMap::from_iter(inherited);
        env.insert("HOME".into(), account.home.clone().into());
        env.insert("PWD".into(), folder.clone().into());
        env.extend(["USER", "LOGNAME"].map(|name| (name.into(), account.name.clone().into())));
        Spec {
            program: command[0].clone(),
            command,
            account,
            folder,
            shares,
            volumes: Vec::new(),
            protected: Vec::new(),
            env,
            own_env: BTreeMap::new(),
            gateway: None,
            network: None,
            asked_ahead: None,
            redirection: None,
        }
    }

    /// Has git list the settings of the working folder meanwhile, until the result is dropped.
    pub fn ask_git_ahead(&mut self) -> Option<Lister> {
        let tree = self.folder.ancestors().find(|it| it.join(".git").exists());
        let (listing, lister) = self.git_reader().start(tree.unwrap_or(Path::new("/")))?;
        self.asked_ahead = Some(listing);
        Some(lister)
    }

    pub(super) fn git_reader(&self) -> Reader {
        let git = tools::find_trusted("git", &self.writable_in_place());
        Reader::new(self.account.sudo_user.clone()).using(git)
    }

    /// The folders that the command can change and the host goes on using.
    pub(super) fn writable_in_place(&self) -> Vec<PathBuf> {
        let shares = self.shares.iter();
        let shares = shares.filter(|it| it.is_writable && it.target.is_none());
        shares.flat_map(|it| it.source.canonicalize()).collect()
    }
}

/// Whether `folder` can be shown whole without showing the home or displacing a private folder.
pub fn is_shareable(folder: &Path, account: &Account) -> bool {
    let home = account.home.canonicalize().unwrap_or(account.home.clone());
    let private = TEMPORARY.iter().map(Path::new).chain([&*home]);
    let is_kernels = ["/dev", "/proc", "/sys"]
        .iter()
        .any(|it| folder.starts_with(it));
    let is_in_memory = folder.starts_with("/dev/shm");
    !private.into_iter().any(|it| it.starts_with(folder)) && (!is_kernels || is_in_memory)
}
