//! Traffic that waits for a person, and the answers.

mod grants;

use std::process::Command;

use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{Gateway, Run, Started, assert_contains, tool, wait_until};

const KEY: &str = "made-up-key";
const POLICY: &str = "
default: ask
allow: [{host: api.example.test, credential: api}]
ask: [{host: api.example.test, methods: [DELETE]}]
deny: [denied.example.test]
credentials: {api: {secret: api, as: bearer}}";

/// A guarded command named `app`, which runs the scripts that it is given, side by side.
struct Agent<'a> {
    gateway: &'a Gateway<'a>,
    _command: Started,
}

impl<'a> Agent<'a> {
    fn start(gateway: &'a Gateway<'a>, policy: &str) -> Agent<'a> {
        let serve = "echo; while sleep 0.05; do for job in $(ls | grep '[.]job$'); do
                       mv $job $job.sh; { sh $job.sh >$job.part 2>&1; mv $job.part $job.out; } &
                     done; done";
        let command = gateway
            .guard(&format!("--name app --policy {policy}"), serve)
            .start();
        wait_until("the guard starts", || !command.stdout_so_far().is_empty());
        Agent {
            gateway,
            _command: command,
        }
    }

    /// Returns what waits for the script's output.
    fn begin(&self, script: &str) -> impl FnOnce() -> String + use<> {
        let path = self.gateway.path(&fastrand::u64(..).to_string());
        std::fs::write(&path, script).unwrap();
        std::fs::rename(&path, path.with_extension("job")).unwrap();
        move || {
            let output = path.with_extension("job.out");
            wait_until("the script ends", || output.exists());
            std::fs::read_to_string(output).unwrap()
        }
    }

    fn run(&self, script: &str) -> String {
        self.begin(script)()
    }
}

fn start<'world>(world: &'world World, flags: &[&str]) -> Gateway<'world> {
    let gateway = Gateway::start_with(world, flags);
    gateway.set_secret("api", "api.example.test", KEY);
    gateway.write("policy.yaml", POLICY);
    gateway.run("policy set team policy.yaml");
    gateway
}

fn requests(gateway: &Gateway) -> Vec<Value> {
    serde_json::from_str(&gateway.run("requests --json")).unwrap()
}

/// The id of the request that mentions `text`, once it is listed.
pub fn request_for(gateway: &Gateway, text: &str) -> String {
    let find = || {
        requests(gateway)
            .into_iter()
            .find(|it| it.to_string().contains(text))
    };
    wait_until("the request is listed", || find().is_some());
    find().unwrap()["id"].as_str().unwrap().to_owned()
}

#[test]
fn curl_in_a_vm_waits_for_a_yes_which_outlasts_a_freeze_and_a_restart() {
    let world = World::start().unwrap();
    let [docs, paste] = ["docs", "paste"].map(|name| {
        world
            .https(&format!("{name}.example.test"))
            .start()
            .unwrap()
    });
    let mut gateway = start(&world, &[]);
    gateway.run("create --name agent --policy team");
    let curl = |gateway: &Gateway, name: &str| -> Command {
        gateway.shell(
            "agent",
            &format!("curl -s -w ' %{{http_code}}' https://{name}.example.test/"),
        )
    };

    let mut waiting = curl(&gateway, "docs").start();
    let id = request_for(&gateway, "docs.example.test:443");
    assert!(waiting.is_running() && !world.dns().was_asked_for("docs.example.test"));
    assert_eq!(docs.connections(), 0);
    let grant = gateway.run(&format!("approve {id}"));
    assert_eq!(waiting.finish().stdout, "hello from docs.example.test 200");

    let waiting = curl(&gateway, "paste").start();
    let id = request_for(&gateway, "paste.example.test");
    gateway.run(&format!("reject {id} --reason not-there"));
    let answer = waiting.finish().stdout;
    assert!(
        answer.contains("not-there") && answer.ends_with(" 403"),
        "{answer}"
    );
    assert!(!world.dns().was_asked_for("paste.example.test"));
    assert_eq!(paste.connections(), 0);

    gateway.run("freeze agent");
    gateway.crash();
    gateway.up();
    assert_contains(&curl(&gateway, "docs").succeed(), " 200");
    gateway.run("fork agent --name twin");
    assert_eq!(gateway.run("policy grants twin --json"), "[]");

    gateway.run(&format!("policy revoke agent {grant}"));
    let _waiting = curl(&gateway, "docs").start();
    request_for(&gateway, "docs.example.test");
    assert_eq!(docs.requests().len(), 2);
    assert_eq!(gateway.inspect("agent")["policy"], "team");
}

