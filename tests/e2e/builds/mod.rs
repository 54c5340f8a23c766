//! Builds under enforcement, and their uploads.

mod cached;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use http::Response;
use postern_harness::{Origin, World, body};
use serde_json::{Value, json};

use crate::support::{Disk, Gateway, Run, Site, Started, assert_contains, wait_until};

const SENDS_A_SECRET: &str = "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: key, as: bearer}}";
const CALLS: &str = "for i in $(seq 3000); do curl -so /dev/null https://api.example.test/; echo tick; sleep 0.2; done";
const SCOPES: &str = "--scope read,create,exec";

fn start_as(gateway: &Gateway, key: &str, line: &str) -> Started {
    let mut command = gateway.command(&Vec::from_iter(line.split(' ')));
    command.env("POSTERN_API_KEY", key).start()
}

/// Returns the flag that builds it.
fn dockerfile(gateway: &Gateway, folder: &str, steps: &str) -> String {
    fs::create_dir(gateway.path(folder)).unwrap();
    gateway.write(
        &format!("{folder}/Dockerfile"),
        &format!("FROM base\n{steps}\n"),
    );
    format!("--dockerfile {folder}/Dockerfile")
}

/// As `wait_until`, with time for a VM to boot on a busy machine.
fn wait_for_boot(build: &mut Started, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(600);
    while !condition() {
        assert!(
            build.is_running() && Instant::now() < deadline,
            "{}",
            build.stderr_so_far()
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
fn expect_end(mut build: Started, reason: &str) {
    wait_until("the build ends", || !build.is_running());
    assert_contains(&build.finish().expect_code(1).stderr, reason);
}

fn list(gateway: &Gateway, line: &str) -> Vec<Value> {
    serde_json::from_str(&gateway.run(&format!("{line} --json"))).unwrap()
}

fn only_build(gateway: &Gateway) -> String {
    let listed = list(gateway, "ls --all");
    assert_eq!(
        json!([listed.len(), listed[0]["state"]]),
        json!([1, "building"])
    );
    listed[0]["id"].as_str().unwrap().into()
}

fn set_policy(gateway: &Gateway, name: &str, text: &str) {
    let answer = gateway.api("PUT", &format!("/policies/{name}"), text);
    assert_eq!(answer.status, 204, "{answer:?}");
}

fn stored_bytes(gateway: &Gateway, key: &str) -> u64 {
    let limits = gateway.api_as(key, "GET", "/limits", "").json();
    limits["current"]["storedBytes"].as_u64().unwrap()
}

/// The build goes on trying, and nothing arrives but a request that was already on its way.
#[track_caller]
fn expect_silence(build: &Started, api: &Origin) {
    let ticks = || build.stderr_so_far().matches("tick\n").count();
    let (sent, before) = (api.requests().len(), ticks());
    wait_until("the build has tried again", || ticks() >= before + 5);
    assert!(
        api.requests().len() <= sent + 1,
        "it still sends its secret"
    );
}

#[track_caller]
fn expect_calls(api: &Origin) {
    let sent = api.requests().len();
    wait_until("the build calls again", || api.requests().len() > sent + 1);
}

/// A registry that never answers, which keeps a build running without a VM.
fn stalled_registry(world: &World, name: &str, address: [u8; 4]) -> Origin {
    let origin = world.https(name).address(address);
    origin.serve(|_| std::future::pending()).unwrap()
}

/// On the database of a gateway that is stopped. Returns the first column of the first row.
fn sql(gateway: &Gateway, statement: &str) -> String {
    let script = "import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as db: print((db.execute(sys.argv[2]).fetchall() or [['']])[0][0])";
    let mut python = Command::new("python3");
    python
        .args(["-c", script])
        .arg(gateway.home().join("postern.db"));
    python.arg(statement).succeed()
}

/// That of the version of the templates row that meets this condition.
fn folder_of(gateway: &Gateway, condition: &str) -> PathBuf {
    let query = format!(
        "SELECT json_extract(details, '$.layer.folder') FROM versions
         WHERE id = (SELECT version FROM templates WHERE {condition})"
    );
    gateway.home().join("versions").join(sql(gateway, &query))
}

/// Makes the version look as if an older VMM had saved it, and whole.
fn outdate(gateway: &Gateway, condition: &str) -> PathBuf {
    let folder = folder_of(gateway, condition);
    let path = folder.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["memory"]["platform"]["vmm"] = "an older VMM".into();
    fs::write(path, manifest.to_string()).unwrap();
    let unchecked = format!(
        r#"UPDATE versions SET details = json_remove(details, '$.layer.files."manifest.json"')
           WHERE id = (SELECT version FROM templates WHERE {condition})"#
    );
    sql(gateway, &unchecked);
    folder
}

/// A change of the stored policy or the ceiling stops a build's traffic before it returns, and the
/// build ends with its key.
#[test]
fn a_running_build_follows_its_policy_the_ceiling_and_its_key() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let mut gateway = Gateway::start(&world);
    set_policy(&gateway, "top", "default: allow");
    gateway.stop();
    let mut up = gateway.up_command();
    up.args(["--ceiling", "top"]);
    gateway.up_as(up);
    gateway.set_secret("key", "api.example.test", "made-up-key");
    set_policy(&gateway, "ci", SENDS_A_SECRET);
    let key = gateway.run(&format!("key create {SCOPES} --policy ci"));
    let source = dockerfile(&gateway, "app", &format!("RUN {CALLS}"));
    let mut build = start_as(&gateway, &key, &format!("template build app {source}"));
    wait_for_boot(&mut build, || !api.requests().is_empty());
    assert_eq!(
        api.requests()[0].header("authorization"),
        Some("Bearer made-up-key")
    );

    for (name, before) in [("ci", SENDS_A_SECRET), ("top", "default: allow")] {
        set_policy(&gateway, name, "default: deny");
        expect_silence(&build, &api);
        set_policy(&gateway, name, before);
        expect_calls(&api);
    }

    let id = only_build(&gateway);
    assert_contains(&gateway.run_as(&key, "ls"), &id);
    assert_eq!(gateway.inspect(&id)["template"], "app");
    assert_contains(
        &gateway.run(&format!("log {id} --denied")),
        "api.example.test",
    );
    assert_eq!(gateway.api("GET", "/v2/sandboxes", "").json(), json!([]));

    let key_id = gateway.api_as(&key, "GET", "/key", "").json()["id"].clone();
    gateway.run(&format!("key rm {}", key_id.as_str().unwrap()));
    assert_eq!(gateway.run("ls --json"), "[]");
    wait_until("its VM is gone", || gateway.entries("runs").is_empty());
    assert_contains(&gateway.output(), "the key that started it was deleted");
    expect_end(build, "");
    gateway.refuses("create --template app", "not found");
}

/// The VM that a `create` boots for a new size is a build like any other.
#[test]
fn a_cached_boot_follows_its_policy_and_can_be_cancelled() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.set_secret("key", "api.example.test", "made-up-key");
    set_policy(&gateway, "ci", SENDS_A_SECRET);
    // With one CPU it calls, and is never ready.
    let steps = format!("CMD [ $(nproc) = 2 ] || {CALLS}\nHEALTHCHECK CMD [ $(nproc) = 2 ]");
    let source = dockerfile(&gateway, "app", &steps);
    gateway.run(&format!("template build app {source} --policy ci"));
    let mut create = start_as(&gateway, &gateway.key(), "create --template app --cpus 1");
    wait_for_boot(&mut create, || !api.requests().is_empty());

    set_policy(&gateway, "ci", "default: deny");
    let sent = api.requests().len();
    wait_until("it is denied", || {
        gateway.run("log --denied").contains("api.example.test")
    });
    assert!(api.requests().len() <= sent + 1);
    gateway.run(&format!("kill {}", only_build(&gateway)));
    expect_end(create, "cancelled");
    assert_eq!(gateway.run("ls --json"), "[]");
    assert!(gateway.entries("runs").is_empty());
}

/// Also while it only pulls an image.
#[test]
fn a_build_ends_when_it_is_cancelled_overdue_unpaid_or_shut_out() {
    let world = World::start().unwrap();
    world.add_private_address([10, 1, 2, 3].into()).unwrap();
    let registry = stalled_registry(&world, "inside.example.test", [10, 1, 2, 3]);
    let gateway = Gateway::start(&world);
    let open_registry = || {
        let text = "allow: [{host: inside.example.test, internal: true}]";
        set_policy(&gateway, "team%2Fpulls", text);
    };
    open_registry();
    let new_key = |flags: &str| {
        gateway.run(format!("key create --owner team {SCOPES} --policy team/pulls {flags}").trim())
    };
    let key = new_key("");
    let line = "template build app --image inside.example.test/app";
    let begin = |key: &str| {
        let asked = registry.requests().len();
        let build = start_as(&gateway, key, line);
        wait_until("it pulls", || registry.requests().len() > asked);
        build
    };

    let build = begin(&key);
    set_policy(&gateway, "team%2Fpulls", "default: deny");
    assert_eq!(gateway.run("ls --all --json"), "[]");
    expect_end(build, "no longer opens the registry");
    wait_until("it has hung up", || registry.open_connections() == 0);
    open_registry();

    let build = begin(&key);
    let id = only_build(&gateway);
    for stranger in ["--owner other", "--owner team --policy none"] {
        let stranger = gateway.run(&format!("key create {SCOPES} {stranger}"));
        assert_eq!(gateway.run_as(&stranger, "ls --json"), "[]");
        gateway.refuses_as(&stranger, &format!("kill {id}"), "not found");
    }
    gateway.run_as(&key, &format!("kill {id}"));
    expect_end(build, "cancelled");
    // A script may get to it only after its end.
    gateway.run(&format!("kill {id}"));

    expect_end(
        start_as(&gateway, &key, &format!("{line} --timeout 1s")),
        "within its 1 s",
    );
    expect_end(begin(&new_key("--ttl 10s")), "");
    wait_until("it ends with its key", || {
        gateway.output().contains("has expired")
    });

    let build = begin(&key);
    gateway.run("limit team --budget 0");
    expect_end(build, "budget");
    gateway.run("limit team --budget none");

    // As an SDK asks for them.
    let start = || {
        let announced = gateway.api_as(&key, "POST", "/v3/templates", r#"{"name": "app"}"#);
        let id = announced.json()["buildID"].as_str().unwrap().to_owned();
        let steps = r#"{"fromImage": "inside.example.test/app"}"#;
        let started = gateway.api_as(
            &key,
            "POST",
            &format!("/v2/templates/app/builds/{id}"),
            steps,
        );
        (started.status, id)
    };
    let started = Vec::from_iter((0..32).map(|_| start()));
    assert!(started.iter().all(|(status, _)| *status == 202));
    assert_eq!(start().0, 429);
    gateway.refuses_as(&key, line, "32 builds");
    let id = &started[0].1;
    assert_eq!(
        gateway
            .api_as(&key, "DELETE", &format!("/builds/{id}"), "")
            .status,
        204
    );
    let status = || {
        gateway
            .api_as(
                &key,
                "GET",
                &format!("/templates/app/builds/{id}/status"),
                "",
            )
            .json()
    };
    wait_until("the SDK learns of it", || status()["status"] == "error");
    assert_eq!(status()["reason"]["message"], "the build was cancelled");
    assert_eq!(start().0, 202);
}

#[test]
#[ignore = "slow: make test-full"]
fn every_node_lists_steers_and_cancels_a_build_and_a_lost_lease_ends_it() {
    let world = World::start().unwrap();
    let api = world.https("api.example.test").start().unwrap();
    let registry = stalled_registry(&world, "registry.example.test", [203, 0, 113, 9]);
    let mut site = Site::with_folder(&world, "15s");
    let nodes = site.nodes::<2>();
    let key = nodes[0].run(&format!("key create {SCOPES}"));
    nodes[0].set_secret("key", "api.example.test", "made-up-key");
    set_policy(&nodes[0], "ci", SENDS_A_SECRET);
    let source = dockerfile(&nodes[0], "app", &format!("RUN {CALLS}"));
    let line = format!("template build app {source} --policy ci");
    let admin = nodes[0].run("key create --scope admin");
    let mut build = start_as(&nodes[0], &admin, &line);
    wait_for_boot(&mut build, || !api.requests().is_empty());

    let other = nodes
        .iter()
        .find(|it| it.entries("runs").is_empty())
        .unwrap();
    set_policy(other, "ci", "default: deny");
    expect_silence(&build, &api);
    other.run(&format!("kill {}", only_build(other)));
    expect_end(build, "cancelled");

    let build = start_as(
        other,
        &key,
        "template build app --image registry.example.test/app",
    );
    wait_until("it pulls", || registry.requests().len() == 1);
    site.postgres.stop().unwrap();
    wait_until("it has hung up", || registry.open_connections() == 0);
    site.postgres.up().unwrap();
    expect_end(build, "");
}

/// What one key uploads under a hash means nothing to another key's build.
#[test]
fn an_upload_belongs_to_the_key_that_sent_it() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let bound = gateway.run(&format!("key create {SCOPES} --policy none"));
    let other = gateway.run(&format!("key create {SCOPES}"));
    let offer = |key: &str, name: &str| {
        let path = format!("/templates/{name}/files/abc");
        gateway.api_as(key, "GET", &path, "").json()
    };
    let url = offer(&bound, "app")["url"].as_str().unwrap().to_owned();
    let path = &url[url.find("/uploads/").unwrap()..];
    assert_eq!(gateway.api_with(&[], "PUT", path, "planted").status, 200);
    assert_eq!(offer(&bound, "app")["present"], true);

    assert_eq!(offer(&other, "app")["present"], false);
    assert_eq!(offer(&bound, "another")["present"], false);
    let announced = gateway.api_as(&other, "POST", "/v3/templates", r#"{"name": "app"}"#);
    let path = format!(
        "/v2/templates/app/builds/{}",
        announced.json()["buildID"].as_str().unwrap()
    );
    let steps = json!({"fromTemplate": "base", "steps": [{"type": "COPY", "args": ["a", "b"], "filesHash": "abc"}]});
    let refused = gateway.api_as(&other, "POST", &path, &steps.to_string());
    assert_contains(&refused.body, "has no upload");
    // Nor can it fill in the build that the other has announced.
    assert_eq!(
        gateway
            .api_as(&bound, "POST", &path, &steps.to_string())
            .status,
        404
    );

    assert_eq!(stored_bytes(&gateway, &other), "planted".len() as u64);
    gateway.run_as(&other, "template prune");
    assert_eq!(stored_bytes(&gateway, &other), 0);
    assert!(gateway.entries("scratch").is_empty());
}

/// An upload that cannot fit is refused by its length, before a byte of it is sent.
#[test]
fn uploads_are_counted_before_they_are_spooled() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--reserve-disk", "50M"]);
    let disk = Disk::mount(&gateway.home(), 512);
    gateway.up();
    let key = gateway.run(&format!("key create --owner team {SCOPES}"));
    let announce = |mib: u64| {
        let stream = gateway
            .host()
            .enter(|| TcpStream::connect("127.0.0.1:7070"));
        let mut stream = stream.unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(20)))
            .unwrap();
        let head = format!(
            "POST /templates/app/builds HTTP/1.1\r\nHost: 127.0.0.1:7070\r\nX-API-Key: {key}\r\n\
             Content-Length: {}\r\n\r\n{{",
            mib << 20
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream
    };
    let status = |stream: TcpStream| {
        let mut line = String::new();
        BufReader::new(stream)
            .read_line(&mut line)
            .expect("no refusal came");
        line.split(' ').nth(1).unwrap().to_owned()
    };

    assert_eq!(status(announce(600)), "503");
    assert_eq!(status(announce(17 << 10)), "400");
    let most = (disk.free_mib() - 50) * 2 / 3;
    let first = announce(most);
    wait_until("it counts", || stored_bytes(&gateway, &key) == most << 20);
    assert_eq!(status(announce(most)), "503");
    drop(first);
    wait_until("it counts no more", || stored_bytes(&gateway, &key) == 0);

    // A small archive of more than there is room for.
    let mut pack = Command::new("sh");
    pack.args([
        "-c",
        "truncate -s 600M zeros && tar -c zeros | gzip -1 >large.tar && rm zeros",
    ]);
    pack.current_dir(gateway.path("")).succeed();
    gateway.refuses_as(
        &key,
        "template build app --image large.tar",
        "--reserve-disk",
    );

    gateway.run("limit team --stored 20M");
    assert_eq!(status(announce(21)), "429");
    let source = dockerfile(&gateway, "app", "COPY . .");
    fs::write(gateway.path("app/large"), vec![1; 40 << 20]).unwrap();
    gateway.refuses_as(
        &key,
        &format!("template build app {source}"),
        "stored bytes",
    );
    assert!(gateway.entries("scratch").is_empty());
}

