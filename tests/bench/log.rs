//! "Who used this secret last week?" beside grep, over a million records and a quarter of them.

use std::path::Path;
use std::sync::Arc;

use chrono::{TimeDelta, Utc};
use postern_harness::World;
use postern_harness::bench::measure::{Target, interleave, report, time};
use postern_harness::support::{Gateway, Run, kib_of};
use postern_netpolicy::{Attribution, DecisionLog, Layer, LogConfig, Record, Verdict};

const ROUNDS: usize = 9;
const MILLION: usize = 1_000_000;
const RECORDS_PER_SANDBOX: usize = 2_000;
const SECRET: &str = "github";

fn main() {
    for (records, uses) in [(MILLION / 4, 1_000), (MILLION, 1_000), (MILLION, 20_000)] {
        let world = World::start().unwrap();
        let mut gateway = Gateway::start(&world);
        gateway.stop();
        let folder = gateway.home().join("log");
        world.run(fill(&folder, records, uses));
        gateway.up();

        let peak = || kib_of(gateway.pid(), "status", "VmHWM:");
        let before = peak();
        let [ours, grep] = interleave(ROUNDS, |contender| {
            let mut command = gateway.command(&["log", "--secret", SECRET, "--since", "7d"]);
            if contender == 1 {
                command = gateway.host().command("grep");
                command
                    .args(["-r", &format!("\"secret\":\"{SECRET}\"")])
                    .arg(&folder);
            }
            let mut found = Vec::new();
            let took = time(|| found = command.output().unwrap().stdout);
            assert_eq!(found.iter().filter(|byte| **byte == b'\n').count(), uses);
            took
        });
        let size = gateway
            .host()
            .command("du")
            .arg("-sh")
            .arg(&folder)
            .succeed();
        let what = format!(
            "{uses} uses of a secret in {records} records ({}): ms",
            size.split('\t').next().unwrap()
        );
        let target = if records == MILLION {
            Target::AtMost(1.0)
        } else {
            Target::None
        };
        report(&what, &ours, &[("grep", &grep, target)]);
        println!(
            "  the gateway's peak memory grew by {} KiB",
            peak() - before
        );
    }
}

/// Over the last six days. A fifth of the other records carry another secret.
async fn fill(folder: &Path, records: usize, uses: usize) {
    let log =
        DecisionLog::open(folder, LogConfig::default(), &prometheus::Registry::new()).unwrap();
    let start = Utc::now() - TimeDelta::days(6);
    for sandbox in 0..records / RECORDS_PER_SANDBOX {
        let id = format!("{sandbox:020}");
        let attribution = Arc::new(Attribution {
            owner: "default".into(),
            key: Some(format!("key{}", sandbox % 20)),
            name: Some(format!("task-{sandbox}")),
            labels: [("team".into(), "payments".into())].into(),
        });
        log.attribute(&id, &attribution);
        for n in sandbox * RECORDS_PER_SANDBOX..(sandbox + 1) * RECORDS_PER_SANDBOX {
            let (host, secret) = match n {
                _ if n % (records / uses) == 0 => ("api.github.com", Some(SECRET)),
                _ if n % 5 == 1 => ("api.anthropic.com", Some("anthropic")),
                _ => ("packages.example.test", None),
            };
            let target = format!("GET https://{host}/items/{n}");
            log.record(Record {
                time: start + TimeDelta::milliseconds(500 * n as i64),
                verdict: Verdict::Allow,
                credential: secret.map(Into::into),
                secret: secret.map(Into::into),
                status: Some(200),
                duration_ms: Some(40),
                ..Record::denial(&id, Layer::Http, target, host)
            });
            if n % 500 == 499 {
                log.flush().await;
            }
        }
    }
}
