//! The database on a bad day: full, damaged, pooled or silent.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use postern_harness::{Postgres, World};
use serde_json::Value;

use crate::support::{Disk, Gateway, Run, Site, assert_contains, meanwhile, wait_until};

/// Runs `work` while another program takes every block that is freed.
fn on_a_full_disk(gateway: &mut Gateway, disk: &Disk, work: impl FnOnce(&mut Gateway)) {
    let mut hog = File::create(gateway.home().join("hog")).unwrap();
    disk.fill();
    let take_all = move || {
        while hog.write_all(&[1; 1024]).is_ok() {}
        std::thread::sleep(Duration::from_millis(2));
    };
    meanwhile(take_all, || work(gateway));
    fs::remove_file(gateway.home().join("hog")).unwrap();
    disk.empty();
}

/// Revoking, killing and starting work on a full disk, whatever a tenant has stored meanwhile.
#[test]
fn a_full_disk_stops_neither_revoking_nor_starting() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let disk = Disk::mount(&gateway.home(), 4096);
    gateway.up();
    gateway.run("create --name web");
    gateway.set_secret("api", "api.example.test", "made-up-value");
    let key = gateway.run("key create --scope read --name leaked");
    let tenant = gateway.run("key create --scope policy --owner team");
    let keys: Vec<Value> = serde_json::from_str(&gateway.run("key ls --json")).unwrap();
    let leaked = keys.iter().find(|it| it["name"] == "leaked").unwrap();
    gateway.write("open.yaml", "allow: [a.example.test]");
    gateway.write(
        "strict.yaml",
        "allow: [a.example.test]\ndeny: [b.example.test]",
    );
    let hosts = (0..1500).map(|n| format!("{n}.{}.example.test", "x".repeat(60)));
    let hosts = Vec::from_iter(hosts);
    gateway.write("large.yaml", &format!("allow: [{}]", hosts.join(", ")));
    gateway.write(
        "medium.yaml",
        &format!("allow: [{}]", hosts[..700].join(", ")),
    );
    gateway.run("policy set team open.yaml");
    for n in 0..60 {
        gateway.run_as(&tenant, &format!("policy set small{n} open.yaml"));
    }

    on_a_full_disk(&mut gateway, &disk, |gateway| {
        gateway.run("policy set new strict.yaml");
        for (name, file) in [("new", "large.yaml"), ("small", "medium.yaml")] {
            let attempt = |n| gateway.attempt_as(&tenant, &format!("policy set {name}{n} {file}"));
            let refused = (0..60).map(attempt).find(|it| it.code != Some(0));
            assert_contains(&refused.unwrap().stderr, "disk is full");
        }

        gateway.run(&format!("key rm {}", leaked["id"].as_str().unwrap()));
        gateway.run("policy set team strict.yaml");
        gateway.run("kill web");
        disk.fill();
        gateway.crash();
        gateway.up();
        gateway.run("secret rm api");
        gateway.stop();
        disk.fill();
        gateway.up();
        gateway.run("policy set new open.yaml");
        assert_contains(&gateway.run("policy show team"), "b.example.test");
        assert_eq!(gateway.api_as(&key, "GET", "/sandboxes", "").status, 401);
        assert_eq!(gateway.run("secret ls --json"), "[]");
        assert_eq!(gateway.run("ls --json"), "[]");
    });
    gateway.run_as(&tenant, "policy set later large.yaml");
    wait_until("other programs can read the database again", || {
        gateway.home().join("postern.db-shm").exists()
    });
}

/// A start on a database that was cut short or overwritten says so, and leaves it as it is.
#[test]
fn a_damaged_database_is_called_that() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.set_secret("api", "api.example.test", "made-up-value");
    gateway.stop();
    let path = gateway.home().join("postern.db");
    let whole = fs::read(&path).unwrap();
    for damaged in [&whole[..10_000], &[7; 8192], &[]] {
        fs::write(&path, damaged).unwrap();
        let refused = gateway.up_command().finish().expect_code(1);
        assert_contains(&refused.stderr, "truncated or corrupt");
        assert!(fs::read(&path).unwrap() == damaged);
    }
    fs::write(&path, whole).unwrap();
    gateway.up();
    assert_contains(&gateway.run("secret ls"), "api.example.test");
}

fn addresses(node: &Gateway) -> Vec<String> {
    let nodes: Vec<Value> = serde_json::from_str(&node.run("node ls --json")).unwrap();
    let address = |node: &Value| node["address"].as_str().unwrap().to_owned();
    let mut addresses = Vec::from_iter(nodes.iter().map(address));
    addresses.sort();
    addresses
}

