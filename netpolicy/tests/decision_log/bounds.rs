//! What the log drops to stay within its bounds, and whose records those are.

use std::fs::{self, File};
use std::time::SystemTime;

use anyhow::Result;
use postern_common::Clock;
use postern_netpolicy::{LogConfig, LogQuery, Verdict};
use tempfile::TempDir;

use crate::{KIB, Log, files, host, owned_by, record, size};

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
        let (ada, bob) = (owned_by("ada"), owned_by("bob"));
        log.log.attribute("neighbour", &ada);
        log.fill("neighbour", 150, host).await;
        for round in ["before", "after"] {
            for sandbox in (0..50).map(|index| format!("{round}-{index}")) {
                log.log.attribute(&sandbox, &bob);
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
