//! OpenSSH's own clients, and rsync, into a guest that has no SSH server.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use postern_harness::World;

use crate::support::{Gateway, Run, assert_contains, bundle, wait_until};

/// A script on the host, where `$F` names the settings that `ssh-config` printed.
fn on_host(gateway: &Gateway, script: &str) -> Command {
    let mut shell = gateway.host().command("sh");
    shell.current_dir(gateway.path("")).args(["-ec", script]);
    shell
        .env("POSTERN_HOME", gateway.home())
        .env("F", "-Fconfig");
    shell
}

#[test]
fn openssh_runs_commands_copies_files_and_forwards_ports() {
    let world = World::start().unwrap();
    let origin = world.https("api.example.test").start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name Box --env GREETING=hello");
    gateway.write("config", &gateway.run("ssh-config"));
    let run = |script: &str| on_host(&gateway, script).succeed();

    gateway.run("freeze Box");
    let finished = on_host(
        &gateway,
        "head -c 3M /dev/zero | ssh $F Box.postern 'wc -c; echo $GREETING $USER >&2; exit 7'",
    )
    .finish()
    .expect_code(7);
    assert_eq!(
        [finished.stdout, finished.stderr],
        ["3145728\n", "hello user\n"]
    );
    assert_eq!(gateway.run("ssh Box --user root -- id -u"), "0");
    assert_eq!(gateway.run("ssh root@Box.postern -- id -u"), "0");
    gateway.run("ssh Box -- curl -sSf https://api.example.test/");
    assert_eq!(origin.requests().len(), 1);
    assert_contains(
        &run("echo 'tty; echo $TERM$GREETING; exit' | TERM=vt100 ssh $F -tt Box.postern"),
        "vt100hello",
    );
    assert_contains(
        &gateway
            .attempt("ssh absent -- true")
            .expect_code(255)
            .stderr,
        "not found",
    );
    assert_contains(
        &on_host(&gateway, "ssh $F absent@Box.postern true")
            .finish()
            .stderr,
        "no user",
    );

    bundle(&gateway.path("rsync"), &[Path::new("/usr/bin/rsync")]);
    run("mkdir -p tree/deep; head -c 2M /dev/urandom >tree/deep/large; echo a >'tree/a b'; chmod 750 'tree/a b'
        scp $F -rp tree rsync Box.postern:; scp $F -rp Box.postern:tree back; diff -r tree back; test -x 'back/a b'
        scp $F -O 'tree/a b' Box.postern:old-protocol");
    let batch = "mkdir new\nput tree/deep/large new/one\nrename new/one new/two\nln -s two new/link\nchmod 600 new/two\nls -l new\ndf\nget new/link got\nrm new/link\n";
    gateway.write("batch", batch);
    assert_contains(
        &run("sftp $F -b batch Box.postern; cmp got tree/deep/large"),
        "-rw-------",
    );
    run("ln -s deep tree/link; sync='rsync -a --delete --rsync-path=rsync/bin/rsync'; export RSYNC_RSH=\"ssh $F\"
        $sync tree/ Box.postern:tree; $sync Box.postern:tree/ back; diff -r --no-dereference tree back");

    // As VS Code does: a script on stdin starts a server, which it reaches through SOCKS.
    gateway.write(
        "script",
        "echo served >page; exec python3 -um http.server -b 127.0.0.1 8000",
    );
    let _session = on_host(&gateway, "exec ssh $F -T -D 1080 -L 1081:localhost:8000 -R 9000:127.0.0.1:7070 Box.postern bash <script").start();
    wait_until("the server answers", || {
        on_host(&gateway, "curl -s 127.0.0.1:1081/page")
            .finish()
            .stdout
            == "served\n"
    });
    assert_eq!(
        run("curl -sS --socks5-hostname 127.0.0.1:1080 localhost:8000/page"),
        "served"
    );
    assert_contains(
        &gateway.run("ssh Box -- curl -sS localhost:9000/health"),
        "status",
    );
    // What is forwarded leaves the guest as its own traffic does.
    gateway.run("policy apply Box none");
    assert_ne!(
        on_host(
            &gateway,
            "curl -sk --socks5-hostname 127.0.0.1:1080 https://api.example.test"
        )
        .finish()
        .code,
        Some(0)
    );
    assert_eq!(origin.requests().len(), 1);

    let key = gateway.run("key create --scope exec");
    let mut session = on_host(
        &gateway,
        "exec ssh $F -L 1082:localhost:8000 Box.postern 'echo in; sleep 600'",
    );
    let session = session.env("POSTERN_API_KEY", &key).start();
    wait_until("it has logged in", || session.stdout_so_far() == "in\n");
    let id = gateway.api_as(&key, "GET", "/key", "").json()["id"].take();
    gateway.run(&format!("key rm {}", id.as_str().unwrap()));
    assert_contains(&session.finish().expect_code(255).stderr, "no longer valid");
    assert!(
        gateway
            .host()
            .enter(|| TcpStream::connect("127.0.0.1:1082"))
            .is_err()
    );
    gateway.refuses_as(
        &gateway.run("key create --scope read"),
        "ssh Box -- true",
        "scope exec",
    );
    assert_contains(&gateway.run("audit"), "/ssh");
}
