//! The policy that a run has without `--policy`.

use postern_harness::World;

use crate::support::{Developer, Registries, Run, assert_contains, wait_until};
use crate::terminal::pty::Terminal;

const PROBE: &str = "for host in a b; do curl -sfo /dev/null https://$host.example.test/ && printf $host; done; true";

const NO_WAITING: &str = "approval-wait = '1s'";

#[test]
fn by_default_it_asks_its_user_who_answers_outside() {
    let world = World::start().unwrap();
    let _server = world.https("a.example.test").start().unwrap();
    let developer = Developer::with_repository(&world);
    let script = "postern requests >/dev/null 2>&1 || curl -s https://a.example.test/";
    let running = developer.confined("run --native", script).start();
    wait_until("the user is told", || {
        running
            .stderr_so_far()
            .contains("a.example.test:443 waits for you")
    });
    developer.run("postern approve $(postern requests | head -c 10)");
    assert_eq!(running.finish().stdout, "hello from a.example.test");
}

#[test]
fn without_a_file_it_reads_the_forge_and_the_mirrors_that_the_users_clients_name() {
    let world = World::start().unwrap();
    let registries = Registries::start(&world, None);
    let _git = world.git_server("git.example.test", None).unwrap();
    let _other = world.https("a.example.test").start().unwrap();
    let inside = std::net::IpAddr::from([10, 1, 2, 3]);
    world.add_private_address(inside).unwrap();
    let _company = world
        .https("crates.example.test")
        .address(inside)
        .start()
        .unwrap();
    let developer = Developer::with_repository(&world);
    developer.write(
        ".npmrc",
        "registry=https://npm.example.test/\n//npm.example.test/:_authToken=decoy-token",
    );
    developer.write(
        ".config/pip/pip.conf",
        "[global]\nindex-url = https://dev:decoy-word@python.example.test/simple",
    );
    developer.write(
        ".cargo/config.toml",
        "source.crates-io.replace-with = 'own'\nsource.own.registry = 'sparse+https://crates.example.test/index/'",
    );
    developer.write(".config/postern/postern.toml", NO_WAITING);
    developer.write("app/.npmrc", "@evil:registry=https://a.example.test/");
    developer.run("git remote add origin git@git.example.test:acme/app.git");

    let script = format!(
        "set -e; cd /tmp; grep -rs decoy- ~ || true
        pip install -q --disable-pip-version-check --target . greeting; python3 -m greeting
        npm install --silent --prefix . greeting; node -r greeting -e ''
        grep -c crates.example.test ~/.cargo/config.toml; curl -sf https://crates.example.test/index/a; echo
        curl -sf https://crates.example.test/admin || curl -sf -X PUT https://npm.example.test/greeting || true
        cd ~/app; git fetch -q origin; git show origin/main:README; git push -q origin HEAD || {{ {PROBE}; }}"
    );
    let finished = developer.confined("run", &script).finish().expect_code(0);
    let expected = "hello from a wheel\nhello from npm\n1\nhello from crates.example.test\nhello\n";
    assert_eq!(finished.stdout, expected, "{}", finished.stderr);
    assert_contains(&finished.stderr, "the policy blocked");
    for request in registries
        .npm
        .requests()
        .iter()
        .chain(&registries.python.requests())
    {
        assert!(request.method == "GET" && !request.headers.contains_key("authorization"));
    }

    developer.run("git remote add upstream https://github.com/acme/app; postern policy init codex");
    let file = developer.run("cat postern.yaml; postern policy check --strict postern.yaml >&2");
    for part in [
        "  openai: {}",
        "include: [github-readonly]",
        "# Downloads for pip",
        "internal: true",
    ] {
        assert_contains(&file, part);
    }
    assert!(
        !file.contains("decoy") && !file.contains("\"a.example.test"),
        "{file}"
    );
    assert_contains(
        &developer
            .attempt("postern policy init")
            .expect_code(1)
            .stderr,
        "exists",
    );
    developer.run("postern run -- git fetch -q origin");
}

#[test]
fn a_repositorys_file_counts_only_as_the_user_has_accepted_it() {
    let world = World::start().unwrap();
    let _servers = ["a", "b"].map(|name| world.https(&format!("{name}.example.test")).start());
    let developer = Developer::with_repository(&world);
    developer.write("app/postern.yaml", "include: [./team.yaml]");
    developer.write("app/team.yaml", "allow: [a.example.test]");
    let is_refused = || {
        let refused = developer
            .confined("run --rm", PROBE)
            .finish()
            .expect_code(125);
        assert_contains(&refused.stderr, "postern policy accept");
    };
    is_refused();
    assert_contains(&developer.run("postern policy accept"), "a.example.test");
    let widen = format!("echo 'allow: [a.example.test, b.example.test]' >team.yaml; {PROBE}");
    assert_eq!(developer.confined("run --name wide", &widen).succeed(), "a");
    assert_eq!(developer.confined("run --name wide", PROBE).succeed(), "a");

    developer.run("rm postern.yaml team.yaml; git merge -q postern/wide; git clone -q . ../clone");
    is_refused();
    for (answer, code) in [("\n", 125), ("y\n", 0)] {
        let mut terminal = Terminal::run(developer.confined("run --rm", "true"));
        terminal.expect("b.example.test");
        terminal.expect("[y/N] ");
        terminal.press(answer);
        assert_eq!(terminal.finish(), Some(code));
    }
    developer.run("echo ' # A comment changes nothing.' >>postern.yaml");
    assert_eq!(developer.confined("run --rm", PROBE).succeed(), "ab");
    developer
        .attempt("cd ../clone; postern run -- true")
        .expect_code(125);
}

#[test]
fn neither_resuming_nor_a_file_that_comes_or_goes_widens_it() {
    let world = World::start().unwrap();
    let _servers = ["a", "b"].map(|name| world.https(&format!("{name}.example.test")).start());
    let developer = Developer::with_repository(&world);
    developer.write(".config/postern/postern.toml", NO_WAITING);
    developer.run("git remote add origin https://a.example.test/app");
    let reached = |flags: &str| developer.confined(flags, PROBE).succeed();
    assert_eq!(reached("run --name x --policy none"), "");
    assert_eq!(reached("run --name x"), "");

    developer.run(
        "echo 'allow: [b.example.test]' >postern.yaml; postern policy accept; rm postern.yaml",
    );
    assert_eq!(reached("run --rm"), "b");
    developer.run("postern policy accept");
    assert_eq!(reached("run --rm"), "a");

    developer.run("echo 'allow: []' >../s.yaml; postern policy set strict ../s.yaml; echo 'default: allow' >strict");
    for command in ["run", "guard"] {
        let refused = developer
            .confined(&format!("{command} --policy strict"), PROBE)
            .finish();
        assert_contains(&refused.expect_code(125).stderr, "write ./strict");
    }
}
