//! Over random policies, ceilings, DNS answers and reloads, what reaches the world's servers
//! through nftables and the relay is what `policy explain` allows.
//!
//! `POSTERN_TEST_SEEDS=100..400` tries other seeds.

mod client;
mod generate;
mod model;
mod servers;
mod suggestions;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::BoxFuture;
use postern_broker::{
    Authority, Broker, BrokerConfig, EgressState, Secret, SecretError, Secrets, StoredSecret,
    StoredTokens,
};
use postern_harness::{DnsRecord, World, within_deadline};
use postern_netpolicy::{
    DecisionLog, HostAddresses, Hostname, Link, LogConfig, Resolver, Services,
};
use tokio::net::TcpStream;

use client::Client;
use generate::{Case, Dial, Probe, Speech};
use model::{Expectation, Model};
use servers::Servers;

const SEEDS: Range<u64> = 0..20;
const RELOADS: usize = 3;
const PROBES_PER_POLICY: usize = 30;

struct AnySecret;

impl Secrets for AnySecret {
    fn get(&self, _: &str, _: &Hostname) -> Result<StoredSecret, SecretError> {
        Ok(StoredSecret {
            source: Arc::default(),
            sealed: Secret::new(b"made-up".to_vec().into()),
        })
    }

    fn lock_tokens<'a>(
        &'a self,
        _: &'a str,
    ) -> BoxFuture<'a, Result<Box<dyn StoredTokens>, String>> {
        Box::pin(async { Err("there is no database".into()) })
    }
}

#[test]
fn what_passes_is_what_explain_allows() -> Result<()> {
    in_trial(async |trial| {
        for seed in seeds()? {
            trial
                .run(seed)
                .await
                .with_context(|| format!("seed {seed}"))?;
        }
        trial.conclude()
    })
}

fn in_trial(test: impl AsyncFnOnce(&mut Trial<'_>) -> Result<()>) -> Result<()> {
    let world = World::start()?;
    let servers = Servers::start(&world)?;
    world.run(async {
        let services = Services {
            resolver: Resolver::new(&[world.dns().address()])?,
            log: DecisionLog::open(
                &world.dir().join("log"),
                LogConfig::default(),
                &Default::default(),
            )?,
            host: Arc::new(HostAddresses::new()?),
            spares: Default::default(),
            peers: Default::default(),
        };
        let broker = Broker::new(BrokerConfig {
            authority: Authority::open(&world.dir().join("ca"))?,
            upstream_ca: vec![world.ca().file().into()],
            upstream_proxy: None,
            secrets: Arc::new(AnySecret),
            issuer: Arc::new(()),
            services: services.clone(),
            own_listeners: Vec::new(),
            approval_wait: std::time::Duration::from_secs(90),
        })?;
        let mut trial = Trial {
            world: &world,
            servers: &servers,
            broker,
            log: services.log,
            tokens: 0,
            stopped: Vec::new(),
            tally: BTreeMap::new(),
        };
        let outcome = test(&mut trial).await;
        // A record that came later would make the world's folder again.
        trial.log.flush().await;
        outcome
    })
}

fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var("POSTERN_TEST_SEEDS") else {
        return Ok(SEEDS);
    };
    let (first, end) = text
        .split_once("..")
        .context("write POSTERN_TEST_SEEDS as 100..400")?;
    Ok(first.parse()?..end.parse()?)
}

struct Trial<'a> {
    world: &'a World,
    servers: &'a Servers,
    broker: Arc<Broker>,
    log: Arc<DecisionLog>,
    tokens: u32,
    /// The tokens that were found not to pass, and must not turn up later either.
    stopped: Vec<u32>,
    /// How often each kind of traffic had to pass, had to be stopped, or could do either.
    tally: BTreeMap<String, [usize; 3]>,
}

/// A connection that is kept open across reloads.
struct Held {
    stream: TcpStream,
    peer: SocketAddr,
    /// What the guest had looked up when it connected.
    model: Model,
}

