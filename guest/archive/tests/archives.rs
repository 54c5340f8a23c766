//! Real archives in real folders. Needs root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use postern_archive::{Placement, confined, pack, summarise, unpack, unpack_layer};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

/// Each entry is `folder/`, `file=content`, `link->target` or `second=>first`.
fn archive(entries: &[&str]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for entry in entries {
        let marks = [
            ("->", EntryType::Symlink),
            ("=>", EntryType::Link),
            ("=", EntryType::Regular),
        ];
        let found = marks
            .iter()
            .find_map(|(mark, kind)| Some((*kind, entry.split_once(mark)?)));
        let (kind, (name, rest)) = found.unwrap_or((EntryType::Directory, (entry, "")));
        let (link, content) = if kind.is_file() {
            ("", rest)
        } else {
            (rest, "")
        };
        let mut header = Header::new_gnu();
        // Past the library's own checks, as a hostile image would be.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o4755);
        header.set_uid(7);
        header.set_gid(7);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn apply(root: &Path, entries: &[&str]) -> std::io::Result<()> {
    confined(root, || unpack_layer(&archive(entries)[..]))
}

fn files(root: &Path) -> Vec<String> {
    let found = glob::glob(&format!("{}/**/*", root.display()))
        .unwrap()
        .flatten();
    let files = found.filter(|path| path.is_file());
    files
        .map(|path| path.strip_prefix(root).unwrap().display().to_string())
        .collect()
}

#[test]
fn a_layer_replaces_and_deletes_what_lower_ones_left() {
    let root = TempDir::new().unwrap();
    apply(
        root.path(),
        &["a/old=1", "a/sub/old=1", "gone/x=1", "kind/x=1", "keep=1"],
    )
    .unwrap();
    apply(
        root.path(),
        &[
            "a/sub/new=2",
            "a/.wh..wh..opq=",
            ".wh.gone=",
            "kind=2",
            "twin=>keep",
        ],
    )
    .unwrap();
    assert_eq!(files(root.path()), ["a/sub/new", "keep", "kind", "twin"]);
    let twin = root.path().join("twin").metadata().unwrap();
    assert_eq!(
        (twin.nlink(), twin.uid(), twin.mode() & 0o7777),
        (2, 7, 0o4755)
    );
}

#[test]
fn nothing_outside_the_target_is_written_linked_or_deleted() {
    let outside = TempDir::new().unwrap();
    let (root, victim) = (outside.path().join("root"), outside.path().join("victim"));
    fs::create_dir(&root).unwrap();
    fs::write(&victim, "untouched").unwrap();
    let absolute = outside.path().display();
    for entries in [
        &["../victim=x"][..],
        &[&format!("{absolute}/victim=x")],
        &["up->..", "up/victim=x", "up/.wh.victim="],
        &[
            &format!("out->{absolute}"),
            "out/victim=x",
            "out/.wh..wh..opq=",
        ],
        &["second=>../victim", "second=x"],
        &[".wh...="],
    ] {
        let _ = apply(&root, entries);
        assert_eq!(fs::read(&victim).unwrap(), b"untouched", "{entries:?}");
        assert_eq!(
            (
                victim.metadata().unwrap().nlink(),
                outside.path().read_dir().unwrap().count()
            ),
            (1, 2)
        );
    }
    assert!(
        apply(&root, &["../victim=x"])
            .unwrap_err()
            .to_string()
            .contains("`..`")
    );
}

#[test]
fn copy_takes_a_folders_content_and_may_rename_one_file() {
    let (context, target) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    apply(
        context.path(),
        &[
            "src/lib/a.py=a",
            "one.txt=1",
            "two.txt=2",
            "escape->/etc/passwd",
        ],
    )
    .unwrap();
    let copy = |patterns: &[&str], destination: &str| {
        let (patterns, mut stream) = (
            Vec::from_iter(patterns.iter().map(|p| p.to_string())),
            Vec::new(),
        );
        confined(context.path(), || pack(&patterns, &mut stream))?;
        let placement = Placement {
            destination: destination.into(),
            may_rename: summarise(&stream[..], std::io::sink())?.is_one_file,
            owner: Some((9, 9)),
            mode: None,
        };
        confined(target.path(), || unpack(&stream[..], &placement))
    };
    copy(&["src", "*.txt", "optional*"], "/app").unwrap();
    copy(&["one.txt"], "/etc/renamed").unwrap();
    copy(&["two.txt"], "/etc").unwrap();
    assert_eq!(
        files(target.path()),
        [
            "app/lib/a.py",
            "app/one.txt",
            "app/two.txt",
            "etc/renamed",
            "etc/two.txt"
        ]
    );
    assert_eq!(target.path().join("app").metadata().unwrap().uid(), 9);
    for absent in ["nothing", "no*", "escape", "../../etc/passwd"] {
        assert!(copy(&[absent], "/app").is_err(), "{absent}");
    }
}

#[test]
fn an_attribute_that_cannot_be_set_costs_only_itself() {
    let mut builder = Builder::new(Vec::new());
    let attributes = [
        "SCHILY.xattr.com.apple.provenance",
        "SCHILY.xattr.user.kept",
    ];
    builder
        .append_pax_extensions(attributes.map(|name| (name, &b"yes"[..])))
        .unwrap();
    let layer = [builder.get_ref().clone(), archive(&["file=content"])].concat();
    let root = TempDir::new().unwrap();
    confined(root.path(), || unpack_layer(&layer[..])).unwrap();
    let kept = xattr::get(root.path().join("file"), "user.kept").unwrap();
    assert_eq!(kept.unwrap(), b"yes");
}
