//! What `policy check`, `explain`, `test`, `learn` and `diff` tell their reader.

use postern_netpolicy::{
    Layer, Record, Rules, WarningKind, diff, explain, learn, learn_from, replay, run_tests,
};

use crate::{assert_mentions, assert_verdicts, decide, now, policy, rules, target};

fn records(rules: &Rules, traffic: &[(Layer, &str)]) -> Vec<Record> {
    let record = |(layer, text): &(Layer, &str)| {
        Record::of("sb", *layer, &target(text), &decide(rules, text))
    };
    traffic.iter().map(record).collect()
}

#[test]
fn check_warns_of_what_is_probably_not_meant() {
    use WarningKind::*;
    for (text, kind, message) in [
        (
            "{allow: [x.a.test], deny: ['*.a.test']}",
            Shadowed,
            "deny rule `*.a.test`",
        ),
        (
            "allow: [x.a.test, '*.a.test']",
            Shadowed,
            "`x.a.test` is shadowed and adds nothing",
        ),
        (
            "allow: [192.0.2.0/24, 192.0.2.128/25]",
            Shadowed,
            "`192.0.2.128/25` is shadowed",
        ),
        (
            "allow: [{host: a.test, name: one}, {host: a.test, name: two}]",
            Shadowed,
            "`two` is shadowed",
        ),
        (
            "allow: [{host: a.test, paths: '/a/**'}, {host: a.test, paths: '/a/*'}]",
            Shadowed,
            "`a.test/a/*` is",
        ),
        ("allow: ['*.com']", PublicSuffix, "public suffix com"),
        ("allow: ['*.co.uk']", PublicSuffix, "co.uk"),
        ("allow: ['*.github.io']", PublicSuffix, "github.io"),
        (
            "allow: ['*.amazonaws.com']",
            PublicSuffix,
            "s3.amazonaws.com",
        ),
        (
            "allow: ['*.a.test', {host: x.a.test, methods: GET}]",
            Narrowed,
            "despite `*.a.test`",
        ),
        (
            "allow: [x.a.test, {host: '*.a.test', methods: GET}]",
            Narrowed,
            "`x.a.test` admits nothing",
        ),
        (
            "{default: allow, allow: [{host: a.test, methods: GET}]}",
            Narrowed,
            "despite `default: allow`",
        ),
        (
            "allow: [{host: a.test, until: 2020-01-01T00:00:00Z}]",
            Expired,
            "expired at 2020-01-01T00:00:00Z",
        ),
        (
            "{default: allow, allow: [a.test]}",
            NoEffect,
            "every public host passes",
        ),
        ("allow: [openai]", NoEffect, "under `include`"),
        (
            "credentials: {k: {secret: s, as: bearer}}",
            NoEffect,
            "no rule uses",
        ),
    ] {
        let warnings = policy(text).warnings_at(now());
        assert_eq!(
            warnings
                .iter()
                .map(|warning| warning.kind)
                .collect::<Vec<_>>(),
            [kind],
            "{text}"
        );
        assert_mentions(
            &warnings[0].to_string(),
            &["policy.yaml:1: warning: ", message],
        );
    }
}

#[test]
fn check_is_silent_on_rules_that_matter() {
    for text in [
        "{allow: ['*.example.com'], deny: [x.example.com, '*.ru']}",
        "allow: [0.0.0.0/0, 10.0.0.0/8]",
        "allow: ['*.a.test', 'x.a.test:443', {host: y.a.test, internal: true}]",
        "allow: [{host: '*.a.test', until: 2040-01-01T00:00:00Z}, x.a.test]",
        "{allow: [a.test], deny: [{host: a.test, methods: DELETE}]}",
    ] {
        assert_eq!(policy(text).warnings_at(now()), [], "{text}");
    }
}

