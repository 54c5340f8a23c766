//! `pgbench -S` through the gateway, beside PgBouncer in session mode. Needs root.

use std::process::Command;

use postern_harness::bench::measure::{Target, interleave, report};
use postern_harness::support::{Gateway, Run};
use postern_harness::{Postgres, World};

const ROUNDS: usize = 7;
const HOST: &str = "db.example.test";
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
    let program = postgres.programs().join("pgbench").display().to_string();
    let pgbench = |contender, arguments: &str| {
        let line = format!("PGSSLMODE=disable {program} -U postgres {arguments}");
        let mut command = gateway.guard("--policy policy.yaml", &format!("{line} -h {HOST}"));
        if contender == 1 {
            let password = Postgres::PASSWORD;
            command = world.host().command("sh");
            command.args([
                "-c",
                &format!("PGPASSWORD={password} {line} -h 127.0.0.1 -p 6432"),
            ]);
        }
        command
    };
    pgbench(0, "-iq -s 10").succeed();
    for (what, arguments) in [("1 client", "-c 1"), ("8 clients", "-c 8 -j 2")] {
        let arguments = format!("-S -n -T 3 {arguments}");
        let [ours, theirs] = interleave(ROUNDS, |contender| rate(pgbench(contender, &arguments)));
        let peers = [("PgBouncer", &theirs, Target::AtLeast(1.0))];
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
