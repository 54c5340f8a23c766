//! `run-code` and the code interpreter.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{Finished, Gateway, Run, assert_contains, binary, wait_until};

const SALES: &str = "month,units\nJan,3\nFeb,8\nMar,5\n";
const DRAW: &str = "[random.random(), numpy.random.rand()]";
const INSTALL_A_WHEEL: &str = r#"
import zipfile
with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "answer = 42")
    wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
    wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    wheel.writestr("tiny-1.dist-info/RECORD", "")
%pip install -q --no-index tiny-1-py3-none-any.whl
import tiny
tiny.answer
"#;

/// The server's own tests, which need no VM.
#[test]
fn the_server_behaves_on_loopback() {
    let world = World::start().unwrap();
    pytest(
        world.host().command(project("target/python/bin/python")),
        "server",
    )
    .succeed();
}

/// One test, because a gateway's first `code-interpreter` sandbox takes long under emulation.
#[test]
#[ignore = "slow: make test-full"]
fn a_table_that_was_loaded_once_is_plotted_from_a_fork_and_the_sdks_work() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let prepared = gateway.path("../code-interpreter").exists();
    assert!(
        prepared,
        "there is no image; run `postern prepare code-interpreter`"
    );

    gateway.run("create --name analyst --template code-interpreter --env REGION=north");
    a_fork_plots_what_its_source_loaded(&gateway);
    failures_are_plain(&world, &gateway);
    other_languages_and_contexts_work(&gateway);
    gateway.run("kill analyst");
    the_sdks_work(&world, &gateway);
}

#[test]
#[ignore = "slow: make test-full"]
fn the_interpreter_outlasts_an_install_a_freeze_a_boot_and_a_kill() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name analyst --template code-interpreter-v1 --env REGION=north");
    let installed = evaluate(&gateway, "analyst", INSTALL_A_WHEEL);
    assert!(installed.ends_with("42"), "{installed}");

    let endless = "import time; x = 1; print('running'); time.sleep(600)";
    let running = gateway
        .command(&["run-code", "analyst", "-c", endless])
        .start();
    wait_until("it runs", || running.stdout_so_far() == "running\n");
    gateway.run("freeze analyst");
    assert_contains(&running.finish().expect_code(125).stderr, "broke off");
    assert_eq!(evaluate(&gateway, "analyst --timeout 2m", "x"), "1");

    gateway.run("snapshot analyst --name prepared");
    let copy = gateway.run("create --template prepared");
    assert_eq!(evaluate(&gateway, &copy, "x + tiny.answer"), "43");
    gateway.run(&format!("kill {copy}"));

    gateway.run("freeze analyst --disk-only");
    let state = "import os; os.environ['REGION'], 'x' in dir()";
    assert_eq!(evaluate(&gateway, "analyst", state), "('north', False)");
    evaluate(&gateway, "analyst", "x = 1");
    let server = evaluate(&gateway, "analyst", "!ps -o ppid= -p {os.getppid()}");
    gateway.run(&format!("exec analyst -- kill {server}"));
    assert_eq!(evaluate(&gateway, "analyst", state), "('north', False)");
}

#[test]
fn a_sandbox_without_an_interpreter_is_told_the_remedy() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let _guarded = gateway.guard("--name plain", "exec sleep 600").start();
    wait_until("it is listed", || gateway.run("ls").contains("plain"));
    let refused = run_code(&gateway, "plain", "1").expect_code(125);
    assert_contains(
        &refused.stderr,
        "postern create --template code-interpreter",
    );
    assert_contains(&gateway.run("template ls"), "code-interpreter");
    gateway.refuses("template rm code-interpreter-v1", "built in");
    gateway.refuses("prepare nonsense", "not a built-in template");
}

/// On a public sandbox too, the interpreter's contexts need the traffic token.
#[test]
fn a_public_sandboxs_contexts_are_not_public() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let server = "mkdir site; cd site; echo listed >contexts; exec python3 -m http.server 49999";
    let _guarded = gateway.guard("--name open --public", server).start();
    wait_until("it is listed", || gateway.run("ls").contains("open"));
    let host = gateway.port_host("open", 49999);
    let token = gateway.run("token open");
    let as_the_sdks_ask = [("e2b-traffic-access-token", &*token)];
    wait_until("the token opens them", || {
        gateway.get(&host, "/contexts", &as_the_sdks_ask).body == "listed\n"
    });
    for (method, path) in [
        ("GET", "/contexts"),
        ("POST", "/contexts"),
        ("POST", "/contexts/1/restart"),
        ("DELETE", "/contexts/1"),
    ] {
        let id = gateway.inspect("open")["id"].take();
        let target = [
            ("e2b-sandbox-id", id.as_str().unwrap()),
            ("e2b-sandbox-port", "49999"),
        ];
        let refused = gateway.api_with(&target, method, path, "");
        assert_eq!(refused.status, 403, "{method} {path}");
        assert_contains(&refused.body, "traffic token");
    }
}

