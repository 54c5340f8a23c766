//! Previews in headless Chromium, whose scenarios are in tests/browser/previews.

use std::path::{Path, PathBuf};
use std::process::Command;

use postern_harness::{HOST_V4, Leaf, World};

use crate::support::{Gateway, Run, Started, assert_contains, binary, tool, wait_until};

const DOMAIN: &str = "sandboxes.example.test";
const NODE: &str = "node/bin/node";
/// Vite and what it needs, below tests/node_modules.
const VITE: &str = "vite rolldown @rolldown @oxc-project lightningcss* detect-libc picomatch \
                    postcss nanoid picocolors source-map-js tinyglobby fdir";
const PROJECT: &str = r#"
    echo '<h1 id="title"></h1><script type="module" src="/main.js"></script>' > index.html
    echo 'export default "First"' > title.js
    echo 'import first from "./title.js"
          const show = (text) => { document.querySelector("h1").textContent = text }
          show(first)
          import.meta.hot.accept("./title.js", (title) => show(title.default))' > main.js"#;
const SLOW_SERVER: &str = "
import http.server, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        time.sleep(6 if self.path == '/slow' else 0)
        self.wfile.write(b'finished')
http.server.HTTPServer(('', 8000), Handler).serve_forever()";

struct Fixture {
    world: World,
    leaf: Leaf,
}

impl Fixture {
    fn new() -> Fixture {
        let world = World::start().unwrap();
        let leaf = world.ca().leaf(&[DOMAIN, &format!("*.{DOMAIN}")]).unwrap();
        Fixture { world, leaf }
    }

    fn tls_flags(&self) -> [&str; 6] {
        let [chain, key] = [&self.leaf.certificate_file, &self.leaf.key_file];
        let [chain, key] = [chain, key].map(|path| path.to_str().unwrap());
        ["--domain", DOMAIN, "--tls-cert", chain, "--tls-key", key]
    }

    fn play(&self, gateway: &Gateway, scenario: &str, arguments: &[&str]) {
        let mut node = self.world.host().command(tool(NODE));
        node.arg(script(scenario)).args(arguments);
        node.current_dir(gateway.path(""))
            .env_remove("POSTERN_URL")
            .env_remove("POSTERN_API_KEY")
            .env("POSTERN_HOME", gateway.home())
            .env("POSTERN_TEST_BINARY", binary())
            .env("TEST_CERTIFICATE", &self.leaf.certificate_file)
            .env("TEST_KEY", &self.leaf.key_file)
            .succeed();
    }

    fn play_neighbours(&self, flags: &[&str]) {
        let gateway = Gateway::start_with(&self.world, flags);
        let _apps = ["victim", "hostile"].map(|name| start_app(&gateway, name));
        self.play(&gateway, "neighbours.js", &[]);
    }
}

fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

fn script(name: &str) -> PathBuf {
    tests_folder().join("browser/previews").join(name)
}

fn start_app(gateway: &Gateway, name: &str) -> Started {
    let mut guard = gateway.command(&["guard", "--name", name, "--read"]);
    guard.arg(tests_folder()).arg("--");
    let mut app = guard.arg(tool(NODE)).arg(script("app.js")).start();
    wait_until("the application listens", || {
        assert!(app.is_running(), "{}", app.stderr_so_far());
        app.stdout_so_far().contains("listening")
    });
    app
}

#[test]
fn a_hostile_page_gets_nothing_from_its_neighbour_under_localhost() {
    Fixture::new().play_neighbours(&[]);
}

#[test]
fn a_hostile_page_gets_nothing_from_its_neighbour_on_the_same_site() {
    let fixture = Fixture::new();
    fixture.play_neighbours(&fixture.tls_flags());
}

#[test]
fn a_hostile_page_reads_and_posts_nothing_even_without_tls() {
    Fixture::new().play_neighbours(&["--domain", DOMAIN]);
}

#[test]
fn a_private_preview_works_in_a_frame_behind_a_balancer() {
    let fixture = Fixture::new();
    let flags = format!(
        "--public-url https://{DOMAIN}:8443 --trusted-proxy 127.0.0.1 \
         --frame-ancestor https://*.product.test:8443"
    );
    let gateway = Gateway::start_with(&fixture.world, &flags.split(' ').collect::<Vec<_>>());
    let _app = start_app(&gateway, "victim");
    fixture.play(&gateway, "framed.js", &[]);
}

#[test]
fn errors_are_pages_that_say_what_to_do() {
    let fixture = Fixture::new();
    let gateway = Gateway::start(&fixture.world);
    let _app = start_app(&gateway, "victim");
    fixture.play(&gateway, "pages.js", &[]);
}

