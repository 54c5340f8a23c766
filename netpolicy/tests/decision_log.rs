//! The decision log: what it keeps, for how long, and what it counts.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use chrono::Utc;
use postern_common::Clock;
use postern_netpolicy::{DecisionLog, Layer, LogConfig, LogQuery, Record, Verdict};
use prometheus::Registry;
use tempfile::TempDir;

const KIB: u64 = 1024;

struct Log {
    log: Arc<DecisionLog>,
    registry: Registry,
}

impl Log {
    fn open(dir: &TempDir, config: LogConfig) -> Result<Log> {
        let registry = Registry::new();
        let log = DecisionLog::open(&dir.path().join("log"), config, &registry)?;
        Ok(Log { log, registry })
    }

    /// Slowly enough that no queue overflows.
    async fn fill(&self, sandbox: &str, count: usize, target: impl Fn(usize) -> String) {
        for index in 0..count {
            self.log
                .record(record(sandbox, &target(index), Verdict::Allow));
            if index % 500 == 0 {
                self.log.flush().await;
            }
        }
        self.log.flush().await;
    }

    async fn targets(&self, query: LogQuery) -> Result<Vec<String>> {
        let records = self.log.query(&query).await?;
        Ok(records.into_iter().map(|record| record.target).collect())
    }

    async fn targets_of(&self, sandbox: &str) -> Result<Vec<String>> {
        self.targets(LogQuery {
            sandboxes: Some([sandbox.to_owned()].into()),
            ..LogQuery::default()
        })
        .await
    }

    fn counter(&self, name: &str, labels: &[&str]) -> usize {
        let families = self.registry.gather();
        let family = families
            .iter()
            .find(|family| family.name() == name)
            .unwrap();
        let series = family.get_metric().iter().find(|series| {
            series
                .get_label()
                .iter()
                .map(|pair| pair.value())
                .eq(labels.iter().copied())
        });
        series.unwrap().get_counter().get_value() as usize
    }

    fn dropped(&self, reason: &str) -> usize {
        self.counter("postern_decision_log_dropped_total", &[reason])
    }
}

fn record(sandbox: &str, target: &str, verdict: Verdict) -> Record {
    Record {
        time: Utc::now(),
        sandbox: sandbox.into(),
        layer: Layer::Http,
        target: target.into(),
        verdict,
        rule: "default".into(),
        address: None,
        credential: None,
        suggestion: None,
        bytes_up: 0,
        bytes_down: 0,
        outcome: None,
        status: None,
    }
}

