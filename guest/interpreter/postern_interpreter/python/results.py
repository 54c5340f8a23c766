"""From a Python value to the fields of the SDKs' `Result`."""

import base64
import contextlib
import datetime
import math
from collections.abc import Callable
from typing import Any

import numpy
import pandas
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

from . import charts

# A larger table, list or chart has only its text or image.
MAX_VALUES = 100_000

TABLE = "application/vnd.postern.table+json"
CHART = "application/vnd.postern.chart+json"
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE: "data",
    CHART: "chart",
}

Bundle = dict[str, Any]


class Formatter(DisplayFormatter):  # type: ignore[misc]
    def format(
        self, obj: object, include: Any = None, exclude: Any = None
    ) -> tuple[Bundle, Bundle]:
        bundle, metadata = super().format(obj, include, exclude)
        if bundle and not include:
            # These are extras. A value that has none, for whatever reason, is still shown.
            with contextlib.suppress(Exception):
                _add_data(obj, bundle)
        return bundle, metadata


def _add_data(value: Any, bundle: Bundle) -> None:
    if type(value) is str:
        bundle["text/plain"] = value
    elif isinstance(value, dict | list) and "application/json" not in bundle:
        bundle["application/json"] = as_json(value, _refuse, MAX_VALUES)
    elif isinstance(value, pandas.DataFrame) and value.size <= MAX_VALUES:
        bundle[TABLE] = as_json({str(name): column.tolist() for name, column in value.items()}, str)
    elif isinstance(value, Figure):
        bundle[CHART] = as_json(charts.describe(value, MAX_VALUES), str)


def result_event(bundle: Bundle, is_main: bool) -> dict[str, Any]:
    event: dict[str, Any] = {"type": "result", "is_main_result": is_main}
    for mime_type, content in as_json(bundle, _encode).items():
        if mime_type in FIELDS:
            event[FIELDS[mime_type]] = content
        else:
            event.setdefault("extra", {})[mime_type] = content
    return event


def as_json(value: object, other: Callable[[Any], str], most_values: float = math.inf) -> Any:
    """What every JSON parser accepts, so without NaN. `other` spells what JSON has no form for."""
    count = 0

    def convert(value: Any) -> Any:
        nonlocal count
        count += 1
        if count > most_values:
            raise ValueError("too many values")
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float | numpy.floating):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if value is pandas.NaT or value is pandas.NA:
            return None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, numpy.integer | numpy.bool_):
            return value.item()
        if isinstance(value, numpy.ndarray) and value.size <= most_values:
            return convert(value.tolist())
        return other(value)

    return convert(value)


def _encode(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _refuse(value: object) -> str:
    raise ValueError(f"{type(value)} has no JSON form")