/// A cluster works through PgBouncer as it comes, and no node takes the pooler's address for its own.
#[test]
fn nodes_find_each_other_behind_pgbouncer() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let _pooler = site
        .postgres
        .start_pgbouncer(world.internet(), Site::DATABASE)
        .unwrap();
    let pooled = format!("{}:6432", Site::DATABASE);
    let [(ash, first), (birch, second)] = ["ash", "birch"].map(|name| {
        let (host, address) = world.add_host().unwrap();
        let mut node = site.stopped(name).on(host);
        let mut up = site.up_command(&node);
        up.env(
            "POSTERN_DATABASE",
            site.database_url().replace(Site::DATABASE, &pooled),
        );
        node.up_as(up);
        (node, format!("{address}:7070"))
    });
    assert_eq!(addresses(&birch), [first, second]);
    ash.set_secret("api", "api.example.test", "made-up-value");
    assert_contains(&birch.run("secret ls"), "api.example.test");
    let listeners = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'";
    wait_until("both nodes listen for changes", || {
        site.postgres.sql(listeners).unwrap() == "2"
    });
}

/// A server on another host must show a certificate for its name, unless the URL says otherwise.
#[test]
fn a_remote_server_is_verified_by_default() {
    let world = World::start().unwrap();
    let leaf = world.ca().leaf(&[Site::DATABASE]).unwrap();
    let gateway = Gateway::stopped(&world, &[]);
    let check = |host: &str, query: &str| {
        let url = format!(
            "postgres://postgres:{}@{host}/postgres?{query}",
            Postgres::PASSWORD
        );
        let mut up = gateway.up_command();
        up.arg("--check").env("POSTERN_DATABASE", url).finish()
    };
    let refuses = |host: &str, query: &str| {
        let refusal = check(host, query).expect_code(1).stderr;
        assert_contains(&refusal, "sslrootcert=FILE");
        assert_contains(&refusal, "sslmode=disable");
    };
    let plain = Postgres::start(world.internet(), None).unwrap();
    refuses(Site::DATABASE, "");
    check(Site::DATABASE, "sslmode=disable").expect_code(0);
    drop(plain);

    let _certified = Postgres::start(world.internet(), Some(&leaf)).unwrap();
    let roots = format!("sslrootcert={}", world.ca().file().display());
    refuses(Site::DATABASE, "");
    refuses("192.0.2.6", &roots);
    check(Site::DATABASE, &roots).expect_code(0);
    check(Site::DATABASE, "sslmode=require").expect_code(0);
}

/// Unreadable secrets and nodes stop no start, no list and no catch-up, and can be mended.
#[test]
fn a_bad_secret_or_node_harms_only_itself() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [mut ash, birch] = site.nodes();
    for name in ["good", "unsealed", "unparsed"] {
        ash.set_secret(name, "api.example.test", "made-up-value");
    }
    let damage = "UPDATE secrets SET sealed = 'v1:00' WHERE name = 'unsealed';
                  UPDATE secrets SET details = '[' WHERE name = 'unparsed';
                  INSERT INTO nodes VALUES ('odd', '?', '', -9223372036854775807, 0, 0, '[')";
    site.postgres.sql(damage).unwrap();
    ash.crash();
    site.up(&mut ash);
    ash.set_secret("later", "api.example.test", "made-up-value");

    let call = |secret: &str| {
        let policy = format!(
            "allow: [{{host: api.example.test, credential: api}}]\n\
             credentials: {{api: {{secret: {secret}, as: bearer}}}}"
        );
        birch.write("policy.yaml", &policy);
        let curl = "curl -s https://api.example.test/";
        birch.guard("--policy policy.yaml", curl).succeed()
    };
    for name in ["unsealed", "unparsed"] {
        assert_contains(&call(name), "is damaged");
        assert_contains(&ash.run("secret ls"), name);
    }
    assert!(api.requests().is_empty());
    let update = ash.api("POST", "/secrets/unsealed", r#"{"value": "without-hosts"}"#);
    assert_eq!(update.status, 409, "{}", update.body);
    ash.run("secret rm unparsed");
    ash.set_secret("unsealed", "api.example.test", "made-up-value");
    for name in ["good", "later", "unsealed"] {
        assert_eq!(call(name), "hello from api.example.test");
    }
    assert!(!birch.run("secret ls").contains("unparsed"));
    assert_contains(&ash.run("node ls"), "odd");
    ash.run("node rm odd");
    assert_eq!(addresses(&ash).len(), 2);
}

/// After a failover to a standby that lagged, a node runs nothing until its changes are back.
#[test]
fn a_node_gives_no_service_on_a_database_that_lacks_its_changes() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "5s");
    let [node] = site.nodes();
    node.guard("", "true").succeed();
    let shift = |by: i32| {
        let shift = format!(
            "UPDATE settings SET value = (value::BIGINT + {by})::TEXT
             WHERE name LIKE 'generation of %' RETURNING name"
        );
        !site.postgres.sql(&shift).unwrap().is_empty()
    };
    let health = || node.get("localhost", "/health", &[]).status;
    wait_until("the guard's end is stored", || shift(0));
    shift(-100);
    wait_until("the node halts", || health() == 503);
    assert_contains(&node.output(), "lacks the last");
    shift(100);
    wait_until("the node goes on", || health() == 200);
}
