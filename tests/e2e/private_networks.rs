//! Sandboxes that reach each other by name.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;

use postern_harness::{Postgres, World};
use postern_netpolicy::is_stand_in;

use crate::support::{Gateway, Guarded, Run, Site, assert_contains, bundle, wait_until};

const APP: &str = r#"
import http.server, subprocess
class Row(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        query = ["/pg/bin/psql", "-XAt", "-h", "db.postern.internal", "-U", "postgres", "-c", "TABLE notes"]
        row = subprocess.run(query, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n" + row)
http.server.ThreadingHTTPServer(("", 8000), Row).serve_forever()
"#;
const ROW: &str = "a row from the other sandbox";
/// The browser prints the first page that it gets, however slow the wake.
const NO_WAITING_PAGE: [&str; 2] = ["--wake-page-after", "never"];

/// Puts PostgreSQL, with a database that has [`ROW`], in the volume `pg`.
fn store_postgres(gateway: &Gateway) {
    let mut postgres = Postgres::start(gateway.world().host(), None).unwrap();
    postgres
        .sql(&format!("CREATE TABLE notes AS SELECT '{ROW}'"))
        .unwrap();
    postgres.stop().unwrap();
    let [server, client] = ["postgres", "psql"].map(|it| postgres.programs().join(it));
    bundle(&gateway.path("pg"), &[&server, &client]);
    gateway.run("volume create pg");
    gateway.run("cp pg/. volume:pg:");
    let shared =
        Path::new("/usr/share/postgresql").join(postgres.programs().iter().nth_back(1).unwrap());
    for folder in [postgres.folder().join("data"), shared.join("timezonesets")] {
        gateway.run(&format!("cp {} volume:pg:", folder.display()));
    }
    gateway.write("shared", shared.to_str().unwrap());
}

fn start_database(gateway: &Gateway) {
    gateway.run("create --name db --network shop --policy none --volume pg:/pg:ro");
    // It looks for its own files where this host has them.
    let shared = std::fs::read_to_string(gateway.path("shared")).unwrap();
    let link = format!(
        "mkdir -p {shared} {} && ln -s /pg/timezonesets {shared}",
        shared.replace("share", "lib") + "/lib"
    );
    gateway
        .command(&["exec", "db", "--user", "root", "--", "sh", "-c", &link])
        .succeed();
    let copy = "cp -r /pg/data . && chmod 700 data && : >data/postgresql.conf && echo 'host all all all trust' >data/pg_hba.conf";
    gateway.shell("db", copy).succeed();
    gateway.detach(
        "db",
        &[
            "sh",
            "-c",
            "exec /pg/bin/postgres -D data -h '*' -k '' >log 2>&1",
        ],
    );
    wait_until("PostgreSQL starts", || {
        let log = gateway.shell("db", "cat log").finish().stdout;
        assert!(!log.contains("FATAL"), "{log}");
        log.contains("ready to accept")
    });
}

fn start_app(gateway: &Gateway) {
    gateway.write("app.yaml", "allow: [db.postern.internal:5432]");
    gateway.run("create --name app --network shop --policy app.yaml --volume pg:/pg:ro");
    gateway.detach("app", &["python3", "-c", APP]);
    wait_until("the app listens", || {
        gateway.shell("app", "curl -s localhost:8000").finish().code == Some(0)
    });
}

fn expect_a_visit_to_wake_both(gateway: &Gateway) {
    let link = gateway.run("url app 8000");
    gateway.run("freeze app");
    gateway.run("freeze db");
    let mut browser = gateway.host().command("chromium");
    browser.args(
        "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
            .split(' '),
    );
    browser.arg(format!(
        "--user-data-dir={}",
        gateway.path("profile").display()
    ));
    assert_contains(
        &browser
            .arg(link)
            .env("TMPDIR", gateway.world().dir())
            .succeed(),
        ROW,
    );
    assert_eq!([gateway.state("app"), gateway.state("db")], ["running"; 2]);
}

#[test]
fn one_visit_wakes_an_app_and_its_database() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &NO_WAITING_PAGE);
    store_postgres(&gateway);
    start_database(&gateway);
    start_app(&gateway);
    expect_a_visit_to_wake_both(&gateway);
    assert_contains(&gateway.run("log app"), "db.postern.internal:5432");
    assert_contains(&gateway.run("networks"), "db.postern.internal");

    let script = "import socket; link = socket.create_connection(('db.postern.internal', 5432))
link.send(bytes.fromhex('0000000804d2162f')); print(link.recv(1), flush=True); link.recv(1)";
    let waiting = gateway
        .command(&["exec", "app", "--", "python3", "-c", script])
        .start();
    wait_until("it is connected", || {
        waiting.stdout_so_far().contains("b'N'")
    });
    gateway.run("freeze db");
    assert_contains(&waiting.finish().stderr, "ConnectionResetError");

    let agent = "curl -sS db.postern.internal:49983/health";
    assert!(
        !gateway
            .guard("--network shop", &format!("{agent} --fail"))
            .finish()
            .stderr
            .is_empty()
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn one_visit_wakes_both_on_two_nodes() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "60s");
    let mut ash = site.stopped("ash").on(world.add_host().unwrap().0);
    let mut up = site.up_command(&ash);
    up.args(NO_WAITING_PAGE);
    ash.up_as(up);
    store_postgres(&ash);
    start_database(&ash);
    start_app(&ash);
    let mut birch = site.stopped("birch").on(world.add_host().unwrap().0);
    site.up(&mut birch);
    // The app learns of nothing while its peer moves.
    ash.run("node drain ash");
    wait_until("both have moved", || {
        ["app", "db"]
            .iter()
            .all(|it| ash.inspect(it)["node"] == "birch")
    });
    ash.run("node undrain ash");
    ash.run("kill app");
    ash.run("wake db");
    start_app(&ash);
    assert_eq!(
        [
            ash.inspect("app")["node"].take(),
            ash.inspect("db")["node"].take()
        ],
        ["ash", "birch"]
    );
    expect_a_visit_to_wake_both(&ash);
    assert_ne!(ash.inspect("app")["node"], ash.inspect("db")["node"]);
}