#[test]
fn stock_vite_reloads_hot_and_comes_back_from_a_freeze() {
    let fixture = Fixture::new();
    let mut gateway = Gateway::start(&fixture.world);
    gateway.run("create --name dev");
    let archive = gateway.path("vite.tar");
    let mut pack = Command::new("sh");
    pack.args(["-c", &format!("tar -cf \"$0\" {VITE}")])
        .arg(&archive);
    pack.current_dir(tests_folder().join("node_modules"))
        .succeed();
    let unpack = format!("mkdir -p app/node_modules && cd app && tar -xC node_modules{PROJECT}");
    let mut unpack = gateway.shell("dev", &unpack);
    unpack
        .start_with(&std::fs::read(archive).unwrap())
        .finish()
        .expect_code(0);
    gateway.detach(
        "dev",
        &[
            "sh",
            "-c",
            "cd app && exec node node_modules/vite/bin/vite.js",
        ],
    );

    let hostile = "ln -s \"$(command -v python3)\" '<img src=x>' && exec './<img src=x>' -m http.server -b ::1";
    gateway.detach("dev", &["sh", "-c", hostile]);

    // Vite binds to loopback alone.
    let (closed, token) = (gateway.port_host("dev", 4000), gateway.run("token dev"));
    let token = ("postern-traffic-token", token.as_str());
    wait_until("both are listed", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        let listing = gateway.get(&closed, "/", &[token]).body;
        listing.contains(r#""port":5173"#) && listing.contains(r#""port":8000"#)
    });
    assert_eq!(
        gateway
            .get(&gateway.port_host("dev", 8000), "/", &[token])
            .status,
        200
    );
    fixture.play(&gateway, "vite.js", &[]);

    // Under any other domain it also refuses the host name.
    gateway.stop();
    let mut up = gateway.up_command();
    up.args(fixture.tls_flags())
        .args(["--wake-page-after", "1ms"]);
    gateway.up_as(up);
    fixture.play(&gateway, "vite.js", &["--slow-wake"]);
}

#[test]
fn other_hosts_must_use_tls_and_keep_to_their_share_of_connections() {
    let fixture = Fixture::new();
    let mut flags = fixture.tls_flags().to_vec();
    flags.extend(["--listen", "0.0.0.0:7070", "--max-client-connections", "2"]);
    let gateway = Gateway::start_with(&fixture.world, &flags);
    assert_contains(&gateway.output(), &format!("https://PORT-ID.{DOMAIN}:7070"));
    assert_contains(&gateway.run("env"), &format!("https://{DOMAIN}:7070"));
    let curl = |scheme: &str, accept: &str| {
        let mut curl = fixture.world.internet().command("curl");
        curl.args([
            "-si",
            "--noproxy",
            "*",
            "-H",
            &format!("Accept: {accept}"),
            "--cacert",
        ]);
        curl.arg(fixture.world.ca().file());
        curl.args(["--resolve", &format!("{DOMAIN}:7070:{HOST_V4}")]);
        curl.arg(format!("{scheme}://{DOMAIN}:7070/health"))
            .finish()
            .stdout
    };
    let all_have_left = || gateway.metric("postern_proxy_connections") == 1.0;
    for (scheme, accept, expected) in [
        ("https", "*/*", "HTTP/2 200"),
        ("http", "*/*", "use https://"),
        (
            "http",
            "text/html",
            &format!("https://{DOMAIN}:7070/health"),
        ),
    ] {
        assert_contains(&curl(scheme, accept), expected);
        wait_until("its connection ends", all_have_left);
    }

    let mut idler = fixture.world.internet().command("bash");
    let socket = format!("/dev/tcp/{HOST_V4}/7070");
    let _idler = idler
        .args(["-c", &format!("exec sleep 60 3<>{socket} 4<>{socket}")])
        .start();
    wait_until("both are open", || {
        gateway.metric("postern_proxy_connections") == 3.0
    });
    assert_eq!(curl("https", "*/*"), "");
    assert_eq!(gateway.metric("postern_proxy_turned_away_total"), 1.0);
}

#[test]
fn a_stream_holds_off_the_idle_freeze_but_checkers_and_strangers_do_not() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--no-wake-agent", "uptime"]);
    gateway.run("create --name napper --idle 2s");
    gateway.detach("napper", &["python3", "-c", SLOW_SERVER]);
    let (host, token) = (
        gateway.port_host("napper", 8000),
        gateway.run("token napper"),
    );
    let token = ("postern-traffic-token", token.as_str());
    wait_until("it listens", || {
        gateway.get(&host, "/", &[token]).status == 200
    });
    assert_eq!(gateway.get(&host, "/slow", &[token]).body, "finished");
    wait_until("it freezes", || {
        assert_eq!(gateway.get(&host, "/robots.txt", &[]).status, 403);
        gateway.get(&host, "/", &[token, ("user-agent", "Uptime")]);
        gateway.state("napper") == "frozen"
    });
    let checked = gateway.get(&host, "/", &[token, ("user-agent", "Uptime")]);
    assert_eq!(
        (checked.status, gateway.state("napper")),
        (503, "frozen".into())
    );
}
