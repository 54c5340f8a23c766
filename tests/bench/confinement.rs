//! What `guard` and `run --native` add to a command, for an ordinary user whose gateway is running.

use postern_harness::World;
use postern_harness::bench::measure::{Target, interleave, is_wanted, report};
use postern_harness::support::{Developer, Run};

/// The namespaces of a guarded command, and the least of its mounts.
const BUBBLEWRAP: &str = "--unshare-user --unshare-pid --unshare-net --unshare-ipc --new-session \
    --die-with-parent --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp -- true";
/// 50,000 files of about 1 KiB in 500 folders, packed as after a clone.
const LARGE_REPOSITORY: &str = r#"python3 -c '
import os, random
random.seed(1)
for number in range(50_000):
    os.makedirs(f"d{number // 100}", exist_ok=True)
    with open(f"d{number // 100}/f{number}.txt", "w") as file:
        file.writelines(f"line {random.random()}\n" for _ in range(40))'
sleep 1; git -c gc.auto=0 add .; git -c gc.auto=0 commit --quiet --message=files; git gc --quiet"#;
/// Takes a count and a command, and prints the mean time. Becoming the user is left out so.
const STOPWATCH: &str = "import os, sys, time
count, command = int(sys.argv[1]), sys.argv[2:]
time.sleep(0.1)
began = time.perf_counter()
for _ in range(count):
    assert os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)[1] == 0
print((time.perf_counter() - began) * 1000 / count)";

fn main() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let timed = |line: &str| -> f64 {
        let mut stopwatch = developer.command("python3");
        stopwatch
            .args(["-c", STOPWATCH])
            .args(line.split_whitespace());
        stopwatch.succeed().parse().unwrap()
    };
    if is_wanted("guard") {
        for (what, count) in [("after a pause", 1), ("each of 20 in a row", 20)] {
            let lines = [
                "postern guard -- true".into(),
                format!("bwrap {BUBBLEWRAP}"),
            ];
            let [ours, theirs] = interleave(61 / count + 8, |contender| {
                timed(&format!("{count} {}", lines[contender]))
            });
            let peers = [("bubblewrap", &theirs, Target::AtMost(2.0))];
            report(
                &format!("guard -- true in a repository, {what}, ms"),
                &ours,
                &peers,
            );
        }
    }
    if is_wanted("run") {
        developer.run(LARGE_REPOSITORY);
        let [ours, theirs] = interleave(7, |contender| {
            let line = [
                "postern run --native -- true",
                "git clone --quiet . ../clone",
            ][contender];
            let taken = timed(&format!("1 {line}"));
            developer.run("rm -rf ../clone ~/.local/state/postern/runs; sync");
            taken
        });
        let peers = [("git clone", &theirs, Target::AtMost(1.5))];
        report("run --native -- true on 50,000 files, ms", &ours, &peers);
    }
}
