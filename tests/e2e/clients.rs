//! Unmodified tools make authenticated calls, with no key, proxy setting or flag.

use std::process::Command;

use http::Response;
use http_body_util::BodyExt;
use postern_harness::{Origin, World, body};
use serde_json::{Value, json};

use crate::support::{
    Gateway, Registries, Run, assert_contains, kib_of, start_s3, tool, wait_until,
};

const KEY: &str = "made-up-key-12345";
/// `x-access-token:` and the key.
const GIT_AUTHORIZATION: &str = "Basic eC1hY2Nlc3MtdG9rZW46bWFkZS11cC1rZXktMTIzNDU=";
pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fixtures/clients");
/// An intercepted host and an uninspected one.
const URLS: &str = "https://api.example.test/ https://plain.example.test/";
const GREETINGS: &str = "hello from api.example.test\nhello from plain.example.test";
const POLICY: &str = "
allow:
  - plain.example.test
  - {host: api.example.test, credential: api}
  - {host: python.example.test, credential: api}
  - {host: npm.example.test, credential: api}
  - {host: 'streams.example.test:8443,9443', credential: api}
  - {host: openai.example.test, credential: api}
  - {host: anthropic.example.test, credential: claude}
  - {host: s3.example.test, credential: s3}
  - {host: git.example.test, credential: git, git: {repos: [acme/app], push: ['agent/**']}}
credentials:
  api: {secret: key, as: bearer, env: OPENAI_API_KEY}
  claude: {secret: key, as: header, header: x-api-key, env: ANTHROPIC_API_KEY}
  git: {secret: key, as: basic, username: x-access-token}
  s3: {secret: key, as: aws, access_key_id: EXAMPLEID, region: us-east-1, service: s3}";

fn start(world: &World) -> Gateway<'_> {
    let gateway = Gateway::start(world);
    gateway.set_secret("key", "*.example.test", KEY);
    gateway.write("policy.yaml", POLICY);
    gateway
}

fn greeters(world: &World) -> [Origin; 2] {
    let api = world.https("api.example.test").requiring_key(KEY);
    [api, world.https("plain.example.test")].map(|origin| origin.start().unwrap())
}

/// Under `guard`, with the test tools on the path and none of this machine's client settings.
pub fn guarded(gateway: &Gateway, script: &str) -> Command {
    let mut command = gateway.guard(
        &format!("--policy policy.yaml --read {FIXTURES} --env FIXTURES"),
        script,
    );
    let path = [tool("clients/bin"), tool("tools/bin")].map(|bin| bin.display().to_string());
    command
        .env_clear()
        .env("PATH", path.join(":") + ":/usr/bin:/bin");
    command.env("POSTERN_HOME", gateway.home());
    command.env("FIXTURES", FIXTURES);
    command
}

#[test]
#[ignore = "slow: make test-full"]
fn curl_git_python_pip_node_and_npm_in_a_vm() {
    let world = World::start().unwrap();
    let (_greeters, _registries) = (greeters(&world), Registries::start(&world, Some(KEY)));
    let git = world
        .git_server("git.example.test", Some(GIT_AUTHORIZATION))
        .unwrap();
    let gateway = start(&world);
    gateway.run("create --name agent --policy policy.yaml");
    let run = |script: &str| gateway.shell("agent", script).succeed();

    // Python 3.13 verifies strictly. pip's own copy of requests brings certifi's roots.
    let python = "python3 -c 'import sys, urllib.request as u; from pip._vendor import requests
for url in sys.argv[1:]: print(text := requests.get(url).text); assert u.urlopen(url).read().decode() == text'";
    let node = "node --input-type=module -e 'for (const url of process.argv.slice(1)) \
                console.log(await (await fetch(url)).text())'";
    for client in [
        "curl -sSf -w '\\n'",
        "sudo curl -sSf -w '\\n'",
        python,
        node,
    ] {
        assert_eq!(run(&format!("{client} {URLS}")), GREETINGS, "{client}");
    }
    assert_eq!(run(Registries::PIP_INSTALL), "hello from a wheel");
    assert_eq!(run(Registries::NPM_INSTALL), "hello from npm");

    run(
        "git clone -q https://git.example.test/acme/app.git && cd app \
         && git -c user.name=t -c user.email=t commit -q --allow-empty -m next \
         && git push -q origin HEAD:agent/fix",
    );
    let refused = gateway
        .shell("agent", "git -C app push origin HEAD:main")
        .finish();
    assert_contains(
        &refused.expect_code(1).stderr,
        "allows pushing only to agent/**",
    );
    assert_eq!(git.refs().unwrap(), ["agent/fix", "main"]);
    let public_roots = run("grep -c BEGIN $SSL_CERT_FILE").parse::<u32>().unwrap();
    assert!(public_roots > 100, "{public_roots}");
}

/// Sends these events to a caller that has the key in `header`, and then stays silent.
fn model(world: &World, name: &str, header: &'static str, events: Vec<Value>) -> Origin {
    let origin = world.https(name).serve(move |request| {
        let is_known = request.headers()[header].to_str().unwrap().ends_with(KEY);
        let event = |data: &Value| match data["type"].as_str() {
            Some(kind) => format!("event: {kind}\ndata: {data}\n\n"),
            None => format!("data: {data}\n\n"),
        };
        let text: String = events.iter().map(event).collect();
        let (sender, body) = body::channel();
        tokio::spawn(async move {
            let _ = sender.send(text).await;
            sender.closed().await;
        });
        let response = Response::builder().status(if is_known { 200 } else { 401 });
        async {
            response
                .header("content-type", "text/event-stream")
                .body(body)
                .unwrap()
        }
    });
    origin.unwrap()
}

