//! Names, ports, defaults, time and the ceiling.

use chrono::TimeDelta;
use postern_netpolicy::{Denial, Layer, Limits, Protocol, Record, Target, Verdict};

use crate::{assert_verdicts, decide, now, policy, rules, target, under_ceiling};

#[test]
fn an_empty_policy_allows_nothing_also_after_saving() {
    for text in [
        "",
        "# nothing\n",
        "{}",
        "allow: []",
        "allow:\n",
        "allow:\n  # - a.example.test\n",
    ] {
        for rules in [rules(text), rules(&policy(text).document().to_string())] {
            assert_verdicts(
                &rules,
                &[],
                &["a.example.test", "a.example.test:443", "192.0.2.1:80"],
            );
        }
    }
}

#[test]
fn a_wildcard_means_the_same_on_every_layer() {
    let allowing = rules("allow: ['*.example.test']");
    let denying = rules("{default: allow, deny: ['*.example.test']}");
    for (name, matches) in [
        ("a.example.test", true),
        ("a.b.example.test", true),
        ("A.Example.Test.", true),
        ("example.test", false),
        ("badexample.test", false),
        ("a.example.test.other.test", false),
    ] {
        for text in [
            name.into(),
            format!("{name}:443"),
            format!("{name}:80"),
            format!("https://{name}/"),
        ] {
            assert_eq!(decide(&allowing, &text).is_ok(), matches, "{text}");
            assert_eq!(decide(&denying, &text).is_err(), matches, "{text}");
        }
        let opened = allowing.ports_for(&name.parse().unwrap(), now());
        assert_eq!(!opened.is_empty(), matches, "{name}");
    }
}

#[test]
fn rules_open_only_their_ports_and_protocol() {
    let rules = rules(
        "allow: [a.test, 'b.test:443', 'c.test:8000-8002,22', {host: d.test, ports: [1, 65535]},
          203.0.113.0/24, '[2001:db8::1]:443', 'udp://t.test:123']",
    );
    assert_verdicts(
        &rules,
        &[
            "a.test:80",
            "a.test:443",
            "b.test:443",
            "c.test:8002",
            "c.test:22",
            "d.test:65535",
            "203.0.113.9:9999",
            "[2001:db8::1]:443",
            "udp://t.test:123",
            "t.test",
        ],
        &[
            "a.test:22",
            "udp://a.test:443",
            "b.test:80",
            "b.test:9999",
            "c.test:8003",
            "d.test:443",
            "udp://203.0.113.9:53",
            "[2001:db8::1]:80",
            "t.test:123",
        ],
    );
}

#[test]
fn a_deny_covers_both_protocols_and_only_a_bare_one_refuses_the_lookup() {
    let rules = rules("{default: allow, deny: [a.test, 'b.test:8443', 'udp://c.test']}");
    assert_verdicts(
        &rules,
        &["b.test", "b.test:80", "c.test", "c.test:53"],
        &[
            "a.test",
            "a.test:9",
            "udp://a.test:9",
            "b.test:8443",
            "udp://b.test:8443",
            "udp://c.test:53",
        ],
    );
}

#[test]
fn either_name_or_address_admits_and_either_denies() {
    let rules = rules("{allow: [a.test, 203.0.113.0/24], deny: [b.test, 198.51.100.0/24]}");
    assert_verdicts(
        &rules,
        &["a.test:443 at 192.0.2.1", "c.test:443 at 203.0.113.1"],
        &[
            "a.test:443 at 198.51.100.1",
            "b.test:443 at 203.0.113.1",
            "c.test",
            "c.test:443",
            "192.0.2.1:443",
        ],
    );
}

#[test]
fn a_host_header_with_an_allowed_address_does_not_admit_another_address() {
    let rules = rules("{allow: [203.0.113.0/24], deny: [203.0.113.9]}");
    assert_verdicts(
        &rules,
        &["http://203.0.113.1/ at 203.0.113.1"],
        &[
            "http://203.0.113.1/ at 192.0.2.1",
            "http://203.0.113.9/ at 203.0.113.1",
        ],
    );
}

