//! Files as people save them give the same policy.

use postern_netpolicy::Policy;

use crate::policy;

const CLEAN: &str = "# bücher\ndefault: deny\nallow:\n  - a.example.test\n  - host: b.example.test\n    methods: [GET]\ndeny:\n  - 192.0.2.0/24\n";

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn encodings_and_white_space_change_nothing() {
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let json = serde_json::to_string_pretty(&policy(CLEAN).document()).unwrap();
    let variants: [Vec<u8>; _] = [
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        utf16(CLEAN, u16::to_be_bytes),
        windows.into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace('\n', "  \n\n").into(),
        CLEAN.replace('\n', "\t\n").into(),
        CLEAN.trim_end().into(),
        format!("---\n{CLEAN}...\n").into(),
        format!("{CLEAN}---\n").into(),
        json.replace("  ", "\t").into(),
        json.replace(": ", ":\t").into(),
        json.replace('/', "\\/").into(),
        json.into(),
    ];
    for bytes in variants {
        let read = Policy::parse("p", &bytes).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(read.document(), policy(CLEAN).document(), "{bytes:?}");
    }
}

#[test]
fn other_spellings_of_a_rule_are_that_rule() {
    for (written, meant) in [
        ("[API.Example.Test.]", "[api.example.test]"),
        ("[' api.example.test ']", "[api.example.test]"),
        ("api.example.test", "[api.example.test]"),
        ("{host: api.example.test}", "[api.example.test]"),
        ("[a.test, A.TEST, a.test.]", "[a.test]"),
        ("[https://api.example.test]", "['api.example.test:443']"),
        ("[HTTPS://api.example.test/]", "['api.example.test:443']"),
        (
            "['http://api.example.test:8080/']",
            "['api.example.test:8080']",
        ),
        ("['https://[2001:DB8:0::1]/']", "['[2001:db8::1]:443']"),
        ("['https://*.Bücher.test.']", "['*.xn--bcher-kva.test:443']"),
        ("[192.0.2.1/32]", "[192.0.2.1]"),
        ("['::ffff:192.0.2.1']", "[192.0.2.1]"),
        ("['2001:db8::/32:443']", "['[2001:db8::/32]:443']"),
        ("[{host: a.test, ports: [82, 80, 81]}]", "['a.test:80-82']"),
        (
            "[{host: a.test, methods: get, paths: /a}]",
            "[{host: a.test, methods: [GET], paths: [/a]}]",
        ),
        (
            "[{host: a.test, max_upload: 1 MiB}]",
            "[{host: a.test, max_upload: 1048576}]",
        ),
        (
            "[{host: a.test, methods: &m [GET]}, {host: b.test, methods: *m}]",
            "[{host: a.test, methods: GET}, {host: b.test, methods: GET}]",
        ),
    ] {
        let document = |list| policy(&format!("allow: {list}")).document();
        assert_eq!(document(written), document(meant), "{written}");
    }
}

#[test]
fn json_escapes_are_read_as_json_means_them() {
    let escaped = policy(r#"{"allow": [{"name": "\ud83d\ude80 caf\u00e9", "host": "a.test"}]}"#);
    assert_eq!(escaped.document()["allow"][0]["name"], "\u{1f680} café");
}
