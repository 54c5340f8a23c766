//! The requests of a guest's mount, against a real folder.

use postern_protocol::volumes::opcode;

use crate::Target;

/// The first node that a script makes.
const MADE: u8 = 3;

pub fn target() -> Target {
    let numbers = |values: &[u32]| Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
    let step = |code: u32, node: u8, fields: &[u32], rest: &[u8]| {
        let body = [&numbers(fields), rest].concat();
        [&[code as u8, node, body.len() as u8], &body[..]].concat()
    };
    let create = step(opcode::CREATE, 0, &[2, 0o100_644, 0, 0], b"a\0");
    let write = step(
        opcode::WRITE,
        MADE,
        &[0, 0, 9, 0, 4, 0, 0, 0, 0, 0],
        b"data",
    );
    let read = step(opcode::READ, MADE, &[0, 0, 0, 0, 99, 0, 0, 0, 0, 0], b"");
    let list = step(
        opcode::READDIRPLUS,
        0,
        &[0, 0, 0, 0, 4096, 0, 0, 0, 0, 0],
        b"",
    );
    let folder = step(opcode::MKDIR, 0, &[0o755, 0], b"d\0");
    let seeds = [
        vec![
            create.clone(),
            write.clone(),
            read.clone(),
            step(
                opcode::SETATTR,
                MADE,
                &[[9, 0, 0, 0, 5].as_slice(), &[0; 17]].concat(),
                b"",
            ),
        ],
        vec![
            create.clone(),
            step(opcode::UNLINK, 0, &[], b"a\0"),
            write,
            read,
            step(opcode::RELEASE, MADE, &[0; 6], b""),
        ],
        vec![
            create,
            folder.clone(),
            step(opcode::LINK, MADE + 1, &[MADE.into(), 0], b"b\0"),
            step(opcode::RENAME, 0, &[4, 0], b"a\0b\0"),
            list,
        ],
        vec![
            step(opcode::SYMLINK, 0, &[], b"l\0../decoy\0"),
            step(opcode::READLINK, MADE, &[], b""),
            step(opcode::LOOKUP, MADE, &[], b"..\0"),
        ],
        vec![
            folder,
            step(opcode::MKNOD, MADE, &[0o10_644, 0, 0, 0], b"p\0"),
            step(opcode::RENAME2, 0, &[3, 0, 2, 0], b"d\0p\0"),
            step(opcode::RMDIR, 0, &[], b"d\0"),
        ],
    ];
    Target {
        name: "volume",
        run: |script| {
            let folder = tempfile::tempdir().expect("a temporary folder");
            postern_volumes::fuzzing::requests(script, folder.path())
                .expect("the volume can be read");
        },
        seeds: seeds.map(|steps| steps.concat()).into(),
    }
}