#[test]
fn traffic_without_a_name_needs_a_port_spelt_out() {
    let rules = rules("allow: [a.test, 'db.test:5432', 'ssh.test:443']");
    assert_verdicts(&rules, &["tcp://db.test:5432", "tcp://ssh.test:443"], &[]);
    assert_eq!(
        decide(&rules, "tcp://a.test:443"),
        Err(Denial::Unnamed {
            rule: "a.test".into()
        })
    );
}

#[test]
fn the_default_admits_no_quic_that_would_bypass_a_name_rule() {
    let quic = "udp://a.test:443 at 192.0.2.1";
    assert!(decide(&rules("default: allow"), quic).is_ok());
    assert_eq!(
        decide(&rules("{default: allow, deny: [b.test]}"), quic),
        Err(Denial::Quic)
    );
    assert!(
        decide(
            &rules("{allow: ['udp://a.test:443'], deny: [b.test]}"),
            quic
        )
        .is_ok()
    );
}

#[test]
fn observe_relaxes_only_the_default() {
    let rules = under_ceiling(
        "{mode: observe, allow: [a.test, {host: api.test, methods: GET}], deny: [b.test]}",
        "{default: allow, deny: [c.test]}",
    );
    assert!(!decide(&rules, "a.test:443").unwrap().observed());
    assert!(decide(&rules, "other.test").unwrap().observed());
    assert!(decide(&rules, "a.test:22").unwrap().observed());
    assert_verdicts(
        &rules,
        &[],
        &[
            "b.test:443",
            "c.test:443",
            "10.0.0.1:80",
            "POST https://api.test/",
        ],
    );
}

#[test]
fn a_rule_ends_at_its_until() {
    let rules = under_ceiling(
        "allow: [{host: a.test, until: '2030-01-01T02:00:00+01:00'}]",
        "{default: allow, deny: [{host: b.test, until: 2031-01-01T00:00:00Z}]}",
    );
    let end = now() + TimeDelta::hours(1);
    assert_eq!(rules.next_expiry(now()), Some(end));
    assert_eq!(rules.next_expiry(end), Some(now() + TimeDelta::days(365)));
    for text in ["a.test", "a.test:443"] {
        assert!(
            rules
                .decide(&target(text), end - TimeDelta::nanoseconds(1))
                .is_ok()
        );
        assert_eq!(rules.decide(&target(text), end), Err(Denial::Default));
    }
    assert_eq!(rules.ports_for(&"a.test".parse().unwrap(), end), []);
}

#[test]
fn the_ceiling_caps_and_grants_nothing() {
    let rules = under_ceiling(
        "allow: [a.test, b.test, {host: in.test, internal: true}]",
        "{default: deny, allow: [{host: a.test, credential: k}, c.test, in.test],
          credentials: {k: {secret: k, as: bearer}}}",
    );
    assert_verdicts(
        &rules,
        &["in.test:443"],
        &["c.test:443", "in.test:443 at 10.0.0.1"],
    );
    assert_eq!(
        decide(&rules, "b.test:443").unwrap_err().rule(),
        "ceiling: default"
    );
    let permit = decide(&rules, "https://a.test/").unwrap();
    assert_eq!(
        (permit.credential(), permit.needs_inspection()),
        (None, false)
    );
}

#[test]
fn a_ceiling_states_its_default_and_is_enforced() {
    let saved = |text| policy(&policy(text).document().to_string());
    assert!(saved("default: deny").check_as_ceiling().is_ok());
    assert!(
        saved("include: open")
            .check_as_ceiling()
            .unwrap_err()
            .message()
            .contains("`default`")
    );
    assert!(
        saved("{default: deny, mode: observe}")
            .check_as_ceiling()
            .is_err()
    );
}

