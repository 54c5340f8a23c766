//! Whatever the log suggests for a denied target, once added, admits that target on the wire.
//!
//! A probe can meet a denial at each step: its lookup, its address, its connection, its request.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use postern_broker::EgressState;
use postern_harness::within_deadline;
use postern_netpolicy::{Link, Record, Verdict};
use tokio::time::sleep;

use crate::client::Client;
use crate::generate::{Case, Dial, Probe};
use crate::{Trial, in_trial, seeds};

const PROBES_PER_SEED: usize = 10;
const MAX_STEPS: usize = 4;

#[test]
fn every_suggestion_admits_its_target() -> Result<()> {
    in_trial(async |trial| {
        let mut admitted = 0;
        for seed in seeds()? {
            let mut random = Rng::with_seed(seed);
            for _ in 0..PROBES_PER_SEED {
                let mut case = Case::random(&mut random)?;
                let probe = Probe::random(&mut random, &case);
                let followed = trial.follow_suggestions(&mut case, &probe).await;
                admitted += usize::from(
                    followed.with_context(|| format!("seed {seed}, {probe:?}\n{case}"))?,
                );
            }
        }
        ensure!(admitted >= 40, "only {admitted} probes needed a suggestion");
        Ok(())
    })
}

impl Trial<'_> {
    /// Whether the probe arrived thanks to a suggestion.
    async fn follow_suggestions(&mut self, case: &mut Case, probe: &Probe) -> Result<bool> {
        let (id, state) = (format!("sb{}", self.tokens), EgressState::default());
        let egress = (self.broker)
            .attach(&id, Link::Veth, case.rules.clone(), state, None)
            .await?;
        let guest = egress.network().guest_namespace().context("no guest")?;
        let client = Client::new(guest.clone(), self.broker.trusted_pem(), self.log.clone())?;
        self.publish(case);
        let mut lifted: Vec<Record> = Vec::new();
        let has_arrived = loop {
            let attempt =
                within_deadline("an arrival or a denial", self.attempt(&client, &id, probe));
            let Some(denial) = attempt.await?? else {
                break true;
            };
            let is_same = |earlier: &Record| {
                (&earlier.target, earlier.address) == (&denial.target, denial.address)
                    && (earlier.layer == denial.layer || denial.suggestion.is_none())
            };
            if lifted.iter().any(is_same) || lifted.len() == MAX_STEPS {
                bail!("{denial:?}\nfollows {lifted:#?}");
            }
            let Some(entry) = &denial.suggestion else {
                break false;
            };
            case.allow(entry)?;
            egress.apply(case.rules.clone()).await?;
            lifted.push(denial);
        };
        egress.close().await;
        Ok(has_arrived && !lifted.is_empty())
    }

    /// `None` if it arrived.
    async fn attempt(
        &mut self,
        client: &Client,
        id: &str,
        probe: &Probe,
    ) -> Result<Option<Record>> {
        let mut records = self.log.subscribe();
        self.tokens += 1;
        let address: Option<IpAddr> = match probe.dial {
            Dial::Literal(address) => Some(address),
            // A client that follows DNS, since no rule for a name opens an address of another's.
            Dial::LookedUp(name, _) | Dial::Cached(name) | Dial::Claiming(name, _) => {
                let mut found = client.look_up(name, false).await?.unwrap_or_default();
                if found.is_empty() {
                    found = client.look_up(name, true).await?.unwrap_or_default();
                }
                found.first().copied()
            }
        };
        if let Some(address) = address {
            records = self.log.subscribe();
            client.send(probe, address, self.tokens, false).await?;
        }
        loop {
            if self.servers.arrival_of(self.tokens).is_some() {
                return Ok(None);
            }
            tokio::select! {
                record = records.recv() => {
                    let record = Record::clone(&*record?);
                    if record.sandbox == id && record.verdict == Verdict::Deny {
                        return Ok(Some(record));
                    }
                }
                () = sleep(Duration::from_millis(5)) => {}
            }
        }
    }
}
