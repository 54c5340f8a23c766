//! The little of the guest agent's protocol that a guest without a gateway needs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::SystemTime;

use serde_json::{Value, json};

pub const PORT: u16 = 49983;
pub const STARTED: &str = "\"pid\"";
pub const ENDED: &str = "\"exited\":true";

/// Runs a command as root, until its events show `awaited`. Returns them.
pub fn run(stream: TcpStream, headers: &str, words: &[&str], awaited: &str) -> String {
    let message = json!({"process": {"cmd": words[0], "args": words[1..]}}).to_string();
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    let head = format!(
        "POST /process.Process/Start HTTP/1.1\r\n{headers}\
         Authorization: Basic cm9vdDo=\r\nContent-Type: application/connect+json"
    );
    let body = [&[0][..], &length, message.as_bytes()].concat();
    exchange(stream, &head, &body, awaited)
}

/// Adds the time and entropy to `request`.
pub fn init(stream: TcpStream, mut request: Value) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    (request["time"], request["entropy"]) = (json!(now.to_string()), json!("A".repeat(64)));
    let body = request.to_string();
    exchange(
        stream,
        "POST /init HTTP/1.1",
        body.as_bytes(),
        "HTTP/1.1 204",
    );
}

/// Until the first bytes of the answer.
pub fn get(stream: TcpStream, headers: &str) {
    exchange(
        stream,
        format!("GET / HTTP/1.1\r\n{headers}").trim_end(),
        b"",
        " 200 ",
    );
}

pub fn exchange(mut stream: impl Read + Write, head: &str, body: &[u8], awaited: &str) -> String {
    let head = format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let (mut answer, mut buffer) = (String::new(), [0; 4096]);
    while !answer.contains(awaited) {
        let length = stream.read(&mut buffer).expect(&answer);
        assert!(length > 0, "{answer}");
        answer += &String::from_utf8_lossy(&buffer[..length]);
    }
    answer
}