#[test]
#[ignore = "slow: make test-full"]
fn requests_httpx_and_the_model_sdks() {
    let world = World::start().unwrap();
    let _greeters = greeters(&world);
    let words = format!("your key is {KEY}");
    let chunk = json!({"choices": [{"index": 0, "delta": {"content": words}}]});
    let _openai = model(&world, "openai.example.test", "authorization", vec![chunk]);
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let events = vec![
        json!({"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": words}}),
    ];
    let _anthropic = model(&world, "anthropic.example.test", "x-api-key", events);
    let printed = guarded(&start(&world), "python $FIXTURES/libraries.py").succeed();
    let twice = |greeting| format!("{greeting}\nHTTP/2 {greeting}\n");
    let expected: String = GREETINGS.lines().map(twice).collect();
    assert_eq!(
        printed,
        expected + "your key is *****************\nyour key is *****************"
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn uv_java_and_go() {
    let world = World::start().unwrap();
    let (_greeters, _registries) = (greeters(&world), Registries::start(&world, Some(KEY)));
    let gateway = start(&world);
    let host_roots = || std::fs::read("/etc/ssl/certs/ca-certificates.crt").unwrap();
    let before = host_roots();
    let uv = "uv pip install -q --python python --index-url https://python.example.test/simple \
              --target . greeting && python -m greeting";
    assert_eq!(guarded(&gateway, uv).succeed(), "hello from a wheel");
    for client in [
        "java $FIXTURES/Fetch.java",
        "java -Djavax.net.ssl.trustStorePassword=changeit $FIXTURES/Fetch.java",
        "CGO_ENABLED=0 go run $FIXTURES/fetch.go",
    ] {
        assert_eq!(
            guarded(&gateway, &format!("{client} {URLS}")).succeed(),
            GREETINGS
        );
    }
    assert!(host_roots() == before);
}

#[test]
#[ignore = "slow: make test-full"]
fn grpc_and_websocket_libraries() {
    let world = World::start().unwrap();
    world.address_of("streams.example.test").unwrap();
    let leaf = world.ca().leaf(&["streams.example.test"]).unwrap();
    let mut server = world.internet().command(tool("clients/bin/python"));
    server.args([&format!("{FIXTURES}/streams.py"), "serve"]);
    let server = server
        .args([&leaf.certificate_file, &leaf.key_file])
        .start();
    wait_until("the servers listen", || {
        server.stdout_so_far().contains("listening")
    });
    let printed = guarded(&start(&world), "python $FIXTURES/streams.py").succeed();
    let status = "OUT_OF_RANGE done with Bearer *****************\n";
    assert_eq!(printed, format!("{status}{status}True ping"));
}

#[test]
#[ignore = "slow: make test-full"]
fn boto3_against_an_s3_server_that_checks_signatures() {
    let world = World::start().unwrap();
    let _s3 = start_s3(&world, KEY);
    let gateway = start(&world);
    wait_until("SeaweedFS starts", || {
        guarded(&gateway, "curl -sf https://s3.example.test/")
            .finish()
            .code
            == Some(0)
    });

    assert_eq!(
        guarded(&gateway, "python $FIXTURES/s3.py").succeed(),
        "['a folder/naïve+file=1.txt']"
    );
    gateway.set_secret("key", "*.example.test", "another-key");
    let refused = guarded(&gateway, "python $FIXTURES/s3.py").finish();
    assert_contains(&refused.expect_code(1).stderr, "SignatureDoesNotMatch");
}

#[test]
#[ignore = "slow: make test-full"]
fn a_gibibyte_goes_up_and_comes_down_in_bounded_memory() {
    let world = World::start().unwrap();
    let stored = world.dir().join("stored");
    let path = stored.clone();
    let origin = world.https("api.example.test").requiring_key(KEY);
    let _origin = origin
        .serve(move |request| store_or_send(path.clone(), request))
        .unwrap();
    let gateway = start(&world);
    let kib = |field| kib_of(gateway.pid(), "status", field);
    let before = kib("VmRSS:");
    let hash = guarded(&gateway, "head -c 1G /dev/urandom | tee big | sha256sum").succeed();
    for version in ["--http1.1", "--http2"] {
        let curl = format!("curl -sSf {version} https://api.example.test/big");
        guarded(&gateway, &format!("{curl} -T big")).succeed();
        let mut sum = Command::new("sh");
        assert_eq!(
            sum.args(["-c", "sha256sum <$0"]).arg(&stored).succeed(),
            hash
        );
        assert_eq!(
            guarded(&gateway, &format!("{curl} | sha256sum")).succeed(),
            hash
        );
    }
    let growth = kib("VmHWM:") - before;
    println!("the gateway grew by {growth} KiB at its peak");
    assert!(growth < 32 << 10, "{growth} KiB");
}

async fn store_or_send(
    path: std::path::PathBuf,
    request: http::Request<body::Body>,
) -> Response<body::Body> {
    use std::io::{Read, Write};
    if request.method() == "PUT" {
        let (mut file, mut upload) = (std::fs::File::create(path).unwrap(), request.into_body());
        while let Some(frame) = upload.frame().await {
            file.write_all(frame.unwrap().data_ref().unwrap()).unwrap();
        }
        return Response::new(body::full(""));
    }
    let (sender, body) = body::channel();
    tokio::spawn(async move {
        let (mut file, mut piece) = (std::fs::File::open(path)?, vec![0; 1 << 18]);
        while let length @ 1.. = file.read(&mut piece)? {
            sender.send(piece[..length].to_vec()).await?;
        }
        anyhow::Ok(())
    });
    Response::new(body)
}