#[test]
fn a_slow_build_does_not_replace_a_template_that_was_named_meanwhile() {
    let world = World::start().unwrap();
    let (open, gate) = tokio::sync::watch::channel(false);
    let waiting = move |_| {
        let mut gate = gate.clone();
        async move {
            gate.wait_for(|is_open| *is_open).await.unwrap();
            Response::new(body::full("go on"))
        }
    };
    let origin = world.http("gate.example.test").serve(waiting).unwrap();
    let gateway = Gateway::start(&world);
    let source = dockerfile(&gateway, "slow", "RUN curl -f http://gate.example.test/");
    let line = format!("template build app {source} --memory 512M");
    let mut slow = start_as(&gateway, &gateway.key(), &line);
    wait_for_boot(&mut slow, || !origin.requests().is_empty());
    let source = dockerfile(&gateway, "quick", "");
    gateway.run(&format!("template build app {source} --memory 384M"));
    open.send(true).unwrap();

    assert_contains(&slow.finish().expect_code(1).stderr, "meanwhile");
    let sizes = |line: &str, field: &str| {
        let all = list(&gateway, line)
            .into_iter()
            .filter(|it| it[field] == "app");
        Vec::from_iter(all.map(|it| it["memory_mib"].clone()))
    };
    assert_eq!(sizes("template ls", "name"), [384]);
    assert_eq!(sizes("template cache", "template"), [384]);
}
