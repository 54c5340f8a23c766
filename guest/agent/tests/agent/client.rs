//! A small blocking Connect client. It reads only when asked to, so a test can be a slow reader.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn envelope(message: &Value) -> Vec<u8> {
    let json = message.to_string().into_bytes();
    [&[0][..], &(json.len() as u32).to_be_bytes(), &json].concat()
}

/// A request whose chunked body is still open.
pub struct Request(TcpStream);

impl Request {
    pub fn open(agent: SocketAddr, method_and_path: &str, headers: Headers) -> Request {
        let chunked = [headers, &[("Transfer-Encoding", "chunked")]].concat();
        Request::without_body(agent, method_and_path, &chunked)
    }

    /// The end of an empty body could arrive after the answer began, and cause a reset.
    pub fn without_body(agent: SocketAddr, method_and_path: &str, headers: Headers) -> Request {
        let mut socket = TcpStream::connect(agent).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        let mut head = format!("{method_and_path} HTTP/1.1\r\nHost: agent\r\n");
        for (name, value) in headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += "\r\n";
        socket.write_all(head.as_bytes()).unwrap();
        Request(socket)
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(&chunk(bytes)).unwrap();
    }

    pub fn finish(mut self, last: &[u8]) -> Response {
        let mut rest = chunk(last);
        if !last.is_empty() {
            rest.extend(chunk(&[]));
        }
        // The agent may have refused already; its answer says so.
        let _ = self.0.write_all(&rest);
        self.response()
    }

    pub fn response(self) -> Response {
        let mut socket = BufReader::new(self.0);
        let lines = socket.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
        Response {
            status: head[0].split(' ').nth(1).unwrap().parse().unwrap(),
            chunked: header("transfer-encoding: ").is_some(),
            left: header("content-length: ").map_or(0, |length| length.parse().unwrap()),
            socket,
            head,
        }
    }
}

fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

pub struct Response {
    pub status: u16,
    socket: BufReader<TcpStream>,
    head: Vec<String>,
    chunked: bool,
    left: u64,
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunked && self.left == 0 {
            let mut line = String::new();
            if self.socket.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // Otherwise it is the blank line after a chunk.
            if let Ok(length) = u64::from_str_radix(line.trim(), 16) {
                (self.left, self.chunked) = (length, length > 0);
            }
        }
        let read = self.socket.by_ref().take(self.left).read(buffer)?;
        self.left -= read as u64;
        Ok(read)
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.head.iter();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn bytes(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// Null for an empty body.
    pub fn json(self) -> Value {
        let text = io::read_to_string(self).unwrap();
        serde_json::from_str(if text.is_empty() { "null" } else { &text }).unwrap()
    }

    /// The next message, or the trailer as `Err`.
    pub fn next(&mut self) -> Result<Value, Value> {
        let mut prefix = [0; 5];
        self.read_exact(&mut prefix).unwrap();
        let [flag, length @ ..] = prefix;
        let mut json = vec![0; u32::from_be_bytes(length) as usize];
        self.read_exact(&mut json).unwrap();
        let value = serde_json::from_slice(&json).unwrap();
        match flag {
            0 => Ok(value),
            2 => Err(value),
            other => panic!("unexpected flag {other}"),
        }
    }

    /// Takes the event that must come first.
    pub fn pid(&mut self) -> u64 {
        let first = self.next().unwrap();
        first["event"]["start"]["pid"].as_u64().unwrap()
    }

    /// Reads until the output contains `text`, and returns that output.
    pub fn until(&mut self, text: &str) -> String {
        let mut seen = Outcome::default();
        while !seen.text().contains(text) {
            seen.add(&self.next().unwrap()["event"]);
        }
        seen.text()
    }

    pub fn outcome(mut self) -> Outcome {
        assert_eq!(self.status, 200);
        let mut outcome = Outcome::default();
        loop {
            match self.next() {
                Ok(message) => outcome.add(&message["event"]),
                Err(trailer) => {
                    assert_eq!(self.read(&mut [0]).unwrap(), 0, "data after the trailer");
                    outcome.error = trailer["error"].clone();
                    return outcome;
                }
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// Also a terminal's output.
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub end: Value,
    pub error: Value,
}

impl Outcome {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn assert_refused(&self, code: &str, mention: &str) {
        assert_eq!(self.error["code"], code, "{self:?}");
        let message = self.error["message"].as_str().unwrap();
        assert!(message.contains(mention), "{message}");
    }

    fn add(&mut self, event: &Value) {
        assert!(self.end.is_null(), "an event after the end: {event}");
        let bytes = |field| STANDARD.decode(event["data"][field].as_str().unwrap_or_default());
        self.stdout.extend(bytes("stdout").unwrap());
        self.stdout.extend(bytes("pty").unwrap());
        self.stderr.extend(bytes("stderr").unwrap());
        self.end = event["end"].clone();
    }
}
