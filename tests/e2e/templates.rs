//! Templates from Dockerfiles, archives and registries.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::Response;
use postern_harness::{World, body};

use crate::support::{COUNTER, Counter, Gateway, Run, assert_contains, tool, wait_until};

const IMAGE: &str = include_str!("fixtures/image.py");
/// Of the password `made-up-password`.
const HTPASSWD: &str = "builder:$2b$04$abcdefghijklmnopqrstuuO1jF9ESPL.ukSEZLHaNkHI8/ztECE2C";
const DOCKERFILE: &str = r#"
ARG GREETING=unset
FROM base AS parent
ARG GREETING
FROM parent AS fetch
RUN curl -fsS -o /dev/null https://api.example.test/ \
    # A comment does not end the command.
    && echo "$GREETING" >/greeting

FROM base
ENV MODE="a b" PLACE=/srv/app
WORKDIR $PLACE
COPY --chown=user . .
COPY --from=fetch /greeting ./
USER user
RUN id -un >/tmp/builder
EXPOSE 8000
CMD ["python3", "counter.py"]
"#;

fn write_archive(gateway: &Gateway, name: &str) {
    Command::new("python3")
        .args(["-c", IMAGE])
        .arg(gateway.path(name))
        .succeed();
}

fn expect_the_image(gateway: &Gateway, template: &str) {
    let id = gateway.run(&format!("create --template {template}"));
    let script = "echo $FROM_IMAGE $PWD $(id -u) $(ls) $(cat /through-link) $(ls /bin/bash /lib64)";
    assert_eq!(
        gateway.shell(&id, script).succeed(),
        "yes /app 0 link new inside"
    );
    assert!(!fs::exists("/through-link").unwrap());
}

#[test]
fn a_dockerfile_gives_a_template_whose_server_already_answers() {
    let world = World::start().unwrap();
    let origin = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    fs::create_dir(gateway.path("app")).unwrap();
    gateway.write("app/Dockerfile", DOCKERFILE);
    gateway.write("app/counter.py", COUNTER);
    gateway.write("app/private.key", "not for the image");
    gateway.write("app/.dockerignore", "*.key\nDockerfile\n");
    // Inspected, since the guest has no other reason to trust the world's CA.
    gateway.write(
        "build.yaml",
        "allow: [{host: api.example.test, methods: [GET]}]",
    );
    let build =
        "template build web --dockerfile app/Dockerfile --build-arg GREETING=hello --policy";

    let denied = gateway
        .attempt(&format!("{build} none"))
        .expect_code(1)
        .stderr;
    assert_contains(&denied, "Could not resolve host");
    assert_contains(&denied, "Dockerfile, line 6");
    assert!(origin.requests().is_empty());
    gateway.refuses("create --template web", "web");

    gateway.run(&format!("{build} build.yaml"));
    gateway.run("create --name first --template web");
    assert_eq!(Counter::of(&gateway, "first").count(&gateway, 1), [1]);
    let script = r#"echo "$MODE" $PWD $(ls) $(cat greeting /tmp/builder) $(stat -c %U counter.py)"#;
    assert_eq!(
        gateway.shell("first", script).succeed(),
        "a b /srv/app counter.py greeting hello user user"
    );

    gateway.write("app/counter.py", &COUNTER.replace("count(1)", "count(100)"));
    gateway.run(&format!("{build} build.yaml"));
    assert_eq!(origin.requests().len(), 1, "the first stage is cached");
    gateway.write("app/Dockerfile", "FROM base\nRUN --network=host true\n");
    gateway.refuses(
        &format!("{build} none"),
        "line 2: --network is not supported",
    );

    gateway.run("create --name second --template web --cpus 1 --memory 512M --disk 12G");
    assert_eq!(Counter::of(&gateway, "second").count(&gateway, 1), [100]);
    let size = "echo $(nproc) $(free -m | awk '/Mem/ { print $2 < 512 }') $(df -BG --output=size / | tail -1)";
    assert_eq!(gateway.shell("second", size).succeed(), "1 1 12G");

    gateway.run("template rm web");
    gateway.run("freeze first");
    assert_eq!(Counter::of(&gateway, "first").count(&gateway, 1), [2]);
    gateway.run("kill first second");
    gateway.run("template prune");
    assert_eq!(gateway.entries("versions").len(), 1, "only `base` is left");
}

