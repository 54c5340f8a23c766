"""Imports the libraries once, so that a new Python kernel is only a fork."""

import gc
import json
import os
import site
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from .shell import Shell

MAX_REQUEST = 1 << 16
PIPES = 5


def main() -> None:
    server = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    del sys.path[0]
    sys.argv = [""]
    _add_user_packages()
    try:
        from .shell import prepare

        shell = prepare()
    except Exception:
        server.recv(MAX_REQUEST)
        server.send(json.dumps({"error": traceback.format_exc()[-600:]}).encode())
        return
    # Or the collector would touch, and so copy, every page in every kernel.
    gc.freeze()
    installed = _installed()

    while True:
        message, pipes, _, _ = socket.recv_fds(server, MAX_REQUEST, PIPES)
        if not message:
            return
        request = json.loads(message)
        reply: dict[str, Any]
        if "wait" in request:
            reply = {"status": os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1])}
        elif _installed() != installed:
            reply = {"error": "packages are being installed; try again"}
        elif pid := os.fork():
            reply = {"pid": pid}
        else:
            server.close()
            _become_kernel(shell, request["fork"], *pipes)
        for descriptor in pipes:
            os.close(descriptor)
        server.send(json.dumps(reply).encode())


def _add_user_packages() -> None:
    """`pip install` writes there, and Python looks there only if the folder was there at start."""
    folder = site.getusersitepackages()
    if site.ENABLE_USER_SITE and folder not in sys.path:
        others = [at for at, path in enumerate(sys.path) if path in site.getsitepackages()]
        sys.path.insert(min(others, default=len(sys.path)), folder)


def _installed() -> list[int | None]:
    """Changes when a package is installed, upgraded or removed."""
    return [os.stat(path).st_mtime_ns if os.path.isdir(path) else None for path in sys.path]


def _become_kernel(
    shell: "Shell", cwd: str, commands: int, stdout: int, stderr: int, events: int, lifeline: int
) -> NoReturn:
    from .cells import serve

    try:
        os.setsid()
        for pipe, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(pipe, standard)
            os.close(pipe)
        for pipe in (commands, events, lifeline):
            os.set_inheritable(pipe, False)
        os.chdir(cwd)
        serve(shell, commands, events)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
