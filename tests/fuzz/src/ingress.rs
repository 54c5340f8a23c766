//! The target for the front door's own HTTP/1 parser: clients' requests and guests' responses.

use postern_proxy::fuzzing;

use crate::Target;

const SEEDS: [&str; 10] = [
    "GET /a?b HTTP/1.1\r\nHost: a.test\r\nConnection: keep-alive\r\nCookie: a=b\r\n\r\nGET /",
    "POST / HTTP/1.1\r\nHost: a.test:80\r\nContent-Length: 04\r\n\r\nbodyGET / HTTP/1.1\r\n\r\n",
    "PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\na\r\n0\r\nA: b\r\n\r\n",
    "POST / HTTP/1.0\nContent-Length: 1\nExpect: 100-continue\nConnection: a, close\n\nab",
    "GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\nConnection: a, close\r\nA: b\r\n\r\nhi!!",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nA: b\r\n\r\n",
    "HTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.1 204 None\r\nContent-Length: 1\r\n\r\n",
    "HTTP/1.0 200 OK\r\nA : b\r\n c\r\nDate: then\r\nKeep-Alive: 5\r\n\r\nuntil the end",
    "HTTP/1.1 304 \r\nContent-Length: 5\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
];

pub fn target() -> Target {
    Target {
        name: "ingress",
        run,
        seeds: SEEDS.map(Vec::from).into(),
    }
}

fn run(bytes: &[u8]) {
    let cut = crate::cut(bytes);
    if !bytes.trim_ascii_start().starts_with(b"HTTP/") {
        return fuzzing::request(bytes, cut);
    }
    for is_for_head in [false, true] {
        fuzzing::response(bytes, cut, is_for_head);
    }
}