/// Connects from `caller`, as its command would, and returns both ends.
fn connect(caller: &Guarded, gateway: &Gateway, server: &TcpListener) -> (TcpStream, TcpStream) {
    let resolver = caller
        .network
        .enter(|| UdpSocket::bind("0.0.0.0:0"))
        .unwrap();
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x02db\x07postern\x08internal\0\0\x01\0\x01";
    resolver.send_to(query, "192.0.0.1:53").unwrap();
    let mut reply = [0; 512];
    let length = resolver.recv(&mut reply).unwrap();
    let address = Ipv4Addr::from(*reply[..length].last_chunk::<4>().unwrap());
    assert!(is_stand_in(address.into()), "{reply:?}");
    let mut near = caller
        .network
        .enter(|| TcpStream::connect((address, 5432)))
        .unwrap();
    near.write_all(b"\0").unwrap();
    server.set_nonblocking(true).unwrap();
    let mut far = None;
    wait_until(
        &format!("the peer is reached\n{}", gateway.output()),
        || {
            far = server.accept().ok();
            far.is_some()
        },
    );
    let mut far = far.unwrap().0;
    far.read_exact(&mut [0]).unwrap();
    (near, far)
}

#[test]
fn a_peer_on_another_node_is_like_one_on_the_same() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let [ash, birch] = site.nodes();
    let caller = Guarded::start(&ash, "--name app --network shop");
    for node in [&ash, &birch] {
        let peer = Guarded::start(node, "--name db --network shop");
        let server = peer.listen("0.0.0.0:5432");
        let (mut near, mut far) = connect(&caller, &ash, &server);
        let sending = std::thread::spawn(move || {
            near.write_all(&vec![7; 5 << 20]).unwrap();
            near.shutdown(std::net::Shutdown::Write).unwrap();
            std::io::read_to_string(near).unwrap()
        });
        let length = std::io::copy(&mut far, &mut std::io::sink()).unwrap();
        write!(far, "{length}").unwrap();
        drop(far);
        assert_eq!(sending.join().unwrap(), (5 << 20).to_string());

        let is_reset = |mut end: TcpStream| {
            end.read(&mut [0])
                .is_err_and(|it| it.kind() == ErrorKind::ConnectionReset)
        };
        let (near, far) = connect(&caller, &ash, &server);
        ash.run("policy apply app none");
        assert!(is_reset(near) && is_reset(far));
        ash.run("policy apply app open");
        let (near, _far) = connect(&caller, &ash, &server);
        node.run("kill db");
        assert!(is_reset(near));
    }
}