#[test]
fn nothing_leaves_in_a_time_out_and_a_later_yes_helps_the_retry() {
    let world = World::start().unwrap();
    let secure = world.https("secure.example.test").start().unwrap();
    let plain = world.http("plain.example.test").start().unwrap();
    let tcp = world
        .tcp_greeter(
            (world.address_of("db.example.test").unwrap(), 7000),
            b"hello from db",
        )
        .unwrap();
    let udp = world
        .udp_echo((world.address_of("udp.example.test").unwrap(), 7000))
        .unwrap();
    let gateway = start(&world, &["--approval-wait", "1s"]);
    let agent = Agent::start(&gateway, "team");
    let socket = |kind: &str, host: &str, send: &str| {
        format!(
            "python3 -c 'from socket import *; s = socket(type={kind}); s.settimeout(4); s.connect((\"{host}\", 7000)); {send} print(s.recv(99))'"
        )
    };
    let clients = [
        ("secure", "curl -s https://secure.example.test/".into()),
        ("plain", "curl -s http://plain.example.test/".into()),
        ("db", socket("SOCK_STREAM", "db.example.test", "")),
        (
            "udp",
            socket(
                "SOCK_DGRAM",
                "udp.example.test",
                "s.send(bytes.fromhex(\"68656c6c6f2066726f6d\"));",
            ),
        ),
    ];
    let outputs = clients
        .each_ref()
        .map(|(_, script)| agent.begin(script))
        .map(|end| end());
    assert!(
        outputs[..2].iter().all(|it| it.contains("nobody answered")),
        "{outputs:?}"
    );
    assert!(
        outputs.iter().all(|it| !it.contains("hello from")),
        "{outputs:?}"
    );
    assert_eq!(world.dns().queries().len(), 0);
    assert_eq!(
        [
            secure.connections(),
            plain.connections(),
            tcp.connections(),
            udp.datagrams().len()
        ],
        [0; 4]
    );

    let denials = || gateway.log("--denied --host secure.example.test");
    // On a busy machine it may give up before it has asked, or be too late to.
    wait_until("a client that gave up is recorded", || {
        let before = denials().len();
        let code = agent.run("curl -s -m 0.5 https://secure.example.test/; echo $?");
        code == "28\n" && denials().len() == before + 1
    });
    assert!(
        denials()
            .iter()
            .all(|it| it["suggestion"] == "secure.example.test:443"),
        "{:#?}",
        denials()
    );
    assert_eq!(requests(&gateway).len(), 4, "a retry is folded");
    for (name, script) in &clients {
        gateway.run(&format!(
            "approve {}",
            request_for(&gateway, &format!("{name}.example.test"))
        ));
        assert_contains(&agent.run(script), "hello from");
    }
    assert_contains(
        &agent.run("curl -sS https://denied.example.test/"),
        "Could not resolve",
    );
    assert_eq!(requests(&gateway).len(), 0);
}

#[test]
fn once_admits_just_the_request_that_was_shown() {
    let world = World::start().unwrap();
    let api = world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()
        .unwrap();
    let gateway = start(&world, &[]);
    let agent = Agent::start(&gateway, "team");
    let delete = |body: &str| {
        agent.begin(&format!(
            "curl -s -X DELETE -d {body} 'https://api.example.test/items?all=1'"
        ))
    };

    let (first, other) = (delete("drafts"), delete("everything"));
    let [id, other_id] = ["drafts", "everything"].map(|text| request_for(&gateway, text));
    let shown = gateway.run("requests app");
    for fact in [
        "DELETE https://api.example.test/items",
        "all=1",
        "drafts",
        "credential    api",
    ] {
        assert_contains(&shown, fact);
    }
    assert_eq!(api.connections(), 0);
    gateway.run(&format!("approve {id} --once"));
    assert_contains(&first(), "hello from");
    gateway.refuses(&format!("approve {id}"), "no request");

    let again = delete("drafts");
    let again_id = request_for(&gateway, "drafts");
    let with_header = delete("drafts -H 'X-Target: Everything' -H 'Cookie: own-key'");
    let header_id = request_for(&gateway, "x-target: Everything");
    assert!(!gateway.run("requests --json").contains("own-key"));
    for id in [again_id, other_id, header_id] {
        gateway.run(&format!("reject {id}"));
    }
    assert!(
        [again(), other(), with_header()]
            .iter()
            .all(|it| it.contains("rejected"))
    );
    assert_contains(&gateway.run("policy learn app"), "Approved only once");
    let seen = api.requests();
    assert_eq!(
        Vec::from_iter(seen.iter().map(|it| (it.uri.query(), &it.body[..]))),
        [(Some("all=1"), &b"drafts"[..])]
    );
    assert_contains(&gateway.run("log --secret api"), &format!("approval: {id}"));
    assert_eq!(
        gateway
            .run("log --denied")
            .matches("rule: rejection: ")
            .count(),
        3
    );
}

