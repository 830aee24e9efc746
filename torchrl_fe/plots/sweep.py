"""A picture of a sweep: a curve for each setting, with a band over the seeds."""

import math
from collections import defaultdict
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.plots.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TICKS = 8
_WIDE = 10  # the ratio of the ends of an axis, beyond which it is logarithmic


def plot_sweep(rows: list[dict[str, Any]], swept: dict[str, list[Any]], x: str | None, y: str) -> "Figure":
    """By default `x` is the swept number with the most values. Rows that lack `y` are left out, and counted."""
    x = x or max(swept, key=lambda key: (key != "seed", _are_numbers(swept[key]), len(swept[key])))
    others = [key for key in swept if key not in (x, "seed")]
    is_numeric = _are_numbers(swept[x])
    curves: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    drawn = [row for row in rows if isinstance(row.get(y), Real) and math.isfinite(row[y])]
    for row in drawn:
        label = ", ".join(f"{key.rpartition('.')[2]} = {row[key]}" for key in others)
        curves[label][row[x] if is_numeric else swept[x].index(row[x])].append(float(row[y]))
    figure, (panel,) = new_figure(1)
    for label, points in curves.items():
        places = sorted(points)
        means, lows, highs = ([summary(points[place]) for place in places] for summary in (np.mean, min, max))
        (line,) = panel.plot(places, means, marker="o", label=literal(label))
        panel.fill_between(places, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    panel.set(xlabel=literal(x), ylabel=literal(y))
    panel.set_yscale(
        _scale_of([value for points in curves.values() for each in points.values() for value in each])
    )
    if is_numeric:
        panel.set_xscale(_scale_of(swept[x]))
    if not is_numeric or len(swept[x]) <= _MOST_TICKS:
        panel.set_xticks(
            swept[x] if is_numeric else range(len(swept[x])), [literal(str(each)) for each in swept[x]]
        )
        panel.set_xticks([], minor=True)
    if others and curves:
        panel.legend(fontsize="small")
    notes = []
    if x != "seed" and len(swept.get("seed", ())) > 1:
        notes.append(f"The mean and the range of {len(swept['seed'])} seeds")
    if len(drawn) < len(rows):
        notes.append(f"{len(rows) - len(drawn)} of {len(rows)} runs have no finite result, and are left out")
    panel.set_title("\n".join(notes), fontsize="medium")
    return figure


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, Real) and not isinstance(value, bool) for value in values)


def _scale_of(values: list[float]) -> str:
    return "log" if values and max(values) > _WIDE * min(values) > 0 else "linear"