#[test]
fn only_members_that_may_reach_a_peer_or_learn_of_it() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &["--ceiling", "ceiling.yaml"]);
    gateway.write(
        "ceiling.yaml",
        "default: allow\ndeny: [web.postern.internal:8001]",
    );
    gateway.write(
        "narrow.yaml",
        "allow: [{host: 'web.postern.internal:8000', methods: [GET]}]",
    );
    gateway.up();
    let serve = "python3 -m http.server 8001 & python3 -m http.server -b 127.0.0.1 8002 & python3 -m http.server 8000";
    let _web = gateway
        .guard("--name web --network shop --network other", serve)
        .start();
    let curl = |flags: &str, rest: &str| {
        gateway
            .guard(
                flags,
                &format!("curl -so /dev/null -w '%{{http_code}}' {rest}"),
            )
            .finish()
            .stdout
    };
    wait_until("a member reaches it", || {
        curl("--network shop", "web.postern.internal:8000") == "200"
    });
    let by_id = format!(
        "{}.postern.internal:8000",
        gateway.inspect("web")["id"].as_str().unwrap()
    );
    for (flags, rest, status) in [
        ("--network other", &*by_id, "200"),
        ("--network shop", "web.postern.internal:8001", "403"),
        ("--network shop", "web.postern.internal:8002", "502"),
        (
            "--network shop --policy narrow.yaml",
            "web.postern.internal:8000",
            "200",
        ),
        (
            "--network shop --policy narrow.yaml",
            "-d x web.postern.internal:8000",
            "403",
        ),
        (
            "--network shop --policy none",
            "web.postern.internal:8000",
            "000",
        ),
    ] {
        // A client that is slow to speak is not known for HTTP, and is reset without a status.
        let mut tries = (0..3).map(|_| curl(flags, rest));
        let given = tries.find(|given| given != "000").unwrap_or("000".into());
        assert_eq!(given, status, "{flags} {rest}");
    }

    let key = |flags: &str| gateway.run(&format!("key create --scope {flags}"));
    let strangers = [
        ("", gateway.key()),
        ("--network third", gateway.key()),
        ("--network shop", key("read,create,exec --owner bob")),
        ("--network shop", key("read,create,exec --policy open")),
    ];
    gateway.run("policy apply web none");
    for (flags, key) in strangers {
        let probe = |name: &str| {
            let script = format!(
                "python3 -c \"import socket; socket.gethostbyname('{name}.postern.internal')\" 2>&1
                curl -s --connect-to ::192.88.99.1: {name}.postern.internal:8000"
            );
            let mut command: Command = gateway.guard(flags, &script);
            command
                .env("POSTERN_API_KEY", &key)
                .finish()
                .stdout
                .replace(name, "NAME")
        };
        assert_contains(&probe("web"), "not known");
        assert_eq!(probe("web"), probe("absent"), "{flags}");
    }
    assert!(!world.dns().was_asked_for("web.postern.internal"));
    gateway.refuses_as(&key("create"), "create --network shop", "scope exec");
    for name in ["host", "Web", "a.b"] {
        gateway.refuses(
            &format!("create --name {name} --network shop"),
            "a host's name",
        );
    }
}

#[test]
fn a_short_name_is_answered_with_the_peer_s_full_one() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let hint = |flags: &str, name: &str| {
        let flags = format!("--policy none {flags}");
        let script = format!("curl -s {name}:8000");
        gateway.guard(flags.trim(), &script).finish().stderr
    };
    assert_contains(
        &hint("--network shop", "db"),
        "db (a peer's name would be db.postern.internal)",
    );
    assert_contains(&hint("--network shop", "db.example.test"), "to allow it");
    assert_contains(&hint("", "db"), "to allow it");
}

#[test]
fn a_connection_ends_when_its_peer_leaves_the_caller_s_binding() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write("team.yaml", "allow: ['*.postern.internal:9000']");
    gateway.run("policy set team team.yaml");
    let peer = Guarded::start(&gateway, "--name peer --network shop --policy team");
    let listener = peer.listen("0.0.0.0:9000");
    let talk = "python3 -c 'import socket
link = socket.create_connection((\"peer.postern.internal\", 9000)); print(link.recv(1), flush=True); link.recv(1)'";
    let mut caller = gateway.guard("--network shop", talk);
    let bound = gateway.run("key create --scope read,create,exec --policy team");
    let caller = caller.env("POSTERN_API_KEY", bound).start();
    let (mut link, _) = listener.accept().unwrap();
    link.write_all(b"x").unwrap();
    wait_until("it is connected", || caller.stdout_so_far().contains('x'));
    gateway.run("policy apply peer open");
    assert_contains(
        &caller.finish().expect_code(1).stderr,
        "ConnectionResetError",
    );
}