#[test]
fn explain_follows_a_request_to_the_rule_that_stops_it() {
    let rules = rules("allow:\n  - {name: reads, host: a.test, methods: GET}");
    assert_eq!(
        explain(&rules, "POST https://A.test/x?key=1", now()).unwrap().to_string(),
        "denied: POST https://a.test/x
  lookup      allow    the rule `reads` allows it (policy.yaml:2)
  connection  allow    the rule `reads` allows it (policy.yaml:2)
  request     deny     only certain requests are allowed on this host and port, such as `reads` (policy.yaml:2)
To allow it, add under `allow`:
  - {host: a.test:443, methods: [POST], paths: [\"/x\"]}"
    );
}

#[test]
fn explain_says_what_happens_on_the_wire() {
    let rules = rules(
        "allow: [a.test, 192.0.2.0/24, {host: k.test, credential: k, max_upload: 1M},
          {host: old.test, until: 2020-01-01T00:00:00Z}]\ncredentials: {k: {secret: s, as: bearer}}",
    );
    for (text, allowed, remark) in [
        (
            "b.test:443 at 192.0.2.1",
            false,
            "Range rules open no names",
        ),
        (
            "a.test:22",
            false,
            "if the name resolves into an allowed range",
        ),
        ("a.test:22 at 192.0.2.1", true, "`192.0.2.0/24` allows it"),
        ("a.test:443", true, "Only TLS and HTTP pass"),
        (
            "a.test:443 at 10.0.0.1",
            false,
            "{host: a.test:443, internal: true}",
        ),
        ("https://a.test/", true, "TLS is not intercepted"),
        ("https://k.test/", true, "the credential `k` is added"),
        ("https://k.test/", true, "end at 1M"),
        ("https://old.test/", false, "expired at 2020"),
        ("198.51.100.1:443", false, "judged as that name"),
        ("http://postern.internal/", true, "answers this itself"),
    ] {
        let explanation = postern_netpolicy::explain_target(&rules, &target(text), now());
        assert_eq!(explanation.allowed, allowed, "{explanation}");
        assert_mentions(&explanation.to_string(), &[remark]);
    }
    for text in [
        "",
        "192.0.2.1",
        "a.test:0",
        "a.test/x",
        "GET a.test",
        "PUSH https://a.test/r a..b",
    ] {
        assert!(explain(&rules, text, now()).is_err(), "{text}");
    }
}

#[test]
fn a_failed_test_names_its_line_and_the_cause() {
    let rules = rules(
        "mode: observe
allow: [{host: a.test, credential: k}]
credentials: {k: {secret: s, as: bearer}}
tests:
  - {allow: 'https://a.test/', credential: k}
  - {allow: 'https://a.test/', credential: null}
  - deny: a.test:443
  - allow: b.test:443",
    );
    let report = run_tests(&rules, now());
    assert_eq!((report.passed, report.failed), (1, 3));
    assert_mentions(
        &report.to_string(),
        &[
            "(policy.yaml:6)",
            "expected no credential",
            "`a.test` allows it",
            "no rule allows it",
            "4 tests: 1 passed, 3 failed",
        ],
    );
}

#[test]
fn learn_allows_what_passed_and_nothing_else() {
    let observing =
        rules("{mode: observe, deny: [bad.test], allow: [{host: 'db.test:5432', internal: true}]}");
    let text = learn(&records(
        &observing,
        &[
            (Layer::Dns, "api.test"),
            (Layer::Dns, "unused.test"),
            (Layer::Dns, "bad.test"),
            (Layer::Tls, "api.test:443 at 192.0.2.1"),
            (Layer::Tcp, "tcp://api.test:22 at 192.0.2.1"),
            (Layer::Tcp, "tcp://db.test:5432 at 10.0.0.1"),
            (Layer::Udp, "udp://[2001:db8::1]:123"),
            (Layer::Http, "GET http://web.test/a"),
            (Layer::Http, "POST http://web.test/b"),
        ],
    ));
    assert_eq!(
        text,
        r#"# Learned from 9 records. It allows whatever the sandbox did: review it.
default: deny
allow:
  - "api.test:22,443"
  - {host: db.test:5432, internal: true}
  - {host: web.test:80, methods: [GET], paths: ["/a"]}
  - {host: web.test:80, methods: [POST], paths: ["/b"]}
  - "udp://[2001:db8::1]:123"

# Looked up but never reached, so left out:
#   unused.test

# Denied, so left out:
#   bad.test
"#
    );
    assert_verdicts(
        &rules(&text),
        &["api.test:443"],
        &["api.test:80", "unused.test", "POST http://web.test/a"],
    );
    assert_verdicts(&rules(&learn(&[])), &[], &["api.test"]);
}

#[test]
fn learn_folds_many_paths_and_lets_no_guest_write_a_wildcard() {
    let mut urls: Vec<_> = (0..100)
        .map(|n| format!("http://a.test/files/{n}/x.tgz"))
        .collect();
    urls.extend([
        "http://a.test/index/x".into(),
        "http://b.test/**".into(),
        "http://b.test/\"]},*.test".into(),
    ]);
    let traffic: Vec<_> = urls.iter().map(|url| (Layer::Http, url.as_str())).collect();
    let text = learn(&records(&rules("mode: observe"), &traffic));
    assert_mentions(&text, &[r#"paths: ["/files/**", "/index/x"]"#]);
    let urls: Vec<_> = urls.iter().map(String::as_str).collect();
    assert_verdicts(
        &rules(&text),
        &urls,
        &["http://a.test/index/y", "http://b.test/x/y", "c.test"],
    );
}

#[test]
fn learn_keeps_credentials_and_never_widens_an_inspected_host() {
    let current = rules(
        "{allow: [{host: '*.test', methods: GET, credential: k}], deny: [bad.test], limits: {connections: 5},
          credentials: {k: {secret: s, as: bearer, env: KEY}}}",
    );
    let records = records(
        &current,
        &[
            (Layer::Tls, "a.test:443"),
            (Layer::Http, "https://a.test/me"),
            (Layer::Tls, "b.test:443"),
            (Layer::Http, "PUT https://b.test/"),
            (Layer::Tls, "c.test:443"),
        ],
    );
    let learned = rules(&learn_from(&records, Some(&current)));
    assert_eq!(
        decide(&learned, "https://a.test/me").unwrap().credential(),
        current.policy().credentials().next()
    );
    assert_verdicts(
        &learned,
        &[],
        &["https://a.test/you", "b.test:443", "c.test:443"],
    );
    assert_eq!(decide(&learned, "bad.test").unwrap_err().rule(), "bad.test");
    assert_eq!(learned.limits().connections, 5);
    assert_mentions(&learn(&records), &["#   `k` on a.test:443"]);
}

#[test]
fn diff_says_what_opens_and_closes() {
    let old = rules("allow: [a.test, api.test]");
    let new = rules("allow: ['a.test:22,443', {name: reads, host: api.test, methods: GET}]");
    assert_eq!(
        diff(&old, &new, now()).to_string(),
        r#"Opens:
  a.test:22
      deny (default) -> allow (a.test:22,443)
  a.test:443, for protocols other than TLS and HTTP
      deny (default) -> allow (a.test:22,443)
Closes:
  a.test:80
      allow (a.test) -> deny (default)
  api.test:80,443, with methods other than GET
      allow (api.test) -> deny (reads)
Edits:
  - allow: a.test
  - allow: api.test
  + allow: "a.test:22,443"
  + allow: {name: reads, host: api.test, methods: [GET]}"#
    );
}

#[test]
fn diff_judges_effects_and_not_text() {
    for (old, new, expected) in [
        (
            "allow: [a.test, b.test]",
            "allow: [B.test., a.test]",
            "The policies are the same.",
        ),
        (
            "allow: ['*.test']",
            "allow: ['*.test', a.test]",
            "Found nothing that opens or closes",
        ),
        (
            "{allow: [a.test], deny: ['*.test']}",
            "allow: [a.test]",
            "Opens:\n  a.test:80,443",
        ),
        (
            "allow: ['*.test', {host: a.test, methods: GET}]",
            "allow: ['*.test']",
            "Opens:\n  a.test:80,443, with methods other",
        ),
        (
            "allow: [a.test]",
            "allow: [{host: a.test, internal: true}]",
            "a.test:80,443, at internal addresses",
        ),
        (
            "",
            "mode: observe",
            "every public host that no rule mentions, TCP ports *",
        ),
        (
            "default: allow",
            "{default: allow, deny: [{host: a.test, paths: '/x/**'}]}",
            "a.test:*/x/**",
        ),
        (
            "allow: [a.test]",
            "{allow: [{host: a.test, credential: k}], credentials: {k: {secret: s, as: bearer}}}",
            "Changes credentials:\n  a.test:443",
        ),
    ] {
        assert_mentions(
            &diff(&rules(old), &rules(new), now()).to_string(),
            &[expected],
        );
    }
}

#[test]
fn replay_lists_the_recorded_traffic_that_would_change() {
    let old = rules("allow: [a.test, b.test, api.test]");
    let new = rules("allow: [a.test, c.test, {name: reads, host: api.test, methods: GET}]");
    let tls = [
        "a.test:443",
        "b.test:443 at 192.0.2.1",
        "b.test:443 at 192.0.2.2",
        "c.test:443",
        "api.test:443",
    ];
    let mut records = records(&old, &tls.map(|text| (Layer::Tls, text)));
    records.push(Record {
        target: "icmp://192.0.2.1".into(),
        ..records[0].clone()
    });
    assert_eq!(
        replay(&old, &new, &records, now()).to_string(),
        "Would now be denied:
  b.test:443 (2 times)
      allow (b.test) -> deny (default)
May be denied (its requests were not recorded, and would now be judged):
  api.test:443 (1 time)
      allow (api.test) -> allow (reads)
Would now pass:
  c.test:443 (1 time)
      deny (default) -> allow (c.test)
Replayed 6 records: 4 would change, 1 cannot be named by any rule."
    );
}
