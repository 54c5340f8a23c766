"""The pipe on which a kernel sends its events."""

import contextlib
import fcntl
import json
import os
import sys
import termios
import threading
import time
from typing import Any

MAX_EVENT = 32 << 20


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.RLock()

    def send(self, event: dict[str, Any]) -> None:
        """Sends it after all that has been printed."""
        line = json.dumps(event)
        if len(line) > MAX_EVENT:
            print("A result over 32 MiB was left out; write it to a file.", file=sys.stderr)
            return
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            # A cell may have closed or replaced it.
            with contextlib.suppress(Exception):
                if stream:
                    stream.flush()
        # The first newline ends whatever an interrupt cut short.
        rest = memoryview(f"\n{line}\n".encode())
        with self._lock:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def show(self, event: dict[str, Any]) -> None:
        """Also keeps it ahead of what is printed next, which travels in other pipes."""
        self.send(event)
        while any(fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))):
            time.sleep(0.001)
