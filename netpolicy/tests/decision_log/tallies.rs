//! Counts by target and by host.

use anyhow::Result;
use postern_netpolicy::{
    Grouping, Layer, LogConfig, LogQuery, Record, Tallies, TallyQuery, Verdict,
};

use crate::{Log, record};

fn by(grouping: Grouping, query: LogQuery) -> TallyQuery {
    TallyQuery {
        query,
        grouping,
        only: None,
    }
}

#[tokio::test]
async fn a_host_counts_each_request_and_each_byte_once() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let log = Log::open(&dir, LogConfig::default())?;
    for (layer, target, verdict, outcome, bytes_up) in [
        (Layer::Dns, "a.test", Verdict::Allow, "A: answered", 0),
        (
            Layer::Http,
            "PUT https://a.test/one",
            Verdict::Allow,
            "open",
            0,
        ),
        (
            Layer::Http,
            "PUT https://a.test/one",
            Verdict::Allow,
            "completed",
            5,
        ),
        (
            Layer::Http,
            "PUT https://a.test/\"two\"",
            Verdict::Allow,
            "cut off: revoked",
            7,
        ),
        (
            Layer::Http,
            "PUT https://a.test/\"two\"",
            Verdict::Deny,
            "revoked",
            0,
        ),
        (Layer::Tls, "b.test:443", Verdict::Allow, "closed", 100),
    ] {
        let outcome = Some(outcome.into());
        log.log.record(Record {
            layer,
            outcome,
            bytes_up,
            ..record("one", target, verdict)
        });
    }
    let mut tallies = log
        .log
        .tally(by(Grouping::Host, LogQuery::default()))
        .await?;
    let counts = tallies.take_ranked(Grouping::Host).into_iter();
    let counts = counts.map(|(host, it)| (host, it.sums.count, it.sums.denied, it.sums.bytes_up));
    assert_eq!(
        Vec::from_iter(counts),
        [("a.test".into(), 2, 1, 12), ("b.test".into(), 1, 0, 100)]
    );

    let quoted = LogQuery {
        text: Some("\"two".into()),
        ..LogQuery::default()
    };
    let mut tallies = log.log.tally(by(Grouping::Target, quoted)).await?;
    assert_eq!(tallies.take_ranked(Grouping::Target).len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_flood_of_hosts_is_bounded_and_hides_none_that_is_asked_for() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let log = Log::open(&dir, LogConfig::default())?;
    let flood = 2 * Tallies::MAX_GROUPS + 1;
    log.fill("one", flood, |number| format!("h{number}.test:443"))
        .await;
    let mut asked = by(Grouping::Host, LogQuery::default());
    let mut tallies = log.log.tally(asked.clone()).await?;
    assert!(tallies.is_partial);
    assert!(tallies.take_ranked(Grouping::Host).len() < flood);

    asked.only = Some(["h0.test".into()].into());
    let tallies = log.log.tally(asked).await?;
    assert!(tallies.has("h0.test") && !tallies.is_partial);
    Ok(())
}
