//! How long a sandbox's network takes to start, reload and close. Needs root.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use postern_harness::World;
use postern_netpolicy::{
    DecisionLog, HostAddresses, Link, LogConfig, Network, Policy, Resolver, Rules, SavedNames,
    Services,
};
use serde_json::json;

fn main() -> Result<()> {
    let world = World::start()?;
    world.run(async {
        let services = Services {
            resolver: Resolver::new(&[world.dns().address()])?,
            log: DecisionLog::open(world.dir(), LogConfig::default(), &Default::default())?,
            host: Arc::new(HostAddresses::new()?),
            spares: Default::default(),
            peers: Default::default(),
        };
        println!("address rules  saved addresses     start     apply     close  (medians)");
        for (ranges, saved, rounds) in [(10, 10, 41), (10, 4096, 5), (100_000, 10, 3)] {
            let [start, apply, close] =
                measure(&services, rules(ranges)?, names(saved)?, rounds).await?;
            println!("{ranges:13} {saved:16} {start:9.1?} {apply:9.1?} {close:9.1?}");
        }
        Ok(())
    })
}

async fn measure(
    services: &Services,
    rules: Arc<Rules>,
    names: SavedNames,
    rounds: usize,
) -> Result<[Duration; 3]> {
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        let began = Instant::now();
        let network = Network::start(
            "bench",
            Link::Tap,
            rules.clone(),
            names.clone(),
            services.clone(),
        )
        .await?;
        let started = Instant::now();
        network.apply(rules.clone()).await?;
        let applied = Instant::now();
        network.close().await;
        samples[0].push(started - began);
        samples[1].push(applied - started);
        samples[2].push(applied.elapsed());
        // Lets the kernel finish with one namespace before the next is timed.
        drop(network);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(samples.map(|mut times| {
        times.sort();
        times[rounds / 2]
    }))
}

fn address(index: u32) -> IpAddr {
    Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(index) << 8).into()
}

fn rules(count: u32) -> Result<Arc<Rules>> {
    let addresses = (0..count).map(|index| format!("[{}]:443", address(index)));
    let allow = Vec::from_iter(addresses.chain(["*.example.test".into()]));
    let document = json!({ "allow": allow }).to_string();
    Ok(Arc::new(
        Policy::parse("bench", document.as_bytes())?.into(),
    ))
}

fn names(count: u32) -> Result<SavedNames> {
    let pair = |index| json!([address(index), [format!("n{index}.example.test")]]);
    let addresses = Vec::from_iter((0..count).map(pair));
    Ok(serde_json::from_value(
        json!({ "version": 1, "addresses": addresses }),
    )?)
}
