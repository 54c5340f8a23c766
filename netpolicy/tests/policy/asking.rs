//! What waits for a person, and how far a yes reaches.

use std::sync::Arc;

use chrono::TimeDelta;
use postern_netpolicy::{
    Approval, GrantEntry, Rules, Verdict, diff, explain, grant_obstacle, outcome_of, run_tests,
};

use crate::{assert_mentions, now, policy, refusal, rules, target, under_ceiling};

fn verdict(rules: &Rules, text: &str) -> Verdict {
    Verdict::of(&outcome_of(rules, &target(text), now()))
}

#[track_caller]
fn assert_outcomes(rules: &Rules, expected: &[(&str, Verdict)]) {
    for (text, expected) in expected {
        let outcome = outcome_of(rules, &target(text), now());
        assert_eq!(Verdict::of(&outcome), *expected, "{text}: {outcome:?}");
    }
}

fn granting(rules: &Rules, entry: &str) -> Rules {
    rules
        .clone()
        .granting([("g", GrantEntry::parse(entry).unwrap(), None)])
}

#[test]
fn deny_wins_over_ask_and_ask_over_allow() {
    use Verdict::*;
    let rules = rules(
        "default: ask
allow: ['*.a.test']
ask: [x.a.test, z.a.test, {host: api.a.test, methods: [DELETE]}]
deny: [z.a.test]",
    );
    assert_outcomes(
        &rules,
        &[
            ("y.a.test:443", Allow),
            ("x.a.test:443", Ask),
            ("x.a.test", Ask),
            ("z.a.test:443", Deny),
            ("other.test:443", Ask),
            ("tcp://192.0.2.1:22", Ask),
            ("GET https://api.a.test/x", Allow),
            ("DELETE https://api.a.test/x", Ask),
            ("udp://other.test:443", Deny),
            ("10.0.0.1:80", Deny),
            ("other.test:443 at 10.0.0.1", Deny),
        ],
    );
}

#[test]
fn an_ask_rule_catches_other_spellings_and_admits_none_of_them() {
    let open = rules("{allow: [a.test], ask: [{host: a.test, paths: ['/admin/**']}]}");
    let closed = rules("ask: [{host: a.test, paths: ['/admin/**']}]");
    for path in ["/ADMIN/x", "/%61dmin/x", "/admin;v=1/x"] {
        let request = format!("GET https://a.test{path}");
        assert_ne!(verdict(&open, &request), Verdict::Allow, "{path}");
    }
    assert_eq!(verdict(&closed, "GET https://a.test/admin/x"), Verdict::Ask);
    assert_eq!(
        verdict(&closed, "GET https://a.test/ADMIN/x"),
        Verdict::Deny
    );
}

#[test]
fn no_grant_passes_a_deny_rule_the_ceiling_a_narrowing_or_the_internal_ranges() {
    let capped = under_ceiling(
        "{default: ask, deny: [denied.a.test, {host: half.a.test, methods: [DELETE]}]}",
        "{default: allow, deny: [capped.a.test]}",
    );
    let narrowing = policy("{default: allow, deny: [narrowed.a.test]}");
    let rules = capped.narrowed_by(Arc::new(narrowing));
    let granted = granting(&rules, "*.a.test");
    assert_eq!(verdict(&granted, "other.a.test:443"), Verdict::Allow);
    for text in [
        "denied.a.test:443",
        "DELETE https://half.a.test/",
        "capped.a.test:443",
        "narrowed.a.test:443",
        "other.a.test:443 at 10.0.0.1",
        "other.a.test:443 at 169.254.0.9",
    ] {
        assert_eq!(verdict(&rules, text), Verdict::Deny, "{text}");
        assert_eq!(verdict(&granted, text), Verdict::Deny, "{text}");
        let approval = [Approval::new("r", &target(text))];
        assert!(
            rules
                .decide_approved(&target(text), &approval, now())
                .is_err(),
            "{text}"
        );
    }
    for (entry, cause) in [
        ("denied.a.test", "denied.a.test"),
        ("capped.a.test", "ceiling"),
    ] {
        let obstacle = grant_obstacle(&rules, &GrantEntry::parse(entry).unwrap(), now());
        assert_mentions(&obstacle.unwrap().to_string(), &[cause]);
    }
    for entry in [
        "{host: a.test, internal: true}",
        "{host: a.test, credential: api}",
    ] {
        assert!(GrantEntry::parse(entry).is_err(), "{entry}");
    }
    for (entry, text) in [
        ("0.0.0.0/0", "10.0.0.1:80"),
        ("10.0.0.0/8", "10.0.0.1:80"),
        ("host.postern.internal:80", "host.postern.internal:80"),
    ] {
        assert_eq!(
            verdict(&granting(&rules, entry), text),
            Verdict::Deny,
            "{entry}"
        );
    }
    let opened = crate::rules("ask: ['host.postern.internal:80']");
    let granted = granting(&opened, "host.postern.internal:80");
    assert_eq!(
        verdict(&granted, "host.postern.internal:80"),
        Verdict::Allow
    );
}

