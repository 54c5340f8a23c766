//! What is done through one node holds on another. The sandboxes here are guarded commands.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;
use postern_harness::World;

use super::{id_of, listed};
use crate::support::{
    Gateway, Guarded, NODES, Run, Site, Visitor, assert_contains, binary, meanwhile, send, tool,
    wait_until,
};

const POLICY: &str = "
allow: [{host: api.example.test, credential: api}]
credentials:
  api: {secret: api, as: bearer}
";
const LARGE: usize = 5 << 20;

#[test]
fn tokens_links_keys_and_streams_hold_on_every_node() {
    let world = World::start().unwrap();
    let mut site = Site::with_folder(&world, "30s");
    let [ash, birch] = site.nodes();
    let sandbox = Guarded::start(&ash, "--name web");
    serve(sandbox.listen("0.0.0.0:8000"));
    let (id, token) = (id_of(&birch, "web"), birch.run("token web"));
    let visit = |token: &str| Visitor::of_port(&birch, &id, 8000, token).get("/").unwrap();

    let answer = visit(&token);
    assert_eq!(answer.status, 200);
    let head = answer.body.to_lowercase();
    assert_contains(&head, "x-forwarded-for: 127.0.0.1\r\n");
    assert!(!head.contains("postern-"), "{head}");
    let large = Visitor::of_port(&birch, &id, 8000, &token).send("POST", "/", &vec![b'x'; LARGE]);
    assert!(large.unwrap().body.ends_with(&"x".repeat(LARGE)));
    assert_eq!(visit("wrong").status, 403);

    let jar = birch.path("cookies");
    let open = |link: &str| {
        let mut curl = birch.host().command("curl");
        curl.args(["-sfL", "-c"]).arg(&jar).arg(link).finish().code
    };
    let link = ash.run("url web 8000");
    assert_eq!(open(&link), Some(0));

    let key = ash.run("key create --scope read,exec");
    let lent = birch.run_as(&key, "token web");
    assert_eq!(visit(&lent).status, 200);
    let key_id = birch.api_as(&key, "GET", "/key", "").json()["id"].take();
    birch.run(&format!("key rm {}", key_id.as_str().unwrap()));
    assert_eq!(visit(&lent).status, 403);
    ash.refuses_as(&key, "ls", "not valid");

    let rotated = birch.run("token web --rotate");
    assert_eq!([visit(&token).status, visit(&rotated).status], [403, 200]);
    assert_ne!(open(&link), Some(0));
    assert_eq!(ash.run("audit --json").matches("/token").count(), 1);

    let forwarder = birch.command(&["forward", "web", "0:8000"]).start();
    wait_until("`forward` listens", || {
        forwarder.stdout_so_far().ends_with('\n')
    });
    let mut tunnel = birch
        .host()
        .enter(|| TcpStream::connect(forwarder.stdout_so_far().trim()))
        .unwrap();
    tunnel
        .write_all(b"GET /tunnelled HTTP/1.0\r\n\r\n")
        .unwrap();
    assert_contains(&std::io::read_to_string(tunnel).unwrap(), "GET /tunnelled");

    let (api, postgres) = (Visitor::of_api(&birch), &mut site.postgres);
    let outage = || {
        postgres.stop().unwrap();
        wait_until("the node notices", || {
            birch.output().contains("cannot renew")
        });
        let calling = std::thread::spawn(move || api.get("/sandboxes/web").unwrap());
        std::thread::sleep(Duration::from_secs(1));
        postgres.up().unwrap();
        assert_eq!(calling.join().unwrap().status, 200);
    };
    let visitor = Visitor::of_port(&birch, &id, 8000, &rotated);
    let visit_now_and_then = || {
        assert_eq!(visitor.get("/").unwrap().status, 200);
        std::thread::sleep(Duration::from_millis(20));
    };
    assert!(meanwhile(visit_now_and_then, outage) > 0);

    let upgrade = || {
        send(birch.pid(), Signal::SIGUSR2);
        wait_until("the node is back", || {
            birch.output().matches("Worker").count() == 2
        });
    };
    meanwhile(visit_now_and_then, upgrade);
    drop(sandbox);
    wait_until("it is gone on both nodes", || {
        visit(&rotated).status == 502 && !birch.run("ls").contains("web")
    });
}

