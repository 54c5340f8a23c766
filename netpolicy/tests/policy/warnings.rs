//! Rules that are valid, and do not do what they seem to.

use postern_netpolicy::explain;

use crate::{assert_mentions, now, policy, rules};

fn warnings(text: &str) -> String {
    let warnings = policy(text).warnings_at(now());
    Vec::from_iter(warnings.iter().map(ToString::to_string)).join("\n")
}

#[test]
fn whatever_undoes_a_push_rule_is_named() {
    let beside = |other: &str| {
        warnings(&format!(
            "allow: [{{host: github.com, git: {{repos: acme/app, push: 'agent/**'}}}}, {other}]"
        ))
    };
    assert_eq!(beside("{host: github.com, methods: [GET]}"), "");
    for (other, way) in [
        ("{host: github.com, methods: [POST]}", "over HTTPS"),
        ("{host: '*.com', paths: ['/acme/**']}", "over HTTPS"),
        ("'github.com:22'", "github.com:22"),
        ("'ssh.github.com:443'", "ssh.github.com:443"),
    ] {
        assert_mentions(&beside(other), &["admits every push", way]);
    }
    let one_of_many = "allow:
  - {host: github.com, git: {repos: 'acme/*', push: 'agent/**'}}
  - {host: github.com, methods: [POST], paths: ['/acme/app.git/**']}";
    assert_mentions(&warnings(one_of_many), &["every push", "/acme/app.git"]);
}

#[test]
fn a_credential_cannot_go_to_a_database() {
    let text = "allow: [{host: 'db.example.test:5432', credential: db}]
credentials: {db: {secret: db, as: bearer}}";
    assert_mentions(&warnings(text), &["refuses PostgreSQL on port 5432"]);
}

#[test]
fn a_guests_loopback_is_not_the_hosts() {
    for host in ["localhost:11434", "127.0.0.1:11434"] {
        let text = format!("allow: ['{host}']");
        assert_mentions(&warnings(&text), &["host.postern.internal:11434"]);
        let explanation = explain(&rules(&text), host, now()).unwrap();
        assert!(!explanation.allowed && explanation.suggestion.is_none());
        assert_mentions(&explanation.to_string(), &["host.postern.internal:11434"]);
    }
    let own = policy("allow: ['host.postern.internal:11434']");
    assert!(own.has_internal_rules() && own.warnings().is_empty());
    let under_open = explain(
        &rules("default: allow"),
        "host.postern.internal:11434",
        now(),
    );
    assert_eq!(
        under_open.unwrap().suggestion.unwrap(),
        "host.postern.internal:11434"
    );
}
