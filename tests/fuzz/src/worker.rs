//! The targets for what a guest, or a worker that it has taken over, can write.

use postern_vmm_worker::fuzzing::{self, SEPARATOR};

use crate::Target;

const MANIFEST: &str = r#"{"format":1,"disk":{"format":"qcow2","size":262144},"memory":{"base":true,
"machine":{"cpus":1,"memory_mib":128},"platform":{"worker":"kvm","vmm":"","cpu_vendor":"",
"cpu_features":[],"host_kernel":""}}}"#;
const NEXT: u32 = 1;
const WRITABLE: u32 = 2;
const SERVE: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];

pub fn virtio() -> Target {
    let disk_request = |kind, direction| {
        let chain = [
            (0x400, 16, NEXT),
            (0x800, 512, NEXT | direction),
            (0x420, 1, WRITABLE),
        ];
        [vec![0], poke(0x400, kind), offer(0, &chain), SERVE.into()].concat()
    };
    let frames = [
        vec![0x31, 4, 100, 0, 7, 0, 0, 0, 0],
        offer(0, &[(0x800, 1526, WRITABLE)]),
        offer(0x100, &[(0x400, 12, NEXT), (0x500, 60, 0)]),
        SERVE.into(),
        vec![5, 0, 0, 0, 0, 0, 0, 0],
    ];
    Target {
        name: "virtio",
        run: |script| fuzzing::virtio(script).expect("the device is set up"),
        seeds: vec![
            disk_request(0, WRITABLE),
            disk_request(1, 0),
            frames.concat(),
        ],
    }
}

pub fn version() -> Target {
    let file = |magic: &[u8], numbers: &[u32]| {
        let numbers = numbers.iter().flat_map(|number| number.to_le_bytes());
        Vec::from_iter(magic.iter().copied().chain(numbers))
    };
    let parts = [
        MANIFEST.into(),
        file(b"PSTNMEM1", &[0, 2, 0, 9, 1, 9]),
        file(b"PSTNHOT1", &[0, 2]),
        vec![5, 15, 0],
    ];
    Target {
        name: "version",
        run: |input| {
            let folder = tempfile::tempdir_in("/dev/shm").expect("there is shared memory");
            fuzzing::version(input, folder.path()).expect("the version is written");
        },
        seeds: vec![parts.join(&SEPARATOR)],
    }
}

fn poke(address: u16, value: u32) -> Vec<u8> {
    [&[0][..], &address.to_le_bytes(), &[4], &value.to_le_bytes()].concat()
}

/// Puts a chain of addresses, lengths and flags on the queue whose table is at `table`.
fn offer(table: u16, chain: &[(u32, u32, u32)]) -> Vec<u8> {
    let entries = (0..)
        .zip(chain)
        .flat_map(|(index, &(address, length, flags))| {
            let (at, next) = (table + 16 * index, u32::from(index) + 1);
            [
                poke(at, address),
                poke(at + 8, length),
                poke(at + 12, flags | next << 16),
            ]
            .concat()
        });
    entries.chain(poke(table + 0x40, 1 << 16)).collect()
}
