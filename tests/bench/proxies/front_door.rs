//! Requests with a token, passed on with forwarding headers to an nginx that answers 1 KiB.

use std::fs;

use postern_harness::World;

use crate::measure::{Target, interleave, report};
use crate::peers::{self, EVERY_CPU};
use crate::support::{Gateway, Guarded};
use crate::{ROUNDS, h2load, wrk};

const APP: &str = "198.51.100.1:8000";
const AT_ONCE: u32 = 64;
/// Each with its script for wrk. A header that concerns one hop keeps a request off the direct way.
const REQUESTS: [(&str, &str); 3] = [
    ("GET", ""),
    (
        "POST",
        "wrk.method = 'POST'; wrk.body = string.rep('x', 1024)",
    ),
    ("GET through pingora", "wrk.headers['TE'] = 'trailers'"),
];
/// Postern's, nginx's and haproxy's.
const PLAIN_PORTS: [u16; 3] = [7070, 8080, 9080];
const TLS_PORTS: [u16; 3] = [7070, 8443, 9443];

struct Stage<'world> {
    world: &'world World,
    host: String,
    /// As a header.
    token: String,
    /// The process groups, in the order of the ports.
    groups: [u32; 3],
}

pub fn http1() {
    on_stage(|stage| {
        let host = format!("Host: {}", stage.host);
        for (kind, script) in REQUESTS {
            let script = peers::file(stage.world, script);
            for (scheme, ports) in [("http", PLAIN_PORTS), ("https", TLS_PORTS)] {
                stage.compare(&format!("{scheme}, {kind}"), |contender| {
                    let url = format!("{scheme}://127.0.0.1:{}/", ports[contender]);
                    let mut wrk = stage.world.host().command("wrk");
                    wrk.arg("--script").arg(&script);
                    wrk::load(wrk, AT_ONCE, &[&host, &stage.token], &url).requests
                });
            }
        }
    });
}

pub fn http2() {
    on_stage(|stage| {
        let host = format!(":authority: {}", stage.host);
        let body = peers::file(stage.world, &"x".repeat(1024));
        for (kind, body) in [("GET", None), ("POST", Some(&body))] {
            stage.compare(&format!("HTTP/2 over TLS, {kind}"), |contender| {
                let url = format!("https://127.0.0.1:{}/", TLS_PORTS[contender]);
                let mut h2load = stage.world.host().command("h2load");
                h2load.args(body.map(|file| format!("--data={}", file.display())));
                h2load::load(h2load, AT_ONCE, &[&host, &stage.token], &url)
            });
        }
    });
}

fn on_stage(measure: impl FnOnce(&Stage)) {
    let world = World::start().unwrap();
    let leaf = world.ca().leaf(&["localhost", "*.localhost"]).unwrap();
    let files = [&leaf.certificate_file, &leaf.key_file].map(|file| file.to_str().unwrap());
    let gateway = Gateway::start_with(&world, &["--tls-cert", files[0], "--tls-key", files[1]]);
    let sandbox = Guarded::start(&gateway, "--name app");
    let (id, token) = (
        gateway.inspect("app")["id"].take(),
        gateway.run("token app"),
    );
    let app = format!(
        "server {{ listen 8000; location / {{ {} }} }}",
        peers::kibibyte()
    );
    let _apps = [&sandbox.network, world.internet()]
        .map(|place| peers::nginx(&world, place, "1", &app, "127.0.0.1:8000"));

    let config = format!(
        "upstream app {{ server {APP}; keepalive 128; keepalive_requests 1000000000; }}
         server {{
           listen 127.0.0.1:8080 reuseport; listen 127.0.0.1:8443 ssl http2 reuseport; {}
           location / {{
             if ($http_postern_traffic_token != '{token}') {{ return 403; }}
             proxy_pass http://app; proxy_http_version 1.1;
             proxy_set_header Connection ''; proxy_set_header Postern-Traffic-Token '';
             proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Host $http_host;
             proxy_set_header X-Forwarded-For $remote_addr;
             proxy_set_header X-Forwarded-Proto $scheme;
           }}
         }}",
        peers::nginx_tls(&leaf)
    );
    let nginx = peers::nginx(&world, world.host(), EVERY_CPU, &config, "127.0.0.1:8080");
    let pem = files.map(|file| fs::read_to_string(file).unwrap()).concat();
    let config = format!(
        "listen door
           mode http
           bind 127.0.0.1:9080
           bind 127.0.0.1:9443 ssl crt {} alpn h2,http/1.1
           option forwardfor
           http-request deny unless {{ req.hdr(postern-traffic-token) -m str {token} }}
           http-request del-header postern-traffic-token
           http-request set-header X-Forwarded-Host %[req.hdr(host)]
           http-request set-header X-Forwarded-Proto %[ssl_fc,iif(https,http)]
           http-reuse always
           server app {APP}",
        peers::file(&world, &pem).display()
    );
    let haproxy = peers::haproxy(&world, &config, "127.0.0.1:9080");

    measure(&Stage {
        world: &world,
        host: format!("8000-{}.localhost", id.as_str().unwrap()),
        token: format!("Postern-Traffic-Token: {token}"),
        groups: [gateway.pid(), nginx.process.id(), haproxy.process.id()],
    });
}

impl Stage<'_> {
    /// `load` returns how many requests a contender has answered.
    fn compare(&self, what: &str, load: impl Fn(usize) -> f64) {
        let [ours, nginx, haproxy] = interleave(ROUNDS, |contender| {
            let (requests, spent) = wrk::with_cpu(self.groups[contender], || load(contender));
            spent / requests
        });
        let peers = [
            (
                "nginx",
                &nginx,
                Target::AtMost(if what.contains("pingora") { 2.2 } else { 1.5 }),
            ),
            ("haproxy", &haproxy, Target::None),
        ];
        report(
            &format!("Front door, {what}: CPU µs a request"),
            &ours,
            &peers,
        );
    }
}
