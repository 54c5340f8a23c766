//! The E2B SDKs, unchanged. The scenarios are in `tests/sdk`; this sets their stage.
//!
//! `PYTEST_ADDOPTS='-k NAME'` and `NODE_OPTIONS=--test-name-pattern=NAME` choose among them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use http::{Request, Response};
use postern_harness::body::{self, Body};
use postern_harness::{Origin, OriginBuilder, World};
use serde_json::json;

use crate::support::{Gateway, Registries, Run, Site};

/// `builder:made-up-password`, which the git server and the image registry demand.
const LOGIN: &str = "Basic YnVpbGRlcjptYWRlLXVwLXBhc3N3b3Jk";
const JAVASCRIPT: [&str; 3] = ["--test", "--test-reporter=spec", "javascript/all.test.js"];

#[test]
#[ignore = "slow: make test-full"]
fn the_python_sdk_works_sync() {
    pytest("not slow and not asynchronous");
}

#[test]
#[ignore = "slow: make test-full"]
fn the_python_sdk_works_async() {
    pytest("not slow and asynchronous");
}

#[test]
#[ignore = "slow: make test-full"]
fn the_python_sdk_reboots_sandboxes_and_installs_packages() {
    pytest("slow");
}

#[test]
fn the_javascript_sdk_works() {
    let world = World::start().unwrap();
    run_on_stage(&Gateway::start(&world), "target/node/bin/node", &JAVASCRIPT);
}

#[test]
#[ignore = "slow: make test-full"]
fn the_javascript_sdk_works_through_a_node_that_has_no_sandbox() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    let _others = site.nodes::<2>();
    let mut entry = site.stopped("entry");
    site.up(&mut entry);
    entry.run("node drain entry");
    run_on_stage(&entry, "target/node/bin/node", &JAVASCRIPT);
    assert!(entry.entries("versions").is_empty());
}

fn pytest(markers: &str) {
    let arguments = ["-B", "-m", "pytest", "python", "-m", markers];
    let world = World::start().unwrap();
    run_on_stage(
        &Gateway::start(&world),
        "target/python/bin/python",
        &arguments,
    );
}

fn run_on_stage(gateway: &Gateway, program: &str, arguments: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = root.join(program);
    assert!(program.exists(), "run tools/test-clients");

    let world = gateway.world();
    let ledger = world.dir().join("requests.jsonl");
    let _origins = witnesses(world, &ledger);
    let _git = world.git_server("git.example.test", Some(LOGIN)).unwrap();
    let _images = image_registry(world);
    let _packages = Registries::start(world, None);
    // A template's first boot may outlast an SDK's request timeout on a busy machine.
    gateway.run(&format!("kill {}", gateway.run("create")));

    let mut tests = world.host().command(program);
    tests.args(arguments).current_dir(root.join("tests/sdk"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("E2B_")) {
        tests.env_remove(name);
    }
    for line in gateway.run("env").lines() {
        let assignment = line.strip_prefix("export ").unwrap();
        let (name, value) = assignment.split_once('=').unwrap();
        tests.env(name, value.trim_matches('\''));
    }
    let address = world.address_of("other.example.test").unwrap();
    tests.env("STAGE_OTHER_ADDRESS", address.to_string());
    tests.env("STAGE_LEDGER", ledger);
    tests.env("STAGE_SERVER_PEM", server_identity(world));
    println!("{}", tests.succeed());
}

/// Origins that note each request in `ledger`, where the tests read what really arrived.
fn witnesses(world: &World, ledger: &Path) -> Vec<Origin> {
    let ledger = File::options().create(true).append(true).open(ledger);
    let ledger = Arc::new(ledger.unwrap());
    let serve = |name: &'static str, origin: OriginBuilder| {
        let ledger = ledger.clone();
        let answer = move |request: Request<Body>| {
            let headers = request.headers().iter();
            let headers = headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
            let headers: BTreeMap<_, _> = headers.collect();
            let entry = json!({"origin": name, "path": request.uri().path(), "headers": headers});
            let line = format!("{entry}\n");
            ledger.as_ref().write_all(line.as_bytes()).unwrap();
            // Sent back too, as a careless API would.
            async { Response::new(body::full(line)) }
        };
        origin.serve(answer).unwrap()
    };
    let both = |name| {
        [
            serve(name, world.http(name)),
            serve(name, world.https(name)),
        ]
    };
    let names = ["api.example.test", "other.example.test"];
    names.into_iter().flat_map(both).collect()
}

/// Serves the BusyBox image under every name, to those who log in.
fn image_registry(world: &World) -> Origin {
    let folder = world.dir().join("image");
    fs::create_dir(&folder).unwrap();
    let mut write = Command::new("python3");
    write.args(["-c", include_str!("fixtures/image.py"), "image.tar"]);
    write.current_dir(&folder).succeed();
    let mut unpack = Command::new("tar");
    unpack.args(["-xf", "image.tar"]);
    unpack.current_dir(&folder).succeed();

    let answer = move |request: Request<Body>| {
        let file = match request.uri().path().split_once("/sha256:") {
            Some((_, hash)) => folder.join("blobs/sha256").join(hash),
            None => folder.join("index.json"),
        };
        let offered = request.headers().get("authorization");
        let response = match offered.is_some_and(|offered| offered == LOGIN) {
            true => Response::builder().body(body::full(fs::read(file).unwrap())),
            false => Response::builder()
                .status(401)
                .header("www-authenticate", r#"Basic realm="test""#)
                .body(body::full("")),
        };
        async { response.unwrap() }
    };
    world.https("images.example.test").serve(answer).unwrap()
}

/// A key and certificate for a server in a sandbox, under a name that is not its own.
fn server_identity(world: &World) -> PathBuf {
    let leaf = world.ca().leaf(&["unrelated.example.test"]).unwrap();
    let parts = [&leaf.key_file, &leaf.certificate_file].map(|file| fs::read(file).unwrap());
    let file = world.dir().join("server.pem");
    fs::write(&file, parts.concat()).unwrap();
    file
}
