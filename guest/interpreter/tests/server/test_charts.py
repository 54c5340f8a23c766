import base64

import pytest
from e2b_code_interpreter.charts import _deserialize_chart


@pytest.fixture
def chart(python):
    """As the SDK reads it."""

    def draw(code):
        imports = "import matplotlib.pyplot as plt, numpy as np, pandas as pd, datetime as dt"
        [result] = python(f"{imports}\n{code}\nplt.show()").results
        assert base64.b64decode(result["png"]).startswith(b"\x89PNG")
        return _deserialize_chart(result["chart"])

    return draw


def test_a_figure_is_shown_once_without_show(python):
    run = python("import matplotlib.pyplot as plt\nplt.plot([1, 2])")
    assert [("png" in r, r["is_main_result"]) for r in run.results] == [
        (False, True),
        (True, False),
    ]
    assert python("pass").results == []


def test_lines(chart):
    line = chart("""
plt.plot([1, 2], [10, np.nan], label="a"); plt.plot([1, 2], [1, 100]); plt.axhline(5)
plt.title("T"); plt.xlabel("Time (s)"); plt.ylabel("Height"); plt.yscale("log")""")
    assert (line.type, line.title, line.x_unit, line.y_unit) == ("line", "T", "s", None)
    assert (line.x_label, line.x_scale, line.y_scale) == ("Time (s)", "linear", "log")
    assert [(one.label, one.points) for one in line.elements] == [
        ("a", [(1, 10), (2, None)]),
        ("Line 1", [(1, 1), (2, 100)]),
    ]
    assert len(line.x_ticks) == len(line.x_tick_labels) > 1


@pytest.mark.parametrize(
    "code",
    [
        "plt.plot([dt.date(2030, 1, 1), dt.date(2030, 1, 2)], [3, 4])",
        "pd.Series([3, 4], pd.date_range('2030-01-01', periods=2)).plot()",
    ],
)
def test_dates(chart, code):
    line = chart(code)
    assert line.x_scale == "datetime" and line.x_ticks[0].startswith("2030-01-01")
    assert line.elements[0].points == [("2030-01-01T00:00:00", 3), ("2030-01-02T00:00:00", 4)]


def test_scatter_with_categories_and_a_colour_bar(chart):
    scatter = chart("plt.scatter(['a', 'b'], [3, 4], c=[0, 1]); plt.colorbar()")
    assert (scatter.type, scatter.x_scale) == ("scatter", "categorical")
    assert scatter.elements[0].points == [("a", 3), ("b", 4)]


@pytest.mark.parametrize("kind", ["bar", "barh"])
def test_grouped_bars(chart, kind):
    bar = chart(f"pd.DataFrame({{'x': [1, 2], 'y': [3, 4]}}, ['a', 'b']).plot.{kind}()")
    found = [(one.group, one.label, one.value) for one in bar.elements]
    assert found == [("x", "a", 1), ("x", "b", 2), ("y", "a", 3), ("y", "b", 4)]


def test_plain_bars_and_a_histogram(chart):
    bar = chart("plt.barh(['a', 'b'], [1, 2]); plt.ylabel('Name')")
    assert bar.x_label == "Name"
    assert [(one.label, one.value) for one in bar.elements] == [("a", 1), ("b", 2)]
    histogram = chart("plt.hist([0, 1, 4], bins=2)")
    assert [(one.label, one.value) for one in histogram.elements] == [("1", 2), ("3", 1)]


def test_pie(chart):
    pie = chart("plt.pie([1, 3], labels=['a', 'b'])")
    assert [(s.label, s.angle, s.radius) for s in pie.elements] == [("a", 90, 1), ("b", 270, 1)]


def test_boxes(chart):
    [box] = chart("plt.boxplot([[1, 2, 3, 4, 100]], tick_labels=['a'])").elements
    assert vars(box) == dict(
        label="a", min=1, first_quartile=2, median=3, third_quartile=4, max=4, outliers=[100]
    )


def test_several_plots_and_ones_without_data(chart):
    whole = chart("""
figure, (a, b, c) = plt.subplots(1, 3); figure.suptitle("All")
a.plot([1]); b.imshow([[1]]); c.plot(np.zeros(50_000))""")
    assert (whole.type, whole.title) == ("superchart", "All")
    assert [part.type for part in whole.elements] == ["line", "unknown", "unknown"]
