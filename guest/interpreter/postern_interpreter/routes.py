"""The HTTP routes that the E2B code interpreter SDKs call.

The front door may let anyone reach `/contexts`, so nothing under it starts a process.
"""

import json
import re
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .contexts import Context, Contexts
from .wire import MAX_BODY, EventStream, Json, Refusal, read_object

MAX_CONTEXT_BODY = 16 << 10
VARIABLE_NAME = re.compile(r"[^=\0\ud800-\udfff]+")
VARIABLE_VALUE = re.compile(r"[^\0\ud800-\udfff]*")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], peer: str, contexts: Contexts) -> None:
        self.peer = peer
        self.contexts = contexts
        super().__init__(address, Handler)

    def server_bind(self) -> None:
        # HTTPServer's own would look up the host's name in DNS.
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.socket.getsockname()[1]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        # There is no token here, so this is what keeps the sandbox's other accounts out.
        return bool(client_address[0] == self.peer)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # For an idle connection, and for a client that has stopped reading.
    timeout = 600

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            pass  # The client has gone.

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        try:
            self._route()
        except Refusal as refusal:
            # Part of the body may be unread.
            self.close_connection = True
            self._reply({"code": refusal.status, "message": str(refusal)}, refusal.status)

    do_POST = do_DELETE = do_GET

    def _route(self) -> None:
        path = self.path.partition("?")[0]
        limit = MAX_BODY if path == "/execute" else MAX_CONTEXT_BODY
        body = read_object(self.headers, self.rfile, limit)
        contexts = self.server.contexts
        match self.command, *path.split("/")[1:]:
            case "POST", "execute":
                self._execute(body)
            case "GET", "health":
                self._reply("OK")
            case "GET", "contexts":
                self._reply([context.describe() for context in contexts.all()])
            case "POST", "contexts":
                created = contexts.create(_text(body, "language"), _text(body, "cwd"))
                self._reply(created.describe())
            case "POST", "contexts", context_id, "restart":
                contexts.find(context_id).restart()
                self._reply(None)
            case "DELETE", "contexts", context_id:
                contexts.remove(context_id)
                self._reply(None)
            case _:
                message = f"the interpreter does not serve {self.command} {path}"
                raise Refusal(message, HTTPStatus.NOT_FOUND)

    def _execute(self, body: Json) -> None:
        code, variables = _text(body, "code"), _variables(body)
        if code is None:
            raise Refusal("code is missing")
        context = self._context(body)
        context.language.check(code, variables)
        if body.get("restart") is True:
            context.restart()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        stream = EventStream(self.connection)
        context.execute(code, variables, stream)
        if not stream.finish():
            self.close_connection = True

    def _context(self, body: Json) -> Context:
        context_id, language = _text(body, "context_id"), _text(body, "language")
        if context_id and language:
            raise Refusal("give context_id or language, not both")
        if context_id:
            return self.server.contexts.find(context_id)
        return self.server.contexts.default(language)

    def _reply(self, value: object, status: HTTPStatus = HTTPStatus.OK) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def _text(body: Json, field: str) -> str | None:
    value = body.get(field)
    if value is None or isinstance(value, str):
        return value
    raise Refusal(f"{field} must be a string")


def _variables(body: Json) -> dict[str, str]:
    variables = body.get("env_vars") or {}
    if not isinstance(variables, dict):
        raise Refusal("env_vars must be an object of strings")
    for name, value in variables.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise Refusal(f"env_vars: {name!r} cannot name a variable")
        if not isinstance(value, str) or not VARIABLE_VALUE.fullmatch(value):
            raise Refusal(f"env_vars: {name} must be text without NUL")
    return variables
