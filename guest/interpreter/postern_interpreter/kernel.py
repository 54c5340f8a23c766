"""The server's side of a kernel.

A kernel takes commands, and gives stdout, stderr and events. It announces itself with the
event `ready`, and brackets each cell with `started` and `done`, which carry the cell's number.
"""

import codecs
import contextlib
import fcntl
import json
import os
import select
import signal
import threading
from dataclasses import dataclass, field

from .languages import Command, Language, Pipes
from .wire import EventStream

MAX_READ = 1 << 20
MAX_EVENT = 48 << 20
KEPT_START_UP_OUTPUT = 4096
FORWARDED = ("result", "error")


@dataclass
class Cell:
    number: int
    stream: EventStream
    started: bool = False
    completed: bool = False
    ended: threading.Event = field(default_factory=threading.Event)


class Kernel:
    def __init__(self, language: Language, cwd: str) -> None:
        """Returns once the process is ready, and raises OSError if it never is."""
        self.fate: str | None = None
        self.was_ended = False
        self._language = language
        self._lock = threading.Lock()
        self._cell: Cell | None = None
        self._count = 0
        self._reaped = False
        self._ready = threading.Event()
        self._start_up_output = ""
        self._partial_event = bytearray()
        # A kernel starts with the server's variables, which are those of the template's boot.
        self._variables: dict[str, str] = {}

        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as theirs:

            def pipe(our_end: int) -> tuple[int, int]:
                ends = os.pipe()
                on_failure.callback(os.close, ends[our_end])
                theirs.callback(os.close, ends[1 - our_end])
                return ends

            (commands, ours), (self._events, events) = pipe(1), pipe(0)
            (our_stdout, stdout), (our_stderr, stderr) = pipe(0), pipe(0)
            lifeline, self._lifeline = pipe(1)
            self._process = language.start(Pipes(commands, stdout, stderr, events, lifeline), cwd)
            _kill_when_closed(lifeline, self._process.pid)
            on_failure.pop_all()
        self._commands = open(ours, "wb")
        decoder = codecs.getincrementaldecoder("utf-8")
        self._outputs = {
            our_stdout: ("stdout", decoder("replace")),
            our_stderr: ("stderr", decoder("replace")),
        }
        for descriptor in (self._events, *self._outputs):
            os.set_blocking(descriptor, False)
        threading.Thread(target=self._relay, daemon=True).start()
        self._ready.wait()
        if self.fate:
            raise OSError(f"{self.fate}\n{self._start_up_output}".strip())

    def begin(
        self, code: str, sandbox: dict[str, str] | None, own: dict[str, str], stream: EventStream
    ) -> Cell:
        """`sandbox` holds the sandbox's variables, if known, and `own` those of this cell."""
        self._count += 1
        cell = Cell(self._count, stream)
        stream.send({"type": "number_of_executions", "execution_count": cell.number})
        with self._lock:
            if self._reaped:
                cell.ended.set()
                return cell
            self._cell = cell
        command = Command(cell.number, code, self._changes(sandbox), own)
        # If the kernel has just died, the relay ends the cell.
        with contextlib.suppress(OSError, ValueError):
            self._commands.write(self._language.encode(command))
            self._commands.flush()
        return cell

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def end(self, reason: str) -> None:
        self.was_ended = True
        self.fate = self.fate or reason
        self._signal(signal.SIGKILL)

    def _changes(self, sandbox: dict[str, str] | None) -> dict[str, str | None]:
        """Only what changed, so that what a cell has set itself stays."""
        if sandbox is None:
            return {}
        old, self._variables = self._variables, sandbox
        return {n: sandbox.get(n) for n in old | sandbox if old.get(n) != sandbox.get(n)}

    def _signal(self, number: signal.Signals) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._reaped:
                os.killpg(self._process.pid, number)

    def _relay(self) -> None:
        """Reads for as long as the kernel lives, so that no background job blocks on its output."""
        poll = select.poll()
        readable = [self._events, *self._outputs]
        with contextlib.ExitStack() as tidying:
            tidying.callback(self._bury)
            for descriptor in (*readable, self._lifeline):
                tidying.callback(os.close, descriptor)
            exited = os.pidfd_open(self._process.pid)
            tidying.callback(os.close, exited)
            for descriptor in (*readable, exited):
                poll.register(descriptor, select.POLLIN)
            while True:
                ready = dict(poll.poll())
                self._relay_output()
                if self._events in ready or exited in ready:
                    self._relay_events()
                if exited in ready:
                    return
                for descriptor, state in ready.items():
                    if not state & select.POLLIN:
                        poll.unregister(descriptor)

    def _relay_output(self) -> None:
        for descriptor, (name, decoder) in self._outputs.items():
            text = decoder.decode(_read(descriptor))
            if not self._ready.is_set():
                self._start_up_output = (self._start_up_output + text)[-KEPT_START_UP_OUTPUT:]
            elif text and (cell := self._cell):
                cell.stream.print(name, text)

    def _relay_events(self) -> None:
        *ends, rest = _read(self._events).split(b"\n")
        for end in ends:
            line, self._partial_event = self._partial_event + end, bytearray()
            # An interrupt can cut an event short.
            with contextlib.suppress(ValueError, RecursionError):
                self._handle(json.loads(line))
        if len(self._partial_event) < MAX_EVENT:
            self._partial_event += rest

    def _handle(self, event: object) -> None:
        cell = self._cell
        match event:
            case {"type": "ready"} if not self._ready.is_set():
                self._relay_output()
                self._ready.set()
            case {"type": "started", "cell": number} if cell and number == cell.number:
                cell.started = True
            case {"type": "done", "cell": number} if cell and number == cell.number:
                self._relay_output()
                self._cell, cell.completed = None, True
                cell.ended.set()
            case {"type": kind} if cell and kind in FORWARDED and isinstance(event, dict):
                cell.stream.send(event)

    def _bury(self) -> None:
        # What it started goes with it, unless that has a process group of its own.
        self._signal(signal.SIGKILL)
        with self._lock:
            self.fate = self.fate or _describe(self._language.name, self._process.wait())
            self._reaped = True
            cell, self._cell = self._cell, None
        with contextlib.suppress(OSError):
            self._commands.close()
        self._ready.set()
        if cell:
            cell.ended.set()


def _kill_when_closed(reading_end: int, pid: int) -> None:
    """Has Linux kill even a busy kernel if the server dies, and so closes the other end."""
    fcntl.fcntl(reading_end, fcntl.F_SETOWN, pid)
    fcntl.fcntl(reading_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reading_end, fcntl.F_SETFL, os.O_ASYNC)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, MAX_READ)
    except BlockingIOError:
        return b""


def _describe(language: str, status: int | None) -> str:
    subject = f"the {language} kernel"
    if status is None:
        return f"{subject} ended"
    if status >= 0:
        return f"{subject} exited with {status}"
    if status == -signal.SIGKILL:
        return f"{subject} was killed, perhaps because the sandbox ran out of memory"
    return f"{subject} died of signal {-status} ({signal.strsignal(-status)})"
