"""Lays out curves as SVG coordinates, so that the report needs no script.

A plotting library would be the largest part of each page.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH = 460
HEIGHT = 200
LEFT = 58
RIGHT = WIDTH - 14
TOP = 10
BOTTOM = HEIGHT - 24
MOST_DOTS = 20  # a curve with more points is drawn without dots
_MOST_POINTS = 400

Points = Sequence[tuple[int, float]]  # (step, value)


@dataclass(frozen=True)
class Curve:
    run: int
    points: list[tuple[float, float, str]]  # (x, y, tooltip)


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    resumptions: list[tuple[int, float]]  # (run, x)


def chart(title: str, series: Sequence[Points], resumed: Sequence[Sequence[int]], from_zero: bool) -> Chart | None:
    """Returns the chart, or None if there is nothing to draw. `series` and `resumed` have an entry for each run."""
    thinned = [_thinned(points) for points in series]
    values = [value for points in thinned for _, value in points]
    if not values:
        return None
    last = max(1, *(points[-1][0] for points in series if points))
    y_ticks = _ticks(0 if from_zero else min(values), max(values))
    x_ticks = [tick for tick in _ticks(0, max(last, 4)) if tick <= last]
    x = _scale(0, last, LEFT, RIGHT)
    y = _scale(y_ticks[0], y_ticks[-1], BOTTOM, TOP)
    curves = [[(x(step), y(value), f"step {step:,.0f}: {value:.5g}") for step, value in points] for points in thinned]
    return Chart(
        title,
        [Curve(run, points) for run, points in enumerate(curves)],
        [(x(tick), f"{tick:,.0f}") for tick in x_ticks],
        [(y(tick), f"{tick:,.6g}" if abs(tick) >= 1e-3 or not tick else f"{tick:.2g}") for tick in y_ticks],
        [(run, x(step)) for run, steps in enumerate(resumed) for step in steps if step <= last],
    )


def _thinned(points: Points) -> Sequence[tuple[float, float]]:
    """Downsamples a long run by averaging equal stretches of steps."""
    if len(points) <= _MOST_POINTS:
        return points
    return [tuple(stretch.mean(0)) for stretch in np.array_split(np.array(points), _MOST_POINTS)]


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers that cover the range from `low` to `high`."""
    span = high - low
    if not span > 1e-5 * abs(high):  # the curve is flat
        span = abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    gap = power * next(times for times in (1, 2, 5, 10) if span / (power * times) <= 5)
    first = math.floor(low / gap + 1e-9)
    return [gap * number for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)
