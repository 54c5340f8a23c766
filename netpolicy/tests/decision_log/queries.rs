//! What a query returns, and what is cleaned out of a record first.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use chrono::Utc;
use postern_netpolicy::{Attribution, LogConfig, LogQuery, Record, Verdict};
use serde_json::json;
use tempfile::TempDir;

use crate::{Log, files, host, record};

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
async fn filters_find_who_used_a_secret_also_after_a_restart() -> Result<()> {
    let dir = TempDir::new()?;
    let log = Log::open(&dir, LogConfig::default())?;
    for (sandbox, owner, team) in [("a", "alice", "red"), ("b", "bob", "blue")] {
        let attribution = Attribution {
            owner: owner.into(),
            key: Some(format!("key-of-{owner}")),
            name: None,
            labels: [("team".into(), team.into())].into(),
        };
        let attribution = Arc::new(attribution);
        log.log.attribute(sandbox, &attribution);
        let using = |target: &str, secret: &str| Record {
            secret: Some(format!("{owner}/{secret}")),
            ..record(sandbox, target, Verdict::Allow)
        };
        log.log
            .record(using(&format!("GET https://api.{owner}.test/"), "github"));
        log.log
            .record(using("GET https://other.test/", "github-old"));
        // A guest writes its own targets.
        let forged = format!(r#"GET https://x.test/api.{owner}.test/"secret":"{owner}/github""#);
        log.log.record(record(sandbox, &forged, Verdict::Deny));
    }
    log.log.flush().await;
    drop(log);

    let log = Log::open(&dir, LogConfig::default())?;
    let (alice, bob) = ("GET https://api.alice.test/", "GET https://api.bob.test/");
    for (query, expected) in [
        (json!({"secret": "github"}), &[alice, bob][..]),
        (json!({"secret": "bob/github"}), &[bob]),
        (json!({"secret": "github", "owner": "alice"}), &[alice]),
        (json!({"secret": "github", "key": "key-of-bob"}), &[bob]),
        (
            json!({"secret": "github", "labels": {"team": "red"}}),
            &[alice],
        ),
        (
            json!({"secret": "github", "until": "2020-01-01T00:00:00Z"}),
            &[],
        ),
        (json!({"host": "api.alice.test"}), &[alice]),
        (json!({"host": "*.bob.test"}), &[bob]),
    ] {
        assert_eq!(
            log.targets(serde_json::from_value(query.clone())?).await?,
            expected,
            "{query}"
        );
    }
    let last = log.log.query(&LogQuery::default()).await?.pop().unwrap();
    assert_eq!(last.attribution.unwrap().labels["team"], "blue");
    Ok(())
}