#[test]
fn a_grant_for_a_host_does_not_answer_a_closer_question() {
    let rules = rules("{allow: [a.test], ask: [{host: a.test, methods: [DELETE]}]}");
    let delete = "DELETE https://a.test/x";
    assert_eq!(verdict(&granting(&rules, "a.test"), delete), Verdict::Ask);
    let exact = granting(&rules, "{host: a.test, methods: [DELETE], paths: [/x]}");
    assert_outcomes(
        &exact,
        &[
            (delete, Verdict::Allow),
            ("DELETE https://a.test/y", Verdict::Ask),
            ("POST https://a.test/y", Verdict::Allow),
        ],
    );
}

#[test]
fn a_grant_ends_on_time_and_adds_no_credential() {
    let rules = rules(
        "allow: [{host: a.test, methods: [GET], credential: api}]
credentials: {api: {secret: api, as: bearer}}",
    );
    let end = now() + TimeDelta::minutes(1);
    let entry = GrantEntry::parse("{host: a.test, methods: [POST]}").unwrap();
    let granted = rules.granting([("g", entry, Some(end))]);
    let post = target("POST https://a.test/");
    let permit = granted.decide(&post, now()).unwrap();
    assert_eq!((permit.rule(), permit.credential()), ("grant: g", None));
    assert_eq!(granted.next_expiry(now()), Some(end));
    assert!(granted.decide(&post, end).is_err());
}

#[test]
fn the_tools_know_of_asking() {
    let text = "default: ask
allow: [a.test]
tests: [{ask: 'b.test:443'}, {allow: 'b.test:443'}, {deny: 'b.test:443'}]";
    let report = run_tests(&rules(text), now()).to_string();
    assert_mentions(&report, &["ok    ask", "1 passed, 2 failed"]);
    let explanation = explain(&rules(text), "b.test:443", now()).unwrap();
    assert!(!explanation.allowed);
    assert_mentions(&explanation.to_string(), &["asks: ", "postern approve"]);
    assert_mentions(&refusal("ask: [{hosts: a.test}]"), &["hosts", "host"]);
}

#[test]
fn a_change_opens_if_a_sandbox_can_do_anything_more() {
    let limited = "allow: [{host: a.test, max_upload: 1MiB}]";
    let ending = "allow: [{host: a.test, until: 2031-01-01T00:00:00Z}]";
    let keyed =
        "{allow: [{host: a.test, credential: k}], credentials: {k: {secret: k, as: bearer}}}";
    let tools =
        |names| format!("allow: [{{host: a.test, paths: [/mcp], mcp: {{tools: [{names}]}}}}]");
    for (tight, loose) in [
        ("default: deny", "default: ask"),
        ("default: ask", "default: allow"),
        ("default: deny", "mode: observe"),
        ("ask: [a.test]", "allow: [a.test]"),
        (
            "{allow: ['*.a.test'], deny: [x.a.test]}",
            "allow: ['*.a.test']",
        ),
        ("allow: [{host: a.test, methods: [GET]}]", "allow: [a.test]"),
        (limited, "allow: [a.test]"),
        (ending, "allow: [a.test]"),
        ("allow: [a.test]", keyed),
        (&tools("get_issue"), &tools("'get_*'")),
        (&tools("'get_*'"), "allow: [{host: a.test, paths: [/mcp]}]"),
    ] {
        assert!(
            diff(&rules(tight), &rules(loose), now()).opens,
            "{tight} to {loose}"
        );
        assert!(
            !diff(&rules(loose), &rules(tight), now()).opens,
            "{loose} to {tight}"
        );
        assert!(!diff(&rules(loose), &rules(loose), now()).opens, "{loose}");
    }
}

#[test]
fn a_yes_is_as_narrow_as_the_rules_that_left_the_request_out() {
    let tools =
        rules("{allow: [{host: a.test, paths: [/mcp], mcp: {tools: ['get_*']}}], ask: [a.test]}");
    assert_outcomes(
        &granting(&tools, "a.test"),
        &[
            ("MCP https://a.test/mcp get_issue", Verdict::Allow),
            ("MCP https://a.test/mcp delete_project", Verdict::Ask),
        ],
    );
    // A push with options is judged without its refs.
    let git = rules("allow: [{host: a.test, git: {repos: [acme/app], push: ['agent/*']}}]");
    assert_outcomes(
        &granting(&git, "{host: a.test, methods: [POST]}"),
        &[
            ("PUSH https://a.test/acme/app main", Verdict::Deny),
            (
                "POST https://a.test/acme/app/git-receive-pack",
                Verdict::Deny,
            ),
        ],
    );
}
