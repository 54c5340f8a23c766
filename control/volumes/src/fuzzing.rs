//! For the fuzzer and the tests: a mount's requests, without a connection.

use std::io;
use std::path::Path;
use std::sync::Arc;

use postern_common::names::{Qualified, SandboxId};
use postern_protocol::volumes::{
    FORMAT, Hello, MAX_MESSAGE_BYTES, REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES, opcode,
};

use crate::entry::ROOT_NODE;
use crate::fuse::Session;
use crate::{Files, Location, Volume, Volumes};

pub(crate) const SIZE: u64 = 64 << 10;
const DECOY: &str = "decoy-beside-the-volume";

pub(crate) fn open_volume(folder: &Path) -> Arc<Files> {
    let volumes = Volumes::new(Location::Own(folder.into()), 0, 1);
    let name = Qualified::new("owner", "own");
    let _ = volumes.create(&Volume::new(name.clone(), SIZE, None), |_| Ok(()));
    volumes
        .open(&volumes.get(&name).expect("it exists"))
        .expect("it opens")
}

pub(crate) fn session(
    files: &Arc<Files>,
    sandbox: &str,
    is_read_only: bool,
    open: &[u64],
) -> Session {
    let hello = Hello {
        format: FORMAT,
        volume: String::new(),
        open: open.into(),
        sole_owner: None,
    };
    Session::new(
        files.clone(),
        Arc::default(),
        SandboxId::from_raw(sandbox),
        is_read_only,
        &hello,
    )
    .expect("it opens")
}

pub(crate) fn request(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    let length = (REQUEST_HEADER_BYTES + body.len()) as u32;
    [
        &length.to_le_bytes()[..],
        &opcode.to_le_bytes(),
        &[1; 8],
        &node.to_le_bytes(),
        &[0; 16],
        body,
    ]
    .concat()
}

/// Each step is an opcode, one of the nodes seen so far, a length, and that much of a body. Where a
/// body starts with a node, its first byte picks that. `folder` is empty.
pub fn requests(mut script: &[u8], folder: &Path) -> io::Result<()> {
    let files = open_volume(folder);
    let decoy = folder.join("owner/own/decoy");
    std::fs::write(&decoy, DECOY)?;
    let sessions = [false, true].map(|is_read_only| session(&files, "guest", is_read_only, &[]));
    let mut nodes = vec![ROOT_NODE, 0, u64::MAX];
    while let Some(&[code, node, length]) = script.split_off(..3) {
        let mut body = script
            .split_off(..script.len().min(length.into()))
            .unwrap_or_default()
            .to_vec();
        let (session, code) = (&sessions[usize::from(code >> 7)], u32::from(code & 63));
        let pick = |byte: u8| nodes[usize::from(byte) % nodes.len()];
        if let (opcode::LINK | opcode::RENAME | opcode::RENAME2, Some(start)) =
            (code, body.first_chunk_mut())
        {
            *start = pick(start[0]).to_le_bytes();
        }
        let reply = session
            .answer(&request(code, pick(node), &body))
            .expect("it has a header");
        assert!(reply.len() <= MAX_MESSAGE_BYTES);

        nodes.extend(
            reply
                .get(REPLY_HEADER_BYTES..)
                .and_then(|it| it.first_chunk())
                .filter(|_| reply.len() > 128)
                .map(|it| u64::from_le_bytes(*it)),
        );
    }
    for node in nodes {
        assert!(
            files
                .find(node)
                .ok()
                .is_none_or(|it| it.is_held() || it.path.starts_with(crate::entry::CONTENT))
        );
    }
    let mut changes = files.change()?;
    let used = changes.counts.used;
    changes.scan(None)?;
    assert!(
        used <= SIZE && used == changes.counts.used,
        "{used} of {}",
        changes.counts.used
    );
    assert_eq!(std::fs::read_to_string(decoy)?, DECOY);
    Ok(())
}
