"""What the installed SDK offers, and what docs/e2b.md says of it."""

import dataclasses
import enum
import inspect
import pathlib
import re
import typing

import e2b
from e2b.sandbox.filesystem.filesystem import AsyncFileStreamReader, FileStreamReader
from e2b.template.main import TemplateBuilder

DOCS = pathlib.Path(__file__).parents[3] / "docs/e2b.md"
# These prepare requests and send none.
PLUMBING = {e2b.ApiClient, e2b.ConnectionConfig, e2b.VolumeConnectionConfig}


def has_behaviour(kind):
    is_data = dataclasses.is_dataclass(kind) or issubclass(kind, (Exception, enum.Enum, dict))
    return kind.__module__.startswith("e2b.") and not is_data and kind not in PLUMBING


def find_classes():
    found = {getattr(e2b, name) for name in e2b.__all__ if inspect.isclass(getattr(e2b, name))}
    for sandbox in [e2b.Sandbox, e2b.AsyncSandbox]:
        for _, part in inspect.getmembers(sandbox, lambda member: isinstance(member, property)):
            found.add(typing.get_type_hints(part.fget).get("return"))
    found |= {TemplateBuilder, FileStreamReader, AsyncFileStreamReader}
    return tuple(kind for kind in found if inspect.isclass(kind) and has_behaviour(kind))


CLASSES = find_classes()


def covers(value):
    return issubclass(value, CLASSES) if inspect.isclass(value) else isinstance(value, CLASSES)


def title_of(kind):
    return re.sub("^Async|Base$|Builder$", "", kind.__name__)


def name_of(target, member):
    """As (object, method, is called on the class)."""
    if inspect.ismodule(target):
        return "e2b", member, False
    on_class = inspect.isclass(target)
    return title_of(target if on_class else type(target)), member, on_class


def is_async(kind):
    return kind.__name__.startswith("Async") or "_async" in kind.__module__


def methods(of_async):
    """Every public method of one client, named as by `name_of`."""
    found = {("e2b", name, False) for name in e2b.__all__ if inspect.isfunction(getattr(e2b, name))}
    twinned = {title_of(kind) for kind in CLASSES if is_async(kind)}
    for kind in CLASSES:
        has_twin = title_of(kind) in twinned and kind is not TemplateBuilder
        if has_twin and is_async(kind) != of_async:
            continue
        for name in (name for name in dir(kind) if not name.startswith("_")):
            member = inspect.getattr_static(kind, name)
            if isinstance(member, (classmethod, staticmethod)):
                found.add((title_of(kind), name, True))
            elif inspect.isfunction(member):
                found.add((title_of(kind), name, False))
            elif inspect.ismethoddescriptor(member):
                # The SDK's way to have one name on both the class and its instances.
                found |= {(title_of(kind), name, on_class) for on_class in [True, False]}
    return found


def documented():
    """The status of each (object, method) in the table of methods."""
    statuses = {}
    table = DOCS.read_text().split("\n## Methods\n")[1].split("\n## ")[0]
    for row in (line for line in table.splitlines() if line.startswith("| `")):
        objects, names, status = row.split("|")[1:4]
        for title in re.findall(r"`(\w+)`", objects):
            statuses |= {(title, name): status.strip() for name in re.findall(r"`(\w+)`", names)}
    return statuses
