"""Draws the report's charts as inline SVG. No label in them comes from the user's data."""

import decimal
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import leather
import numpy as np
from markupsafe import Markup

from tpukit.runs.results import LOWER_IS_BETTER

_WIDTH, _HEIGHT = 520, 250
_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#64748b")
_MOST_POINTS = 250
_MOST_BINS = 32

Points = Sequence[tuple[float, float]]


def curves(lines: Sequence[Mapping[str, Any]], role: str) -> dict[str, Markup]:
    """A chart for the losses, one for the scores that rise, and one for any that fall."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for line in lines:
        for key, value in line.items():
            name = key.removeprefix("eval_")
            if name == "loss":
                title, name = "Loss", "training" if key == name else role
            elif key != name:
                title = f"{role.capitalize()} {'errors' if name in LOWER_IS_BETTER else 'scores'}"
            else:
                continue
            if math.isfinite(value):
                series.setdefault(title, {}).setdefault(name, []).append((line["step"], value))
    return {
        title if len(each) > 1 else f"{title}: {min(each)}": _lines(each)
        for title, each in series.items()
    }


def lengths(counts: Mapping[int, int]) -> Markup:
    longest = max(counts)
    width = math.ceil(longest / _MOST_BINS)
    edges = np.arange(0, longest + width, width)
    # A bin holds its upper edge, so examples that were cut all fall in the last.
    heights, _ = np.histogram(np.array([*counts]) - 0.5, edges, weights=[*counts.values()])
    return _histogram(edges, heights, "tokens")


def spread_of_f1(scores: Sequence[float]) -> Markup:
    heights, edges = np.histogram(scores, 20, (0, 1))
    return _histogram(edges, heights, "F1")


def _lines(series: Mapping[str, Points]) -> Markup:
    chart = leather.Chart()
    thinned = {name: _thinned(points) for name, points in series.items()}
    for (name, points), colour in zip(thinned.items(), itertools.cycle(_COLOURS)):
        if len(points) > 1:
            chart.add_line(points, name=name, stroke_color=colour)
        else:
            chart.add_dots(points, name=name, fill_color=colour, radius=4)
    return _svg(chart, [*itertools.chain(*thinned.values())], "update")


def _thinned(points: Points) -> Points:
    """The means of runs of points, so that a long run's curve is light and can be read."""
    runs = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    return [tuple(run.mean(axis=0).tolist()) for run in runs]


def _histogram(edges: np.ndarray, heights: np.ndarray, axis: str) -> Markup:
    """An outline that the page's style fills, since columns would need a label each."""
    tops = [0.0, *np.repeat(heights, 2).astype(float).tolist(), 0.0]
    points = list(zip(np.repeat(edges, 2).astype(float).tolist(), tops, strict=True))
    chart = leather.Chart()
    chart.add_line(points, stroke_color=_COLOURS[0], width=1)
    return _svg(chart, points, axis, "histogram")


def _svg(chart: leather.Chart, points: Points, axis: str, kind: str = "curve") -> Markup:
    xs, ys = zip(*points, strict=True)
    with decimal.localcontext(decimal.Context(prec=48)):  # room for any float32 as a whole number
        chart.add_x_scale(0, max(xs))
        chart.add_y_scale(min(0, *ys), max(0, *ys))
    chart.add_x_axis(tick_formatter=_tick, name=axis)
    chart.add_y_axis(tick_formatter=_tick)
    root = ElementTree.Element(
        "svg", {"class": kind}, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img"
    )
    root.append(chart.to_svg_group(_WIDTH, _HEIGHT))
    return Markup(ElementTree.tostring(root, "unicode"))


def _tick(value: Any, index: int, total: int) -> str:
    return f"{float(value):,.7g}"
