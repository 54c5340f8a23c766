"""Contexts: each runs one cell at a time, in a kernel that it starts when a cell needs one."""

import json
import os
import threading
import time
import uuid
from collections import deque
from http import HTTPStatus
from pathlib import Path

from .kernel import Cell, Kernel
from .languages import Language, language_named
from .wire import EventStream, Json, Refusal

MAX_CONTEXTS = 256
LOOK_EVERY_SECONDS = 0.1
# Long enough for a `finally` block to tidy up.
INTERRUPT_EVERY_SECONDS = 5


class Context:
    def __init__(self, language: Language, cwd: str, environment: Path | None) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self._cwd = cwd
        self._environment = environment
        self._state = threading.Condition()
        self._queue: deque[object] = deque()
        self._kernel: Kernel | None = None
        self._removed = False
        self._abandoned_at: float | None = None

    def describe(self) -> Json:
        return {"id": self.id, "language": self.language.name, "cwd": self._cwd}

    def execute(self, code: str, variables: dict[str, str], stream: EventStream) -> None:
        with self._state:
            self._queue.append(stream)
        try:
            if self._await_turn(stream):
                self._run(code, variables, stream)
        finally:
            self._leave(stream)

    def warm_up(self) -> None:
        with self._state:
            self._queue.append(self)
            self._state.wait_for(lambda: self._queue[0] is self)
        try:
            if not self._kernel:
                self._start()
        finally:
            self._leave(self)

    def restart(self) -> None:
        self._end_kernel("the context was restarted")

    def close(self) -> None:
        self._removed = True
        self._end_kernel("the context was removed")

    def _await_turn(self, stream: EventStream) -> bool:
        warned = False
        while stream.is_read():
            with self._state:
                if self._state.wait_for(lambda: self._queue[0] is stream, LOOK_EVERY_SECONDS):
                    return True
                since = self._abandoned_at
            if not warned and since and time.monotonic() - since > INTERRUPT_EVERY_SECONDS:
                warned = True
                stream.print(
                    "stderr",
                    "An earlier cell has not yielded to its interrupt. Wait for it, or restart "
                    f"the context {self.id}, which loses its variables.\n",
                )
        return False

    def _leave(self, holder: object) -> None:
        with self._state:
            if self._queue[0] is holder:
                self._abandoned_at = None
            self._queue.remove(holder)
            self._state.notify_all()

    def _run(self, code: str, variables: dict[str, str], stream: EventStream) -> None:
        if self._removed:
            return stream.fail("ContextRestarted", "the context was removed")
        kernel = self._kernel
        if kernel and kernel.fate:
            stream.print("stderr", f"Since the last cell, {kernel.fate}. Its variables are gone.\n")
            kernel = None
        try:
            kernel = kernel or self._start()
        except OSError as error:
            return stream.fail("KernelDied", f"{self.language.name} did not start: {error}")
        if not stream.is_read():
            return

        cell = kernel.begin(code, self._sandbox_variables(), variables, stream)
        self._see_through(cell, kernel, stream)
        if not cell.completed:
            name = "ContextRestarted" if kernel.was_ended else "KernelDied"
            stream.fail(name, f"{kernel.fate}. Its variables are gone")
            if stream.is_read() or kernel.was_ended:
                self._kernel = None

    def _see_through(self, cell: Cell, kernel: Kernel, stream: EventStream) -> None:
        next_interrupt = 0.0
        while not cell.ended.wait(LOOK_EVERY_SECONDS):
            now = time.monotonic()
            if not stream.is_read() and cell.started and now >= next_interrupt:
                self._abandoned_at = self._abandoned_at or now
                next_interrupt = now + INTERRUPT_EVERY_SECONDS
                kernel.interrupt()

    def _start(self) -> Kernel:
        self._kernel = None
        if not os.path.isdir(self._cwd):
            raise OSError(f"the context's folder {self._cwd} is gone")
        self._kernel = kernel = Kernel(self.language, self._cwd)
        if self._removed:
            self.close()
        return kernel

    def _end_kernel(self, reason: str) -> None:
        with self._state:
            kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.end(reason)

    def _sandbox_variables(self) -> dict[str, str] | None:
        """The guest's agent rewrites the file at every wake and change of policy."""
        try:
            return dict(json.loads(self._environment.read_bytes())) if self._environment else None
        except (OSError, ValueError):
            return None


class Contexts:
    def __init__(self, environment: Path | None) -> None:
        self._environment = environment
        self._lock = threading.RLock()
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def all(self) -> list[Context]:
        with self._lock:
            return list(self._by_id.values())

    def find(self, context_id: str) -> Context:
        if context := self._by_id.get(context_id):
            return context
        raise Refusal(f"context {context_id} was not found", HTTPStatus.NOT_FOUND)

    def default(self, language_name: str | None) -> Context:
        language = language_named(language_name)
        with self._lock:
            context = self._defaults.get(language.name)
            if not context or context.id not in self._by_id:
                context = self._defaults[language.name] = self._add(language, str(Path.home()))
            return context

    def create(self, language_name: str | None, cwd: str | None) -> Context:
        language = language_named(language_name)
        folder = os.path.normpath(Path.home() / (cwd or ""))
        if not os.path.isdir(folder) or not os.access(folder, os.X_OK):
            raise Refusal(f"cwd {folder!r} is not a folder that can be entered; create it first")
        with self._lock:
            if len(self._by_id) >= MAX_CONTEXTS:
                message = f"there are {MAX_CONTEXTS} contexts already; remove one"
                raise Refusal(message, HTTPStatus.CONFLICT)
            return self._add(language, folder)

    def remove(self, context_id: str) -> None:
        with self._lock:
            context = self._by_id.pop(self.find(context_id).id)
        context.close()

    def _add(self, language: Language, cwd: str) -> Context:
        context = Context(language, cwd, self._environment)
        self._by_id[context.id] = context
        return context
