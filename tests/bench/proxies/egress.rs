//! HTTPS from a `guard` sandbox to an nginx, with a credential added and without.

use std::fs::File;
use std::net::IpAddr;
use std::process::Command;

use postern_harness::{HOST_V4, World};
use serde_json::{Value, json};

use crate::measure::{Samples, Target, interleave, report};
use crate::peers::{self, EVERY_CPU};
use crate::support::{Gateway, Started};
use crate::{ROUNDS, wrk};

const ORIGIN: &str = "origin.example.test";
const ORIGIN_ADDRESS: [u8; 4] = [198, 51, 100, 1];
/// The peers' name: the host's own address.
const PEER: &str = "peer.example.test";
const KEY: &str = "made-up-key";
const CONNECTIONS: u32 = 32;
const BULK_CONNECTIONS: u32 = 16;
/// The relays take a small part of the machine, so it takes many rounds to tell them apart.
const BULK_ROUNDS: usize = 21;
const CLOSE: &[&str] = &["Connection: close"];

struct Stage<'world> {
    world: &'world World,
    gateway: Gateway<'world>,
    _origin: Started,
}

impl<'world> Stage<'world> {
    fn new(world: &'world World, policy: &str, origin_workers: &str) -> Stage<'world> {
        world
            .dns()
            .set(ORIGIN, 3600, [IpAddr::from(ORIGIN_ADDRESS)]);
        world.dns().set(PEER, 3600, [IpAddr::from(HOST_V4)]);
        let bulk = File::create(world.dir().join("bulk")).unwrap();
        bulk.set_len(16 << 20).unwrap();
        let (small, root) = (peers::kibibyte(), world.dir().display());
        let config = format!(
            "server {{
               listen 443 ssl reuseport; {} root {root};
               location /open {{ {small} }}
               location /keyed {{
                 if ($http_authorization != 'Bearer {KEY}') {{ return 401; }} {small}
               }}
             }}",
            peers::nginx_tls(&world.ca().leaf(&[ORIGIN]).unwrap())
        );
        let (place, ready) = (world.internet(), "127.0.0.1:443");
        let _origin = peers::nginx(world, place, origin_workers, &config, ready);
        let gateway = Gateway::start(world);
        gateway.set_secret("key", ORIGIN, KEY);
        gateway.write("policy.yaml", policy);
        Stage {
            world,
            gateway,
            _origin,
        }
    }

    /// wrk and its URL, through Postern or through the peer on this port.
    fn client(&self, peer: Option<u16>, path: &str) -> (Command, String) {
        let Some(port) = peer else {
            let guard = ["guard", "--policy", "policy.yaml", "--", "wrk"];
            return (
                self.gateway.command(&guard),
                format!("https://{ORIGIN}{path}"),
            );
        };
        let (mut wrk, dns) = (self.world.internet().command("wrk"), self.world.dns());
        self.world
            .use_dns_server(&mut wrk, dns.address().ip())
            .unwrap();
        (wrk, format!("https://{PEER}:{port}{path}"))
    }
}

