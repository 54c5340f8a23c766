"""How each language's kernel is started, and how it is handed a cell."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from .wire import Json, Refusal

HERE = Path(__file__).resolve().parent
MAX_REPLY = 4096


class Pipes(NamedTuple):
    """The kernel's ends."""

    commands: int
    stdout: int
    stderr: int
    events: int
    # The kernel only holds it open.
    lifeline: int


class Command(NamedTuple):
    cell: int
    code: str
    # To the sandbox's variables, for good. None unsets.
    changes: dict[str, str | None]
    # For this cell alone.
    variables: dict[str, str]


class Process(Protocol):
    """Leads a process group, and keeps its id until it is waited for."""

    pid: int

    def wait(self) -> int | None: ...


class Language(ABC):
    name: str

    @abstractmethod
    def start(self, pipes: Pipes, cwd: str) -> Process: ...

    def check(self, code: str, variables: dict[str, str]) -> None:
        """Raises a Refusal for what this language cannot be given."""
        return None

    def encode(self, command: Command) -> bytes:
        return json.dumps(command._asdict()).encode() + b"\n"


class Zygote:
    """A process that has imported the libraries once, and forks Python kernels."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        launch = (
            "import sys; sys.path[0] = sys.argv.pop();"
            "from postern_interpreter.python.zygote import main; main()"
        )
        with theirs:
            arguments = [sys.executable, "-c", launch, str(HERE.parent)]
            self._process = subprocess.Popen(
                arguments, stdin=theirs.fileno(), start_new_session=True
            )

    def ask(self, request: Json, descriptors: tuple[int, ...] = ()) -> Json:
        """The reply is empty if the zygote has gone."""
        with self._lock:
            try:
                socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
                return dict(json.loads(self._socket.recv(MAX_REPLY)))
            except (OSError, ValueError):
                return {}

    def close(self) -> None:
        """Its kernels live on."""
        with self._lock:
            self._socket.close()
        self._process.kill()
        self._process.wait()


@dataclass
class Forked:
    pid: int
    zygote: Zygote

    def wait(self) -> int | None:
        return self.zygote.ask({"wait": self.pid}).get("status")


class Python(Language):
    name = "python"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._zygote: Zygote | None = None

    def start(self, pipes: Pipes, cwd: str) -> Process:
        with self._lock:
            # The second try is for a zygote that has died, or whose libraries are out of date.
            for _ in range(2):
                self._zygote = zygote = self._zygote or Zygote()
                reply = zygote.ask({"fork": cwd}, pipes)
                if "pid" in reply:
                    return Forked(reply["pid"], zygote)
                self._zygote = None
                zygote.close()
        raise OSError(reply.get("error", "its process ended; is the sandbox out of memory?"))


class JavaScript(Language):
    name = "javascript"

    def start(self, pipes: Pipes, cwd: str) -> Process:
        flags = ["--expose-internals", "--disable-warning=ExperimentalWarning"]
        return subprocess.Popen(
            ["node", *flags, HERE / "node_kernel.cjs", str(pipes.commands), str(pipes.events)],
            stdin=subprocess.DEVNULL,
            stdout=pipes.stdout,
            stderr=pipes.stderr,
            pass_fds=(pipes.commands, pipes.events, pipes.lifeline),
            env=os.environ | {"PWD": cwd},
            cwd=cwd,
            start_new_session=True,
        )


class Bash(Language):
    """An interactive shell, because only that outlives an interrupt or a syntax error."""

    name = "bash"
    _NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

    def start(self, pipes: Pipes, cwd: str) -> Process:
        return subprocess.Popen(
            ["bash", "--noediting", "--rcfile", HERE / "bash_kernel.sh", "-i"],
            stdin=pipes.commands,
            stdout=pipes.stdout,
            stderr=pipes.stderr,
            pass_fds=(pipes.events, pipes.lifeline),
            env=os.environ | {"POSTERN_PIPES": f"{pipes.events} {pipes.lifeline}"},
            cwd=cwd,
            start_new_session=True,
        )

    def check(self, code: str, variables: dict[str, str]) -> None:
        if "\0" in code:
            raise Refusal("bash cannot run code that holds NUL")
        for name in variables:
            if not self._NAME.fullmatch(name):
                raise Refusal(f"env_vars: {name!r} cannot name a variable in bash")

    def encode(self, command: Command) -> bytes:
        steps = []
        for name, value in command.changes.items():
            if self._NAME.fullmatch(name):
                steps.append(f"unset {name}" if value is None else f"export {name}={_quote(value)}")
        steps += (f"__postern_lend {n} {_quote(value)}" for n, value in command.variables.items())
        steps.append(f"__postern_begin {command.cell}")
        # Sourced, so that `declare` is global and bash does not report on background jobs.
        steps.append(f'. /dev/fd/254 254<<<"$__postern_prelude"{_quote(command.code)} </dev/null')
        return "; ".join(steps).encode() + b"\n"


def _quote(text: str) -> str:
    """One word on one line, which bash reads back as this text."""
    escaped = re.sub(
        rb"[^ -~]|['\\!]", lambda m: b"\\x%02x" % m[0][0], text.encode(errors="replace")
    )
    return f"$'{escaped.decode()}'"


LANGUAGES = {language.name: language for language in (Python(), JavaScript(), Bash())}
ALIASES = {"py": "python", "python3": "python", "js": "javascript", "sh": "bash"}


def language_named(name: str | None) -> Language:
    lower = (name or "python").lower()
    if language := LANGUAGES.get(ALIASES.get(lower, lower)):
        return language
    raise Refusal(f"the language {name!r} is not supported; use python, javascript or bash")