#[test]
fn an_agent_asks_ahead_within_bounds_and_its_text_stays_text() {
    let world = World::start().unwrap();
    let _docs = world.https("docs.example.test").start().unwrap();
    let gateway = start(&world, &[]);
    let agent = Agent::start(&gateway, "team");
    let asking = |target: &str, reason: &str| {
        let body = json!({"target": target, "reason": reason});
        format!("curl -s -w ' %{{http_code}}\\n' http://postern.internal/requests -d '{body}'")
    };
    let forged = "for the docs\u{1b}[2J\n0123456789  harmless.example.test\u{202e}";
    assert_contains(&agent.run(&asking("docs.example.test", forged)), " 202");
    let shown = gateway.run("requests");
    assert!(
        shown.contains("for the docs") && !shown.contains(['\u{1b}', '\u{202e}']),
        "{shown}"
    );
    assert!(!shown.contains("\n0123456789"), "{shown}");
    gateway.run(&format!("approve {}", request_for(&gateway, "docs")));
    assert_contains(
        &agent.run("curl -s https://docs.example.test/"),
        "hello from",
    );
    assert_contains(&agent.run(&asking("docs.example.test", "")), "allowed");
    assert_contains(&agent.run(&asking("denied.example.test", "")), " 403");

    let flood = Vec::from_iter((0..40).map(|n| asking(&format!("n{n}.example.test"), "")));
    assert_eq!(agent.run(&flood.join("\n")).matches(" 429").count(), 8);
    assert_eq!(requests(&gateway).len(), 32);
    gateway.run("policy allow app *.example.test:443");
    assert_eq!(requests(&gateway).len(), 0);
}

#[test]
fn a_range_asks_also_about_the_names_in_it() {
    let world = World::start().unwrap();
    let docs = world.https("docs.example.test").start().unwrap();
    let gateway = start(&world, &[]);
    gateway.write(
        "range.yaml",
        &format!("{{default: allow, ask: ['{}']}}", docs.address().ip()),
    );
    let agent = Agent::start(&gateway, "range.yaml");
    for answer in ["approve --once", "approve"] {
        let calling = agent.begin("curl -s https://docs.example.test/");
        gateway.run(&format!("{answer} {}", request_for(&gateway, ":443")));
        assert_contains(&calling(), "hello from");
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn the_webhook_is_signed_as_the_standards_library_expects_and_tried_again() {
    let world = World::start().unwrap();
    let is_first = std::sync::atomic::AtomicBool::new(true);
    let hook = world
        .https("hooks.example.test")
        .serve(move |request| {
            let status = if is_first.swap(false, std::sync::atomic::Ordering::Relaxed) {
                503
            } else {
                204
            };
            async move {
                http_body_util::BodyExt::collect(request.into_body())
                    .await
                    .unwrap();
                http::Response::builder()
                    .status(status)
                    .body(postern_harness::body::full(""))
                    .unwrap()
            }
        })
        .unwrap();
    let mut gateway = Gateway::stopped(
        &world,
        &["--approval-webhook", "https://hooks.example.test/postern"],
    );
    let mut up = gateway.up_command();
    world
        .use_dns_server(&mut up, world.dns().address().ip())
        .unwrap();
    gateway.up_as(up);
    gateway.write("policy.yaml", "default: ask");
    let agent = Agent::start(&gateway, "policy.yaml");
    let _waiting = agent.begin("curl -s https://docs.example.test/");
    wait_until("it is told twice", || {
        hook.requests().get(1).is_some_and(|it| !it.body.is_empty())
    });

    let told = &hook.requests()[1];
    let headers = Value::from_iter(
        told.headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.to_str().unwrap())),
    );
    let verify = "import json, sys, standardwebhooks as s
print(s.Webhook(open(sys.argv[1]).read().strip()).verify(sys.stdin.read(), json.loads(sys.argv[2]))['data']['id'])";
    let mut python = world.host().command(tool("clients/bin/python"));
    python
        .args(["-c", verify])
        .arg(gateway.home().join("webhook.key"))
        .arg(headers.to_string());
    let id = python.start_with(&told.body).finish().expect_code(0).stdout;
    python.start_with(b"{}").finish().expect_code(1);
    assert_eq!(
        gateway
            .api("POST", &format!("/requests/{}/approve", id.trim()), "")
            .status,
        200
    );
}
