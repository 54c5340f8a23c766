//! Gives a guest programs of this host, which no test can install there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::Run;

/// Fills `folder` with the programs and their libraries. Each runs as `bin/NAME`, wherever that is.
pub fn bundle(folder: &Path, programs: &[&Path]) {
    let [launchers, libraries] = ["bin", "lib"].map(|it| folder.join(it));
    for part in [&launchers, &libraries] {
        fs::create_dir_all(part).unwrap();
    }
    for program in programs {
        let linked = Command::new("ldd").arg(program).succeed();
        let needed = linked.split_whitespace().filter(|it| it.starts_with('/'));
        for file in needed.map(Path::new).chain([*program]) {
            fs::copy(file, libraries.join(file.file_name().unwrap())).unwrap();
        }
        let launcher = launchers.join(program.file_name().unwrap());
        let script = r#"#!/bin/sh
lib=$(dirname "$(readlink -f "$0")")/../lib
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/${0##*/}" "$@"
"#;
        fs::write(&launcher, script).unwrap();
        fs::set_permissions(launcher, fs::Permissions::from_mode(0o755)).unwrap();
    }
}
