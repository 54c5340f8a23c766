//! MCP and GraphQL rules, between the official MCP SDK or `gh` and real servers.

use postern_harness::World;

use crate::approvals::request_for;
use crate::clients::{FIXTURES, guarded};
use crate::support::{Gateway, Run, Started, assert_contains, tool, wait_until};

const KEY: &str = "made-up-key";
const HOSTS: [&str; 4] = [
    "stream.example.test",
    "json.example.test",
    "sse.example.test",
    "api.github.com",
];
const MCP: &str = "
allow:
  - {host: '*.example.test', paths: [/mcp, /sse, /messages/], mcp: {tools: ['get_*']}, credential: api}
ask:
  - {host: '*.example.test', paths: [/mcp, /messages/], mcp: {tools: [archive_project]}, credential: api}
credentials: {api: {secret: api, as: bearer}}";

fn start_servers(world: &World) -> Started {
    for host in HOSTS {
        world.address_of(host).unwrap();
    }
    let leaf = world.ca().leaf(&HOSTS).unwrap();
    let mut python = world.internet().command(tool("clients/bin/python"));
    python.arg(format!("{FIXTURES}/call_servers.py"));
    let mut servers = python
        .args([&leaf.certificate_file, &leaf.key_file])
        .arg(KEY)
        .start();
    wait_until("the servers listen", || {
        assert!(servers.is_running(), "{}", servers.stderr_so_far());
        servers.stderr_so_far().contains("Uvicorn running")
    });
    servers
}

#[test]
#[ignore = "slow: make test-full"]
fn the_mcp_sdk_sees_and_calls_only_its_tools_in_every_transport() {
    let world = World::start().unwrap();
    let servers = start_servers(&world);
    let gateway = Gateway::start(&world);
    gateway.set_secret("api", "*.example.test", KEY);
    gateway.write("policy.yaml", MCP);
    let sessions = [
        "stream.example.test/mcp auto",
        "stream.example.test/mcp legacy",
        "json.example.test/mcp auto",
        "json.example.test/mcp legacy",
        "sse.example.test/sse legacy",
    ];
    for session in sessions {
        let script = format!(
            "python $FIXTURES/mcp_client.py https://{session} delete_project get_project archive_project"
        );
        let mut client = guarded(&gateway, &script).start();
        wait_until("it asks", || {
            assert!(
                client.is_running(),
                "{session}: {}{}",
                client.stdout_so_far(),
                client.stderr_so_far()
            );
            gateway.run("requests").contains("apollo")
        });
        gateway.run(&format!(
            "approve --once {}",
            request_for(&gateway, "archive_project")
        ));
        let said = client.finish().expect_code(0).stdout;
        let said = Vec::from_iter(said.lines());
        assert_eq!(said[0], "archive_project get_project", "{session}");
        assert_contains(said[1], "does not allow `tools/call delete_project`");
        assert_eq!(
            said[2..],
            ["get_project apollo: done", "archive_project apollo: done"]
        );
    }
    assert_eq!(
        servers.stdout_so_far(),
        "get_project\narchive_project\n".repeat(sessions.len())
    );
    assert_contains(
        &gateway.run("log --secret api"),
        "MCP https://sse.example.test/messages/ get_project",
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn gh_reads_and_cannot_write() {
    let world = World::start().unwrap();
    let servers = start_servers(&world);
    let gateway = Gateway::start(&world);
    gateway.set_secret("github", "api.github.com", KEY);
    let gh = |arguments: &str| {
        let script = format!("GH_NO_UPDATE_NOTIFIER=1 GH_TELEMETRY=false gh {arguments}");
        guarded(&gateway, &script).finish()
    };
    let close = "closeIssue(input: {issueId: 1}) { issue { id } }";
    let writes = [
        "issue close 1 -R acme/app".into(),
        format!("api graphql -f query='mutation {{ viewer: {close} }}'"),
        format!(
            "api graphql -f operationName=B -f query='query A {{ viewer {{ login }} }} mutation B {{ ...F }} fragment F on Mutation {{ {close} }}'"
        ),
    ];

    let readonly = "include: [github-readonly]
allow: [{host: api.github.com, credential: github}]
credentials: {github: {secret: github, as: bearer, env: GH_TOKEN}}";
    for policy in ["providers: {github: {}}", readonly] {
        gateway.write("policy.yaml", policy);
        assert_contains(
            &gh("repo view acme/app --json name").expect_code(0).stdout,
            "app",
        );
        assert_contains(
            &gh("issue view 1 -R acme/app --json title")
                .expect_code(0)
                .stdout,
            "It crashes",
        );
        assert_contains(
            &gh("api graphql -f query='{ viewer { login } }'")
                .expect_code(0)
                .stdout,
            "agent",
        );
        for write in &writes {
            assert_contains(&gh(write).expect_code(1).stderr, "mutation closeIssue");
        }
    }
    assert!(!servers.stdout_so_far().contains("closeIssue"));

    // The same commands do write where a rule lets them.
    gateway.write("policy.yaml", "providers: {github: {}}
allow: [{host: api.github.com, paths: [/graphql], graphql: {mutation: [closeIssue]}, credential: github}]");
    for write in &writes {
        gh(write).expect_code(0);
    }
    assert_eq!(
        servers.stdout_so_far().matches("closeIssue").count(),
        writes.len()
    );
}
