//! Previews in real browsers, whose scenarios are in tests/browser/previews.

mod frameworks;
mod isolation;

use std::path::{Path, PathBuf};

use postern_harness::{HOST_V4, Leaf, World};

use crate::support::{Gateway, Run, Started, assert_contains, binary, tool, wait_until};

const DOMAIN: &str = "sandboxes.example.test";
const NODE: &str = "node/bin/node";
const SLOW_SERVER: &str = "
import http.server, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        time.sleep(6 if self.path == '/slow' else 0)
        self.wfile.write(b'finished')
http.server.HTTPServer(('', 8000), Handler).serve_forever()";

/// Makes a test for each browser of each function that takes a [`Fixture`].
macro_rules! in_each_browser {
    ($($scenario:ident),+ $(,)?) => {
        mod chromium {
            $(#[test]
            fn $scenario() {
                super::$scenario(&super::Fixture::new("chromium"));
            })+
        }

        mod firefox {
            $(#[test]
            #[ignore = "slow: make test-full"]
            fn $scenario() {
                super::$scenario(&super::Fixture::new("firefox"));
            })+
        }
    };
}
use in_each_browser;

struct Fixture {
    world: World,
    leaf: Leaf,
    browser: &'static str,
}

impl Fixture {
    fn new(browser: &'static str) -> Fixture {
        let world = World::start().unwrap();
        let leaf = world.ca().leaf(&[DOMAIN, &format!("*.{DOMAIN}")]).unwrap();
        Fixture {
            world,
            leaf,
            browser,
        }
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
            .env("TEST_BROWSER", self.browser)
            .env("TEST_KEY", &self.leaf.key_file)
            .succeed();
    }

    /// Runs `scenario` under `localhost`, and then over HTTPS on a wildcard domain.
    fn at_both_domains(&self, scenario: impl Fn(&Gateway)) {
        let mut gateway = Gateway::start(&self.world);
        scenario(&gateway);
        gateway.stop();
        let mut up = gateway.up_command();
        up.args(self.tls_flags());
        gateway.up_as(up);
        scenario(&gateway);
    }
}

fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

fn script(name: &str) -> PathBuf {
    tests_folder().join("browser/previews").join(name)
}

fn start_app(gateway: &Gateway, name: &str, flags: &[&str]) -> Started {
    let mut guard = gateway.command(&["guard", "--name", name, "--read"]);
    guard.arg(tests_folder()).args(flags).arg("--");
    let mut app = guard.arg(tool(NODE)).arg(script("app.js")).start();
    wait_until("the application listens", || {
        assert!(app.is_running(), "{}", app.stderr_so_far());
        app.stdout_so_far().contains("listening")
    });
    app
}

#[test]
fn other_hosts_must_use_tls_and_keep_to_their_share_of_connections() {
    let fixture = Fixture::new("");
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