#[test]
fn a_pull_outlasts_broken_downloads_and_names_a_rate_limit() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    write_archive(&gateway, "tiny.tar");
    let folder = gateway.path("");
    Command::new("tar")
        .args(["-xf", "tiny.tar"])
        .current_dir(&folder)
        .succeed();
    let turns = AtomicUsize::new(0);
    let answer = move |path: &str, range: Option<usize>| {
        let status = |code: u16| Response::builder().status(code);
        let file = match path.split_once("sha256:") {
            _ if path == "/token" => return status(429).body(body::full("")),
            _ if path.contains("/busy/") => {
                let challenge = r#"Bearer realm="https://registry.example.test/token""#;
                return status(401)
                    .header("www-authenticate", challenge)
                    .body(body::full(""));
            }
            Some((_, hash)) => fs::read(folder.join("blobs/sha256").join(hash)).unwrap(),
            None => fs::read(folder.join("index.json")).unwrap(),
        };
        let cut = |code, from: usize, to: usize| {
            let (sender, body) = body::channel();
            let (part, length) = (file[from..to].to_vec(), file.len() - from);
            tokio::spawn(async move {
                let _ = sender.send(part).await;
                tokio::time::sleep(Duration::from_millis(500)).await;
            });
            status(code).header("content-length", length).body(body)
        };
        // The large layer breaks off, is refused, breaks off after it has begun anew, and ends.
        match (file.len() > 100_000).then(|| turns.fetch_add(1, Ordering::Relaxed)) {
            None => status(200).body(body::full(file)),
            Some(0) => cut(200, 0, 30_000),
            Some(1) => status(503).body(body::full("")),
            Some(2) => cut(200, 0, 60_000),
            Some(_) => cut(206, range.unwrap(), file.len()),
        }
    };
    let registry = world
        .https("registry.example.test")
        .http1_only()
        .serve(move |request| {
            let range = request
                .headers()
                .get("range")
                .map(|it| it.to_str().unwrap());
            let range = range.map(|it| it["bytes=".len()..it.len() - 1].parse().unwrap());
            std::future::ready(answer(request.uri().path(), range).unwrap())
        })
        .unwrap();

    let build = "template build tiny --image registry.example.test/acme";
    gateway.refuses(&format!("{build}/busy"), "token server answered 429");
    gateway.run(&format!("{build}/tiny"));
    let requests = registry.requests();
    let ranges = Vec::from_iter(requests.iter().filter_map(|it| it.header("range")));
    assert_eq!(ranges, ["bytes=30000-", "bytes=30000-", "bytes=60000-"]);
}

#[test]
fn an_archive_without_glibc_or_bash_is_a_template() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    write_archive(&gateway, "tiny.tar");
    gateway.run("template build tiny --image tiny.tar");
    expect_the_image(&gateway, "tiny");
    gateway.write("broken.tar", "no archive");
    gateway
        .attempt("template build tiny --image broken.tar")
        .expect_code(1);
    expect_the_image(&gateway, "tiny");
}

#[test]
#[ignore = "slow: make test-full"]
fn an_image_is_pulled_from_a_registry_that_wants_a_password() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    world.address_of("registry.example.test").unwrap();
    let leaf = world.ca().leaf(&["registry.example.test"]).unwrap();
    gateway.write("htpasswd", HTPASSWD);
    let config = serde_json::json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": gateway.path("registry")}},
        "auth": {"htpasswd": {"realm": "test", "path": gateway.path("htpasswd")}},
        "http": {"addr": ":443", "tls": {"certificate": leaf.certificate_file, "key": leaf.key_file}},
    });
    gateway.write("registry.yaml", &config.to_string());
    let mut registry = world.internet().command("docker-registry");
    let _registry = registry
        .arg("serve")
        .arg(gateway.path("registry.yaml"))
        .start();
    wait_until("the image is pushed", || {
        let mut push = world.host().command("python3");
        world
            .use_dns_server(&mut push, world.dns().address().ip())
            .unwrap();
        push.args([
            "-c",
            IMAGE,
            "https://registry.example.test/v2/acme/tiny",
            "builder:made-up-password",
        ]);
        push.env("SSL_CERT_FILE", world.ca().file()).finish().code == Some(0)
    });

    let build = |image: &str, password: &str| {
        let image = format!("registry.example.test/acme/{image}");
        let mut build = gateway.command(&["template", "build", "tiny", "--image", &image]);
        build.args(["--login", "builder@registry.example.test"]);
        build.start_with(password.as_bytes()).finish()
    };
    assert_contains(&build("tiny:1", "wrong").expect_code(1).stderr, "--login");
    assert_contains(
        &build("tiny:2", "made-up-password").expect_code(1).stderr,
        "has no image",
    );
    build("tiny:1", "made-up-password\n").expect_code(0);
    expect_the_image(&gateway, "tiny");
    assert!(!gateway.output().contains("made-up-password"));
}

#[test]
#[ignore = "slow: make test-full"]
fn docker_runs_a_container_under_the_sandboxs_policy() {
    let world = World::start().unwrap();
    let allowed = world.http("allowed.example.test").start().unwrap();
    let denied = world.http("denied.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write("policy.yaml", "allow: ['allowed.example.test:80']");
    gateway.write(
        "Dockerfile",
        "FROM base\nCOPY usr /usr\nRUN ln -s iptables-nft /usr/sbin/iptables\nUSER root\n\
         CMD containerd & until [ -S /run/containerd/containerd.sock ]; do sleep 1; done; \
         exec dockerd --ip6tables=false\nHEALTHCHECK CMD docker version\n",
    );
    let mut build = gateway.command(&["template", "build", "docker", "--dockerfile", "Dockerfile"]);
    build.arg("--context").arg(tool("docker")).succeed();
    gateway.run("create --name box --template docker --policy policy.yaml");

    let files = Command::new("sh")
        .args(["-c", "tar -chf - -C / usr/bin/busybox | base64"])
        .succeed();
    let mut import = gateway.shell("box", "base64 -d | docker import - tiny");
    import.start_with(files.as_bytes()).finish().expect_code(0);
    let fetch = |url: &str| {
        let run = format!("docker run --rm tiny /usr/bin/busybox wget -q -O /dev/null {url}");
        gateway.shell("box", &run).finish()
    };
    fetch("http://allowed.example.test/").expect_code(0);
    assert_contains(
        &fetch("http://denied.example.test/").expect_code(1).stderr,
        "bad address",
    );
    fetch(&format!("http://{}/", denied.address())).expect_code(1);
    assert_eq!((allowed.requests().len(), denied.connections()), (1, 0));
}
