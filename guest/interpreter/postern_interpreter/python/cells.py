"""A Python kernel's life: one cell after another."""

import contextlib
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from . import randomness
from .channel import Channel
from .shell import Shell


def serve(shell: Shell, commands: int, events: int) -> None:
    shell.channel = channel = Channel(events)
    sys.path.insert(0, "")
    os.environ["PWD"] = os.getcwd()
    randomness.reseed()
    own_pid = os.getpid()
    running = False

    def interrupt(*_: object) -> None:
        if running:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    _open_streams()
    channel.send({"type": "ready"})
    for line in open(commands, "rb"):
        command: dict[str, Any] = json.loads(line)
        _follow_sandbox(command["changes"])
        # A cell before this one, or a command, may have installed a package.
        importlib.invalidate_caches()
        with _lent(command["variables"]):
            try:
                running = True
                channel.send({"type": "started", "cell": command["cell"]})
                shell.run(command["code"], command["cell"])
                running = False
            except KeyboardInterrupt:
                running = False
        if os.getpid() != own_pid:
            return  # The cell forked, and the child ran to its end.
        if any(getattr(stream, "closed", False) for stream in (sys.stdout, sys.stderr)):
            _open_streams()
        channel.send({"type": "done", "cell": command["cell"]})


def _open_streams() -> None:
    """Each line is sent as it is printed, and closing a stream leaves the pipe open."""
    stdout, stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
        for number in (1, 2)
    )
    sys.stdout, sys.stderr = stdout, stderr


def _follow_sandbox(changes: dict[str, str | None]) -> None:
    _set(changes)
    if "POSTERN_SANDBOX" in changes:
        randomness.reseed()
    folders = (changes.get("PYTHONPATH") or "").split(os.pathsep)
    sys.path[1:1] = [folder for folder in folders if folder and folder not in sys.path]


@contextlib.contextmanager
def _lent(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    _set(variables)
    try:
        yield
    finally:
        _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()
