"""The app in the sandbox: it counts visits, in memory only."""

import itertools
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

visits = itertools.count(1)


class Counter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/":
            self.send_error(404)
            return
        body = f"Visit {next(visits)}, counted in the memory of a microVM.\n".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("0.0.0.0", 8000), Counter).serve_forever()