pub fn brokered() {
    let world = World::start().unwrap();
    let policy = format!(
        "allow: [{{host: {ORIGIN}, credential: key}}]\n\
         credentials: {{key: {{secret: key, as: bearer}}}}"
    );
    let stage = Stage::new(&world, &policy, "1");
    let (origin, roots) = (IpAddr::from(ORIGIN_ADDRESS), world.ca().file().display());
    // Like Postern, on 8444 it gives each new connection a new one to the origin.
    let config = format!(
        "upstream kept {{ server {origin}:443; keepalive 64; keepalive_requests 1000000000; }}
         {} proxy_http_version 1.1;
         proxy_set_header Connection ''; proxy_set_header Authorization 'Bearer {KEY}';
         proxy_ssl_verify on; proxy_ssl_trusted_certificate {roots}; proxy_ssl_protocols TLSv1.3;
         proxy_ssl_name {ORIGIN}; proxy_ssl_server_name on; proxy_ssl_session_reuse off;
         server {{ listen 8443 ssl reuseport; location / {{ proxy_pass https://kept; }} }}
         server {{ listen 8444 ssl reuseport; location / {{ proxy_pass https://{origin}; }} }}",
        peers::nginx_tls(&world.ca().leaf(&[PEER]).unwrap())
    );
    let _nginx = peers::nginx(&world, world.host(), EVERY_CPU, &config, "127.0.0.1:8443");

    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/target/peers/bin/mitmdump");
    let mut mitmproxy = world.host().command(program);
    mitmproxy.args([
        "-q",
        "-p",
        "9443",
        "--mode",
        &format!("reverse:https://{ORIGIN}"),
    ]);
    mitmproxy.args([
        "--modify-headers",
        &format!("|~q|Authorization|Bearer {KEY}"),
    ]);
    for setting in [
        format!("confdir={}", world.dir().display()),
        format!("ssl_verify_upstream_trusted_ca={roots}"),
        "block_global=false".into(),
    ] {
        mitmproxy.args(["--set", &setting]);
    }
    world
        .use_dns_server(&mut mitmproxy, world.dns().address().ip())
        .unwrap();
    let _mitmproxy = peers::serving(mitmproxy, world.host(), "127.0.0.1:9443");

    for (kind, headers, nginx, targets) in [
        (
            "keep-alive",
            &[][..],
            8443,
            [Target::AtLeast(0.9), Target::AtLeast(20.0)],
        ),
        (
            "new connections",
            CLOSE,
            8444,
            [Target::AtLeast(0.7), Target::None],
        ),
    ] {
        let [ours, nginx, mitmproxy] = interleave(ROUNDS, |contender| {
            let (wrk, url) = stage.client([None, Some(nginx), Some(9443)][contender], "/keyed");
            wrk::load(wrk, CONNECTIONS, headers, &url).per_second
        });
        let peers = [
            ("nginx", &nginx, targets[0]),
            ("mitmproxy", &mitmproxy, targets[1]),
        ];
        report(
            &format!("Brokered HTTPS, {kind}: requests a second"),
            &ours,
            &peers,
        );
        crate::report_lost_records(&stage.gateway);
    }
}

/// The same 1 KiB call, under a rule that reads it and under one that sees only its path.
pub fn calls() {
    let world = World::start().unwrap();
    let policy = format!(
        "allow:
  - {{host: {ORIGIN}, credential: key, paths: [/keyed/plain], methods: [POST]}}
  - {{host: {ORIGIN}, credential: key, paths: [/keyed/mcp], mcp: {{tools: ['get_*']}}}}
  - {{host: {ORIGIN}, credential: key, paths: [/keyed/graphql], graphql: {{query: ['*']}}}}
credentials: {{key: {{secret: key, as: bearer}}}}"
    );
    let stage = Stage::new(&world, &policy, "1");
    let arguments =
        Value::from_iter((0..48).map(|n| (format!("key{n:02}"), format!("value {n:02}"))));
    let mcp = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "get_issue", "arguments": arguments}});
    // All of it is the document, which costs more to read than variables do.
    let fields = String::from_iter((0..12).map(|n| format!("i{n:02}: issues(first: 10, states: [OPEN]) {{ nodes {{ id title author {{ login }} }} }} ")));
    let graphql = json!({"query": format!("query {{ repository(owner: \"acme\", name: \"app\") {{ {fields}}} }}")});

    for (kind, call) in [("mcp", mcp), ("graphql", graphql)] {
        let body = format!("{:1024}", call.to_string());
        assert_eq!(body.len(), 1024);
        let script = format!(
            "wrk.method = 'POST'; wrk.headers['Content-Type'] = 'application/json'; wrk.body = [==[{body}]==]"
        );
        stage.gateway.write("call.lua", &script);
        let mut costs = [Samples::default(), Samples::default()];
        let [reading, plain] = interleave(ROUNDS, |contender| {
            let (mut wrk, url) =
                stage.client(None, &format!("/keyed/{}", [kind, "plain"][contender]));
            wrk.args(["-s", "call.lua"]);
            let (load, spent) = wrk::with_cpu(stage.gateway.pid(), || {
                wrk::load(wrk, CONNECTIONS, &[], &url)
            });
            costs[contender].0.push(spent / load.requests);
            1e6 / load.per_second
        });
        report(
            &format!("A 1 KiB {kind} call: µs"),
            &reading,
            &[("a path rule", &plain, Target::AtMost(1.5))],
        );
        let [reading, plain] = costs.each_ref().map(Samples::without_warm_up);
        report(
            "CPU of the gateway: µs a call",
            &reading,
            &[("a path rule", &plain, Target::AtMost(1.5))],
        );
        // A refused MCP call has the status 200 too.
        assert_eq!(stage.gateway.run("log --denied -n 1"), "");
    }
    crate::report_lost_records(&stage.gateway);
}

pub fn uninspected() {
    let world = World::start().unwrap();
    // A single worker would fill its core with encrypting, and set the pace for either relay.
    let stage = Stage::new(&world, &format!("allow: [{ORIGIN}]"), EVERY_CPU);
    // Like Postern, it keeps the bytes in the kernel.
    let config = format!(
        "frontend relay
           bind :9443
           option splice-request
           option splice-response
           tcp-request inspect-delay 5s
           tcp-request content accept if {{ req.ssl_hello_type 1 }}
           use_backend origin if {{ req.ssl_sni -i {PEER} }}
         backend origin
           server origin {}:443",
        IpAddr::from(ORIGIN_ADDRESS)
    );
    let relay = peers::haproxy(&world, &config, "127.0.0.1:9443");
    let client = |contender: usize, path| stage.client([None, Some(9443)][contender], path);

    let groups = [stage.gateway.pid(), relay.process.id()];
    let mut costs = [Samples::default(), Samples::default()];
    let [ours, haproxy] = interleave(BULK_ROUNDS, |contender| {
        let (wrk, url) = client(contender, "/bulk");
        let transfer = || wrk::load(wrk, BULK_CONNECTIONS, &[], &url);
        let (load, spent) = wrk::with_cpu(groups[contender], transfer);
        costs[contender].0.push(spent / load.mib);
        load.mib_per_second
    });
    let peers = [("haproxy", &haproxy, Target::AtLeast(1.0))];
    report("Uninspected TLS, bulk: MiB a second", &ours, &peers);
    let [ours, haproxy] = costs.each_ref().map(Samples::without_warm_up);
    let peers = [("haproxy", &haproxy, Target::None)];
    report("CPU of the relay: µs a MiB", &ours, &peers);

    let [ours, haproxy] = interleave(ROUNDS, |contender| {
        let (wrk, url) = client(contender, "/open");
        wrk::load(wrk, CONNECTIONS, CLOSE, &url).per_second
    });
    let peers = [("haproxy", &haproxy, Target::AtLeast(0.8))];
    report("Uninspected TLS: new connections a second", &ours, &peers);
}
