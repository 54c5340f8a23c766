//! `--secret`, in the syntax of `docker build`.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// As in Docker.
const MAX_SECRET_BYTES: u64 = 500 << 10;
const USAGE: &str = "write --secret as id=NAME,src=FILE or id=NAME,env=VARIABLE";

/// The secret's id, and its value in base64.
pub fn read(flag: &str) -> Result<(String, String)> {
    let mut id = None;
    let mut source = None;
    let mut is_variable = None;
    for option in flag.split(',') {
        match option.split_once('=').context(USAGE)? {
            ("id", name) => id = Some(name),
            ("src" | "source", name) => source = Some(name),
            ("env", name) => {
                source = Some(name);
                is_variable = Some(true);
            }
            ("type", kind @ ("env" | "file")) => is_variable = Some(kind == "env"),
            _ => bail!(USAGE),
        }
    }
    let id = id.context(USAGE)?;
    let name = source.unwrap_or(id);
    let variable = std::env::var_os(name);
    let mut value = Vec::new();
    if is_variable.unwrap_or(source.is_none() && variable.is_some()) {
        let unset = || format!("the secret {id} is to come from ${name}, which is not set");
        value = variable.with_context(unset)?.into_vec();
    } else {
        let read = |file: File| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut value);
        let failed = || format!("cannot read the secret {id} from {name}");
        File::open(name).and_then(read).with_context(failed)?;
    }
    ensure!(
        value.len() as u64 <= MAX_SECRET_BYTES,
        "the secret {id} is larger than 500 KiB; bind it from the context instead"
    );
    Ok((id.to_owned(), STANDARD.encode(value)))
}
