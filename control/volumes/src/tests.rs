use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};

use postern_protocol::volumes::{REPEATED_AT, REPLY_HEADER_BYTES, opcode};
use rustix::io::Errno;

use crate::entry::ROOT_NODE;
use crate::fuse::Session;
use crate::fuzzing::{SIZE, open_volume, request, session};
use crate::{Fidelity, Files, Ownership, VolumePath};

fn outcome(session: &Session, request: &[u8]) -> Result<Vec<u8>, Errno> {
    let reply = session.answer(request).unwrap();
    match i32::from_le_bytes(reply[4..8].try_into().unwrap()) {
        status @ ..0 => Err(Errno::from_raw_os_error(-status)),
        _ => Ok(reply[REPLY_HEADER_BYTES..].into()),
    }
}

fn ask(session: &Session, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, Errno> {
    outcome(session, &request(opcode, node, &body.concat()))
}

fn look_up(session: &Session, parent: u64, name: &str) -> Result<u64, Errno> {
    let entry = ask(session, opcode::LOOKUP, parent, &[name.as_bytes(), b"\0"])?;
    Ok(u64::from_le_bytes(entry[..8].try_into().unwrap()))
}

fn read(session: &Session, node: u64) -> Result<Vec<u8>, Errno> {
    ask(
        session,
        opcode::READ,
        node,
        &[&[0; 16], &100_u32.to_le_bytes()],
    )
}

fn put(files: &Files, path: &str, content: &[u8]) -> std::io::Result<u64> {
    Ok(files
        .write_file(&VolumePath::new(path), Ownership::default(), true, content)?
        .node())
}

fn used(files: &Files) -> u64 {
    files.change().unwrap().counts.used
}

#[test]
fn no_name_link_or_node_leads_out() {
    let [own, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let files = open_volume(own.path());
    let foreign = put(&open_volume(other.path()), "secret", b"decoy").unwrap();
    symlink(other.path(), own.path().join("owner/own/files/planted")).unwrap();
    let guest = session(&files, "guest", false, &[]);
    for name in ["..", ".", "", "../volume.json", "/etc"] {
        assert_eq!(look_up(&guest, ROOT_NODE, name), Err(Errno::INVAL));
    }
    assert_eq!(look_up(&guest, ROOT_NODE, "planted"), Err(Errno::NOENT));
    for node in [0, foreign] {
        assert_eq!(read(&guest, node), Err(Errno::STALE));
    }
    ask(&guest, opcode::SYMLINK, ROOT_NODE, &[b"up\0..\0"]).unwrap();
    let link = look_up(&guest, ROOT_NODE, "up").unwrap();
    assert_eq!(look_up(&guest, link, "volume.json"), Err(Errno::NOTDIR));
    for path in ["up/volume.json", "../volume.json", "planted/owner"] {
        assert!(files.entry(&VolumePath::new(path)).is_err());
    }
    let device = 0o060_666_u32.to_le_bytes();
    assert_eq!(
        ask(
            &guest,
            opcode::MKNOD,
            ROOT_NODE,
            &[&device, &[0; 12], b"disk\0"]
        ),
        Err(Errno::PERM)
    );
    let reader = session(&files, "reader", true, &[]);
    assert_eq!(
        ask(&reader, opcode::UNLINK, ROOT_NODE, &[b"up\0"]),
        Err(Errno::ROFS)
    );
}

#[test]
fn two_nodes_keep_one_size_and_follow_each_others_renames() {
    let folder = tempfile::tempdir().unwrap();
    let [here, there] = [(); 2].map(|()| open_volume(folder.path()));
    let node = put(&here, "a/file", &vec![1; SIZE as usize / 2]).unwrap();
    let refusal = put(&there, "more", &vec![1; SIZE as usize / 2]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::StorageFull);
    assert_eq!(used(&here), SIZE / 2 + 2 * 4096);

    let mover = session(&there, "mover", false, &[]);
    ask(
        &mover,
        opcode::RENAME,
        ROOT_NODE,
        &[&ROOT_NODE.to_le_bytes(), b"a\0b\0"],
    )
    .unwrap();
    let reader = session(&here, "reader", true, &[]);
    assert_eq!(read(&reader, node).unwrap(), [1; 100]);
    there.remove(&VolumePath::new("b")).unwrap();
    put(&there, "b/file", b"on the same inode, perhaps").unwrap();
    assert_eq!(read(&reader, node), Err(Errno::STALE));
}

#[test]
fn a_deleted_file_stays_for_those_who_have_it_open_and_for_their_forks() {
    let folder = tempfile::tempdir().unwrap();
    let files = open_volume(folder.path());
    let node = put(&files, "file", b"kept").unwrap();
    let source = session(&files, "source", false, &[node]);
    ask(&source, opcode::UNLINK, ROOT_NODE, &[b"file\0"]).unwrap();
    drop((source, files));

    let files = open_volume(folder.path());
    let [source, fork] = ["source", "fork"].map(|name| session(&files, name, false, &[node]));
    ask(&source, opcode::RELEASE, node, &[]).unwrap();
    assert_eq!(
        (read(&fork, node).unwrap(), used(&files)),
        (b"kept".into(), 4096)
    );
    files.sweep(&|sandbox| sandbox != "fork").unwrap();
    assert_eq!((read(&fork, node), used(&files)), (Err(Errno::STALE), 0));
}

#[test]
fn a_change_that_is_asked_for_again_is_made_once() {
    let folder = tempfile::tempdir().unwrap();
    let guest = session(&open_volume(folder.path()), "guest", false, &[]);
    let mut make = request(opcode::MKDIR, ROOT_NODE, b"\0\0\0\0\0\0\0\0new\0");
    let made = outcome(&guest, &make).unwrap();
    assert_eq!(outcome(&guest, &make), Err(Errno::EXIST));
    make[REPEATED_AT] = 1;
    assert_eq!(outcome(&guest, &make), Ok(made));
}

#[test]
fn a_rename_puts_no_file_beyond_the_longest_path() {
    let folder = tempfile::tempdir().unwrap();
    let files = open_volume(folder.path());
    let long = format!("{}/", "n".repeat(255));
    put(&files, &format!("a/{}file", long.repeat(9)), b"").unwrap();
    let guest = session(&files, "guest", false, &[]);
    let rename = |to: &str| {
        ask(
            &guest,
            opcode::RENAME,
            ROOT_NODE,
            &[&ROOT_NODE.to_le_bytes(), b"a\0", to.as_bytes(), b"\0"],
        )
    };
    assert_eq!(rename(&"n".repeat(256)), Err(Errno::NAMETOOLONG));
    let deep = folder.path().join("owner/own/files").join(long.repeat(7));
    std::fs::create_dir_all(&deep).unwrap();
    let files = open_volume(folder.path());
    let guest = session(&files, "guest", false, &[]);
    let node = files
        .entry(&VolumePath::new(long.repeat(7)))
        .unwrap()
        .node();
    assert_eq!(
        ask(
            &guest,
            opcode::RENAME,
            ROOT_NODE,
            &[&node.to_le_bytes(), b"a\0a\0"]
        ),
        Err(Errno::NAMETOOLONG)
    );
}

#[test]
fn a_backup_keeps_owners_and_links_and_a_cut_one_is_refused() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (files, root) = (open_volume(from.path()), VolumePath::new(""));
    let ownership = Ownership {
        uid: Some(7),
        gid: Some(8),
        mode: Some(0o4750),
    };
    let node = files
        .write_file(&VolumePath::new("d/file"), ownership, true, &b"text"[..])
        .unwrap()
        .node();
    let guest = session(&files, "guest", false, &[]);
    ask(
        &guest,
        opcode::LINK,
        ROOT_NODE,
        &[&node.to_le_bytes(), b"hard\0"],
    )
    .unwrap();
    ask(&guest, opcode::SYMLINK, ROOT_NODE, &[b"soft\0d//./file\0"]).unwrap();
    let mut stream = Vec::new();
    files.pack(&root, Fidelity::Backup, &mut stream).unwrap();

    let copy = open_volume(to.path());
    assert!(
        copy.unpack(&root, None, Fidelity::Backup, &stream[..1536])
            .is_err()
    );
    copy.unpack(&root, None, Fidelity::Backup, &stream[..])
        .unwrap();
    let hard = copy.entry(&VolumePath::new("hard")).unwrap();
    assert_eq!(
        (hard.owner(), hard.permissions(), hard.metadata.nlink()),
        ((7, 8), 0o4750, 2)
    );
    assert_eq!(hard.metadata.mode() & 0o7777, 0o600);
    assert_eq!(
        copy.entry(&VolumePath::new("soft"))
            .unwrap()
            .target()
            .unwrap()
            .unwrap(),
        b"d//./file"
    );
    assert_eq!(used(&copy), used(&files));
}

/// On the filesystem of the tests' temporary folders, with this much of it kept free.
fn roomy(folder: &tempfile::TempDir, reserve: u64) -> std::sync::Arc<Files> {
    open_volume(folder.path());
    Files::open(&folder.path().join("owner/own"), 1 << 40, reserve)
        .unwrap()
        .into()
}

#[test]
fn filling_a_hole_keeps_the_host_s_reserve() {
    let folder = tempfile::tempdir().unwrap();
    let node = put(&roomy(&folder, 0), "file", &[0; 8192]).unwrap();
    let guest = session(&roomy(&folder, u64::MAX), "guest", false, &[]);
    let write: [&[u8]; 4] = [&[0; 16], &1_u32.to_le_bytes(), &[0; 20], b"x"];
    assert_eq!(ask(&guest, opcode::WRITE, node, &write), Err(Errno::NOSPC));
}

#[test]
fn an_emptied_folder_is_charged_for_what_it_keeps() {
    let folder = tempfile::tempdir().unwrap();
    let files = roomy(&folder, 0);
    let paths = Vec::from_iter((0..200).map(|number| format!("a/{number:0250}")));
    let host_length = || files.entry(&VolumePath::new("a")).unwrap().metadata.len();
    for path in &paths {
        put(&files, path, b"").unwrap();
    }
    for path in &paths {
        files.remove(&VolumePath::new(path)).unwrap();
    }
    let counted = used(&files);
    assert_eq!(counted, host_length().max(4096));
    files.change().unwrap().scan(None).unwrap();
    assert_eq!(used(&files), counted);
    files.remove(&VolumePath::new("a")).unwrap();
    assert_eq!(used(&files), 0);
}

#[test]
fn files_beyond_what_the_index_holds_are_searched_for_once() {
    let folder = tempfile::tempdir().unwrap();
    let first = roomy(&folder, 0);
    let nodes =
        Vec::from_iter((0..700).map(|number| put(&first, &number.to_string(), b"").unwrap()));
    let files = roomy(&folder, 0);
    let find_some = || {
        for node in nodes.iter().step_by(50) {
            files.find(*node).unwrap();
        }
        files.ledger.lock().next_scan
    };
    assert_eq!(find_some(), find_some());
}