#[test]
fn policies_secrets_and_the_log_cover_every_node() {
    let world = World::start().unwrap();
    let origin = world.https("api.example.test").start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [ash, birch] = site.nodes();
    ash.set_secret("api", "api.example.test", "made-up-first");
    ash.write("policy.yaml", POLICY);
    ash.run("policy set shared policy.yaml");
    let authority = |node: &Gateway| std::fs::read(node.home().join("ca/authority.pem")).unwrap();
    assert_eq!(authority(&ash), authority(&birch));

    let follower = ash.command(&["log", "--follow", "--json"]).start();
    let script = "for turn in 1 2 3; do
                    while [ ! -e turn$turn ]; do sleep 0.05; done
                    curl -sf -o /dev/null https://api.example.test/$turn
                    echo $turn:$?
                  done; sleep 600";
    let caller = birch.guard("--name caller --policy shared", script).start();
    let succeeds = |turn: u8| {
        birch.write(&format!("turn{turn}"), "");
        wait_until("it has called", || {
            caller.stdout_so_far().contains(&format!("{turn}:"))
        });
        caller.stdout_so_far().contains(&format!("{turn}:0\n"))
    };
    assert!(succeeds(1));
    ash.set_secret("api", "api.example.test", "made-up-second");
    assert!(succeeds(2));
    ash.refuses("policy rm shared", "in use");
    ash.write("policy.yaml", "default: deny");
    ash.run("policy set shared policy.yaml");
    assert!(!succeeds(3));
    let keys = Vec::from_iter(
        origin
            .requests()
            .iter()
            .map(|it| it.header("authorization").unwrap().to_owned()),
    );
    assert_eq!(keys, ["Bearer made-up-first", "Bearer made-up-second"]);

    wait_until("the other node's denial is followed", || {
        follower.stdout_so_far().contains("\"deny\"")
    });
    let followed = follower.stdout_so_far();
    let ended = followed
        .lines()
        .filter(|it| !it.contains(r#""outcome":"open""#));
    let credited = ended.filter(|it| it.contains(r#""credential""#));
    assert_eq!(credited.count(), 2, "{followed}");
    assert_eq!(ash.log("caller"), birch.log("caller"));
    let hosts = ash.api("GET", "/log/hosts?secret=api", "").json();
    assert_eq!(hosts["groups"][0]["count"], 2, "{hosts}");
    assert_eq!(hosts["exact"], true);
    let stranger = ash.run("key create --scope read --owner stranger");
    assert_eq!(ash.run_as(&stranger, "log"), "");
    assert_eq!(ash.metric(r#"postern_cluster_nodes{state="up"}"#), 2.0);

    let alerts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/packaging/alerts-cluster.yml");
    let (alerts, served) = (
        std::fs::read_to_string(alerts).unwrap(),
        ash.api("GET", "/metrics", "").body,
    );
    let words = alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for series in words.filter(|word| word.starts_with("postern_")) {
        assert_contains(&served, &format!("\n{series}"));
    }

    let mut browser = ash.host().command(tool("node/bin/node"));
    browser.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/browser/console/nodes.js"));
    browser
        .env("POSTERN_TEST_BINARY", binary())
        .env("POSTERN_HOME", ash.home());
    browser.env("TMPDIR", world.dir()).current_dir(world.dir());
    browser
        .env_remove("POSTERN_URL")
        .env_remove("POSTERN_API_KEY")
        .succeed();
    assert_eq!(listed(&birch, NODES[1])["draining"], true);
}

/// Answers each request with the request itself.
fn serve(listener: TcpListener) {
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut request, mut byte) = (Vec::new(), [0]);
            while !request.ends_with(b"\r\n\r\n") && client.read_exact(&mut byte).is_ok() {
                request.extend(byte);
            }
            if request.starts_with(b"POST") {
                let _ = (&client).take(LARGE as u64).read_to_end(&mut request);
            }
            let head = format!(
                "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n",
                request.len()
            );
            let _ = client.write_all(&[head.as_bytes(), &request].concat());
        }
    });
}

#[test]
fn a_guarded_command_is_found_again_once_its_node_has_restarted() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [mut ash, birch] = site.nodes();
    let sandbox = Guarded::start(&ash, "--name web");
    serve(sandbox.listen("0.0.0.0:8000"));
    let id = id_of(&birch, "web");
    let token = birch.run("token web --rotate");
    ash.stop();
    site.up(&mut ash);
    wait_until("the other node reaches it", || {
        let answer = Visitor::of_port(&birch, &id, 8000, &token).get("/");
        answer.is_ok_and(|answer| answer.status == 200)
    });
}
