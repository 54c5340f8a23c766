//! Rules about MCP tools and GraphQL root fields.

use postern_netpolicy::{Layer, Policy, Record, WarningKind, explain, learn};

use crate::{assert_mentions, assert_verdicts, decide, now, policy, refusal, rules, target};

const POLICY: &str = "
allow:
  - {host: a.test, paths: [/mcp], mcp: {tools: ['get_*', list_projects], methods: [resources/read]}}
  - {host: a.test, paths: [/graphql], graphql: {query: ['*'], mutation: [addComment]}}
deny:
  - {host: a.test, mcp: {tools: [get_secret]}, paths: [/mcp]}
  - {host: a.test, graphql: {query: [auditLog]}, paths: [/graphql]}";

#[test]
fn calls_are_judged_by_name() {
    assert_verdicts(
        &rules(POLICY),
        &[
            "MCP https://a.test/mcp get_issue",
            "MCP https://a.test/mcp method initialize",
            "MCP https://a.test/mcp method resources/read",
            "GET https://a.test/mcp",
            "GRAPHQL https://a.test/graphql query viewer",
            "GRAPHQL https://a.test/graphql mutation addComment",
        ],
        &[
            "MCP https://a.test/mcp delete_project",
            "MCP https://a.test/mcp GET_issue",
            "MCP https://a.test/mcp get_secret",
            "MCP https://a.test/mcp get_Secret",
            "MCP https://a.test/mcp method prompts/get",
            "MCP https://a.test/graphql get_issue",
            "POST https://a.test/mcp",
            "POST https://a.test/graphql",
            "GRAPHQL https://a.test/graphql query auditLog",
            "GRAPHQL https://a.test/graphql mutation viewer",
            "GRAPHQL https://a.test/graphql subscription addComment",
        ],
    );
}

#[test]
fn a_stored_policy_keeps_its_calls() {
    let written = policy(POLICY);
    let stored = Policy::parse("stored", written.text().as_bytes()).unwrap();
    let denial = decide(&stored.into(), "MCP https://a.test/mcp get_secret").unwrap_err();
    assert_mentions(&denial.to_string(), &["get_secret"]);
}

#[test]
fn mistakes_are_named_with_their_remedy() {
    for (rule, parts) in [
        ("mcp: {tools: [a]}", ["paths", "mcp"]),
        (
            "paths: [/m], methods: [GET], mcp: {tools: [a]}",
            ["methods", "POST"],
        ),
        ("paths: [/m], mcp: {}", ["names nothing", "tools"]),
        ("paths: [/m], mcp: {tool: [a]}", ["tool", "tools"]),
        (
            "paths: [/m], mcp: {tools: ['a, b']}",
            ["not a name", "own entry"],
        ),
        (
            "paths: [/m], mcp: {methods: [tools/call]}",
            ["by its tool", "`tools`"],
        ),
        (
            "paths: [/g], graphql: {mutations: [a]}",
            ["mutations", "mutation"],
        ),
    ] {
        assert_mentions(
            &refusal(format!("allow: [{{host: a.test, {rule}}}]")),
            &parts,
        );
    }
}

#[test]
fn check_names_the_plain_rule_that_undoes_one() {
    let beside = |other: &str| {
        let text = POLICY.replace("deny:", &format!("  - {other}\ndeny:"));
        let warnings = policy(&text).warnings_at(now()).into_iter();
        let undone = warnings.filter(|it| it.kind == WarningKind::CallUndone);
        Vec::from_iter(undone.map(|it| it.to_string())).join("\n")
    };
    assert_eq!(beside("{host: a.test, methods: [GET]}"), "");
    assert_mentions(
        &beside("{host: a.test, methods: [POST]}"),
        &["every tool", "every mutation"],
    );
    assert_mentions(&beside("{host: '*.test', paths: ['/m*']}"), &["every tool"]);
}

#[test]
fn a_denied_call_is_explained_and_learnt() {
    let call = "GRAPHQL https://a.test/graphql mutation closeIssue";
    let explanation = explain(&rules(POLICY), call, now()).unwrap();
    assert_mentions(
        &explanation.to_string(),
        &["denied", "does not allow `mutation closeIssue`"],
    );
    let suggested = rules(&format!("allow: [{}]", explanation.suggestion.unwrap()));
    let other = "GRAPHQL https://a.test/graphql mutation deleteIssue";
    assert_verdicts(&suggested, &[call], &[other]);

    let seen = [
        "GRAPHQL https://a.test/graphql mutation addComment",
        "MCP https://a.test/mcp get_issue",
        "MCP https://a.test/mcp method ping",
    ];
    let records = seen.map(|text| {
        Record::of(
            "sb",
            Layer::Http,
            &target(text),
            &decide(&rules(POLICY), text),
        )
    });
    let learnt = rules(&learn(&records));
    assert_verdicts(
        &learnt,
        &seen,
        &[other, "MCP https://a.test/mcp delete_project"],
    );
}
