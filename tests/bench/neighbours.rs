//! What a guest that writes flat out does to its neighbour's disk, under the default rates and
//! without them. Needs root.

use postern_harness::World;
use postern_harness::bench::measure::{Samples, Target, report};
use postern_harness::support::{Gateway, Run, worker};

const ROUNDS: usize = 7;
/// Prints the mean time of up to 1,000 synced writes of 4 KiB, and their 99th percentile.
const PROBE: &str = "import os, time
file, times = os.open('probe', os.O_WRONLY | os.O_CREAT | os.O_DSYNC), []
while sum(times) < 4 and len(times) < 1000:
    began = time.monotonic()
    os.pwrite(file, bytes(4096), 0)
    times.append(time.monotonic() - began)
    time.sleep(0.002)
print(1000 * sum(times) / len(times), 1000 * sorted(times)[len(times) * 99 // 100])";
/// Past its own cache, which an emulated CPU fills slowly, and with a sync every 512 MiB.
const FLOOD: &str = "import mmap, os
file, block = os.open('flood', os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 4 << 20)
block.write(b'x' * len(block))
while True:
    for part in range(128): os.pwrite(file, block, part * len(block))
    os.fsync(file)";

fn main() {
    let world = World::start().unwrap();
    for (rates, flags, target) in [
        ("the default rates", &[][..], Target::AtMost(3.0)),
        ("no limit", &["--disk-write-rate", "1024G"], Target::None),
    ] {
        let gateway = Gateway::start_with(&world, flags);
        for name in ["writer", "neighbour"] {
            gateway.run(&format!("create --name {name} --cpus 1"));
        }
        let [mut quiet, mut busy] = <[[Samples; 2]; 2]>::default();
        let probe = |samples: &mut [Samples; 2]| {
            let times = gateway
                .command(&["exec", "neighbour", "--", "python3", "-c", PROBE])
                .succeed();
            for (samples, time) in samples.iter_mut().zip(times.split(' ')) {
                samples.0.push(time.parse().unwrap());
            }
        };
        for _ in 0..ROUNDS {
            probe(&mut quiet);
            gateway.detach("writer", &["python3", "-c", FLOOD]);
            gateway
                .shell("writer", "until test -s flood; do sleep 0.1; done")
                .succeed();
            probe(&mut busy);
            gateway
                .shell("writer", "pkill python3; rm flood; sync")
                .succeed();
        }
        for (number, figure) in ["mean", "99th percentile"].into_iter().enumerate() {
            let what = format!(
                "A neighbour's synced write, {}, {rates}: {figure} in ms",
                worker()
            );
            report(
                &what,
                &busy[number],
                &[("when quiet", &quiet[number], target)],
            );
        }
    }
}
