//! A stored policy's history, who can reach what, and the check for CI.

use postern_harness::World;
use serde_json::Value;

use crate::support::{Gateway, Guarded, Run, Site, assert_contains};

#[test]
fn every_write_is_a_revision_and_a_stale_one_is_refused() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.write("one.yaml", "allow: [a.example.test]");
    gateway.write("two.yaml", "allow: [a.example.test, b.example.test]");
    let editor = gateway.run("key create --scope read,policy");
    gateway.run("policy set team one.yaml --based-on 0");
    gateway.run_as(&editor, "policy set team two.yaml --based-on 1");
    gateway.refuses("policy set team one.yaml --based-on 1", "revision 2");
    gateway.refuses("policy set team one.yaml --based-on 0", "revision 2");
    assert_contains(
        &gateway.run("policy history team --diff"),
        "+ allow: b.example.test",
    );
    assert_contains(&gateway.run("policy diff team@1 team"), "b.example.test");

    let sandbox = Guarded::start(&gateway, "--name app --policy team");
    let reach = gateway.run("policy who-can b.example.test:443");
    assert!(reach.contains("app") && reach.contains("team"), "{reach}");
    gateway.run("policy revert team 1");
    assert_eq!(
        gateway.run("policy who-can b.example.test:443 --json"),
        "[]"
    );
    gateway.refuses("policy revert team 9", "no revision");
    gateway.refuses("policy set one.yaml team", "the name comes first");
    drop(sandbox);

    gateway.stop();
    gateway.up();
    gateway.run("policy rm team");
    gateway.run("policy revert team 2");
    let history: Vec<Value> =
        serde_json::from_str(&gateway.run("policy history team --json")).unwrap();
    assert_eq!(
        Vec::from_iter(history.iter().map(|it| it["revision"].clone())),
        [4, 3, 2, 1]
    );
    assert_eq!(
        history[2]["author"],
        gateway.api_as(&editor, "GET", "/key", "").json()["id"]
    );
    assert_contains(&gateway.run("policy show team"), "b.example.test");
}

#[test]
fn of_two_writes_on_one_revision_one_wins() {
    let world = World::start().unwrap();
    race_writes(&[Gateway::start(&world)]);
}

#[test]
fn also_if_they_go_through_different_nodes() {
    let world = World::start().unwrap();
    let site = Site::with_folder(&world, "30s");
    race_writes(&site.nodes::<2>());
}

fn race_writes(nodes: &[Gateway]) {
    nodes[0].api("PUT", "/policies/team", "default: deny");
    let statuses = std::thread::scope(|scope| {
        let write = |n: usize| {
            move || {
                nodes[n % nodes.len()]
                    .api(
                        "PUT",
                        "/policies/team?basedOn=1",
                        &format!("deny: [n{n}.test]"),
                    )
                    .status
            }
        };
        let writers = Vec::from_iter((0..8).map(|n| scope.spawn(write(n))));
        Vec::from_iter(writers.into_iter().map(|it| it.join().unwrap()))
    });
    let count = |status| statuses.iter().filter(|it| **it == status).count();
    assert_eq!([count(204), count(409)], [1, 7], "{statuses:?}");
    nodes[nodes.len() - 1].run("policy revert team 1 --based-on 2");
    assert_contains(&nodes[0].run("policy history team"), "3 (current)");
}

#[test]
fn a_write_that_would_lift_a_narrowing_that_it_has_not_seen_is_refused() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.write("team.yaml", "allow: [a.test, b.test]");
    gateway.run("policy set team team.yaml");
    let _task = Guarded::start(&gateway, "--name task --policy team");
    let bound = gateway.run("key create --scope read,policy --policy team");
    let route = || {
        let in_force = gateway.api("GET", "/sandboxes/task/policy", "").json();
        format!(
            "/sandboxes/task/policy?basedOn={}",
            in_force["revision"].as_str().unwrap()
        )
    };
    let outdated = route();
    assert_eq!(
        gateway
            .api_as(&bound, "PUT", &outdated, "allow: [a.test]")
            .status,
        204
    );
    assert_eq!(gateway.api("PUT", &outdated, "allow: [b.test]").status, 409);
    assert_eq!(gateway.api("PUT", &route(), "allow: [b.test]").status, 204);
}

#[test]
fn the_example_workflow_fails_on_what_opens() {
    let world = World::start().unwrap();
    let gateway = Gateway::stopped(&world, &[]);
    let workflow = include_str!("../../policies/examples/review.workflow.yml");
    let script = workflow.rsplit("run: |\n").next().unwrap();
    let shell = |script: &str| {
        let mut bash = world.host().command("bash");
        let folder = crate::support::binary().with_file_name("");
        bash.env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
        bash.env("HOME", world.dir())
            .env("RUNNER_TEMP", world.dir());
        bash.current_dir(gateway.path(""))
            .args(["-ec", script])
            .finish()
    };
    let commit = |change: &str| {
        let git = "git add . && git -c user.name=t -c user.email=t@example.test commit -qm change";
        shell(&format!("{change} && {git}")).expect_code(0);
        shell(script)
    };
    commit("git init -q && mkdir -p policies/parts && echo 'allow: [a.test, b.test]' >policies/parts/hosts.yaml &&
            echo 'include: [./parts/hosts.yaml]' >policies/team.yaml");
    commit("echo 'allow: [a.test]' >policies/parts/hosts.yaml").expect_code(0);
    let opened = commit("echo 'allow: [a.test, c.test]' >policies/parts/hosts.yaml").expect_code(1);
    assert_contains(&opened.stdout, "c.test");
    commit("echo 'allow: [d.test]' >'policies/new team.yaml'").expect_code(1);
}
