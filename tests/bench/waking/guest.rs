//! The guest that every VMM on KVM runs, and the work that it is given.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use postern_vmm_worker::Machine;

use crate::agent;
use crate::bare::Wire;
use crate::support::COUNTER;

pub const MACHINE: Machine = Machine {
    cpus: 1,
    memory_mib: 1024,
};
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 pci=off i8042.nokbd i8042.noaux";
pub const CHANGED_MIB: u32 = 512;
const TRANSFER: Duration = Duration::from_secs(2);
const READ_MIB: u32 = 256;

pub fn start_servers(wire: &Wire) {
    agent::init(
        wire.connect(agent::PORT),
        serde_json::json!({"hostname": "bench"}),
    );
    for (script, port) in [(COUNTER, 8000), (include_str!("bulk.py"), 9000)] {
        let words = ["python3", "-c", script];
        agent::run(wire.connect(agent::PORT), "", &words, agent::STARTED);
        wire.connect(port);
    }
    agent::get(wire.connect(8000), "");
    agent::run(wire.connect(agent::PORT), "", &["sync"], agent::ENDED);
}

pub fn transfer(wire: &Wire, direction: u8) -> f64 {
    let (mut stream, mut block) = (wire.connect(9000), vec![0; 1 << 20]);
    stream.write_all(&[direction]).unwrap();
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < TRANSFER {
        let moved = match direction {
            b'd' => stream.read(&mut block),
            _ => stream.write(&block),
        };
        bytes += moved.unwrap();
    }
    if direction != b'd' {
        // Until the guest has all that was sent.
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(stream.read(&mut block).unwrap(), 0);
    }
    bytes as f64 / f64::from(1 << 20)
}

pub fn read_disk(wire: &Wire) -> f64 {
    let dd = format!("dd if=/dev/vda of=/dev/null iflag=direct bs=1M count={READ_MIB}");
    let words = Vec::from_iter(dd.split(' '));
    let events = agent::run(wire.connect(agent::PORT), "", &words, agent::ENDED);
    assert!(events.contains("exit status 0"), "{events}");
    READ_MIB.into()
}

/// Leaves a program that holds `CHANGED_MIB` of this byte.
pub fn change_memory(wire: &Wire, byte: u8) {
    let hold = format!(
        "import signal; held = bytes([{byte}]) * ({CHANGED_MIB} << 20); print(flush=True); signal.pause()"
    );
    let script = format!(
        "pkill -f '^python3 -Ic'; while pgrep -f '^python3 -Ic' >/dev/null; do sleep 1; done; exec python3 -Ic '{hold}'"
    );
    agent::run(
        wire.connect(agent::PORT),
        "",
        &["sh", "-c", &script],
        "stdout",
    );
}
