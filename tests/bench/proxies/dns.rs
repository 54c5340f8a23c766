//! Cached answers, asked for by dnsperf.

use std::net::IpAddr;

use postern_harness::{HOST_V4, World};
use postern_netpolicy::GATEWAY_V4;

use crate::measure::{Target, interleave, report};
use crate::support::{Gateway, Run};
use crate::{ROUNDS, SECONDS, peers};

const NAMES: u8 = 100;
/// The quota is still counted, but is not what is measured.
const POLICY: &str = "allow: ['*.example.test']\nlimits: {lookups: 1000000}";

pub fn run() {
    let world = World::start().unwrap();
    let mut questions = String::new();
    for number in 1..=NAMES {
        let name = format!("n{number}.example.test");
        world
            .dns()
            .set(&name, 3600, [IpAddr::from([198, 51, 100, number])]);
        questions += &format!("{name} A\n");
    }
    let questions = peers::file(&world, &questions);
    let gateway = Gateway::start(&world);
    gateway.write("policy.yaml", POLICY);

    let dnsmasq = |port: u16, more: &[String]| {
        let mut dnsmasq = world.host().command("dnsmasq");
        let options = "--keep-in-foreground --conf-file=/dev/null --no-resolv --no-hosts \
                       --pid-file= --user=root --cache-size=10000";
        dnsmasq.args(options.split(' ')).args(more);
        dnsmasq.arg(format!(
            "--server=/example.test/{}",
            world.dns().address().ip()
        ));
        dnsmasq.arg(format!("--port={port}"));
        peers::serving(dnsmasq, world.host(), &format!("127.0.0.1:{port}"))
    };
    let log = format!(
        "--log-facility={}",
        world.dir().join("dnsmasq.log").display()
    );
    let _peers = [
        dnsmasq(5301, &[]),
        dnsmasq(5302, &["--log-queries".into(), log]),
    ];

    let [ours, plain, logging] = interleave(ROUNDS, |contender| {
        let (mut dnsperf, server, port) = match contender {
            0 => {
                let guard = ["guard", "--policy", "policy.yaml", "--", "dnsperf"];
                (gateway.command(&guard), GATEWAY_V4, 53)
            }
            _ => (
                world.internet().command("dnsperf"),
                HOST_V4,
                5300 + contender,
            ),
        };
        dnsperf.args(["-s", &server.to_string(), "-p", &port.to_string()]);
        let report = dnsperf
            .args(["-l", SECONDS, "-d"])
            .arg(&questions)
            .succeed();
        let field = |name| {
            report
                .split_once(name)
                .expect(&report)
                .1
                .lines()
                .next()
                .unwrap()
        };
        let codes = field("Response codes:").trim();
        assert!(
            codes.starts_with("NOERROR") && !codes.contains(','),
            "{report}"
        );
        field("Queries per second:").trim().parse().unwrap()
    });
    let peers = [
        ("dnsmasq", &plain, Target::AtLeast(1.0)),
        ("with its log", &logging, Target::None),
    ];
    report("DNS filter, cached: queries a second", &ours, &peers);
    crate::report_lost_records(&gateway);
}
