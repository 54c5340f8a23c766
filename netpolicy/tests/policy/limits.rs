//! Large policies load, and what is past a stated limit is refused.

use std::fmt::Write;
use std::net::Ipv4Addr;

use postern_netpolicy::Policy;

use crate::{assert_mentions, assert_verdicts, decide, now, refusal, rules};

#[test]
fn a_hundred_thousand_rules_load_and_decide() {
    let mut text =
        "credentials: {k0: {secret: s, as: bearer}, k1: {secret: s, as: bearer}}\nallow:\n"
            .to_string();
    for n in 0..25_000_u32 {
        let range = Ipv4Addr::from(0x1400_0000 + (n << 8));
        let http = format!(
            "{{host: api.test, paths: '/r{n}/**', credential: k{}}}",
            n % 2
        );
        writeln!(text, "- h{n}.test\n- '*.w{n}.test'\n- {range}/24\n- {http}").unwrap();
    }
    let rules = rules(&text);
    assert_eq!(rules.policy().rule_count(), 100_000);
    assert_eq!(rules.policy().warnings(), []);
    assert_eq!(rules.kernel_plan(now()).admit.len(), 25_000);
    assert_verdicts(
        &rules,
        &["h24999.test:443", "a.b.w77.test:80", "20.0.9.9:22"],
        &[
            "h25000.test:443",
            "w77.test:80",
            "21.0.0.1:22",
            "https://api.test/r25000",
        ],
    );
    assert_eq!(
        decide(&rules, "https://api.test/r777/x")
            .unwrap()
            .credential()
            .unwrap()
            .name,
        "k1"
    );
}

#[test]
fn size_nesting_and_list_lengths_are_bounded() {
    assert_mentions(
        &refusal(vec![b'#'; Policy::MAX_BYTES + 1]),
        &["at most 32 MiB"],
    );
    for opening in ["[", "{a: ", "- "] {
        assert_mentions(
            &refusal(opening.repeat(100_000)),
            &["nested more than 16 deep"],
        );
    }
    assert_mentions(
        &refusal(format!("allow:\n{}", "- a\n".repeat(250_001))),
        &["at most 250000 rules"],
    );
    let paths = "/a, ".repeat(257);
    assert_mentions(
        &refusal(format!("allow: {{host: a.test, paths: [{paths}]}}")),
        &["more than 256 paths"],
    );
}

#[test]
fn aliases_cannot_multiply() {
    let mut text = "a0: &a0 [x]\n".to_string();
    for level in 1..40 {
        writeln!(
            text,
            "a{level}: &a{level} [{}]",
            format!("*a{}, ", level - 1).repeat(9)
        )
        .unwrap();
    }
    assert_mentions(&refusal(text), &["aliases expand to more than 4 MiB"]);
    assert_mentions(&refusal("allow: &a [*a]"), &["alias"]);
}
