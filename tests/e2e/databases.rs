//! PostgreSQL's own clients, with no password, against a real server.

use std::fs;
use std::net::IpAddr;

use postern_harness::support::bundle;
use postern_harness::{Postgres, World};

use crate::clients::guarded;
use crate::secrets::assert_nowhere_saved;
use crate::support::{Gateway, Run, assert_contains, tool, wait_until};

const HOST: &str = "db.example.test";
const PASSWORD: &str = "made-up pässword 7";
const URL: &str = "postgres://app@db.example.test/shop";
const POLICY: &str = "allow: [{host: 'db.example.test:5432', credential: db}]
credentials: {db: {secret: db, as: postgres, username: app, database: shop}}";

/// Its certificate is for `name`, if it has one.
fn start<'a>(world: &'a World, name: Option<&str>) -> (Postgres, Gateway<'a>) {
    world.address_of(HOST).unwrap();
    let leaf = name.map(|name| world.ca().leaf(&[name]).unwrap());
    let postgres = Postgres::start(world.internet(), leaf.as_ref()).unwrap();
    postgres
        .sql(&format!(
            "CREATE ROLE app LOGIN REPLICATION PASSWORD '{PASSWORD}'"
        ))
        .unwrap();
    postgres.sql("CREATE DATABASE shop OWNER app").unwrap();
    let gateway = Gateway::start(world);
    gateway.set_secret("db", HOST, PASSWORD);
    gateway.write("policy.yaml", POLICY);
    (postgres, gateway)
}

fn refusal(gateway: &Gateway, connection: &str) -> String {
    let mut psql = gateway.guard(
        "--policy policy.yaml",
        &format!("psql -Xw '{connection}' -c 'SELECT 1'"),
    );
    psql.finish().expect_code(2).stderr
}

fn queries(postgres: &Postgres) -> String {
    let running =
        "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND query LIKE '%sleep%'";
    postgres.sql(running).unwrap()
}

#[test]
fn psql_and_pg_dump_work_in_a_vm_that_never_holds_the_password() {
    let world = World::start().unwrap();
    let (postgres, gateway) = start(&world, Some(HOST));
    let programs = ["psql", "pg_dump"].map(|name| postgres.programs().join(name));
    bundle(&gateway.path("pg"), &[&programs[0], &programs[1]]);
    gateway.run("create --name agent --policy policy.yaml");
    gateway.run("cp pg agent:");
    let run = |script: &str| {
        gateway
            .shell("agent", &format!("PATH=~/pg/bin:$PATH; {script}"))
            .succeed()
    };

    for mode in [
        "disable",
        "prefer",
        "verify-full&sslrootcert=$SSL_CERT_FILE",
    ] {
        let who = "SELECT current_user, current_database(), ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        assert_eq!(
            run(&format!("psql -XAtw \"{URL}?sslmode={mode}\" -c '{who}'")),
            "app|shop|t"
        );
    }
    let copy = "-c 'CREATE TABLE numbers (n int)' -c 'COPY numbers FROM STDIN'";
    assert_contains(
        &run(&format!("seq 100000 | psql -Xw {URL} {copy}")),
        "COPY 100000",
    );
    assert_eq!(
        run(&format!("pg_dump -w {URL} | grep -cx '[0-9]\\+'")),
        "100000"
    );

    gateway.detach(
        "agent",
        &[
            "sh",
            "-c",
            &format!("pg/bin/psql -w {URL} -c 'SELECT pg_sleep(600)'"),
        ],
    );
    wait_until("a session is open", || queries(&postgres) == "1");
    gateway.run("snapshot agent");
    assert_nowhere_saved(&gateway, PASSWORD);

    let log = gateway.log("agent");
    let record = log.iter().find(|it| it["outcome"] == "closed").unwrap();
    let fields = ["operation", "credential", "secret", "verdict"].map(|it| &record[it]);
    assert_eq!(fields, ["app@shop", "db", "db", "allow"]);
    assert_contains(&gateway.run("log agent"), "app@shop");
    assert_contains(
        &gateway.run("policy learn agent"),
        "as: postgres, username: app, database: shop",
    );
}

