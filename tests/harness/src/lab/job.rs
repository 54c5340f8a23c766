//! The archive that carries a command and its files into the lab.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Host, IN_CONTAINER, INSIDE, Lab, image, tool};

/// Writes `job.tar` in `scratch`.
pub fn pack(
    program: &Path,
    args: &[&str],
    env: &[(&str, &str)],
    files: &[&Path],
    Lab { host, kept }: Lab,
    scratch: &Path,
) -> Result<()> {
    let files = files
        .iter()
        .chain([&program])
        .chain(&kept)
        .map(std::path::absolute);
    let files = files.collect::<Result<BTreeSet<_>, _>>()?;

    let lab = scratch.join("lab");
    fs::create_dir_all(lab.join("libraries"))?;
    fs::write(lab.join("init"), include_str!("init.sh"))?;
    fs::write(lab.join("command"), script(host, program, args, env)?)?;
    if let Some(kept) = kept {
        fs::write(lab.join("kept"), kept.as_os_str().as_encoded_bytes())?;
    }
    let glibc = tool(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    fs::write(lab.join("host-glibc"), glibc.stdout)?;
    for file in files.iter().filter(|file| file.is_file()) {
        for library in shared_libraries(file)? {
            let name = library.file_name().context("a library has no name")?;
            let link = lab.join("libraries").join(name);
            if !link.exists() {
                symlink(&library, link)?;
            }
        }
    }

    let mut tar = Command::new("tar");
    tar.current_dir(scratch);
    tar.args(["--dereference", "--sparse", "-cf", "job.tar", "lab"]);
    let packed = tar.args(files).output().context("cannot run tar")?;
    // Status 1 says that a file changed meanwhile, as the binary seems to when a test links it.
    ensure!(
        matches!(packed.status.code(), Some(0 | 1)),
        "{tar:?} failed: {}",
        String::from_utf8_lossy(&packed.stderr)
    );
    Ok(())
}

/// The libraries that `program` loads, and its loader. None if it is not dynamically linked.
pub fn shared_libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = Command::new("ldd").arg(program).output();
    let listing = String::from_utf8(listing.context("cannot run ldd")?.stdout)?;
    let paths = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    Ok(paths.map(PathBuf::from).collect())
}

fn script(host: Host, program: &Path, args: &[&str], env: &[(&str, &str)]) -> Result<String> {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let variables = env.iter().copied();
    let variables = variables.chain([(INSIDE, "1"), ("POSTERN_CACHE", image::CACHE)]);
    let variables = variables.map(|(name, value)| quote(&format!("{name}={value}")));
    let command = [&*program.to_string_lossy()].map(quote).into_iter();
    let command = command.chain(args.iter().copied().map(quote));
    let runtime = IN_CONTAINER.into_iter().filter(|_| host == Host::Container);
    let words = Vec::from_iter(variables.chain(runtime.map(quote)).chain(command)).join(" ");
    let folder = quote(&std::env::current_dir()?.to_string_lossy());
    Ok(format!(
        "mkdir -p {folder} && cd {folder} && exec env {words}\n"
    ))
}
