"""The geometry of the page's charts, in the units of an SVG that is WIDTH by HEIGHT."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from samebits.diagnose.exhibits import DIFFERS, Side, Stretch

WIDTH, HEIGHT = 460, 220
LEFT, RIGHT, TOP, BOTTOM = 58, 448, 10, 184
_MOST_POINTS, _MOST_STRETCHES = 400, 400

Series = dict[int, float]


@dataclass(frozen=True)
class Chart:
    #: The `d` of a path for each series.
    paths: list[str]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: Where the runs part.
    marker: float | None


def losses(sides: list[Side], parted: int | None) -> Chart | None:
    series = [_thinned(side.losses, lambda values: values[0]) for side in sides]
    values = [value for each in series for value in each.values()]
    if not values:
        return None
    low, high = min(values), max(values)
    low, high = (low, high) if high - low > abs(high) * 1e-9 else (low - abs(low) - 1, high + abs(high) + 1)
    return _chart(series, _last(sides), (low, high), [(at, f"{at:.6g}") for at in _ticks(low, high)], parted)


def growth(sides: list[Side], parted: int | None) -> Chart | None:
    """The gap between the losses, on a logarithmic scale. Where they are equal there is no point."""
    a, b = (side.losses for side in sides)
    gaps = {step: math.log10(gap) for step in a if step in b and (gap := abs(a[step] - b[step])) > 0}
    if not (series := _thinned(gaps, max)):
        return None
    low, high = math.floor(min(series.values())), math.floor(max(series.values())) + 1
    powers = range(low, high + 1, -(-(high - low) // 5))
    return _chart([series], _last(sides), (low, high), [(power, f"1e{power}") for power in powers], parted)


def bars(stretches: list[Stretch], steps: int) -> list[tuple[float, float, Stretch]]:
    """The left edge and the width of each, in percent. If there are too many, a difference hides its neighbours."""
    if len(stretches) > _MOST_STRETCHES:
        size = -(-len(stretches) // _MOST_STRETCHES)
        groups = [stretches[at : at + size] for at in range(0, len(stretches), size)]
        stretches = [
            Stretch(group[0].start, group[-1].end, max(group, key=lambda each: each.status == DIFFERS).status)
            for group in groups
        ]
    return [(100 * each.start / steps, max(0.3, 100 * (each.end - each.start) / steps), each) for each in stretches]


def _last(sides: list[Side]) -> int:
    return max(1, *(max(side.losses, default=0) for side in sides))


def _thinned(series: Series, pick: Callable[[list[float]], float]) -> Series:
    steps = [step for step, value in series.items() if abs(value) < 1e300]
    size = max(1, -(-len(steps) // _MOST_POINTS))
    return {steps[at]: pick([series[step] for step in steps[at : at + size]]) for at in range(0, len(steps), size)}


def _ticks(low: float, high: float) -> list[float]:
    rough = max((high - low) / 5, 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [at * stride for at in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _chart(
    series: list[Series], last: int, span: tuple[float, float], y_ticks: list[tuple[float, str]], parted: int | None
) -> Chart:
    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(step, last) / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - span[0]) / (span[1] - span[0]), 1)

    # The stroke of no length makes a lone point show.
    paths = [each and "M" + "L".join(f"{x(step)} {y(value)}" for step, value in each.items()) + "h0" for each in series]
    return Chart(
        [path or "" for path in paths],
        [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step == int(step)],
        [(y(value), label) for value, label in y_ticks],
        None if parted is None else x(parted),
    )
