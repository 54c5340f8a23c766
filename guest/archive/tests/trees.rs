//! Trees between a host and a guest, and what a hostile sender can do with them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use postern_archive::tree::{Receiver, measure, send};
use tar::EntryType::{self, Directory, Link, Regular, Symlink};
use tempfile::TempDir;

struct Fixture(TempDir);

impl Fixture {
    fn new(script: &str) -> Fixture {
        let fixture = Fixture(TempDir::new().unwrap());
        fixture.sh(script);
        fixture
    }

    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-ec", script])
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn stream(&self, source: &str) -> Vec<u8> {
        let mut stream = Vec::new();
        send(&self.path(source), &mut stream).unwrap();
        stream
    }

    /// Returns what was left out.
    fn receive(&self, stream: &[u8], into: &str, name: Option<&str>) -> io::Result<Vec<PathBuf>> {
        let mut left_out = Vec::new();
        let receiver = Receiver {
            destination: &self.path(into),
            name: name.map(AsRef::as_ref),
            owner: None,
            umask: 0o002,
            admits: &mut |_, _| true,
            left_out: &mut |path: &Path| left_out.push(path.to_owned()),
        };
        receiver.receive(stream).map(|()| left_out)
    }
}

/// Each entry is a type, a name, and a link's target. Nothing is checked, unlike in `tar::Builder`.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, target) in entries {
        let mut header = tar::Header::new_gnu();
        let fields = header.as_old_mut();
        fields.name[..name.len()].copy_from_slice(name.as_bytes());
        fields.linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o6777);
        header.set_mtime(u64::MAX);
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, io::empty()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn a_tree_arrives_with_its_modes_times_and_links() {
    let long = "n".repeat(200);
    let fixture = Fixture::new(&format!(
        "mkdir -p a/shut a/empty; cd a; seq 99999 > shut/big; echo x > {long}; ln shut/big hard
         touch \"$(printf '\\377\\nz')\"; ln -s /{long}/./x far; ln -s shut near; mkfifo pipe
         chmod 751 shut/big; chmod 500 shut; touch -d 2001-01-01 shut shut/big"
    ));
    let stream = fixture.stream("a");
    assert!(
        measure(&fixture.path("a"))
            .unwrap()
            .abs_diff(stream.len() as u64)
            < 8192
    );
    let left_out = fixture.receive(&stream, "new/b", Some("a")).unwrap();
    assert_eq!(left_out, [fixture.path("new/b/pipe")]);
    let listing = "find . -type l -printf '%p %l\\n' -o ! -type p -printf '%p %M %Ts\\n' | sort";
    let listed = |folder| fixture.sh(&format!("cd {folder}; {listing}; cksum shut/big hard"));
    assert_eq!(listed("new/b"), listed("a"));
}

#[test]
fn the_destination_follows_the_rules_of_cp() {
    let fixture = Fixture::new("mkdir from to; echo 1 > from/f; echo 0 > real; ln -s real link");
    let (folder, file) = (fixture.stream("from"), fixture.stream("from/f"));
    fixture.receive(&folder, "to", Some("from")).unwrap();
    fixture.receive(&folder, "to", None).unwrap();
    fixture.receive(&file, "made/", Some("f")).unwrap();
    fixture.receive(&file, "link", Some("f")).unwrap();
    assert_eq!(
        fixture.sh("cat to/from/f to/f made/f real | xargs"),
        "1 1 1 1"
    );

    assert!(fixture.receive(&folder, "real", Some("from")).is_err());
    assert!(fixture.receive(&file, ".", Some("to")).is_err());
    assert!(fixture.receive(&file, "to", None).is_err());
    assert_eq!(
        fixture.sh("cat real; ls -A . to | xargs"),
        "1\n.: from link made real to to: f from"
    );
}

#[test]
fn a_stream_that_is_cut_off_fails_and_spares_the_old_file() {
    let fixture = Fixture::new("seq 9999 > new; echo precious > old; mkdir empty");
    for length in [0, 100, 512, 5000] {
        assert!(
            fixture
                .receive(&fixture.stream("new")[..length], "old", None)
                .is_err()
        );
        assert_eq!(
            fixture.sh("cat old; ls -A | xargs"),
            "precious\nempty new old"
        );
    }
    assert!(
        fixture
            .receive(&fixture.stream("empty")[..512], "copy", None)
            .is_err()
    );
}

#[test]
fn the_senders_failure_reaches_the_receiver() {
    let fixture = Fixture::new("mkfifo pipe");
    let mut stream = Vec::new();
    let reason = send(&fixture.path("pipe"), &mut stream).unwrap_err();
    let heard = fixture.receive(&stream, "copy", None).unwrap_err();
    assert_eq!(heard.to_string(), reason.to_string());
    assert!(!fixture.path("copy").exists());
}

#[test]
fn no_stream_writes_outside_its_destination() {
    let fixture = Fixture::new("mkdir outside; echo precious > outside/file");
    let state = || fixture.sh("find outside -printf '%p %M %n %C@\\n'; cat outside/file; ls -A");
    let absolute = fixture.path("outside/file");
    let (top, absolute) = ((Directory, ".", ""), absolute.to_str().unwrap());
    let link = (Symlink, "link", "../outside");
    let refused = [
        vec![top, (Regular, "../outside/file", "")],
        vec![top, (Regular, absolute, "")],
        vec![top, link, (Regular, "link/file", "")],
        vec![
            top,
            link,
            (Directory, "link", ""),
            (Regular, "link/file", ""),
        ],
        vec![
            top,
            (Directory, "planted", ""),
            (Regular, "planted/file", ""),
        ],
        vec![
            top,
            (Directory, "d", ""),
            (Symlink, "d", "../outside"),
            (Regular, "d/file", ""),
        ],
        vec![top, (Directory, "..", "")],
        vec![top, (Symlink, ".", "outside")],
        vec![(Symlink, ".", "outside")],
        vec![(Regular, "outside/file", "")],
    ];
    let harmless = [
        vec![top, (Symlink, "f", absolute), (Regular, "f", "")],
        vec![top, (Link, "f", absolute), (Regular, "f", "")],
    ];
    let cases = refused.iter().map(|case| (case, false));
    for (entries, passes) in cases.chain(harmless.iter().map(|case| (case, true))) {
        fixture.sh("rm -rf to; mkdir -m 700 to; ln -s ../outside to/planted");
        let before = state();
        let outcome = fixture.receive(&forged(entries), "to", None);
        assert_eq!(outcome.is_ok(), passes, "{entries:?}: {outcome:?}");
        assert_eq!(state(), before, "{entries:?}");
        assert_eq!(fixture.sh("stat -c %a to; find to -perm /6000"), "700");
    }
    assert_eq!(fs::read(fixture.path("to/f")).unwrap(), b"");
}

#[test]
fn special_files_stay_and_the_umask_holds() {
    let scratch = Fixture::new(
        "mkdir from to; echo x >from/pipe; chmod 777 from/pipe; mkfifo to/pipe; ln -s to/pipe link",
    );
    for (source, into) in [
        ("from/pipe", "to/pipe"),
        ("from/pipe", "link"),
        ("from", "to"),
    ] {
        let refused = scratch.receive(&scratch.stream(source), into, None);
        assert!(refused.unwrap_err().to_string().contains("not replaced"));
    }
    let copied = scratch.receive(&scratch.stream("from/pipe"), "file", None);
    copied.unwrap();
    assert_eq!(scratch.sh("test -p to/pipe; stat -c %a file"), "775");
}
