//! `pgbench -S` through the gateway, beside PgBouncer in session mode. Needs root.

use std::process::Command;

use postern_harness::bench::measure::{Target, interleave, report};
use postern_harness::support::{Gateway, Run};
use postern_harness::{Namespace, Postgres, World};

const ROUNDS: usize = 7;
const HOST: &str = "db.example.test";
const POOLER: &str = "192.0.2.253";
const CLIENT: &str = "192.0.2.254";
const POLICY: &str = "allow: [{host: 'db.example.test:5432', credential: db}]
credentials: {db: {secret: db, as: postgres, username: postgres, database: postgres}}";

fn main() {
    let world = World::start().unwrap();
    let address = world.address_of(HOST).unwrap().to_string();
    let leaf = world.ca().leaf(&[HOST]).unwrap();
    let postgres = Postgres::start(world.internet(), Some(&leaf)).unwrap();
    // Where the gateway is, and like it with TLS to the server and none to its clients.
    let _pgbouncer = postgres.start_pgbouncer(world.host(), &address).unwrap();
    let gateway = Gateway::start(&world);
    gateway.set_secret("db", HOST, Postgres::PASSWORD);
    gateway.write("policy.yaml", POLICY);
    // A sandbox's packets cross a link to the gateway, so PgBouncer's clients get one too.
    let beside = Namespace::create().unwrap();
    let link = format!(
        "link add pooled type veth peer name uplink netns {}
         link set pooled up
         address add {POOLER}/30 dev pooled",
        beside.path()
    );
    world.host().ip(&link).unwrap();
    beside
        .ip(&format!(
            "link set uplink up\naddress add {CLIENT}/30 dev uplink"
        ))
        .unwrap();

    let program = postgres.programs().join("pgbench").display().to_string();
    let pgbench = |contender: usize, arguments: &str| {
        let line =
            format!("PGSSLMODE=disable PGDATABASE=postgres {program} -U postgres {arguments}");
        let (place, pooler) = match contender {
            0 => return gateway.guard("--policy policy.yaml", &format!("{line} -h {HOST}")),
            1 => (&beside, POOLER),
            _ => (world.host(), "127.0.0.1"),
        };
        let mut command = place.command("sh");
        command.args(["-c", &format!("{line} -h {pooler} -p 6432")]);
        command.env("PGPASSWORD", Postgres::PASSWORD);
        command
    };
    pgbench(0, "-iq -s 10").succeed();
    for (what, arguments) in [("1 client", "-c 1"), ("8 clients", "-c 8 -j 2")] {
        let arguments = format!("-S -n -T 3 {arguments}");
        let [ours, linked, local] = interleave(ROUNDS, |it| rate(pgbench(it, &arguments)));
        let peers = [
            ("PgBouncer", &linked, Target::AtLeast(1.0)),
            ("on loopback", &local, Target::None),
        ];
        report(
            &format!("pgbench -S, {what}: transactions a second"),
            &ours,
            &peers,
        );
    }
}

fn rate(mut pgbench: Command) -> f64 {
    let said = pgbench.succeed();
    let (_, rest) = said.split_once("tps = ").expect(&said);
    rest.split(' ').next().unwrap().parse().unwrap()
}
