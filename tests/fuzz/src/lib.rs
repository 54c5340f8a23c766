//! Fuzz targets for the parsers that read a guest's bytes. Each panics if a property breaks.

mod ingress;
mod volume;
mod worker;

use std::sync::LazyLock;

use postern_broker::fuzzing as broker;
use postern_netpolicy::{Layer, Policy, Record, Rules, fuzzing as netpolicy, learn};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: Vec<Vec<u8>>,
}

static RULES: LazyLock<Rules> = LazyLock::new(|| {
    let text = "
allow:
  - '*.example.test'
  - {host: a.test, paths: ['/open/**', '/x/*/y']}
  - {host: a.test, git: {repos: 'acme/*', push: 'agent/**'}}
deny: [{host: a.test, paths: '/open/secret/**'}]";
    Policy::parse("fuzz", text.as_bytes())
        .expect("a valid policy")
        .into()
});

pub fn targets() -> [Target; 12] {
    let id = "a".repeat(40);
    let command = format!("{id} {id} refs/heads/agent/x\0 report-status side-band-64k");
    let tls = [
        &b"\x16\x03\x01\x00\x3e\x01\x00\x00\x3a\x03\x03"[..],
        &[7; 32],
        b"\x00\x00\x02\x13\x01\x01\x00\x00\x0f\x00\x00\x00\x0b\x00\x09\x00\x00\x06a.test",
    ];
    let ipv4 = b"\x45\0\0\x28\0\0\0\0\x40\x06\0\0\xc0\0\0\x02\xc0\0\x02\x01\x9c\x40\x01\xbb\0\0\0\0\0\0\0\0\x50\x02\0\0\0\0\0\0";
    let ipv6 = [
        &b"\x60\0\0\0\0\x10\0\x40"[..],
        &[0x20; 32],
        b"\x11\0\0\0\0\0\0\0\x9c\x40\0\x35\0\x08\0\0",
    ];
    let requests: [&[u8]; 7] = [
        b"GET / HTTP/1.1\r\nHost: 4-3\r\n\r\n",
        b"GET https://a.test#x HTTP/1.1\r\n\r\n",
        b"POST /open/a%2Fb?key=1;x HTTP/1.1\r\nHost: a.test:443\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\na\r\n0\r\nA: b\r\n\r\n",
        b"PUT https://a.test/open/secret;x/%2e%2e HTTP/1.1\r\nContent-Length: 1\r\nConnection: upgrade, te\r\nUpgrade: websocket\r\n\r\naGET / HTTP/1.0\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: -a.test\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: any\r\n\r\n",
        b"POST /acme/app/git-receive-pack HTTP/1.1\r\nHost: a.test\r\nAuthorization: AWS4-HMAC-SHA256 Credential=k/1/r/s3/aws4_request\r\nX-Amz-Meta: 1\r\n\r\n",
    ];
    [
        Target {
            name: "opening",
            run: |bytes| broker::opening(bytes, cut(bytes)),
            seeds: vec![
                tls.concat(),
                b"GET / HTTP/1.1\r\n".into(),
                b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
                [&b"\xc0\0\0\0\x01\x08"[..], &[0; 1200]].concat(),
            ],
        },
        Target {
            name: "requests",
            run: request,
            seeds: requests.map(Vec::from).into(),
        },
        Target {
            name: "push",
            run: |bytes| broker::push(bytes, cut(bytes)),
            seeds: vec![format!("0034shallow {id}{:04x}{command}0000PACK", command.len() + 4).into()],
        },
        Target {
            name: "dns",
            run: dns,
            seeds: vec![b"\0\x01\x01\0\0\x01\0\0\0\0\0\x01\x01a\x07example\x04test\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0".into()],
        },
        Target {
            name: "packet",
            run: |bytes| _ = std::hint::black_box(netpolicy::parse_packet(bytes)),
            seeds: vec![ipv4.into(), ipv6.concat()],
        },
        Target {
            name: "mcp",
            run: |bytes| broker::mcp(bytes, cut(bytes)),
            seeds: [
                r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"get_\u0061","arguments":{"a":[1e3]}}}"#,
                r#"[{"jsonrpc":"2.0","method":"notifications/cancelled"},{"jsonrpc":"2.0","id":"a","result":null}]"#,
                r#"{"id":1,"result":{"tools":[{"name":"get"},{"name":"delete"}]}}"#,
                ": ping\r\nevent: endpoint\r\ndata: /messages?a=1\r\n\r\ndata: {\ndata:}\n\n",
            ].map(Vec::from).into(),
        },
        Target {
            name: "graphql",
            run: |bytes| _ = broker::graphql(bytes),
            seeds: [
                "query Q($a: [Int!] = [1]) @d { a: b(c: {d: \"\\u0041\\\"\", e: -1.5e3}) { ...F } ...F } # x\r\nfragment F on T { g }",
                "mutation { ... on M @include(if: $a) { a(b: \"\"\"x\ny\"\"\") } __typename } subscription S { c }",
                r#"[{"query":"{a}","variables":{},"operationName":null,"extensions":{"clientLibrary":{}}}]"#,
            ].map(Vec::from).into(),
        },
                Target {
            name: "postgres",
            run: broker::postgres,
            seeds: vec![
                b"\0\x03\0\0user\0app\0database\0shop\0options\0-c a=b\\ c --d=e\0\0".into(),
                b"\x04\xd2\x16\x2e12345678".into(),
            ],
        },
        ingress::target(),
        worker::virtio(),
        worker::version(), volume::target(),
    ]
}

/// Where the input is split in two.
fn cut(bytes: &[u8]) -> usize {
    bytes.last().map_or(0, |&last| last.into())
}

fn dns(query: &[u8]) {
    if let Some(reply) = netpolicy::dns_reply(&RULES, query) {
        assert_eq!(reply[..2], query[..2]);
        assert!(reply.len() <= 4096);
    }
}

fn request(bytes: &[u8]) {
    let Some(target) = broker::requests(bytes, cut(bytes)) else {
        return;
    };
    let record = Record::of(
        "sb",
        Layer::Http,
        &target,
        &RULES.decide(&target, chrono::Utc::now()),
    );
    assert!(!record.target.contains(|c: char| c.is_control() || c == '?'));
    // What is derived from a guest's text must still be a policy.
    let suggested = record
        .suggestion
        .iter()
        .map(|rule| format!("allow: [{rule}]"));
    for text in suggested.chain([learn([&record])]) {
        Policy::parse("derived", text.as_bytes()).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_target_survives_its_seeds_and_a_few_mutations() {
        let mut random = fastrand::Rng::with_seed(1);
        for target in super::targets() {
            for mut bytes in target.seeds {
                for _ in 0..50 {
                    (target.run)(&bytes);
                    let at = random.usize(..bytes.len());
                    bytes[at] = random.u8(..);
                }
            }
        }
    }
}
