"""The columns of a log, before any has a role."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from torchrl_fe.plots.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 24
_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 48


def plot_signals(signals: Mapping[str, np.ndarray]) -> "Figure":
    """Each against the row."""
    figure, panels = new_figure(min(len(signals), _MOST_PANELS), stacked=True)
    for panel, (name, values) in zip(panels, signals.items(), strict=False):
        low, high = _usual_range(values)
        panel.plot(values, linewidth=0.7)
        panel.set_title(literal(name), loc="left", fontsize="small")
        if np.nanmax(values) - np.nanmin(values) > 10 * (high - low) > 0:  # a glitch would flatten the rest
            panel.set_ylim(low - (high - low) / 4, high + (high - low) / 4)
    panels[-1].set(xlabel="row")
    return figure


def sparkline(values: np.ndarray) -> str:
    """A picture of the first column, for a terminal."""
    low, high = _usual_range(values[:, 0])
    shown = values[np.linspace(0, len(values) - 1, min(_WIDTH, len(values))).astype(int), 0]
    heights = ((shown - low) / (high - low or 1) * len(_BARS)).clip(0, len(_BARS) - 1)
    return "".join(" " if np.isnan(height) else _BARS[int(height)] for height in heights)


def _usual_range(values: np.ndarray) -> list[float]:
    return list(np.nanquantile(values, [0.005, 0.995]))
