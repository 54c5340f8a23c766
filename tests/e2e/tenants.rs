//! One tenant's policies, and what they cannot do to another's.

use std::process::Command;

use nix::sys::signal::Signal;
use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{
    Answer, Counter, Gateway, Run, Site, assert_contains, kib_of, send, wait_until,
};

const FETCH: &str = "curl -fsS http://api.example.test/";
const CUT_SHORT: &str = r#"{"allow": ["api.exa"#;

/// Small as YAML, and 200 commas for each rule once its aliases are written out.
fn aliased_names(rules: usize) -> String {
    let name = ",".repeat(200);
    let first = format!("allow:\n- {{host: api.example.test, name: &n '{name}'}}\n");
    let others = (1..rules).map(|n| format!("- {{host: h{n}.example.test, name: *n}}\n"));
    first + &others.collect::<String>()
}

fn alter(gateway: &Gateway, sql: &str) {
    const SCRIPT: &str = "import sqlite3, sys
sqlite3.connect(sys.argv[1], timeout=60).executescript(sys.stdin.read())";
    let mut python = Command::new("python3");
    python
        .args(["-c", SCRIPT])
        .arg(gateway.home().join("postern.db"));
    python.start_with(sql.as_bytes()).finish().expect_code(0);
}

#[track_caller]
fn assert_refused(answer: Answer, status: u16, reason: &str) {
    assert_eq!(answer.status, status, "{answer:?}");
    assert_contains(&answer.body, reason);
}

fn reaches(gateway: &Gateway, key: &str, sandbox: &str, host: &str) -> bool {
    let line = format!("exec {sandbox} -- curl -fsS https://{host}.example.test/");
    gateway.attempt_as(key, &line).code == Some(0)
}

/// A policy that grows when it is written out never keeps the gateway from starting.
#[test]
fn what_is_accepted_or_was_stored_loads_again() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let key = gateway.run("key create --owner dev --scope read,policy");
    let put =
        |name: &str, text: &str| gateway.api_as(&key, "PUT", &format!("/policies/{name}"), text);
    let too_large = put("large", &aliased_names(10_100));
    // Only an escape can bring this character into a file.
    let escaped = put("escaped", r#"deny: [{host: a.test, paths: ["/a\u200b"]}]"#);
    assert_eq!(escaped.status, 204);
    gateway.stop();

    let rule = |n| json!({"host": format!("h{n}.example.test"), "name": ",".repeat(200)});
    let earlier = json!({"version": 1, "allow": Value::from_iter((0..10_100).map(rule))});
    alter(
        &gateway,
        &format!("INSERT INTO policies VALUES ('dev/earlier', '{earlier}', 1, 1, NULL)"),
    );
    gateway.up();
    assert_refused(too_large, 400, "written out");
    assert_contains(&gateway.run_as(&key, "policy show escaped"), "/a\u{200b}");
    gateway.run_as(&key, "policy explain earlier h10099.example.test:443");
}

