"""An API that demands a key and a DNS server that knows it, both on loopback."""

import socketserver
import ssl
import struct
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "api.example.test"


def start_api(folder: Path, key: str) -> int:
    """Returns its port. It echoes the key, as careless APIs do. Its root is folder/ca.pem."""
    openssl = "openssl req -x509 -nodes -days 30 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=demo-root -keyout ca.key -out ca.pem",
        f"-subj /CN={HOST} -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key"
        f" -addext subjectAltName=DNS:{HOST} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{openssl} {options}".split(), cwd=folder, check=True, capture_output=True)

    class Api(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_known = self.headers["Authorization"] == f"Bearer {key}"
            body = f"Welcome. Your key is {key}\n" if is_known else "Who are you?\n"
            self.send_response(200 if is_known else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "api.pem", folder / "api.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Api)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return _serve(server)


def start_dns() -> int:
    """Returns its port. Every name is 127.0.0.1."""

    class Dns(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            query = self.rfile.read()
            question = query[12 : query.index(0, 12) + 5]
            wants_ipv4 = question[-4:-2] == b"\0\1"
            self.wfile.write(query[:2] + struct.pack("!5H", 0x8180, 1, wants_ipv4, 0, 0) + question)
            if wants_ipv4:
                self.wfile.write(struct.pack("!3HIH4B", 0xC00C, 1, 1, 60, 4, 127, 0, 0, 1))

    return _serve(socketserver.UDPServer(("127.0.0.1", 0), Dns))


def _serve(server: socketserver.TCPServer) -> int:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]
