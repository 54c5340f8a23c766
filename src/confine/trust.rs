//! Has a confined command's runtimes and browsers trust the gateway.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use postern_trust::{Files, java_keystore, nss, pem_blocks, policies};

use super::etc;
use super::mounts::{Tree, WRITABLE};
use super::protection::Protection;
use crate::home::make_private_folder;

/// In the command's own `/run`.
pub const FOLDER: &str = "/run/postern-trust";
/// Where Debian's, Red Hat's and SUSE's families keep their roots.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
const MAX_MODULES_BYTES: u64 = 1 << 20;

pub fn system_bundles() -> impl Iterator<Item = &'static str> {
    SYSTEM_BUNDLES
        .into_iter()
        .filter(|path| Path::new(path).is_file())
}

/// For the runtimes that do not read the system's roots by themselves.
pub fn variables() -> Vec<(&'static str, String)> {
    let [bundle, ours, keystore] = files();
    let files = Files {
        bundle: &bundle,
        ours: &ours,
        keystore: &keystore,
    };
    files.variables()
}

/// Before the host's files are out of sight.
pub fn open_public_roots() -> io::Result<Option<File>> {
    system_bundles().next().map(File::open).transpose()
}

pub struct Roots {
    trusted_pem: String,
    /// With the public ones.
    bundle: String,
    keystore: Vec<u8>,
}

impl Roots {
    pub fn new(public: Option<File>, trusted_pem: String) -> io::Result<Roots> {
        let mut bundle = public
            .map(io::read_to_string)
            .transpose()?
            .unwrap_or_default();
        bundle.reserve_exact(1 + trusted_pem.len());
        bundle.extend(["\n", &trusted_pem]);
        Ok(Roots {
            keystore: java_keystore(&bundle),
            bundle,
            trusted_pem,
        })
    }

    /// Returns what failed for a browser, which most commands do not start.
    pub fn arrange(&self, home: &Path, protection: &mut Protection) -> Result<Vec<String>> {
        let ([bundle, ours, keystore], trusted_pem) = (files(), &self.trusted_pem);
        fs::create_dir(FOLDER)?;
        fs::write(&bundle, &self.bundle)?;
        fs::write(ours, trusted_pem)?;
        fs::write(keystore, &self.keystore)?;
        for path in system_bundles() {
            protection.replace(Path::new(path).canonicalize()?, File::open(&bundle)?)?;
        }
        let outcomes = [
            ("Chromium", arrange_nss(home, trusted_pem)),
            ("Firefox", arrange_firefox(trusted_pem)),
        ];
        let problem = |(browser, outcome): (_, Result<()>)| {
            Some(format!(
                "{browser} will refuse intercepted hosts: {:#}",
                outcome.err()?
            ))
        };
        Ok(outcomes.into_iter().filter_map(problem).collect())
    }
}

fn files() -> [PathBuf; 3] {
    ["bundle.pem", "trusted.pem", "trusted.jks"].map(|name| Path::new(FOLDER).join(name))
}

/// By a mount, since the home may be the user's own.
fn arrange_nss(home: &Path, trusted_pem: &str) -> Result<()> {
    let list = nss::folder(home).join(nss::MODULES);
    make_private_folder(&list.with_file_name(""))?;
    // A mount needs a file to cover, and to NSS an empty list is as good as none.
    let _ = File::create_new(&list);
    let mut options = File::options();
    options
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(&list);
    let file = file.with_context(|| format!("cannot read {}", list.display()))?;
    ensure!(file.metadata()?.is_file(), "{} is no file", list.display());
    let mut modules = String::new();
    file.take(MAX_MODULES_BYTES).read_to_string(&mut modules)?;
    publish(nss::DATABASE, nss::database(trusted_pem))?;
    let ours = publish(nss::MODULES, nss::with_module(&modules, Path::new(FOLDER)))?;
    Ok(Tree::copy(&ours, WRITABLE)?.attach(&list)?)
}

fn arrange_firefox(trusted_pem: &str) -> Result<()> {
    let Some(ours) = etc::firefox_policies() else {
        return Ok(());
    };
    let write = |(index, block)| publish(&format!("root-{index}.pem"), block);
    let files = pem_blocks(trusted_pem).enumerate().map(write);
    let files = files.collect::<io::Result<Vec<_>>>()?;
    let hosts = Path::new(etc::HOSTS).join("firefox/policies/policies.json");
    let path = Some(hosts).filter(|it| it.is_file());
    let path = path.unwrap_or_else(|| policies::firefox_in_force(Path::new("/")));
    let merged = policies::firefox(&fs::read_to_string(&path).unwrap_or_default(), &files);
    let merged = merged.with_context(|| format!("{} is not a policy file", path.display()))?;
    Ok(fs::write(ours, merged)?)
}

fn publish(name: &str, content: impl AsRef<[u8]>) -> io::Result<PathBuf> {
    let path = Path::new(FOLDER).join(name);
    fs::write(&path, content).map(|()| path)
}
