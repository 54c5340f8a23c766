//! A file that cannot be read as meant is refused with the cause and the remedy.

use postern_netpolicy::Policy;

use crate::{assert_mentions, refusal};

#[test]
fn an_error_shows_the_place_the_line_and_a_suggestion() {
    assert_eq!(
        refusal("allow:\n  - host: a.test\n    method: [GET]\n"),
        "policy.yaml:3:5: unknown key `method` in a rule\n  \
         3 |     method: [GET]\n    \
         |     ^\n  \
         help: did you mean `methods`?"
    );
}

#[test]
fn a_bad_entry_gets_its_fix_spelt_out() {
    for (entry, expected) in [
        ("*.example.test", &["\"*.example.test\""][..]),
        ("[2001:db8::1]:443", &["\"[2001:db8::1]:443\""]),
        ("[2001:db8::1]", &["needs quotes"]),
        (
            "https://api.example.test/v1",
            &["host: \"api.example.test:443\"", "paths: [\"/v1/**\"]"],
        ),
        ("api.example.test/v1", &["paths: [\"/v1/**\"]"]),
        ("https://192.0.2.0/24", &["has a path"]),
        ("https://a.test?x=1", &["'?'"]),
        ("https://me:pw@a.test", &["user name or password"]),
        ("a.test:0", &["1 to 65535"]),
        ("a.test:70000", &["1 to 65535"]),
        ("a.test:90-80", &["not a port"]),
        ("a.test: 443", &["no space after the colon"]),
        ("192.0.2.77/24", &["`192.0.2.0/24`", "`192.0.2.77/32`"]),
        ("192.0.2.0/33", &["0 to 32"]),
        ("192.0.2.0/", &["prefix length"]),
        ("192.0.2.010", &["192.0.2.8"]),
        ("192.0.2.1-192.0.2.9", &["no IPv4 address"]),
        ("192.0.2.1-9", &["prefix length"]),
        ("any", &["default: deny"]),
        ("{host: a.test, paths: '/a,/b'}", &["[/a, /b]"]),
        ("192.0.2.*", &["192.0.2.0/24"]),
        ("443", &["ambiguous address"]),
        (".example.test", &["\"*.example.test\""]),
        ("api.example.*", &["misplaced `*`"]),
        ("'*'", &["default: allow"]),
        ("a.test, b.test", &["line of its own"]),
        ("a.test,b.test", &["','"]),
        ("a.test#why", &["'#'"]),
        ("“a.test”", &["plain quotes"]),
        ("my–host.test", &["plain quotes and hyphens"]),
        ("!a.test", &["under `deny`"]),
        ("ftp://a.test", &["unknown scheme"]),
        ("udp://a.test", &["needs a port"]),
        ("", &["found nothing"]),
        ("{name: x}", &["`host` is missing"]),
        ("{host: a.test, methods: []}", &["`methods` is empty"]),
        ("{host: a.test, paths: }", &["`paths` is empty"]),
        ("{host: a.test, methods: [PSOT]}", &["did you mean `POST`"]),
        ("{host: a.test, methods: 'GET, POST'}", &["[GET, HEAD]"]),
        ("{host: a.test, paths: v1}", &["start with a slash"]),
        ("{host: a.test, paths: '/a?b=1'}", &["query"]),
        ("{host: a.test, paths: '/a**'}", &["between slashes"]),
        ("{host: a.test, paths: '/a/../b'}", &["dot segment"]),
        ("{host: a.test, paths: '/%2A'}", &["encoded `*`"]),
        ("{host: a.test, internal: yes}", &["`true` or `false`"]),
        (
            "{host: a.test, until: 2027-03-01}",
            &["2027-03-01T00:00:00Z"],
        ),
        ("{host: a.test, until: }", &["found nothing"]),
        ("{host: a.test, max_upload: 1MB}", &["powers of 1024"]),
        ("{host: a.test, max_upload: 99999999T}", &["not a size"]),
        ("{host: 'a.test:1', ports: 2}", &["`ports` cannot"]),
        ("{host: 'udp://a.test:1', methods: GET}", &["UDP"]),
        ("{host: 192.0.2.1, credential: k}", &["needs a host name"]),
        ("{host: a.test, credential: k}", &["unknown credential `k`"]),
        ("{host: a.test, name: default}", &["another name"]),
        ("{host: a.test, git: {push: main}}", &["`repos` is missing"]),
        (
            "{host: a.test, git: {repos: 'https://a.test/a/b'}}",
            &["`acme/app`"],
        ),
        (
            "{host: a.test, git: {repos: a/b, push: 'a**'}}",
            &["\"agent/**\""],
        ),
        (
            "{host: a.test, git: {repos: a/b, delete: true}}",
            &["needs `push`"],
        ),
        (
            "{host: a.test, git: {repos: a/b}, methods: GET}",
            &["rule of its own"],
        ),
    ] {
        let message = refusal(format!("allow:\n  - {entry}\n"));
        assert_mentions(&message, expected);
        assert_mentions(&message, &["policy.yaml:2:"]);
    }
}

