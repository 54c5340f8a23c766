"""IPython, with its results and errors sent as events."""

import asyncio
import contextlib
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Coroutine
from typing import Any

import matplotlib.pyplot
import pandas
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from PIL import ImageShow
from traitlets.config import Config

from . import charts
from .channel import Channel
from .results import Formatter, result_event

MAX_ERROR = 1 << 20


class LastExpression(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        self.shell.channel.show(result_event(format_dict, is_main=True))

    def finish_displayhook(self) -> None:
        self._is_active = False


class Displays(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.channel.show(result_event(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):  # type: ignore[misc]
    channel: Channel
    _failure_sent = False

    def run(self, code: str, number: int) -> None:
        self._failure_sent = False
        self.execution_count = number
        outcome = self.run_cell(code, store_history=True)
        error = outcome.error_before_exec or outcome.error_in_exec
        # IPython only prints some errors, such as an unknown magic or an exception group.
        if error is not None and not self._failure_sent:
            self._showtraceback(type(error), error, traceback.format_exception_only(error))

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def init_user_ns(self) -> None:
        super().init_user_ns()
        # Scripts end with `exit(1)`; that should cost the context nothing.
        self.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)

    def init_virtualenv(self) -> None:
        pass

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def system(self, cmd: str) -> None:
        """For `!command`. IPython would merge the streams on a terminal, and hide an interrupt."""
        command = self.var_expand(cmd, depth=1)
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(["bash", "-c", command])

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self._failure_sent = True
        try:
            value = str(evalue)
        except Exception:
            value = "<the exception cannot be printed>"
        self.channel.show(
            {
                "type": "error",
                "name": etype.__name__,
                "value": value[:MAX_ERROR],
                "traceback": self.InteractiveTB.stb2text(stb)[:MAX_ERROR],
            }
        )


def _run_to_end(cell: Coroutine[Any, Any, Any]) -> Any:
    """Runs a cell that awaits. An interrupted one must not go on when the loop next runs."""
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        raise


def prepare() -> Shell:
    """A shell that has run nothing and started no thread, and so can be forked."""
    config = Config()
    config.HistoryManager.enabled = False
    shell: Shell = Shell.instance(
        config=config,
        colors="NoColor",
        xmode="Plain",
        display_page=True,
        displayhook_class=LastExpression,
        display_pub_class=Displays,
    )
    shell.loop_runner = _run_to_end
    shell.enable_matplotlib("inline")
    warnings.filterwarnings("ignore", "To exit: use")
    # Nobody can answer a pager.
    os.environ.update(PAGER="cat", GIT_PAGER="cat")
    # Ahead of any desktop viewer that gets installed.
    ImageShow.register(ImageShow.IPythonViewer(), 0)
    charts.record_boxes()
    _load_what_first_use_would(shell)
    return shell


def _load_what_first_use_would(shell: Shell) -> None:
    table = pandas.DataFrame({"x": [1, 2]})
    shell.display_formatter.format(table)
    shell.display_formatter.format(table.plot(title="x").figure)
    matplotlib.pyplot.close("all")
