//! What may be stored reads back as the same policy.

use fastrand::Rng;
use postern_netpolicy::{Policy, Rules};
use serde_json::{Value, json};

use crate::model::{Model, random_target};
use crate::{assert_mentions, assert_verdicts, decide, now, policy, rules};

/// Text that a writer has to escape, or that a reader trims or takes for something else.
const AWKWARD: [&str; 22] = [
    "a",
    "B",
    ".git",
    ",",
    "\"",
    "'",
    "é",
    "\u{1f680}",
    "\u{200b}",
    "\u{2028}",
    "\u{a0}",
    "%2F",
    "%2c",
    "null",
    "~",
    ";",
    "*",
    "/",
    ".",
    "İ",
    "$",
    "{",
];

fn awkward(random: &mut Rng) -> String {
    let piece = |_| AWKWARD[random.usize(..AWKWARD.len())];
    (0..3).map(piece).collect()
}

fn awkward_rule(random: &mut Rng) -> Value {
    let hosts = [
        "a.test",
        "*.bücher.test",
        "ALL.",
        "[::ffff:192.0.2.1]:1,3-5",
    ];
    let mut rule = json!({ "host": hosts[random.usize(..hosts.len())] });
    let text = awkward(random);
    match random.u8(..5) {
        0 => rule["name"] = json!(text),
        1 => rule["paths"] = json!([format!("/{text}"), "/x"]),
        2 => rule["git"] = json!({ "repos": format!("r{text}") }),
        3 => rule["git"] = json!({ "repos": "r.git.git", "push": format!("b{text}") }),
        _ => rule["until"] = json!(format!("2031-01-01T00:00:00.{}+09:00", random.u64(..))),
    }
    rule
}

/// With each character beyond ASCII escaped, which lets in those that a file may not hold.
fn ascii_json(value: &Value) -> String {
    let escape = |c: char| match u8::try_from(c) {
        Ok(byte) if byte.is_ascii() => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    value.to_string().chars().map(escape).collect()
}

#[track_caller]
fn restored(policy: &Policy) -> Policy {
    Policy::restore("stored", policy.text().clone()).unwrap()
}

#[test]
fn whatever_parses_within_the_limits_can_be_stored_and_reads_back_alike() {
    let mut accepted = 0;
    for mut random in (0..3000).map(Rng::with_seed) {
        let rule = ascii_json(&awkward_rule(&mut random));
        let value = ascii_json(&json!(format!("{} {{secret}}", awkward(&mut random))));
        let credential = if random.u8(..4) == 0 {
            format!("credentials: {{k: {{secret: s, as: header, header: X, value: {value}}}}}")
        } else {
            String::new()
        };
        let text = format!("include: github\nallow: [&r {rule}, *r]\n{credential}");
        let Ok(policy) = Policy::parse("random", text.as_bytes()) else {
            continue;
        };
        policy
            .check_storable()
            .unwrap_or_else(|error| panic!("{error}\n{text}"));
        assert_eq!(restored(&policy).document(), policy.document(), "{text}");
        accepted += 1;
    }
    assert!(accepted > 1000, "{accepted}");
}

#[test]
fn a_restored_policy_decides_as_the_original() {
    for mut random in (0..200).map(Rng::with_seed) {
        let original = policy(&Model::random(&mut random).text());
        original.check_storable().unwrap();
        let again = Rules::from(restored(&original));
        let original = Rules::from(original);
        for target in (0..100).map(|_| random_target(&mut random)) {
            assert_eq!(
                original.decide(&target, now()),
                again.decide(&target, now())
            );
        }
    }
}

#[test]
fn a_policy_that_outgrows_the_limits_when_written_is_refused_but_opens_if_stored() {
    let mut text = format!(
        "allow:\n- {{host: a.test, name: &n '{}'}}\n",
        ",".repeat(200)
    );
    text.extend((0..10_100).map(|n| format!("- {{host: h{n}.test, name: *n}}\n")));
    let policy = policy(&text);
    let refusal = policy.check_storable().unwrap_err().to_string();
    assert_mentions(&refusal, &["written out", "2000000 commas"]);
    assert_verdicts(
        &restored(&policy).into(),
        &["h10099.test:443"],
        &["b.test:443"],
    );
}

#[test]
fn a_stand_in_denies_everything_and_names_the_policy() {
    assert!(Policy::restore("team", r#"{"allow": ["a.te"#.into()).is_err());
    let damaged = Rules::from(Policy::damaged("team", "cut short".into()));
    for target in ["a.test", "192.0.2.1:443", "https://a.test/"] {
        let denial = decide(&damaged, target).unwrap_err();
        assert_mentions(&denial.to_string(), &["`team` is damaged"]);
    }
    assert!(damaged.kernel_plan(now()).admit.is_empty());
}

#[test]
fn an_inherited_policy_admits_what_it_did_at_the_source_and_no_more() {
    let own = || rules("default: allow\nallow: [10.0.0.0/8]");
    let observing = policy("mode: observe\ndeny: [b.test]");
    let copy = own().inheriting(observing.into());
    assert_verdicts(&copy, &["a.test:443"], &["b.test:443", "10.0.0.1:443"]);
}
