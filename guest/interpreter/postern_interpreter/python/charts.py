"""Reads the data back out of a matplotlib figure, as the SDKs' `Chart` classes want it."""

import functools
import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import pandas
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryConverter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.patches import Wedge

Chart = dict[str, Any]

UNIT = re.compile(r"\s\((.+)\)\s*$|\[(.+)\]\s*$")

# A box plot leaves only loose lines behind, so its statistics are noted as it is drawn: for each
# box its position, whether it lies on its side, and the statistics.
_boxes: WeakKeyDictionary[Axes, list[tuple[float, bool, Chart]]] = WeakKeyDictionary()


def record_boxes() -> None:
    original = Axes.bxp

    @functools.wraps(original)
    def bxp(axes: Axes, bxpstats: list[Chart], *arguments: Any, **keywords: Any) -> Any:
        artists = original(axes, bxpstats, *arguments, **keywords)
        lying = keywords.get("vert") is False or keywords.get("orientation") == "horizontal"
        for statistics, median in zip(bxpstats, artists["medians"], strict=False):
            position = numpy.mean(median.get_ydata() if lying else median.get_xdata())
            _boxes.setdefault(axes, []).append((position, lying, statistics))
        return artists

    Axes.bxp = bxp


def describe(figure: Figure, most_points: int) -> Chart | None:
    plots = [a for a in figure.axes if a.get_visible() and a.get_label() != "<colorbar>"]
    charts = [_describe_plot(axes, most_points // len(plots)) for axes in plots]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def _describe_plot(axes: Axes, most_points: int) -> Chart:
    titles = (axes.get_title(place) for place in ("center", "left", "right"))
    chart: Chart = {"type": "unknown", "title": next(filter(None, titles), None), "elements": []}
    if axes.name != "rectilinear":
        return chart
    return chart | (_box(axes) or _pie(axes) or _bar(axes) or _points(axes, most_points) or {})


def _box(axes: Axes) -> Chart | None:
    # Without lines, the plot has been cleared since.
    if not (boxes := _boxes.get(axes)) or not axes.lines:
        return None
    across, along = _oriented(axes, lying=boxes[0][1])
    names = _tick_names(across)
    elements = [
        {
            "label": _name_at(names, position),
            "min": box["whislo"],
            "first_quartile": box["q1"],
            "median": box["med"],
            "third_quartile": box["q3"],
            "max": box["whishi"],
            "outliers": box.get("fliers", []),
        }
        for position, _, box in boxes
    ]
    return {"type": "box_and_whisker", "elements": elements} | _labels(across, along)


def _pie(axes: Axes) -> Chart | None:
    elements = [
        {"label": wedge.get_label(), "angle": abs(wedge.theta2 - wedge.theta1), "radius": wedge.r}
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _bar(axes: Axes) -> Chart | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer) and group]
    if not groups:
        return None
    lying = groups[0].orientation == "horizontal"
    across, along = _oriented(axes, lying)
    names = _tick_names(across)
    elements = []
    for number, group in enumerate(groups):
        # A histogram labels its first bar instead of the group.
        name = _given_label(group) or _given_label(group[0]) or f"Group {number}"
        for bar in group:
            position = bar.get_center()[1 if lying else 0]
            label = _name_at(names, position) if names else _values(across, [position])[0]
            elements.append(
                {
                    "label": label if isinstance(label, str) else f"{label:.12g}",
                    "group": name,
                    "value": bar.get_width() if lying else bar.get_height(),
                }
            )
    return {"type": "bar", "elements": elements} | _labels(across, along)


def _points(axes: Axes, most_points: int) -> Chart | None:
    # Guides, such as those of `axhline`, are placed in other coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    clouds = [cloud for cloud in axes.collections if isinstance(cloud, PathCollection)]
    series = [(line, "Line", line.get_xydata()) for line in lines]
    series += [
        (cloud, "Group", numpy.ma.filled(cloud.get_offsets(), numpy.nan)) for cloud in clouds
    ]
    series = [one for one in series if len(one[2])]
    if not 0 < sum(len(points) for _, _, points in series) <= most_points:
        return None
    elements = []
    for number, (artist, noun, points) in enumerate(series):
        xs, ys = _values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1])
        label = _given_label(artist) or f"{noun} {number}"
        elements.append({"label": label, "points": list(zip(xs, ys, strict=True))})
    joined = not clouds and any(line.get_linestyle() != "None" for line in lines)
    chart: Chart = {"type": "line" if joined else "scatter", "elements": elements}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale, ticks = _scale(axis), axis.get_majorticklocs()
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = _values(axis, ticks) if scale == "datetime" else ticks
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_majorticklabels()]
    return chart | _labels(axes.xaxis, axes.yaxis)


def _oriented(axes: Axes, lying: bool) -> tuple[Axis, Axis]:
    """The axis of the categories, which a chart calls x however it is drawn, and that of values."""
    return (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)


def _labels(x: Axis, y: Axis) -> Chart:
    chart: Chart = {}
    for name, label in (("x", x.get_label_text()), ("y", y.get_label_text())):
        unit = UNIT.search(label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return chart


def _given_label(artist: Any) -> str | None:
    label = str(artist.get_label() or "")
    return label if label and not label.startswith("_") else None


def _scale(axis: Axis) -> str:
    if _period(axis) or isinstance(axis.get_major_locator(), dates.DateLocator):
        return "datetime"
    if isinstance(axis.get_converter(), StrCategoryConverter):
        return "categorical"
    return str(axis.get_scale())


def _period(axis: Axis) -> Any:
    """pandas plots a regular time series against the numbers of its periods."""
    return getattr(axis.axes, "freq", None) if axis is axis.axes.xaxis else None


def _values(axis: Axis, numbers: Iterable[float]) -> list[Any]:
    """What the user plotted, for the numbers that matplotlib made of it."""
    scale, period = _scale(axis), _period(axis)
    names = _tick_names(axis) if scale == "categorical" else {}

    def value(number: float) -> Any:
        if not numpy.isfinite(number):
            return number
        if period:
            return pandas.Period(ordinal=int(number), freq=period).start_time.isoformat()
        if scale == "datetime":
            return dates.num2date(number).replace(tzinfo=None).isoformat()
        return names.get(number, number)

    numbers = numpy.asarray(numbers, dtype=float).tolist()
    return [value(n) for n in numbers] if scale in ("datetime", "categorical") else list(numbers)


def _tick_names(axis: Axis) -> dict[float, str]:
    """Empty unless the ticks stand for categories."""
    if type(axis.get_major_locator()).__name__ not in ("FixedLocator", "StrCategoryLocator"):
        return {}
    ticks = axis.get_majorticklocs()
    return dict(zip(ticks, axis.get_major_formatter().format_ticks(ticks), strict=True))


def _name_at(names: dict[float, str], position: float) -> str:
    if position in names:
        return names[position]
    # The bars of several groups stand around their tick.
    nearest = min(names, key=lambda tick: abs(tick - position), default=None)
    if nearest is None or abs(nearest - position) > 0.5:
        return f"{position:.12g}"
    return names[nearest]
