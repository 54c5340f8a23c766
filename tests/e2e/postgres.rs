//! A gateway whose database is PostgreSQL.

use postern_harness::{Postgres, World};

use crate::support::{Counter, Gateway, Run, assert_contains};

const SERVER: &str = "db.example.test";

#[test]
fn an_installation_moves_to_postgres_and_its_sandboxes_outlast_an_outage() {
    let world = World::start().unwrap();
    let leaf = world.ca().leaf(&[SERVER]).unwrap();
    let mut postgres = Postgres::start(world.internet(), Some(&leaf)).unwrap();
    let (address, roots) = (world.address_of(SERVER).unwrap(), world.ca().file());
    let url_of = |password: &str, host: &str| {
        let verified = format!("sslmode=verify-full&sslrootcert={}", roots.display());
        format!("postgres://postgres:{password}@{host}/postgres?{verified}")
    };
    let url = url_of(Postgres::PASSWORD, SERVER);
    let resolving = |mut command| {
        let dns = world.dns().address().ip();
        world.use_dns_server(&mut command, dns).unwrap();
        command
    };

    let mut gateway = Gateway::start(&world);
    gateway.run("create --name web");
    let counter = Counter::start(&gateway, "web");
    assert_eq!(counter.count(&gateway, 1), [1]);
    gateway.set_secret("api", "api.example.test", "made-up");
    let reader = gateway.run("key create --scope read");
    let move_to = |gateway: &Gateway, url: &str| {
        resolving(gateway.command(&["database", "move", url])).finish()
    };
    let busy = move_to(&gateway, &url).expect_code(1);
    assert_contains(&busy.stderr, "stop it");
    gateway.stop();

    for (wrong, cause) in [
        (url_of("wrong-password", SERVER), "authentication failed"),
        (
            url_of("wrong-password", &address.to_string()),
            "certificate",
        ),
        ("mysql://me:wrong-password@db".into(), "postgres://USER"),
    ] {
        let refused = move_to(&gateway, &wrong).expect_code(1).stderr;
        assert_contains(&refused, cause);
        assert!(!refused.contains("wrong-password"), "{refused}");
    }
    let moved = move_to(&gateway, &url).expect_code(0);
    assert_contains(&moved.stderr, " 1 sandboxes");
    let outdated = gateway.up_command().finish().expect_code(1);
    assert_contains(&outdated.stderr, "give --database its new URL");

    let up = |gateway: &Gateway| {
        let mut up = resolving(gateway.up_command());
        up.env("POSTERN_DATABASE", &url);
        up
    };
    let master_key = std::fs::read_to_string(gateway.home().join("master.key")).unwrap();
    let stranger = Gateway::stopped(&world, &[]);
    let refused = up(&stranger).env("POSTERN_MASTER_KEY", master_key).finish();
    assert_contains(&refused.expect_code(1).stderr, "another POSTERN_HOME");

    gateway.up_as(up(&gateway));
    assert_eq!(counter.count(&gateway, 1), [2]);
    assert_contains(&gateway.run_as(&reader, "ls"), "web");
    assert_contains(&gateway.run("secret ls"), "api.example.test");
    let fork = gateway.run("fork web");
    assert_eq!(Counter::of(&gateway, &fork).count(&gateway, 1), [3]);
    gateway.run(&format!("kill {fork}"));

    postgres.stop().unwrap();
    assert_eq!(counter.count(&gateway, 2), [3, 4]);
    let checked = up(&gateway).arg("--check").finish().expect_code(1);
    assert_contains(&checked.stderr, "cannot connect to PostgreSQL");
    postgres.up().unwrap();
    gateway.run("freeze web");
    assert_eq!(counter.count(&gateway, 1), [5]);
}