#[test]
fn nothing_unknown_or_repeated_is_ignored() {
    for (text, expected) in [
        ("deny_otu: [a.test]", "did you mean `deny`"),
        ("{\"deny_otu\": []}", "unknown key `deny_otu`"),
        ("Allow: [a.test]", "did you mean `allow`"),
        ("deny: [a.test]\ndeny: [b.test]", "`deny` is repeated"),
        ("allow: []\n---\ndeny: [a.test]", "second YAML document"),
        ("allow: [{<<: {host: a.test}}]", "merge keys"),
        ("- a.test", "expected a policy"),
        ("deny:\n  a.test\n  b.test", "line of its own"),
        ("deny:\n  -a.test", "space after the dash"),
        ("deny:\n  - a.test\n    - b.test", "line of its own"),
        ("deny:\n\t- a.test", "replace each tab with spaces"),
        (
            "deny:\n  - host: a.test\n\tmethods: GET",
            "replace each tab with spaces",
        ),
        ("deny: [*.a.test, b.test]", "\"*.a.test\""),
        ("deny:\n\u{a0}\u{a0}- a.test", "no-break space"),
        ("default: block", "`allow`, `ask` or `deny`"),
        ("default:", "found nothing"),
        ("version: 2", "reads version 1"),
        ("limits: {connections: 0}", "1 to 65535"),
        ("limits: {lookups: 0}", "not a number of lookups"),
        ("limits: {bandwidth: 10Mbit}", "not a size"),
        (
            "deny: [{host: a.test, internal: true}]",
            "no meaning in a deny rule",
        ),
        ("include: [opnai]", "did you mean `openai`"),
        ("credentials: {k: {secret: s}}", "as: bearer"),
        (
            "credentials: {k: {secret: s, as: bearer, env: A=B}}",
            "variable",
        ),
        (
            "credentials: {k: {secret: s, as: bearer}, k: {secret: t, as: bearer}}",
            "`k` is repeated",
        ),
        ("tests: [deny: PUSH https://a.test/a/b]", "acme/app main"),
        (
            "tests: [{allow: a.test, deny: b.test}]",
            "one of `allow`, `ask` and `deny`",
        ),
        ("allow: []\n\0deny: [a.test]", "U+0000"),
        ("# note\u{2028}deny: [a.test]", "U+2028"),
    ] {
        assert_mentions(&refusal(text), &[expected]);
    }
}

#[test]
fn other_encodings_are_named() {
    assert_mentions(
        &refusal(b"allow:\n  - b\xfccher.test"),
        &["policy.yaml:2:6", "UTF-8"],
    );
    assert_mentions(&refusal(b"\xff\xfe\0\0a\0\0\0"), &["UTF-32"]);
    assert_mentions(&refusal(b"\xff\xfea\0b"), &["UTF-16"]);
}

#[test]
fn an_error_is_short_and_safe_to_print() {
    let long = format!("allow: [{}\"\\e[2J\"]", "a.test, ".repeat(10_000));
    for message in [refusal(long), refusal("allow: \u{1b}[2J")] {
        assert!(
            message.len() < 600 && !message.contains('\u{1b}'),
            "{message}"
        );
    }
}

#[test]
fn a_damaged_file_is_refused_or_read_consistently() {
    let sample = include_bytes!("../../../policies/examples/coding-agent.yaml");
    let mut random = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..2000 {
        let mut bytes = sample.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let marks = [
                "*", "&", "[", "]", "{", ":", "/", "%", "\"", "\n", "\t", " ", "-", ".", "é", "|",
                "",
            ];
            bytes.splice(
                at..at + random.usize(0..2),
                random.choice(marks).unwrap().bytes(),
            );
        }
        match Policy::parse("p", &bytes) {
            Ok(read) => {
                accepted += 1;
                assert_eq!(
                    crate::policy(&read.document().to_string()).document(),
                    read.document()
                );
            }
            Err(error) => assert!(error.position().is_some(), "{error}"),
        }
    }
    assert!(accepted > 100);
}

#[test]
fn a_deny_rule_that_denies_less_than_it_seems_gets_a_warning() {
    for (rule, expected) in [
        ("'https://a.test/'", "not plain HTTP"),
        ("{host: a.test, paths: '/users/{id}'}", "no placeholders"),
    ] {
        let warnings = crate::policy(&format!("deny: [{rule}]")).warnings();
        assert_mentions(&warnings[0].message, &[expected]);
    }
}
