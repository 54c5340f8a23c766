//! A `*` within a label of a host.

use postern_netpolicy::diff;

use crate::{assert_mentions, assert_verdicts, now, policy, refusal, rules};

#[test]
fn past_the_start_a_star_stays_within_its_label() {
    let text = "allow: ['*-Models.cloud.example.test.', 'store.*.cloud.example.test', '*.db.*.example.test']
deny: ['cn-*.cloud.example.test']";
    for rules in [rules(text), rules(&policy(text).document().to_string())] {
        assert_verdicts(
            &rules,
            &[
                "eu-models.cloud.example.test:443",
                "store.eu.cloud.example.test",
                "a.b.db.eu.example.test:443",
            ],
            &[
                "a.eu-models.cloud.example.test:443",
                "models.cloud.example.test:443",
                "cn-models.cloud.example.test",
                "store.cloud.example.test:443",
                "store.a.b.cloud.example.test:443",
                "db.eu.example.test:443",
                "eu-models.cloud.example.test.evil.test:443",
            ],
        );
    }
}

#[test]
fn a_star_needs_a_domain_after_it() {
    for host in [
        "*example.test",
        "example.*",
        "192.0.2.*",
        "a**.example.test",
        "a.*",
    ] {
        assert_mentions(&refusal(format!("allow: ['{host}']")), &["misplaced `*`"]);
    }
    let many = Vec::from_iter((0..1001).map(|n| format!("'h{n}-*.example.test'")));
    assert_mentions(
        &refusal(format!("allow: [{}]", many.join(", "))),
        &["at most 1000"],
    );
}

#[test]
fn a_leading_dot_is_told_of_both_entries() {
    let advice = refusal("allow: [.example.test]");
    assert_mentions(&advice, &["`example.test`", "\"*.example.test\""]);
}

#[test]
fn patterns_that_can_meet_cannot_have_two_credentials() {
    let with = |second: &str| {
        format!(
            "allow: [{{host: 'eu-*.example.test', credential: a}}, {{host: '{second}', credential: b}}]
credentials: {{a: {{secret: a, as: bearer}}, b: {{secret: b, as: bearer}}}}"
        )
    };
    for host in [
        "*-models.example.test",
        "eu-1.example.test",
        "*.example.test",
        "*.test",
    ] {
        assert_mentions(&refusal(with(host)), &["overlapping rules"]);
    }
    for host in [
        "us-*.example.test",
        "us-1.example.test",
        "*.eu-1.example.test",
    ] {
        policy(&with(host));
    }
}

#[test]
fn the_tools_know_them() {
    let shadowed = policy("allow: ['*.example.test', 'eu-*.example.test']").warnings();
    assert_mentions(&shadowed[0].message, &["`eu-*.example.test` is shadowed"]);
    let change = diff(
        &rules("allow: []"),
        &rules("allow: ['eu-*.example.test']"),
        now(),
    );
    assert_mentions(&change.to_string(), &["Opens", "eu-*.example.test:80,443"]);
}
