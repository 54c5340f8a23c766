"""Sends zeros to a client that says "d", and takes in whatever any other sends."""

import contextlib
import socket

server = socket.create_server(("", 9000))
block = bytearray(1 << 20)
while True:
    client, _ = server.accept()
    with client, contextlib.suppress(OSError):
        is_download = client.recv(1) == b"d"
        while client.send(block) if is_download else client.recv_into(block):
            pass
