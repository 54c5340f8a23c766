//! The programs that a user has installed outside the system's folders, and what they need.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::spec::{SYSTEM, Spec, is_shareable};
use crate::way::Way;

/// Only folders of programs: beside several of them lie their managers' credentials.
const IN_HOME: [&str; 31] = [
    ".asdf",
    ".bun/bin",
    ".bun/install/global",
    ".cargo/bin",
    ".config/nvm",
    ".deno/bin",
    ".ghcup",
    ".local/bin",
    ".local/include",
    ".local/lib",
    ".local/pipx/shared",
    ".local/pipx/venvs",
    ".local/share/claude",
    ".local/share/fnm",
    ".local/share/gem/ruby",
    ".local/share/mise/installs",
    ".local/share/pipx/shared",
    ".local/share/pipx/venvs",
    ".local/share/pnpm",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".nvm",
    ".pyenv",
    ".rbenv",
    ".rustup",
    ".sdkman/candidates",
    ".tool-versions",
    ".volta",
    "bin",
    "go/bin",
    "sdk",
];
/// Each names a folder of programs, and is passed on.
const LOCATORS: [&str; 9] = [
    "ASDF_DATA_DIR",
    "GOROOT",
    "JAVA_HOME",
    "NVM_DIR",
    "PYENV_ROOT",
    "RBENV_ROOT",
    "RUSTUP_HOME",
    "VIRTUAL_ENV",
    "VOLTA_HOME",
];
/// They choose among installed versions.
const SELECTORS: [&str; 3] = ["PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN"];
/// What the programs in a `bin` look for beside it.
const BESIDE_BIN: [&str; 6] = ["go", "include", "lib", "lib64", "libexec", "pyvenv.cfg"];

pub(super) fn is_locator(name: &str) -> bool {
    LOCATORS.contains(&name) || SELECTORS.contains(&name)
}

/// As the shell would find it.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let mut candidates = search_path().map(|folder| folder.join(name));
    candidates.find(|path| is_program(path))
}

/// What to show read-only.
pub(super) fn paths(spec: &Spec) -> Vec<PathBuf> {
    let mut named = Vec::from_iter(
        LOCATORS
            .iter()
            .flat_map(std::env::var_os)
            .map(PathBuf::from),
    );
    let program = Path::new(&spec.program);
    let is_given = program.is_absolute() && is_program(program);
    let own_bin = program
        .parent()
        .filter(|it| is_given && it.ends_with("bin"));
    for folder in search_path().chain(own_bin.map(PathBuf::from)) {
        let prefix = folder.parent().unwrap_or(&folder);
        if folder.ends_with("node_modules/.bin") {
            named.push(prefix.into());
        } else if folder.ends_with("bin") && prefix != spec.account.home {
            named.extend(BESIDE_BIN.map(|name| prefix.join(name)));
        }
        named.push(folder);
    }
    let account = &spec.account;
    // Where a copy stands in for a folder, nothing of the original may show through.
    let copies = spec.shares.iter().filter_map(|share| share.target.clone());
    let mut writable = spec.writable_in_place();
    writable.extend(copies.filter(|target| *target != account.home));
    let is_writable = |way: &Way| writable.iter().any(|it| way.passes_through(it));
    let is_system = |path: &Path| SYSTEM.iter().any(|it| path.starts_with(it));
    let is_safe = |way: &Way| !is_writable(way) && is_shareable(&way.end, account);
    let mut paths = Vec::new();
    let mut shown = Vec::new();
    let usual = IN_HOME.map(|name| account.home.join(name)).into_iter();
    for path in usual
        .chain(named)
        .filter(|it| it.is_absolute() && !is_system(it) && it.exists())
    {
        let way = Way::to(&path);
        let is_shown = is_system(&way.end) || shown.iter().any(|it| way.end.starts_with(it));
        if is_safe(&way) && (is_shown || account.doubtful_link(&way).is_none()) {
            shown.push(way.end);
            paths.push(path);
        }
    }

    let program = match program.to_str().filter(|name| !name.contains('/')) {
        Some(name) => find_program(name),
        None => is_given.then(|| program.into()),
    };
    paths.extend(program.filter(|it| !is_system(it) && !is_writable(&Way::to(it))));
    paths
}

/// The first on the path that a confined command cannot have put there, for running unconfined.
pub(super) fn find_trusted(name: &str, writable: &[PathBuf]) -> Option<PathBuf> {
    let is_trusted = |way: Way| !writable.iter().any(|it| way.passes_through(it));
    let mut candidates = search_path().map(|folder| folder.join(name));
    candidates.find(|path| is_program(path) && is_trusted(Way::to(path)))
}

fn search_path() -> impl Iterator<Item = PathBuf> {
    let path = std::env::var_os("PATH");
    let folders = std::env::split_paths(path.as_deref().unwrap_or(OsStr::new("/usr/bin:/bin")));
    Vec::from_iter(folders.filter(|folder| folder.is_absolute())).into_iter()
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
