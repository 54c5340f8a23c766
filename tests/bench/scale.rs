//! A gateway with many sandboxes beside one with a tenth of them. Needs root.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use postern_harness::World;
use postern_harness::bench::{measure, stored};
use postern_harness::support;

use measure::{Target, interleave, is_wanted, median, report, time};
use support::{Counter, Gateway, Guarded, Visitor, kib_of};

/// Frozen sandboxes, and running `guard` ones.
const SIZES: [(usize, usize); 2] = [(10_000, 200), (1_000, 20)];
const SMALLER: &str = "with a tenth";
const ROUNDS: usize = 9;
const REQUESTS: usize = 200;
const IDLE_VMS: usize = 20;
const FLAT: Target = Target::AtMost(1.2);

fn main() {
    if is_wanted("latency") {
        latency();
    }
    if is_wanted("memory") {
        memory_of_each("`guard` sandbox", SIZES[0].1, |it| Guarded::start(it, ""));
        memory_of_each("VM", IDLE_VMS, |it| it.run("create"));
    }
}

fn latency() {
    let worlds = SIZES.map(|_| World::start().unwrap());
    let mut gateways = worlds.each_ref().map(Gateway::start);
    let sleepers = [0, 1].map(|side| stored::fill(&mut gateways[side], SIZES[side].0));
    let [large, small] = interleave(5, |side| {
        let starting = time(|| gateways[side].up());
        gateways[side].stop();
        starting
    });
    report(
        "Start-up: ms",
        &large,
        &[(SMALLER, &small, Target::AtMost(10.0))],
    );

    gateways.iter_mut().for_each(Gateway::up);
    let mut guarded = gateways
        .each_ref()
        .map(|it| vec![Guarded::start(it, "--name web")]);
    for (side, (_, count)) in SIZES.into_iter().enumerate() {
        guarded[side].extend((1..count).map(|_| Guarded::start(&gateways[side], "")));
    }

    let webs = [0, 1].map(|side| {
        let (gateway, listener) = (&gateways[side], guarded[side][0].listen("0.0.0.0:8000"));
        std::thread::spawn(|| answer_all(listener));
        let id = gateway.inspect("web")["id"].take();
        Visitor::of_port(
            gateway,
            id.as_str().unwrap(),
            8000,
            &gateway.run("token web"),
        )
    });
    compare("Request on a new connection: ms", &webs, "/");
    let apis = gateways.each_ref().map(Visitor::of_api);
    compare(
        "Page of 100 frozen sandboxes: ms",
        &apis,
        "/v2/sandboxes?order=asc",
    );

    let [large, small] = interleave(ROUNDS, |side| {
        let (gateway, id) = (&gateways[side], &sleepers[side]);
        let visitor = Visitor::of_port(gateway, id, 8000, &Counter::of(gateway, id).token);
        let waking = time(|| assert_eq!(visitor.get("/").unwrap().status, 200));
        gateway.run(&format!("freeze {id}"));
        std::thread::sleep(Duration::from_secs(1));
        waking
    });
    report("Wake: ms", &large, &[(SMALLER, &small, FLAT)]);
}

fn compare(what: &str, visitors: &[Visitor; 2], path: &str) {
    let [large, small] = interleave(ROUNDS, |side| {
        let ask = || assert_eq!(visitors[side].get(path).unwrap().status, 200);
        median(&[(); REQUESTS].map(|()| time(ask)))
    });
    report(what, &large, &[(SMALLER, &small, FLAT)]);
}

fn answer_all(listener: TcpListener) {
    for mut stream in listener.incoming().flatten() {
        while stream.read(&mut [0; 4096]).is_ok_and(|length| length > 0) {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        }
    }
}

/// Once the threads of the blocking pool have ended.
fn settled_kib(gateway: &Gateway) -> f64 {
    std::thread::sleep(Duration::from_secs(13));
    kib_of(gateway.pid(), "status", "RssAnon:") as f64
}

/// On a fresh gateway that returns freed memory at once, since reusing it would hide the growth.
fn memory_of_each<T>(kind: &str, count: usize, start: fn(&Gateway) -> T) {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    // The first of a kind prepares what all share.
    drop(start(&gateway));
    gateway.stop();
    let mut up = gateway.up_command();
    up.env("MIMALLOC_PURGE_DELAY", "0");
    gateway.up_as(up);
    let _first = start(&gateway);
    let before = settled_kib(&gateway);
    let _others = Vec::from_iter((0..count).map(|_| start(&gateway)));
    let each = (settled_kib(&gateway) - before) / count as f64;
    let verdict = Target::AtMost(256.0).judge(each);
    println!("Gateway memory for each idle {kind}: {each:.0} KiB{verdict}");
}