impl Trial<'_> {
    async fn run(&mut self, seed: u64) -> Result<()> {
        let mut random = Rng::with_seed(seed);
        let mut case = Case::random(&mut random)?;
        let state = EgressState::default();
        let egress = self
            .broker
            .attach("sb1", Link::Veth, case.rules.clone(), state, None)
            .await?;
        let guest = egress.network().guest_namespace().context("no guest")?;
        let client = Client::new(guest.clone(), self.broker.trusted_pem(), self.log.clone())?;
        let mut model = Model::default();
        let mut held = Vec::new();

        for round in 0..=RELOADS {
            if round > 0 {
                case = Case::random(&mut random)?;
                egress.apply(case.rules.clone()).await?;
            }
            self.publish(&case);
            let checks = async {
                held = self.check_held(&case, std::mem::take(&mut held)).await?;
                for _ in 0..PROBES_PER_POLICY {
                    let probe = Probe::random(&mut random, &case);
                    let checking = self.check(&client, &case, &mut model, &probe);
                    let checked = within_deadline("a verdict", checking).await.flatten();
                    held.extend(checked.with_context(|| format!("{probe:?}\n{model:?}"))?);
                }
                anyhow::Ok(())
            };
            checks
                .await
                .with_context(|| format!("round {round}\n{case}"))?;
        }
        egress.close().await;
        Ok(())
    }

    /// With a TTL of zero, so that nothing is left in the resolver's cache.
    fn publish(&self, case: &Case) {
        for (name, answer) in &case.zone {
            let dns = self.world.dns();
            if answer.aliased {
                let target = format!("{name}.alias.test");
                dns.set(&target, 0, answer.addresses.clone());
                dns.set(name, 0, [DnsRecord::Cname(target)]);
            } else {
                dns.set(name, 0, answer.addresses.clone());
            }
        }
    }

    async fn check(
        &mut self,
        client: &Client,
        case: &Case,
        model: &mut Model,
        probe: &Probe,
    ) -> Result<Option<Held>> {
        let address = match probe.dial {
            Dial::Literal(address) | Dial::Claiming(_, address) => address,
            Dial::Cached(name) => match model.first_address_of(name) {
                Some(address) => address,
                None => return Ok(None),
            },
            Dial::LookedUp(name, address) => {
                if !self.look_up(client, case, model, name, address).await? {
                    let expectation = model.expect(case, probe, address)?;
                    self.settle(&probe.kind(address), &expectation, None)?;
                    return Ok(None);
                }
                address
            }
        };
        let expectation = model.expect(case, probe, address)?;
        self.tokens += 1;
        let stream = client
            .send(probe, address, self.tokens, expectation.must_pass())
            .await?;
        let arrival = self.arrival();
        self.settle(&probe.kind(address), &expectation, arrival)?;
        let kept = stream.zip(arrival).filter(|(_, peer)| *peer == address);
        Ok(kept.map(|(stream, peer)| Held {
            stream,
            peer: (peer, probe.port).into(),
            model: model.clone(),
        }))
    }

    /// Whether the guest was given the address.
    async fn look_up(
        &self,
        client: &Client,
        case: &Case,
        model: &mut Model,
        name: &'static str,
        address: IpAddr,
    ) -> Result<bool> {
        let asked = || {
            self.world
                .dns()
                .queries()
                .iter()
                .filter(|query| query.name == name)
                .count()
        };
        let before = asked();
        let answer = client.look_up(name, address.is_ipv6()).await?;
        let allowed = model::allows_lookup(case, name)?;
        ensure!(
            answer.is_some() == allowed,
            "explain allows the lookup: {allowed}; got {answer:?}"
        );
        ensure!(allowed || asked() == before, "a denied name went upstream");
        let addresses = answer.unwrap_or_default();
        model.hand_out(name, &addresses);
        Ok(addresses.contains(&address))
    }

    async fn check_held(&mut self, case: &Case, held: Vec<Held>) -> Result<Vec<Held>> {
        let mut alive = Vec::new();
        for mut connection in held {
            let expectation = connection.model.expect_held(case, connection.peer)?;
            self.tokens += 1;
            let exchange = client::exchange_raw(&mut connection.stream, self.tokens);
            drop(within_deadline("an echo or a reset", exchange).await?);
            let arrival = self.arrival();
            self.settle("held tcp", &expectation, arrival)
                .with_context(|| format!("held to {}\n{:?}", connection.peer, connection.model))?;
            alive.extend(arrival.map(|_| connection));
        }
        Ok(alive)
    }

    /// Where the latest token arrived.
    fn arrival(&mut self) -> Option<IpAddr> {
        let arrival = self.servers.arrival_of(self.tokens);
        self.stopped
            .extend(arrival.is_none().then_some(self.tokens));
        arrival
    }

    fn settle(
        &mut self,
        kind: &str,
        expectation: &Expectation,
        arrival: Option<IpAddr>,
    ) -> Result<()> {
        let column = match (expectation.must_pass(), expectation.may_pass()) {
            (true, _) => 0,
            (_, false) => 1,
            _ => 2,
        };
        self.tally.entry(kind.to_owned()).or_default()[column] += 1;
        expectation.check(arrival)
    }

    fn conclude(&self) -> Result<()> {
        for token in &self.stopped {
            ensure!(
                self.servers.arrival_of(*token).is_none(),
                "probe {token} arrived late"
            );
        }
        println!("{:24} must pass, must not, either", "");
        for (kind, counts) in &self.tally {
            println!("{kind:24} {counts:?}");
        }
        // Every protocol, with and without a name, in both families; and held connections.
        ensure!(
            self.tally.len() == Speech::KINDS * 2 * 2 + 1,
            "some kind of traffic was not tried"
        );
        for (kind, [passed, stopped, either]) in &self.tally {
            ensure!(
                *passed > 0 && *stopped > 0,
                "{kind} was not tried both ways"
            );
            ensure!(
                *either < passed + stopped,
                "too little was demanded of {kind}"
            );
        }
        Ok(())
    }
}
