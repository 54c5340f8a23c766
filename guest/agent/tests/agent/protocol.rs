//! Who is served, and what bad requests are told.

use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};

use serde_json::json;

use crate::client::{Request, TIMEOUT, envelope};
use crate::fixture::{Agent, STREAMING, UNARY, shell};

#[test]
fn only_the_gateway_is_served() {
    let agent = Agent::new();
    let health = Request::open(agent.address, "GET /health", &[]);
    assert_eq!(health.finish(&[]).status, 204);

    let elsewhere = Agent::for_gateway(Ipv4Addr::new(127, 0, 0, 2).into());
    let mut socket = TcpStream::connect(elsewhere.address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn bad_unary_calls_get_a_status_and_a_code() {
    let agent = Agent::new();
    let select = br#"{"process": {"pid": 1}}"#;
    let not_base64 = br#"{"process": {"pid": 1}, "input": {"stdin": "!"}}"#;
    let binary = ("Content-Type", "application/proto");
    let cases: [(_, _, &[u8], _, _); 6] = [
        ("Reboot", UNARY, b"{}", 501, "unimplemented"),
        ("List", binary, b"", 415, "invalid_argument"),
        ("List", UNARY, b"{", 400, "invalid_argument"),
        (
            "Update",
            UNARY,
            br#"{"process": {}}"#,
            400,
            "invalid_argument",
        ),
        ("SendInput", UNARY, not_base64, 400, "invalid_argument"),
        ("CloseStdin", UNARY, select, 404, "not_found"),
    ];
    for (call, content_type, body, status, code) in cases {
        let response = agent.open(call, &[content_type]).finish(body);
        assert_eq!(response.status, status, "{call}");
        assert_eq!(response.json()["code"], code, "{call}");
    }
}

#[test]
fn bad_streams_end_with_an_error_and_start_nothing() {
    let agent = Agent::new();
    let good = envelope(&shell("sleep 300"));
    let cases = [
        (Vec::new(), "exactly one"),
        (good.repeat(2), "exactly one"),
        (good[..3].to_vec(), "middle"),
        (good[..20].to_vec(), "middle"),
        ([&[1], &good[1..]].concat(), "uncompressed"),
        (envelope(&json!({})), "process"),
    ];
    for (body, mention) in cases {
        let outcome = agent.open("Start", &[STREAMING]).finish(&body).outcome();
        outcome.assert_refused("invalid_argument", mention);
    }
    for timeout in ["soon", "-1", "18446744073709551615"] {
        let headers = [("Connect-Timeout-Ms", timeout)];
        let outcome = agent
            .stream("Start", shell("sleep 300"), &headers)
            .outcome();
        outcome.assert_refused("invalid_argument", "Connect-Timeout-Ms");
    }
    assert!(agent.running().is_empty());
}

#[test]
fn an_oversized_message_is_refused_before_it_is_sent() {
    let agent = Agent::new();
    let mut request = agent.open("Start", &[STREAMING]);
    request.send(&[0, 0x01, 0, 0, 1]);
    let outcome = request.response().outcome();
    outcome.assert_refused("resource_exhausted", "16 MiB");
}