/// A damaged row denies its users' traffic, at a start and an upgrade, and can be replaced.
#[test]
fn a_damaged_policy_harms_only_those_under_it() {
    let world = World::start().unwrap();
    let _api = world.http("api.example.test").start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.write("good.yaml", "default: deny\nallow: [api.example.test]");
    for name in ["team", "other", "bytes"] {
        gateway.run(&format!("policy set {name} good.yaml"));
    }
    gateway.run("create --name task --policy team");
    gateway.shell("task", "echo kept > /dev/shm/note").succeed();
    let worker =
        |gateway: &Gateway| gateway.worker_pid(gateway.inspect("task")["id"].as_str().unwrap());
    let before = worker(&gateway);
    alter(
        &gateway,
        &format!(
            "UPDATE policies SET document = '{CUT_SHORT}' WHERE name = 'team';
             UPDATE policies SET document = CAST(x'ff' AS TEXT) WHERE name = 'bytes'"
        ),
    );
    send(gateway.pid(), Signal::SIGUSR2);
    wait_until("the next gateway reports it", || {
        gateway.output().matches("Worker").count() > 1 && gateway.output().contains("\"team\"")
    });
    gateway.shell("task", FETCH).finish().expect_code(6);
    assert_eq!(worker(&gateway), before);
    assert_eq!(gateway.shell("task", "cat /dev/shm/note").succeed(), "kept");
    wait_until("the log says why", || {
        gateway.run("log task --denied").contains("damaged policy")
    });
    gateway.refuses("create --policy team", "postern policy set");
    gateway.refuses("policy show --sandbox task", "is damaged");
    gateway.refuses("policy show bytes", "is damaged");
    gateway.guard("--policy other", FETCH).succeed();
    gateway.run("policy rm bytes");
    gateway.run("policy set team good.yaml");
    gateway.shell("task", FETCH).succeed();
    gateway.run("kill task");

    for flag in ["--ceiling", "--default-policy"] {
        gateway.stop();
        alter(
            &gateway,
            &format!("UPDATE policies SET document = '{CUT_SHORT}' WHERE name = 'team'"),
        );
        let mut up = gateway.up_command();
        up.args([flag, "team"]);
        gateway.up_as(up);
        gateway.guard("", FETCH).finish().expect_code(6);
        gateway.run("policy set team good.yaml");
        gateway.guard("", FETCH).succeed();
    }
}

#[test]
fn a_node_goes_on_reading_changes_past_a_damaged_policy() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [node] = site.nodes();
    let sql = format!(
        "INSERT INTO policies VALUES ('bad', '{CUT_SHORT}', 1), ('good', '{{\"allow\": [\"a.test\"]}}', 1)"
    );
    Command::new("psql")
        .args(["-Xc", &sql, &site.postgres.url()])
        .succeed();
    wait_until("it learns of the good one", || {
        node.api("GET", "/policies/good", "").status == 200
    });
    assert_refused(node.api("GET", "/policies/bad", ""), 409, "is damaged");
    node.run("policy rm bad");
}

/// Stored policies keep memory in proportion to their text.
#[test]
fn policies_with_many_paths_stay_small() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let paths = Vec::from_iter((0..250).map(|n| format!("/{n}"))).join(", ");
    let rules = (0..200).map(|n| format!("- {{host: h{n}.test, paths: [{paths}]}}\n"));
    let text = format!("allow:\n{}", rules.collect::<String>());
    let store = |n| {
        assert_eq!(
            gateway.api("PUT", &format!("/policies/p{n}"), &text).status,
            204
        )
    };
    let resident = || kib_of(gateway.pid(), "status", "RssAnon:");
    (0..2).for_each(store);
    let before = resident();
    (2..10).for_each(store);
    let per_byte = resident().saturating_sub(before) * 1024 / (8 * text.len() as u64);
    assert!(per_byte < 30, "{per_byte} bytes for each byte of text");
}

/// Stored policies, sandboxes' documents and ended sandboxes are each bounded for one owner.
#[test]
fn an_owner_that_reaches_its_limits_leaves_the_others_theirs() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let [greedy, quiet] = ["greedy", "quiet"].map(|owner| {
        gateway.run(&format!(
            "key create --owner {owner} --scope read,create,policy"
        ))
    });
    let put = |key: &str, name: &str, text: &str| {
        gateway.api_as(key, "PUT", &format!("/policies/{name}"), text)
    };
    // Each counts about 100 MiB.
    let large = aliased_names(8000);
    for name in ["0", "1"] {
        assert_eq!(put(&greedy, name, &large).status, 204);
    }
    assert_refused(put(&greedy, "2", &large), 429, "256 MiB");
    for name in 1..1000 {
        assert_eq!(put(&greedy, &name.to_string(), "{}").status, 204);
    }
    assert_refused(put(&greedy, "more", "{}"), 429, "1000 stored policies");
    assert_eq!(put(&quiet, "own", &large).status, 204);

    gateway.run_as(&greedy, "create --name task");
    assert_eq!(
        gateway
            .api_as(&greedy, "PUT", "/sandboxes/task/policy", &large)
            .status,
        204
    );
    let forks = gateway.api_as(&greedy, "POST", "/sandboxes/task/forks", r#"{"count": 2}"#);
    assert_refused(forks, 429, "postern policy set");

    let policy = r#"{"named":"none"}"#;
    alter(
        &gateway,
        &format!(
            "INSERT INTO former_sandboxes VALUES ('early', 'quiet/early', '{policy}', 1, 'quiet');
             WITH RECURSIVE n(i) AS (SELECT 2 UNION SELECT i + 1 FROM n WHERE i < 1001)
             INSERT INTO former_sandboxes SELECT 'g' || i, NULL, '{policy}', i, 'greedy' FROM n;
             INSERT INTO former_sandboxes
             VALUES ('huge', NULL, printf('%.*c', 63 << 20, ' ') || '{policy}', 500, 'greedy')"
        ),
    );
    gateway.run_as(&greedy, "kill task");
    let status = |key: &str, id: &str| {
        gateway
            .api_as(key, "GET", &format!("/sandboxes/{id}/policy"), "")
            .status
    };
    assert_eq!(status(&quiet, "early"), 200);
    let kept = ["task", "g501", "huge", "g2"].map(|id| status(&greedy, id));
    assert_eq!(kept, [200, 200, 404, 404]);
}

