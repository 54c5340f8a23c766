//! Spellings of hosts, and internal addresses. Nothing here touches the network.

use postern_netpolicy::{Denial, Destination, Host, Hostname};

use crate::{assert_verdicts, decide, now, rules, target};

const PRIVATE: [&str; 15] = [
    "10.0.0.1",
    "172.31.255.255",
    "192.168.0.1",
    "127.0.0.1",
    "0.0.0.0",
    "100.64.0.1",
    "224.0.0.1",
    "255.255.255.255",
    "::1",
    "::",
    "fd00::1",
    "ff02::1",
    "::ffff:10.0.0.1",
    "64:ff9b::a00:1",
    "2002:a00:1::1",
];
const LINK_LOCAL: [&str; 7] = [
    "169.254.169.254",
    "::ffff:169.254.169.254",
    "64:ff9b::a9fe:a9fe",
    "fe80::1",
    "fd00:ec2::254",
    "100.100.100.200",
    "168.63.129.16",
];

#[test]
fn every_spelling_of_an_address_is_that_address() {
    let rules = rules("{default: allow, deny: [203.0.113.0/24]}");
    for text in [
        "203.0.113.9",
        "203.0.113.9.",
        "3405803785",
        "0xCB007109",
        "0313.0.0161.011",
        "203.0.28937",
        "203.28937",
        "0xcb.0x0.0x71.0x9",
        "[::ffff:203.0.113.9]",
        "[::FFFF:cb00:7109]",
        "２０３。０。１１３。９",
    ] {
        assert_eq!(
            text.parse(),
            Ok(Host::Address([203, 0, 113, 9].into())),
            "{text}"
        );
        assert!(text.parse::<Hostname>().is_err(), "{text}");
        assert_verdicts(
            &rules,
            &[],
            &[&format!("{text}:443"), &format!("http://{text}/")],
        );
    }
}

#[test]
fn every_spelling_of_a_name_is_that_name() {
    for text in [
        "bücher.test",
        "BÜCHER.Test.",
        "bu\u{308}cher.test",
        "XN--BCHER-KVA.test",
        "bücher。test",
    ] {
        assert_eq!(
            text.parse::<Hostname>().unwrap().as_str(),
            "xn--bcher-kva.test"
        );
    }
}

#[test]
fn what_is_no_host_is_refused() {
    let (long_label, long_name) = ("a".repeat(64), "a.".repeat(127) + "a");
    for text in [
        "",
        ".",
        "a..test",
        "a.test..",
        "a b.test",
        "a.test\0.b.test",
        "a.test/b",
        "u@a.test",
        "a%2etest",
        "*.test",
        "256.0.0.1",
        "1.2.3.4.5",
        "4294967296",
        "08.0.0.1",
        "a.1",
        "[192.0.2.1]",
        "fe80::1%eth0",
        "a／b.test",
        &long_label,
        &long_name,
    ] {
        assert!(text.parse::<Host>().is_err(), "{text:?}");
    }
}

#[test]
fn a_denied_range_stays_denied_through_translation() {
    let rules = rules("{default: allow, deny: ['::ffff:203.0.113.0/120']}");
    assert_verdicts(
        &rules,
        &["[64:ff9b::192.0.2.1]:443"],
        &[
            "203.0.113.9:443",
            "a.test:443 at ::ffff:203.0.113.9",
            "[64:ff9b::203.0.113.9]:443",
            "[2002:cb00:7109::1]:443",
        ],
    );
}

#[test]
fn an_ipv4_allow_list_leaves_ipv6_closed() {
    assert_verdicts(
        &rules("allow: [0.0.0.0/0]"),
        &["192.0.2.1:443"],
        &["[2001:db8::1]:443"],
    );
}

#[test]
fn internal_addresses_stay_closed_under_every_broad_permission() {
    for text in [
        "default: allow",
        "mode: observe",
        "allow: [0.0.0.0/0, '::/0']",
        "allow: [a.test, 8.0.0.0/6]",
    ] {
        for address in PRIVATE.iter().chain(&LINK_LOCAL) {
            let decision = decide(&rules(text), &format!("a.test:443 at {address}"));
            assert!(
                matches!(decision, Err(Denial::Internal { .. })),
                "{text}, {address}: {decision:?}"
            );
        }
    }
}

#[test]
fn internal_true_opens_its_own_ports_and_never_link_local() {
    let rules = rules("{default: allow, allow: [{host: 'a.test:443', internal: true}]}");
    for address in PRIVATE {
        let at = |place| format!("{place} at {address}");
        assert_verdicts(
            &rules,
            &[&at("a.test:443")],
            &[&at("a.test:80"), &at("b.test:443")],
        );
    }
    for address in LINK_LOCAL {
        let text = format!("a.test:443 at {address}");
        assert_eq!(
            decide(&rules, &text)
                .unwrap_err()
                .suggestion(&target(&text)),
            None
        );
    }
}

#[test]
fn a_range_inside_the_internal_ones_opens_itself() {
    let rules = rules("allow: ['10.1.0.0/16:443', 169.254.1.1, 'fd00::/8']");
    assert!(rules.policy().has_internal_rules());
    assert_verdicts(
        &rules,
        &["10.1.2.3:443", "169.254.1.1:80", "[fd12::1]:22"],
        &["10.1.2.3:80", "10.2.0.1:443"],
    );
}

#[test]
fn the_hosts_own_public_address_is_internal() {
    let own = Destination {
        ip: [203, 0, 113, 254].into(),
        host_owned: true,
    };
    let opens = |text| {
        rules(text)
            .decide(&target("a.test:443").at(own), now())
            .is_ok()
    };
    assert!(!opens("default: allow"));
    assert!(!opens("allow: [a.test, 203.0.113.0/24]"));
    assert!(opens("allow: [203.0.113.254]"));
    assert!(opens("allow: [{host: a.test, internal: true}]"));
}