#[test]
fn limits_are_the_tighter_of_policy_and_ceiling() {
    let limits = |own, ceiling| under_ceiling(own, ceiling).limits();
    assert_eq!(
        limits("", ""),
        Limits {
            bandwidth: None,
            connections: 1024
        }
    );
    assert_eq!(limits("limits: {connections: 5000}", "").connections, 5000);
    assert_eq!(limits("", "limits: {connections: 5000}").connections, 1024);
    let lookups = |own, ceiling| under_ceiling(own, ceiling).lookups_per_second();
    let (many, few) = ("limits: {lookups: 9000}", "limits: {lookups: 50}");
    assert_eq!(
        [lookups(many, ""), lookups("", many), lookups(many, few)],
        [9000, 1000, 50]
    );
    assert_eq!(
        limits(
            "limits: {bandwidth: 2M/s, connections: 9}",
            "limits: {bandwidth: 1M, connections: 10}"
        ),
        Limits {
            bandwidth: Some(1 << 20),
            connections: 9
        },
    );
}

#[test]
fn a_record_parses_back_and_its_suggestion_admits_the_target() {
    let closed = rules("");
    for (layer, text) in [
        (Layer::Dns, "a.test"),
        (Layer::Tls, "a.test:8443 at 192.0.2.1"),
        (Layer::Tcp, "tcp://a.test:443 at 192.0.2.1"),
        (Layer::Udp, "udp://a.test:123 at 192.0.2.1"),
        (Layer::Kernel, "[2001:db8::1]:22"),
        (Layer::Http, "PUT https://a.test:8443/x%2Fy at 192.0.2.1"),
        (Layer::Tls, "a.test:443 at 10.0.0.1"),
    ] {
        let record = Record::of("sb", layer, &target(text), &decide(&closed, text));
        assert_eq!(record.verdict, Verdict::Deny);
        assert_eq!(record.to_target(), Some(target(text)));
        let mended = rules(&format!("allow:\n  - {}", record.suggestion.unwrap()));
        assert_verdicts(&mended, &[text], &[]);
    }
}

#[test]
fn a_record_holds_no_query_and_only_bounded_printable_text() {
    let request = |path: String| Target::Request {
        operation: None,
        tls: true,
        host: "a.test".parse().unwrap(),
        address: None,
        port: 443,
        method: "G\u{1b}T".into(),
        path,
    };
    assert_eq!(
        request("/a b\n\u{e9}?key=1".into()).to_string(),
        "G_T https://a.test/a%20b%0A%C3%A9"
    );
    assert!(request("/a".repeat(100_000)).to_string().len() < 2100);
}

#[test]
fn an_answer_is_handed_out_if_some_port_is_open_at_its_address() {
    let rules = rules(
        "{allow: [a.test, 'udp://t.test:123', '10.1.0.0/16:22'], deny: ['192.0.2.1:80', 192.0.2.2]}",
    );
    let answer = |name: &str, ip: &str| {
        rules.decide_answer(
            &name.parse().unwrap(),
            ip.parse::<std::net::IpAddr>().unwrap().into(),
            now(),
        )
    };
    assert!(answer("a.test", "192.0.2.1").is_ok());
    assert!(answer("t.test", "192.0.2.1").is_ok());
    assert!(answer("a.test", "10.1.0.1").is_ok());
    assert_eq!(
        answer("a.test", "192.0.2.2").unwrap_err().rule(),
        "192.0.2.2"
    );
    assert_eq!(answer("a.test", "10.2.0.1").unwrap_err().rule(), "internal");
    assert_eq!(
        rules.ports_for(&"t.test".parse().unwrap(), now()),
        [(Protocol::Udp, 123..=123)]
    );
}

#[test]
fn the_summary_shows_live_rules_and_no_secret_names() {
    let summary = rules(
        "{allow: [{host: a.test, credential: k}, {host: old.test, until: 2020-01-01T00:00:00Z}],
          credentials: {k: {secret: vault-key, as: bearer}}}",
    )
    .summary(now());
    assert_eq!(
        summary["allow"],
        serde_json::json!([{"host": "a.test", "credential": "k"}])
    );
    assert!(!summary.to_string().contains("vault-key"));
}
