//! `GET /files`.

use std::fs;
use std::io::Read;

use crate::client::Request;
use crate::fixture::{Agent, noise};

#[test]
fn files_of_any_size_come_whole_plain_or_gzipped() {
    let agent = Agent::new();
    for length in [0, 1, 256 << 10, (1 << 20) + 1] {
        let content = noise(length);
        fs::write(agent.home.join("é \"1\".png"), &content).unwrap();
        let url = "/files?path=%C3%A9+%221%22.png";
        let plain = agent.get(url, &[("Accept-Encoding", "gzip, br")]);
        assert_eq!(plain.header("content-length"), Some(&*length.to_string()));
        assert_eq!(plain.header("content-type"), Some("image/png"));
        let disposition = "inline; filename*=UTF-8''%C3%A9%20%221%22.png";
        assert_eq!(plain.header("content-disposition"), Some(disposition));
        assert!(plain.bytes() == content);

        let packed = agent.get(url, &[("Accept-Encoding", "gzip")]);
        assert_eq!(packed.header("content-encoding"), Some("gzip"));
        let (mut decoder, mut unpacked) = (flate2::read::GzDecoder::new(packed), Vec::new());
        decoder.read_to_end(&mut unpacked).unwrap();
        assert!(unpacked == content);
    }
    let sizeless = agent.get("/files?path=/proc/version", &[]);
    assert_eq!(sizeless.bytes(), fs::read("/proc/version").unwrap());
}

#[test]
fn ranges_are_honoured() {
    let (agent, content) = (Agent::new(), noise(1_000_000));
    fs::write(agent.home.join("a"), &content).unwrap();
    let get = |range| agent.get("/files?path=a", &[("Range", range)]);
    let cases = [
        ("bytes=0-0", 0..1),
        ("bytes=5-899999", 5..900_000),
        ("bytes=999990-", 999_990..1_000_000),
        ("bytes=999990-18446744073709551615", 999_990..1_000_000),
        ("bytes=-10", 999_990..1_000_000),
    ];
    for (range, part) in cases {
        let response = get(range);
        let extent = format!("bytes {}-{}/1000000", part.start, part.end - 1);
        assert_eq!(response.status, 206);
        assert_eq!(response.header("content-range"), Some(&*extent));
        assert!(response.bytes() == content[part], "{range}");
    }
    assert_eq!(get("bytes=1000000-").status, 416);
    for ignored in ["bytes=9-1", "bytes=0-1,5-6", "lines=1-2"] {
        assert_eq!(get(ignored).status, 200, "{ignored}");
    }

    let head = Request::open(agent.address, "HEAD /files?path=a", &[]).finish(&[]);
    assert_eq!(head.header("content-length"), Some("1000000"));
    let resume = [
        ("Range", "bytes=1-"),
        ("If-Range", head.header("etag").unwrap()),
    ];
    assert_eq!(agent.get("/files?path=a", &resume).status, 206);
    fs::write(agent.home.join("a"), "changed").unwrap();
    assert_eq!(agent.get("/files?path=a", &resume).bytes(), b"changed");
}

#[test]
fn what_is_no_file_is_refused_at_once() {
    let agent = Agent::new();
    agent.sh("mkfifo pipe; touch a");
    let cases = [
        ("path=pipe", 400, "pipe"),
        ("path=/dev/zero", 400, "device"),
        ("path=.", 400, "directory"),
        ("path=b", 404, "does not exist"),
        ("path=a&username=ghost", 401, "no user"),
        ("path=a&path=b", 400, "twice"),
        ("", 400, "`path`"),
    ];
    for (query, status, mention) in cases {
        let refusal = agent.get(&format!("/files?{query}"), &[]).json();
        assert_eq!(refusal["code"], status, "{query}");
        let message = refusal["message"].as_str().unwrap();
        assert!(message.contains(mention), "{message}");
    }
}

#[test]
fn stalled_readers_hold_nothing_up() {
    let agent = Agent::new();
    agent.sh("truncate -s 1G large");
    let stalled: Vec<_> = (0..70)
        .map(|_| agent.get("/files?path=large", &[]))
        .collect();
    let tail = agent.get("/files?path=large", &[("Range", "bytes=-3")]);
    assert_eq!(tail.bytes(), [0; 3]);
    assert!(stalled.iter().all(|response| response.status == 200));
}
