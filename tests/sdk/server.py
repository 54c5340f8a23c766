"""Runs in a sandbox. Answers with a count, which lives in memory alone, and the request's headers.

It listens on 8000, on 8001 for loopback only, and on 8443 with TLS.
"""

import itertools
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

counter = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"count": next(counter), "headers": headers}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


plain, local, secure = (
    ThreadingHTTPServer(address, Handler)
    for address in [("", 8000), ("127.0.0.1", 8001), ("", 8443)]
)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
for server in [plain, local, secure]:
    threading.Thread(target=server.serve_forever).start()