#[test]
fn a_query_can_be_cancelled_and_a_session_ends_with_its_rule() {
    let world = World::start().unwrap();
    let (postgres, gateway) = start(&world, Some(HOST));
    let sleep = format!("psql -Xw {URL} -c 'SELECT pg_sleep(600)'");
    let psql = gateway
        .guard(
            "--policy policy.yaml",
            &format!("exec timeout -s INT 5 {sleep}"),
        )
        .finish();
    assert_contains(&psql.stderr, "canceling statement due to user request");

    for changed in [
        POLICY.replace("shop", "postgres"),
        "allow: ['db.example.test:5432']".into(),
    ] {
        gateway.run("policy set data policy.yaml");
        let psql = gateway.guard("--policy data", &sleep).start();
        wait_until("it runs", || queries(&postgres) == "1");
        gateway.write("changed.yaml", &changed);
        gateway.run("policy set data changed.yaml");
        assert_contains(
            &psql.finish().expect_code(2).stderr,
            "connection to server was lost",
        );
        let end =
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'app'";
        postgres.sql(end).unwrap();
    }
    assert_contains(&gateway.run("log"), "no longer granted");
}

#[test]
fn only_the_rule_s_user_and_database_are_reached() {
    let world = World::start().unwrap();
    let (postgres, gateway) = start(&world, Some(HOST));
    let only = r#"postern: this rule logs in only as "app" to the database "shop""#;
    let admin = format!("postgres:{}", Postgres::PASSWORD);
    for other in [
        URL.replace("app", &admin),
        URL.replace("shop", "postgres"),
        URL.replace("/shop", ""),
    ] {
        let said = refusal(&gateway, &other);
        assert_contains(&said, only);
        assert_contains(
            &said,
            "blocked db.example.test:5432 (this rule logs in only",
        );
    }
    for parameter in [
        "replication=true",
        "options=endpoint%3Dother",
        "options=-c%20application_name%3D--cluster%3Dother",
    ] {
        assert_contains(
            &refusal(&gateway, &format!("{URL}?{parameter}")),
            "a login takes no",
        );
    }
    let setting =
        format!("PGOPTIONS='-c search_path=a,\\ b' psql -XAtw {URL} -c 'SHOW search_path'");
    assert_eq!(
        gateway.guard("--policy policy.yaml", &setting).succeed(),
        "a, b"
    );
    let log = gateway.log("");
    assert!(
        log.iter()
            .any(|it| it["operation"] == "postgres@shop" && it["verdict"] == "deny")
    );

    // Under another address, its name in TLS or HTTP leads nowhere.
    let elsewhere: IpAddr = world.address_of("other.example.test").unwrap();
    gateway.write("open.yaml", &format!("default: allow\n{POLICY}"));
    for scheme in ["http", "https"] {
        let curl =
            format!("curl -sf -m 20 --resolve {HOST}:5432:{elsewhere} {scheme}://{HOST}:5432/");
        assert_ne!(
            gateway.guard("--policy open.yaml", &curl).finish().code,
            Some(0)
        );
        let log = gateway.log("");
        assert_contains(
            log.last().unwrap()["outcome"].as_str().unwrap(),
            "logs in to PostgreSQL",
        );
    }

    gateway.set_secret("db", HOST, "made-up-and-wrong");
    assert_contains(
        &refusal(&gateway, URL),
        "password authentication failed for user \"app\"; check the secret `db`",
    );
    gateway.set_secret("db", "other.example.test", PASSWORD);
    assert_contains(
        &refusal(&gateway, URL),
        "secret db was not set for db.example.test",
    );
    gateway.set_secret("db", HOST, PASSWORD);
    for weaker in ["password", "trust"] {
        let rules = format!("local all all trust\nhost all all all {weaker}\n");
        fs::write(postgres.folder().join("data/pg_hba.conf"), rules).unwrap();
        postgres
            .sql("SELECT pg_reload_conf(), pg_sleep(0.5)")
            .unwrap();
        assert_contains(&refusal(&gateway, URL), "does not ask for SCRAM");
    }
}