/// Forks and snapshots keep their source's privacy, ingress settings, policy and narrowing.
#[test]
fn no_copy_is_more_open_than_its_source_without_the_scope() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let _servers = ["api", "docs", "other"].map(|name| {
        world
            .https(&format!("{name}.example.test"))
            .start()
            .unwrap()
    });
    let source = json!({
        "name": "source",
        "timeout": "never",
        "policy": {"allow": ["api.example.test", "docs.example.test"]},
        "network": {
            "allowPublicTraffic": false,
            "exposeLocalhostPorts": false,
            "denyOut": ["docs.example.test"],
        },
    });
    assert_eq!(
        gateway
            .api("POST", "/sandboxes", &source.to_string())
            .status,
        201
    );
    Counter::start(&gateway, "source");
    let (admin, plain) = (gateway.key(), gateway.run("key create --scope create"));
    let post =
        |key: &str, path: &str, body: Value| gateway.api_as(key, "POST", path, &body.to_string());
    assert_eq!(
        post(
            &plain,
            "/sandboxes/source/snapshots",
            json!({"name": "saved"})
        )
        .status,
        201
    );
    gateway.run("freeze source");

    for (network, scope) in [
        (json!({"allowPublicTraffic": true}), "scope exec"),
        (json!({"exposeLocalhostPorts": true}), "scope exec"),
        (json!({"maskRequestHost": "localhost"}), "scope exec"),
        (json!({"httpsPorts": [8443]}), "scope exec"),
        (json!({"denyOut": []}), "scope policy"),
    ] {
        let fork = json!({"sandbox": {"network": network}});
        assert_refused(post(&plain, "/sandboxes/source/forks", fork), 403, scope);
        let create = json!({"templateID": "saved", "network": network});
        assert_refused(post(&plain, "/sandboxes", create), 403, scope);
    }

    // As an SDK asks, for which a sandbox is public and has the internet unless it says otherwise.
    let copy = json!({"templateID": "saved", "name": "copy", "timeout": "never", "allow_internet_access": true});
    assert_eq!(post(&plain, "/sandboxes", copy).status, 201);
    let reached = |name| ["api", "docs", "other"].map(|host| reaches(&gateway, &admin, name, host));
    let anonymous = |name| gateway.get(&gateway.port_host(name, 8000), "/", &[]).status;
    assert_eq!(
        (reached("copy"), anonymous("copy")),
        ([true, false, false], 403)
    );
    assert_eq!(
        gateway.api("GET", "/sandboxes/copy", "").json()["network"]["exposeLocalhostPorts"],
        false
    );

    // A copy of the copy still has what that inherited.
    gateway.run("snapshot copy --name again");
    gateway.run("kill copy");
    gateway.run("create --template again --name second");
    assert_eq!(reached("second"), [true, false, false]);
    gateway.run("policy apply second open");
    assert_eq!(reached("second"), [true, false, true]);
    gateway.run("kill second");

    gateway.run("create --template saved --name opened --public --policy open");
    assert_eq!(
        (reached("opened"), anonymous("opened")),
        ([true, false, true], 200)
    );
}

