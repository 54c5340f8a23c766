//! Methods, paths, credentials and upload limits.

use postern_netpolicy::{Denial, Policy};

use crate::{assert_mentions, assert_verdicts, decide, refusal, rules, target, under_ceiling};

const CREDENTIALS: &str = "credentials: {a: {secret: a, as: bearer}, b: {secret: b, as: bearer}}";

#[test]
fn stars_match_segments() {
    for (pattern, path, matches) in [
        ("/repos/acme/**", "/repos/acme", true),
        ("/repos/acme/**", "/repos/acme/", true),
        ("/repos/acme/**", "/repos/acme/a/b", true),
        ("/repos/acme/**", "/repos/%61cme/a", true),
        ("/repos/acme/**", "/repos/acme/a%2Fb", true),
        ("/repos/acme/**", "/repos/acme-evil/a", false),
        ("/repos/acme/**", "/repos/ACME/a", false),
        ("/repos/acme/**", "/repos%2Facme/a", false),
        ("/a/*", "/a/b", true),
        ("/a/*", "/a/", false),
        ("/a/*", "/a/b/c", false),
        ("/a/*", "/a/b%2fc", false),
        ("/a/**/z", "/a/z", true),
        ("/a/**/z", "/a/z/y/z", true),
        ("/a/**/z", "/a/z/y", false),
        ("/v*/*.json", "/v2/x.json", true),
        ("/v*/*.json", "/v2/x.jsonp", false),
        ("/p/acme%2Fapp", "/p/acme%2fapp", true),
        ("/p/acme%2Fapp", "/p/acme/app", false),
        ("/", "/", true),
        ("/", "/a", false),
    ] {
        let rules = rules(&format!("allow: [{{host: a.test, paths: '{pattern}'}}]"));
        assert_eq!(
            decide(&rules, &format!("https://a.test{path}")).is_ok(),
            matches,
            "{pattern} {path}"
        );
    }
}

#[test]
fn a_denied_path_is_denied_however_a_server_might_read_it() {
    let rules = rules("{allow: [a.test], deny: [{host: a.test, paths: [/admin/keys]}]}");
    for path in [
        "/admin/keys",
        "/admin%2Fkeys",
        "/%61dmin/keys",
        "/%2561dmin/keys",
        "//admin/keys/",
        "/Admin/KEYS",
        "/admin;x=1/keys",
    ] {
        let decision = decide(&rules, &format!("https://a.test{path}"));
        assert!(
            matches!(decision, Err(Denial::Rule { .. })),
            "{path}: {decision:?}"
        );
    }
    assert_verdicts(
        &rules,
        &["https://a.test/admin/keyset", "a.test:443", "a.test"],
        &[],
    );
}

#[test]
fn ambiguous_paths_are_malformed_only_where_requests_are_judged() {
    let rules = rules(&format!(
        "allow: [{{host: a.test, paths: '/ok/**'}}, {{host: b.test, credential: b}}]\n{CREDENTIALS}"
    ));
    for path in [
        "/ok/../x",
        "/ok/./x",
        "/ok/%2e%2E/x",
        "/ok/.%2e",
        "/ok/%252e%252e/x",
        "/ok/a%2F..%2Fx",
        "/ok/..;/x",
        "/ok/a\\b",
        "/ok/a%5cb",
        "/ok/%c0%ae",
        "/ok/%u002e",
        "/ok/%00",
    ] {
        assert!(
            decide(&rules, &format!("https://a.test{path}"))
                .unwrap_err()
                .is_malformed(),
            "{path}"
        );
        assert!(
            decide(&rules, &format!("https://b.test{path}")).is_ok(),
            "{path}"
        );
    }
    assert_verdicts(
        &rules,
        &[
            "https://a.test/ok/.well-known/a..b",
            "https://a.test/ok/100%25",
        ],
        &[],
    );
}

#[test]
fn an_http_rule_narrows_its_host_and_ports_whatever_else_allows_them() {
    for broader in [
        "default: allow\nallow: [",
        "allow: ['*.test:*', ",
        "allow: ['a.test:*', 'udp://a.test:443', 192.0.2.0/24, ",
    ] {
        let rules = rules(&format!("{broader}{{host: 'a.test:443', methods: [GET]}}]"));
        assert!(decide(&rules, "a.test:443").unwrap().restricts_requests());
        assert_verdicts(
            &rules,
            &["GET https://a.test/", "POST http://a.test/"],
            &[
                "POST https://a.test/ at 192.0.2.1",
                "HEAD https://a.test/",
                "tcp://a.test:443",
                "udp://a.test:443",
            ],
        );
    }
}

#[test]
fn the_end_of_an_http_rule_does_not_open_its_host() {
    let rules = rules(
        "{default: allow, allow: [{host: a.test, methods: GET, until: 2020-01-01T00:00:00Z}]}",
    );
    assert_verdicts(
        &rules,
        &[],
        &["GET https://a.test/", "POST https://a.test/", "a.test:443"],
    );
}