fn a_fork_plots_what_its_source_loaded(gateway: &Gateway) {
    let mut upload = gateway.shell("analyst", r#"printf %s "$0" >sales.csv"#);
    upload.arg(SALES).succeed();
    let load = "import os, random, numpy, pandas\n\
        sales = pandas.read_csv('sales.csv')\n\
        os.remove('sales.csv')\n\
        print(os.environ['REGION'], os.getuid())\n\
        int(sales.units.sum())";
    assert_eq!(evaluate(gateway, "analyst", load), "north 1000\n16");

    gateway.run("freeze analyst");
    let fork = gateway.run("fork analyst");
    let plot = "sales.plot.bar(x='month', color='#ff0000', legend=False);";
    gateway.write("figure-1.png", "the user's own");
    assert_eq!(evaluate(gateway, &fork, plot), "Saved figure-2.png");
    assert_eq!(
        fs::read(gateway.path("figure-1.png")).unwrap(),
        b"the user's own"
    );
    assert_eq!(bar_heights(&gateway.path("figure-2.png"), 8), [3, 8, 5]);

    let own_id = evaluate(gateway, &fork, "os.environ['POSTERN_SANDBOX']");
    assert_eq!(own_id, fork);
    let [ours, theirs] = ["analyst", &fork].map(|sandbox| {
        let drawn = evaluate(gateway, &format!("{sandbox} --json"), DRAW);
        serde_json::from_str::<Value>(&drawn).unwrap()["results"][0]["json"].take()
    });
    assert!(
        ours[0] != theirs[0] && ours[1] != theirs[1],
        "{ours} {theirs}"
    );
    gateway.run(&format!("kill {fork}"));
}

fn failures_are_plain(world: &World, gateway: &Gateway) {
    let failed = run_code(gateway, "analyst", "print('before')\n1 / 0").expect_code(1);
    assert_eq!(failed.stdout, "before\n");
    assert_contains(&failed.stderr, "ZeroDivisionError: division by zero");

    let late = run_code(gateway, "analyst --timeout 1s --json", "while True: pass");
    let late: Value = serde_json::from_str(&late.expect_code(124).stdout).unwrap();
    assert_eq!(late["error"]["name"], json!("TimeoutError"));
    assert_eq!(evaluate(gateway, "analyst", "len(sales)"), "3");

    let refused = run_code(gateway, "analyst --language r", "1").expect_code(125);
    assert_contains(&refused.stderr, "the language 'r' is not supported");

    // `script` gives the command a terminal.
    let steering = r#""$POSTERN" run-code analyst -c 'print("\x1b[2J")'"#;
    let mut script = world.host().command("script");
    script
        .env("POSTERN", binary())
        .env("POSTERN_HOME", gateway.home());
    let shown = script.args(["-qec", steering, "/dev/null"]).succeed();
    assert_eq!(shown, r"\u{1b}[2J");

    let inside = "curl -s --max-time 60 http://192.0.0.2:49999/health || echo refused";
    assert_eq!(gateway.shell("analyst", inside).succeed(), "refused");
}

fn other_languages_and_contexts_work(gateway: &Gateway) {
    let flags = "analyst --language bash --new-context --cwd /tmp --env WHO=me";
    let first = run_code(gateway, flags, "kept=1; echo $PWD $REGION $WHO").expect_code(0);
    assert_eq!(first.stdout, "/tmp north me\n");
    let context = first.stderr.split_whitespace().last().unwrap();
    let again = format!("analyst --context {context}");
    assert_eq!(evaluate(gateway, &again, "echo $kept$WHO"), "1");
    assert_eq!(
        evaluate(gateway, &format!("{again} --restart"), "echo $kept"),
        ""
    );
}

fn the_sdks_work(world: &World, gateway: &Gateway) {
    let exports = gateway.run("env");
    let client = |program| {
        let mut command = world.host().command(project(program));
        let pairs = exports
            .lines()
            .map(|line| line.trim_start_matches("export "));
        command.envs(pairs.map(|pair| pair.split_once('=').unwrap()));
        command
    };
    pytest(client("target/python/bin/python"), "sdk").succeed();
    let mut node = client("target/node/bin/node");
    node.arg(project("guest/interpreter/tests/sdk/javascript.mjs"))
        .succeed();
}

fn run_code(gateway: &Gateway, arguments: &str, code: &str) -> Finished {
    let mut command = gateway.command(&["run-code"]);
    command
        .args(arguments.split(' '))
        .start_with(code.as_bytes())
        .finish()
}

#[track_caller]
fn evaluate(gateway: &Gateway, arguments: &str, code: &str) -> String {
    run_code(gateway, arguments, code)
        .expect_code(0)
        .stdout
        .trim()
        .to_owned()
}

/// Measured in the image's red pixels, and scaled so that the tallest bar is `tallest`.
fn bar_heights(image: &Path, tallest: u32) -> Vec<u32> {
    let mut python = Command::new(project("target/python/bin/python"));
    python.arg(project("guest/interpreter/tests/bar_heights.py"));
    let heights = python.arg(image).arg(tallest.to_string()).succeed();
    serde_json::from_str(&heights).unwrap()
}

fn pytest(mut python: Command, folder: &str) -> Command {
    let node_first = [
        project("target/node/bin").into_os_string(),
        std::env::var_os("PATH").unwrap(),
    ];
    python.env("PATH", node_first.join(":".as_ref()));
    python.args(["-B", "-m", "pytest", "-q", "--tb=short"]);
    python.args([
        "-p",
        "no:cacheprovider",
        "-p",
        "no:asyncio",
        "-p",
        "no:schemathesis",
    ]);
    python.arg(project("guest/interpreter/tests").join(folder));
    python
}

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
