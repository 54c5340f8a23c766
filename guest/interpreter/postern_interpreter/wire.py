"""Bodies in and out of an HTTP connection."""

import json
import select
import socket
import threading
import time
from email.message import Message
from http import HTTPStatus
from io import BufferedIOBase
from typing import Any

Json = dict[str, Any]

MAX_BODY = 32 << 20
# Node's fetch and many load balancers give up on a response that stays silent.
KEEPALIVE_SECONDS = 30


class Refusal(Exception):
    """A request that is answered with this status and text."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def read_object(headers: Message, stream: BufferedIOBase, limit: int) -> Json:
    """The request's body, of which an empty one means `{}`."""
    try:
        if headers.get("Transfer-Encoding", "").lower() == "chunked":
            body = _read_chunks(stream, limit)
        else:
            body = _read(stream, int(headers.get("Content-Length", "0")), limit)
        fields = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal("the body must be a JSON object")
    return fields


def _read_chunks(stream: BufferedIOBase, limit: int) -> bytes:
    body = bytearray()
    while size := int(stream.readline(256).partition(b";")[0], 16):
        body += _read(stream, size, limit - len(body))
        stream.readline(2)
    stream.readline(2)
    return bytes(body)


def _read(stream: BufferedIOBase, size: int, limit: int) -> bytes:
    if not 0 <= size <= limit:
        message = "the request is too large; upload data as a file"
        raise Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return stream.read(size)


class EventStream:
    """A chunked response with one event a line. A slow reader holds up whoever sends."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.RLock()
        self._last_sent = time.monotonic()
        self._broken = False
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLRDHUP)

    def send(self, event: Json) -> None:
        # ASCII only: Python's SDK also splits lines at separators such as U+2028.
        line = json.dumps(event, ensure_ascii=True).encode() + b"\n"
        self._write(b"%x\r\n%b\r\n" % (len(line), line))

    def print(self, stream: str, text: str) -> None:
        self.send({"type": stream, "text": text, "timestamp": time.time_ns()})

    def fail(self, name: str, value: str) -> None:
        self.send({"type": "error", "name": name, "value": value, "traceback": f"{name}: {value}"})

    def is_read(self) -> bool:
        """Whether the client is still there. Call it often, for it also keeps the client there."""
        if self._hang_up.poll(0):
            self._broken = True
        elif time.monotonic() - self._last_sent > KEEPALIVE_SECONDS:
            self.send({"type": "keepalive"})
        return not self._broken

    def finish(self) -> bool:
        """Whether the connection can take another request."""
        self.send({"type": "end_of_execution"})
        self._write(b"0\r\n\r\n")
        whole, self._broken = not self._broken, True
        return whole

    def _write(self, data: bytes) -> None:
        with self._sending:
            if self._broken:
                return
            try:
                self._connection.sendall(data)
            except OSError:
                self._broken = True
            self._last_sent = time.monotonic()