#[test]
fn names_that_share_an_address_keep_their_own_logins() {
    let world = World::start().unwrap();
    let (postgres, gateway) = start(&world, Some("*.example.test"));
    postgres.sql("CREATE DATABASE trial OWNER app").unwrap();
    for name in ["trial.example.test", "plain.example.test"] {
        world.dns().add(name, world.address_of(HOST).unwrap());
    }
    gateway.set_secret("db", "*.example.test", PASSWORD);
    let policy = "allow:
  - {host: 'db.example.test:5432', credential: db}
  - {host: 'trial.example.test:5432', credential: trial}
  - plain.example.test:5432
credentials:
  db: {secret: db, as: postgres, username: app, database: shop}
  trial: {secret: db, as: postgres, username: app, database: trial}";
    gateway.write("policy.yaml", policy);
    let script = "for url in db.example.test/shop trial.example.test/trial trial.example.test/shop plain.example.test/shop; do
        psql -XAtw \"postgres://app@$url?sslmode=disable\" -c 'SELECT current_database()' 2>&1; done; true";
    let said = gateway.guard("--policy policy.yaml", script).succeed();
    let said = Vec::from_iter(said.lines());
    assert_eq!(said[..2], ["shop", "trial"]);
    assert_contains(said[2], "to the database \"trial\"");
    assert_contains(said[3], "no password supplied");
}

#[test]
fn a_server_that_cannot_prove_its_name_learns_nothing() {
    for (name, cause) in [
        (Some("other.example.test"), "not valid for name"),
        (None, "offers no TLS"),
    ] {
        let world = World::start().unwrap();
        let (_postgres, gateway) = start(&world, name);
        assert_contains(&refusal(&gateway, URL), cause);
        assert!(gateway.log("").iter().all(|it| it["secret"].is_null()));
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn psycopg_and_node_postgres_query_copy_and_cancel() {
    let world = World::start().unwrap();
    let (_postgres, gateway) = start(&world, Some(HOST));
    for option in [
        "",
        "sslmode=require&sslnegotiation=direct",
        "max_protocol_version=latest",
    ] {
        let python = format!(
            "python -c 'import psycopg, sys, threading
with psycopg.connect(sys.argv[1], autocommit=True) as db, db.cursor() as cursor:
    with cursor.copy(\"COPY (SELECT current_user) TO STDOUT\") as copy: print(*list(copy.rows())[0])
    threading.Timer(1, db.cancel_safe).start()
    try: db.execute(\"SELECT pg_sleep(%s)\", [60])
    except psycopg.errors.QueryCanceled: print(\"cancelled\")' '{URL}?{option}'"
        );
        assert_eq!(
            guarded(&gateway, &python).succeed(),
            "app\ncancelled",
            "{option}"
        );
    }
    let (node, agents) = (tool("node"), tool("agents/node_modules"));
    let flags = format!(
        "--policy policy.yaml --read {} --read {}",
        node.display(),
        agents.display()
    );
    for option in ["", "sslmode=verify-full"] {
        let script = format!(
            "NODE_PATH={} {}/bin/node -e 'const pool = new (require(\"pg\").Pool)({{connectionString: process.argv[1]}})
pool.query(\"SELECT current_user || $1 AS who\", [\"!\"]).then(it => console.log(it.rows[0].who)).then(() => pool.end())' '{URL}?{option}'",
            agents.display(),
            node.display()
        );
        assert_eq!(gateway.guard(&flags, &script).succeed(), "app!");
    }
}