#[test]
fn the_suggestion_for_a_narrowed_host_admits_just_that_request() {
    let narrow = "{host: a.test, methods: GET}";
    let request = "POST https://a.test/x/**";
    let denial = decide(&rules(&format!("allow: [{narrow}]")), request).unwrap_err();
    let entry = denial.suggestion(&target(request)).unwrap();
    assert_verdicts(
        &rules(&format!("allow: [{narrow}, {entry}]")),
        &[request],
        &["POST https://a.test/x/y/z"],
    );
}

#[test]
fn a_credential_goes_only_to_its_own_rule_and_only_over_tls() {
    let rules = rules(&format!(
        "allow: [{{host: a.test, paths: '/in/**', credential: a}}, {{host: a.test, methods: GET}}]\n{CREDENTIALS}"
    ));
    let credential = |text| {
        decide(&rules, text)
            .unwrap()
            .credential()
            .map(|each| each.name.clone())
    };
    assert_eq!(credential("https://a.test/in/x").as_deref(), Some("a"));
    assert_eq!(credential("https://a.test/out"), None);
    assert_eq!(credential("http://a.test/in/x"), None);
    assert_eq!(credential("a.test:443"), None);
}

#[test]
fn only_credentials_and_http_rules_need_inspection() {
    let rules = under_ceiling(
        &format!("allow: ['*.test:*', {{host: 'k.test:443', credential: a}}]\n{CREDENTIALS}"),
        "{default: allow, deny: [{host: 'c.test:443', methods: DELETE}]}",
    );
    for (text, inspected) in [
        ("a.test:443", false),
        ("k.test:443", true),
        ("k.test:22", false),
        ("c.test:443", true),
    ] {
        assert_eq!(
            decide(&rules, text).unwrap().needs_inspection(),
            inspected,
            "{text}"
        );
    }
    assert_verdicts(
        &rules,
        &["tcp://c.test:22"],
        &[
            "DELETE https://c.test/",
            "tcp://c.test:443",
            "tcp://k.test:443",
        ],
    );
}

#[test]
fn rules_with_different_credentials_must_not_overlap() {
    for (first, second, overlap) in [
        ("host: a.test", "host: 'a.test:443'", true),
        ("host: '*.test'", "host: x.a.test", true),
        ("host: '*.test'", "host: '*.a.test'", true),
        (
            "host: '*.test', paths: /a/b/c",
            "host: a.test, paths: '/a/**'",
            true,
        ),
        (
            "host: a.test, paths: '/*/b'",
            "host: a.test, paths: '/a/*'",
            true,
        ),
        (
            "host: a.test, paths: '/**/b'",
            "host: a.test, paths: '/a*/**'",
            true,
        ),
        (
            "host: a.test, methods: GET",
            "host: a.test, paths: /a",
            true,
        ),
        ("host: '*.a.test'", "host: a.test", false),
        ("host: a.test", "host: 'a.test:8443'", false),
        (
            "host: a.test, methods: GET",
            "host: a.test, methods: POST",
            false,
        ),
        (
            "host: a.test, paths: '/a/**'",
            "host: a.test, paths: '/b/**'",
            false,
        ),
        (
            "host: a.test, paths: '/**/*.a'",
            "host: a.test, paths: '/**/*.b'",
            false,
        ),
        (
            "host: a.test, paths: '/*'",
            "host: a.test, paths: '/*/*'",
            false,
        ),
    ] {
        for (first, second) in [(first, second), (second, first)] {
            let text = |other| {
                format!(
                    "allow:\n- {{{first}, credential: a}}\n- {{{second}, credential: {other}}}\n{CREDENTIALS}"
                )
            };
            assert!(Policy::parse("p", text("a").as_bytes()).is_ok());
            if overlap {
                assert_mentions(
                    &refusal(text("b")),
                    &["`a`", "`b`", "policy.yaml:2", "policy.yaml:3"],
                );
            } else {
                assert!(
                    Policy::parse("p", text("b").as_bytes()).is_ok(),
                    "{first} and {second}"
                );
            }
        }
    }
}

#[test]
fn every_matching_upload_limit_applies_under_a_stable_key() {
    let limits = |rule: &str, text| {
        let rules = under_ceiling(
            &format!(
                "allow: [{{host: '*.test', max_upload: 2M}}, {{host: a.test, methods: POST, {rule}}}]"
            ),
            "{default: allow, allow: [{host: '*.test', max_upload: 1G}]}",
        );
        let permit = decide(&rules, text).unwrap();
        permit
            .upload_limits()
            .iter()
            .map(|limit| (limit.key.clone(), limit.bytes))
            .collect::<Vec<_>>()
    };
    let [wide, ceiling] = [
        ("*.test".to_string(), 2 << 20),
        ("ceiling: *.test".into(), 1 << 30),
    ];
    assert_eq!(
        limits("max_upload: 1K", "a.test:443"),
        [wide.clone(), ceiling.clone()]
    );
    for (rule, bytes) in [
        ("max_upload: 1K", 1024),
        ("name: renamed, max_upload: 5", 5),
    ] {
        let own = ("POST a.test".to_string(), bytes);
        assert_eq!(
            limits(rule, "POST https://a.test/"),
            [wide.clone(), own, ceiling.clone()]
        );
    }
}
