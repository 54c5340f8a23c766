"""Python's own HTTP server, with its listen queue of 5, as slow as in an emulated guest."""

import itertools
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

COUNTER: Iterator[int] = itertools.count(1)


class Counter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(0.05)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(next(COUNTER)).encode())


with HTTPServer(("127.0.0.1", 0), Counter) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