fn host(index: usize) -> String {
    format!("n{index}.example.test:443")
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn size(dir: &Path) -> u64 {
    files(dir)
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

fn siem_targets(file: &Path) -> Result<Vec<String>> {
    let parse = |line| Ok(serde_json::from_str::<Record>(line)?.target);
    fs::read_to_string(file)?.lines().map(parse).collect()
}

#[tokio::test]
async fn queries_filter_and_keep_the_order() -> Result<()> {
    let dir = TempDir::new()?;
    let log = Log::open(&dir, LogConfig::default())?;
    let start = Utc::now();
    let entries = [
        ("a", "1", Verdict::Allow),
        ("b", "2", Verdict::Deny),
        ("a", "1", Verdict::Allow),
        ("a", "3", Verdict::Deny),
    ];
    for (index, (sandbox, target, verdict)) in entries.into_iter().enumerate() {
        let time = start + Duration::from_secs(index as u64 / 2);
        log.log.record(Record {
            time,
            ..record(sandbox, target, verdict)
        });
    }

    let all = LogQuery::default;
    assert_eq!(log.targets(all()).await?, ["1", "2", "1", "3"]);
    assert_eq!(log.targets_of("a").await?, ["1", "1", "3"]);
    assert_eq!(
        log.targets(LogQuery {
            denied: true,
            ..all()
        })
        .await?,
        ["2", "3"]
    );
    assert_eq!(
        log.targets(LogQuery {
            limit: Some(3),
            ..all()
        })
        .await?,
        ["2", "1", "3"]
    );
    let since = Some(start + Duration::from_secs(1));
    assert_eq!(log.targets(LogQuery { since, ..all() }).await?, ["1", "3"]);
    assert!(
        log.targets(LogQuery {
            limit: Some(0),
            ..all()
        })
        .await?
        .is_empty()
    );
    assert!(log.targets_of("unknown").await?.is_empty());
    assert_eq!(log.counter("postern_decisions_total", &["http", "deny"]), 2);
    assert_eq!(
        log.counter("postern_decisions_total", &["dns", "observe"]),
        0
    );
    Ok(())
}

#[tokio::test]
async fn records_survive_a_restart_a_torn_line_and_a_newer_format() -> Result<()> {
    let dir = TempDir::new()?;
    let full = Record {
        address: Some("2001:db8::1".parse()?),
        bytes_up: u64::MAX,
        status: Some(200),
        ..record("a", "before", Verdict::Allow)
    };
    Log::open(&dir, LogConfig::default())?
        .log
        .record(full.clone());
    let segment = &files(dir.path())[0];
    let newer = fs::read_to_string(segment)?.replace(r#""version":1"#, r#""version":2"#);
    write!(
        File::options().append(true).open(segment)?,
        r#"{newer}{{"version":1,"ti"#
    )?;

    let log = Log::open(&dir, LogConfig::default())?;
    log.log.record(record("a", "after", Verdict::Allow));
    assert_eq!(log.targets_of("a").await?, ["before", "after"]);
    assert_eq!(log.log.query(&LogQuery::default()).await?[0], full);
    Ok(())
}

#[tokio::test]
async fn a_flood_displaces_only_its_own_records() -> Result<()> {
    // Once the sandbox's bound is the tighter, once the total.
    for (sandbox_bytes, total_bytes) in [(128 * KIB, 1024 * KIB), (1024 * KIB, 128 * KIB)] {
        let dir = TempDir::new()?;
        let config = LogConfig {
            sandbox_bytes,
            total_bytes,
            ..LogConfig::default()
        };
        let log = Log::open(&dir, config.clone())?;
        log.fill("quiet", 100, host).await;
        log.fill("flood", 5000, host).await;

        assert_eq!(log.targets_of("quiet").await?.len(), 100);
        let kept = log.targets_of("flood").await?;
        assert_eq!(kept.last(), Some(&host(4999)));
        assert_eq!(kept.len() + log.dropped("evicted"), 5000);
        assert!(size(&dir.path().join("log/flood")) <= 128 * KIB);

        drop(log);
        Log::open(&dir, config)?.fill("flood", 2000, host).await;
        assert!(size(&dir.path().join("log/flood")) <= 128 * KIB);
        assert!(size(dir.path()) <= total_bytes);
    }
    Ok(())
}

#[tokio::test]
async fn a_burst_fills_only_its_own_queue_and_is_accounted_for() -> Result<()> {
    const BURST: usize = 50_000;
    let dir = TempDir::new()?;
    let log = Log::open(&dir, LogConfig::default())?;
    for index in 0..BURST {
        log.log.record(record("flood", "same", Verdict::Allow));
        if index % 1000 == 0 {
            log.log.record(record("quiet", "same", Verdict::Allow));
            log.log
                .record(record("flood", &host(index), Verdict::Allow));
        }
    }
    assert_eq!(log.targets_of("quiet").await?.len(), BURST / 1000);
    let kept = log.targets_of("flood").await?;
    let repeats = kept.iter().filter(|target| *target == "same").count();
    assert_eq!(kept.len() - repeats, BURST / 1000);
    assert_eq!(repeats + log.dropped("queue"), BURST);
    Ok(())
}

#[tokio::test]
async fn rare_destinations_outlast_floods_of_repeats_and_paths() -> Result<()> {
    let dir = TempDir::new()?;
    let log = Log::open(
        &dir,
        LogConfig {
            sandbox_bytes: 128 * KIB,
            ..LogConfig::default()
        },
    )?;
    log.fill("a", 20, host).await;
    log.fill("a", 3000, |_| "busy.example.test:443".into())
        .await;
    log.fill("a", 3000, |index| {
        format!("GET https://busy.example.test/{index}")
    })
    .await;

    let kept = log.targets_of("a").await?;
    assert!(kept.len() < 1000);
    assert_eq!(kept[..20], Vec::from_iter((0..20).map(host)));
    Ok(())
}

#[tokio::test]
async fn old_records_and_surplus_sandboxes_are_removed() -> Result<()> {
    let dir = TempDir::new()?;
    let config = LogConfig {
        max_sandboxes: 2,
        ..LogConfig::default()
    };
    let log = Log::open(&dir, config.clone())?;
    for sandbox in ["first", "second", "third"] {
        log.fill(sandbox, 1, |_| sandbox.into()).await;
    }
    assert_eq!(log.targets(LogQuery::default()).await?, ["second", "third"]);
    drop(log);

    let long_ago = SystemTime::now() - config.max_age * 2;
    File::open(&files(&dir.path().join("log/second"))[0])?.set_modified(long_ago)?;
    let log = Log::open(&dir, config)?;
    assert_eq!(log.targets(LogQuery::default()).await?, ["third"]);
    assert_eq!(fs::read_dir(dir.path().join("log"))?.count(), 1);
    Ok(())
}

#[tokio::test]
async fn time_that_the_clock_cannot_confirm_ages_no_record() -> Result<()> {
    let dir = TempDir::new()?;
    let config = LogConfig {
        clock: Clock::open(dir.path().join("clock.json")),
        ..LogConfig::default()
    };
    Log::open(&dir, config.clone())?.fill("a", 1, host).await;
    let long_ago = SystemTime::now() - config.max_age * 2;
    File::open(&files(&dir.path().join("log"))[0])?.set_modified(long_ago)?;
    assert_eq!(Log::open(&dir, config)?.targets_of("a").await?, [host(0)]);
    Ok(())
}

#[tokio::test]
async fn many_sandboxes_displace_only_those_of_their_owner() -> Result<()> {
    // Once the count is the tighter bound, once the size.
    for (max_sandboxes, total_bytes) in [(10, 1024 * KIB), (1000, 128 * KIB)] {
        let dir = TempDir::new()?;
        let config = LogConfig {
            max_sandboxes,
            total_bytes,
            ..LogConfig::default()
        };
        let mut log = Log::open(&dir, config.clone())?;
        log.log.set_owner("neighbour", "ada");
        log.fill("neighbour", 150, host).await;
        for round in ["before", "after"] {
            for sandbox in (0..50).map(|index| format!("{round}-{index}")) {
                log.log.set_owner(&sandbox, "bob");
                log.fill(&sandbox, 1, host).await;
            }
            assert!(log.dropped("evicted") > 0);
            assert_eq!(log.targets_of("neighbour").await?.len(), 150);
            drop(log);
            log = Log::open(&dir, config.clone())?;
        }
        // An evicted sandbox leaves no folder.
        assert!(fs::read_dir(dir.path().join("log"))?.count() <= 32);
    }
    Ok(())
}

#[tokio::test]
async fn damaged_and_stray_files_harm_only_themselves_and_are_kept() -> Result<()> {
    let dir = TempDir::new()?;
    let config = LogConfig {
        sandbox_bytes: 64 * KIB,
        ..LogConfig::default()
    };
    let log = Log::open(&dir, config.clone())?;
    log.fill("a", 1, host).await;
    log.fill("b", 1, host).await;
    drop(log);
    let folder = dir.path().join("log/a");
    let corrupt = files(&folder).remove(0);
    fs::write(&corrupt, b"\xff\xfe not a record\n")?;
    let strays = [
        "../notes.txt",
        "repeats-18446744073709551615.jsonl",
        "repeats-000000000007.jsonl",
        "repeats-000000000008.jsonl",
    ]
    .map(|name| folder.join(name));
    fs::write(&strays[0], "mine")?;
    fs::write(&strays[1], "mine")?;
    fs::create_dir(&strays[2])?;
    File::create(&strays[3])?.set_len(1 << 30)?;

    let log = Log::open(&dir, config)?;
    assert_eq!(log.targets(LogQuery::default()).await?, [host(0)]);
    assert_eq!(log.log.damage().len(), strays.len());
    log.fill("a", 2000, host).await;
    assert_eq!(log.targets_of("a").await?.last(), Some(&host(1999)));
    let aside = corrupt.with_added_extension("damaged");
    assert_eq!(fs::read(aside)?, b"\xff\xfe not a record\n");
    assert_eq!(log.log.damage().len(), strays.len() + 1);
    assert!(strays.iter().all(|stray| stray.exists()));
    Ok(())
}

#[tokio::test]
async fn queries_and_control_characters_reach_no_output() -> Result<()> {
    let dir = TempDir::new()?;
    let siem_file = Some(dir.path().join("siem.jsonl"));
    let log = Log::open(
        &dir,
        LogConfig {
            siem_file,
            ..LogConfig::default()
        },
    )?;
    let mut follower = log.log.subscribe();
    log.log.record(Record {
        outcome: Some("https://a.example.test/?key=hush failed\r\n".into()),
        rule: "x".repeat(100_000),
        ..record(
            "../a",
            "GET https://a.example.test/\x1b[2J\u{202e}?key=hush",
            Verdict::Deny,
        )
    });

    let stored = log.log.query(&LogQuery::default()).await?;
    assert_eq!(
        stored[0].target,
        "GET https://a.example.test/\u{fffd}[2J\u{fffd}"
    );
    assert_eq!(
        stored[0].outcome.as_deref(),
        Some("https://a.example.test/ failed\u{fffd}\u{fffd}")
    );
    assert_eq!(*follower.recv().await?, stored[0]);
    assert_eq!(log.log.recent_denials("../a"), stored);
    assert!(!dir.path().join("a").exists());
    assert_eq!(files(dir.path()).len(), 2);
    for file in files(dir.path()) {
        let text = fs::read_to_string(file)?;
        assert!(!text.contains("hush") && text.len() < 1000, "{text}");
    }
    Ok(())
}

#[tokio::test]
async fn recent_denials_are_few_and_distinct() -> Result<()> {
    let dir = TempDir::new()?;
    let log = Log::open(&dir, LogConfig::default())?.log;
    for index in (0..100).chain([90; 100]) {
        log.record(record("a", &host(index), Verdict::Deny));
    }
    log.record(record("a", "allowed", Verdict::Allow));
    let recent = Vec::from_iter(
        log.recent_denials("a")
            .into_iter()
            .map(|record| record.target),
    );
    assert_eq!(recent.len(), 32);
    assert_eq!(recent[30..], [host(99), host(90)]);
    assert_eq!(log.recent_denials("b"), []);
    Ok(())
}

#[tokio::test]
async fn the_siem_file_is_bounded_and_survives_rotation() -> Result<()> {
    let dir = TempDir::new()?;
    let (folder, file) = (
        dir.path().join("siem"),
        dir.path().join("siem/decisions.jsonl"),
    );
    let config = LogConfig {
        siem_file: Some(file.clone()),
        siem_bytes: 64 * KIB,
        ..LogConfig::default()
    };
    let log = Log::open(&dir, config)?;
    log.fill("a", 2000, host).await;
    assert!(size(&folder) <= 64 * KIB);
    let kept = [
        siem_targets(&folder.join("decisions.jsonl.1"))?,
        siem_targets(&file)?,
    ]
    .concat();
    assert_eq!(kept, Vec::from_iter((2000 - kept.len()..2000).map(host)));

    fs::rename(&file, dir.path().join("moved"))?;
    log.fill("a", 1, |_| "after a move".into()).await;
    assert_eq!(siem_targets(&file)?, ["after a move"]);
    File::create(&file)?;
    log.fill("a", 1, |_| "after a truncation".into()).await;
    assert_eq!(siem_targets(&file)?, ["after a truncation"]);
    Ok(())
}

#[tokio::test]
async fn a_flood_gets_only_its_share_of_the_siem_file() -> Result<()> {
    let dir = TempDir::new()?;
    let file = dir.path().join("siem.jsonl");
    let log = Log::open(
        &dir,
        LogConfig {
            siem_file: Some(file.clone()),
            ..LogConfig::default()
        },
    )?;
    let mut sent = 0;
    while log.dropped("export") == 0 {
        assert!(sent < 200_000, "the share has no end");
        log.fill("flood", 2000, |_| "flood".into()).await;
        sent += 2000;
    }
    log.fill("quiet", 10, |_| "quiet".into()).await;
    let exported = siem_targets(&file)?;
    assert_eq!(
        exported.iter().filter(|target| *target == "quiet").count(),
        10
    );
    assert_eq!(exported.len() + log.dropped("export"), sent + 10);
    Ok(())
}

#[tokio::test]
async fn failed_writes_are_counted_and_the_log_recovers() -> Result<()> {
    let dir = TempDir::new()?;
    let log = Log::open(&dir, LogConfig::default())?;
    let obstacle = dir.path().join("log/a");
    fs::write(&obstacle, "")?;
    log.fill("a", 3, host).await;
    assert_eq!(log.dropped("disk"), 3);
    assert!(log.targets(LogQuery::default()).await?.is_empty());

    fs::remove_file(obstacle)?;
    log.fill("a", 1, host).await;
    assert_eq!(log.targets_of("a").await?, [host(0)]);
    Ok(())
}

#[test]
fn an_unusable_siem_file_is_refused_by_name() -> Result<()> {
    let dir = TempDir::new()?;
    let config = LogConfig {
        siem_file: Some(dir.path().into()),
        ..LogConfig::default()
    };
    let error = Log::open(&dir, config).err().unwrap().to_string();
    assert!(
        error.contains(&format!("SIEM file {}", dir.path().display())),
        "{error}"
    );
    Ok(())
}