/// An admin's document leaves the sandbox with its bound key, and uses the admin's secrets.
#[test]
fn an_admins_exception_holds_for_one_sandbox_which_its_bound_key_keeps() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let [api, _docs, _other] = ["api", "docs", "other"].map(|name| {
        world
            .https(&format!("{name}.example.test"))
            .start()
            .unwrap()
    });
    gateway.set_secret("token", "api.example.test", "the-admins");
    gateway.write(
        "team.yaml",
        "allow: [docs.example.test, other.example.test]",
    );
    gateway.write(
        "exception.yaml",
        "allow: [{host: api.example.test, credential: api}, docs.example.test]
credentials: {api: {secret: token, as: bearer}}",
    );
    gateway.run("policy set team team.yaml");
    let bound = gateway.run("key create --owner dev --scope read,create,exec,policy --policy team");
    let free = gateway.run("key create --owner dev --scope read,policy");
    gateway.run_as(&bound, "create --name task");
    gateway.run("policy apply dev/task exception.yaml");

    assert_contains(&gateway.run_as(&bound, "ls"), "task");
    let reached = |name| ["api", "docs", "other"].map(|host| reaches(&gateway, &bound, name, host));
    assert_eq!(reached("task"), [true, true, false]);
    let request = api.requests().pop().unwrap();
    assert_eq!(request.header("authorization"), Some("Bearer the-admins"));

    // Its copies get neither the exception nor what the admin took away, whatever the key applies.
    gateway.run_as(&bound, "fork task --name forked");
    gateway.run_as(&bound, "policy apply forked team");
    assert_eq!(reached("forked"), [false, true, false]);
    gateway.run_as(&bound, "kill forked");
    gateway.run_as(&bound, "snapshot task --name saved");
    gateway.run_as(&bound, "create --template saved --name copy");
    assert_eq!(reached("copy"), [false, true, false]);
    gateway.run_as(&bound, "kill copy");

    gateway.run("policy apply dev/task none");
    gateway.run_as(&bound, "inspect task");
    gateway.run_as(&free, "policy apply task open");
    gateway.refuses_as(&bound, "inspect task", "not found");
    gateway.run("policy apply dev/task exception.yaml");
    gateway.refuses_as(&bound, "inspect task", "not found");
}

#[test]
fn a_snapshot_keeps_no_admins_credential_and_counts_once_its_sandbox_is_gone() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.set_secret("token", "api.example.test", "the-admins");
    gateway.write(
        "exception.yaml",
        "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: token, as: bearer}}",
    );
    gateway.run("policy set exception exception.yaml");
    let key = gateway.run("key create --owner dev --scope read,create,exec");
    gateway.run_as(&key, "create --name task");
    gateway.run("policy apply dev/task exception");
    gateway
        .shell("dev/task", "head -c 30M /dev/urandom >data")
        .succeed();
    gateway.run_as(&key, "snapshot task --name saved");
    gateway.run_as(&key, "kill task");

    let mut resizing = gateway.command(&["create", "--template", "saved", "--memory", "512M"]);
    let resizing = resizing.env("POSTERN_API_KEY", &key).start();
    let mut boots = Vec::new();
    wait_until("the snapshot boots", || {
        boots =
            serde_json::from_str::<Vec<Value>>(&gateway.api_as(&key, "GET", "/builds", "").body)
                .unwrap();
        !boots.is_empty()
    });
    assert_eq!(boots[0]["policy"], "none");
    let id = resizing.finish().expect_code(0).stdout;
    gateway.run_as(&key, &format!("kill {}", id.trim()));
    gateway.run_as(&key, "template prune");

    gateway.run("limit dev --stored 20M");
    gateway.refuses_as(&key, "create", "stored bytes");
    gateway.run_as(&key, "template rm saved");
    gateway.run_as(&key, "create");
}
