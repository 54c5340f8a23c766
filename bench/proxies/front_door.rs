//! Requests with a token, passed on with forwarding headers to an nginx that answers 1 KiB.

use std::fs;

use postern_harness::World;

use crate::measure::{Target, interleave, report};
use crate::peers::{self, EVERY_CPU};
use crate::support::{Gateway, Guarded};
use crate::{ROUNDS, wrk};

const APP: &str = "198.51.100.1:8000";
const CONNECTIONS: u32 = 64;
/// Each with its script for wrk. A header that concerns one hop keeps a request off the direct way.
const REQUESTS: [(&str, &str, Target); 3] = [
    ("GET", "", Target::AtMost(1.5)),
    (
        "POST",
        "wrk.method = 'POST'; wrk.body = string.rep('x', 1024)",
        Target::AtMost(1.5),
    ),
    (
        "GET through pingora",
        "wrk.headers['TE'] = 'trailers'",
        Target::None,
    ),
];

pub fn run() {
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
           listen 127.0.0.1:8080 reuseport; listen 127.0.0.1:8443 ssl reuseport; {}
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
           bind 127.0.0.1:9443 ssl crt {}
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

    let host = format!("Host: 8000-{}.localhost", id.as_str().unwrap());
    let token = format!("Postern-Traffic-Token: {token}");
    let groups = [gateway.pid(), nginx.process.id(), haproxy.process.id()];
    let schemes = [("http", [7070, 8080, 9080]), ("https", [7070, 8443, 9443])];
    for (kind, script, target) in REQUESTS {
        let script = peers::file(&world, script);
        for (scheme, ports) in schemes {
            let [ours, nginx, haproxy] = interleave(ROUNDS, |contender| {
                let url = format!("{scheme}://127.0.0.1:{}/", ports[contender]);
                let mut wrk = world.host().command("wrk");
                wrk.arg("--script").arg(&script);
                let before = wrk::cpu_microseconds(groups[contender]);
                let load = wrk::load(wrk, CONNECTIONS, &[&host, &token], &url);
                (wrk::cpu_microseconds(groups[contender]) - before) / load.requests
            });
            let peers = [
                ("nginx", &nginx, target),
                ("haproxy", &haproxy, Target::None),
            ];
            let what = format!("Front door, {scheme}, {kind}: CPU µs a request");
            report(&what, &ours, &peers);
        }
    }
}
