"""A picture of where a policy spends its time."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.methods.long_run import LongRun
from torchrl_fe.plots.figures import new_figure, state_labels
from torchrl_fe.support.devices import ignoring_the_default_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BINS = 60  # a few shocks reach only some vertices of a fine mesh, which would draw a comb
_HIDDEN = 1e-5  # of the time, at either end of an axis


@ignoring_the_default_device
def plot_long_run(result: LongRun) -> "Figure":
    """The distribution of each variable, with its mean: shares on a whole-number axis, and a density on any other."""
    if not isinstance(result, LongRun):
        raise ValueError(f"result must come from fe.long_run, got {type(result).__name__}")
    dimension = result.domain.dimension
    figure, panels = new_figure(dimension)
    means = result.mean().tolist()
    for axis, (panel, label) in enumerate(
        zip(panels, state_labels(result.state_names, dimension), strict=True)
    ):
        ticks, shares = (each.cpu().numpy() for each in result.marginal(axis))
        _draw(panel, ticks, shares, axis in result.domain.integer)
        panel.axvline(means[axis], color="C3", linestyle="--", label=f"mean {means[axis]:.4g}")
        panel.set_xlabel(label)
        panel.legend()
    figure.suptitle(f"In the long run it earns {result.reward:.5g} for each unit of time", fontsize="medium")
    return figure


def _draw(panel: Any, ticks: np.ndarray, shares: np.ndarray, is_whole: bool) -> None:
    first, last = np.searchsorted(shares.cumsum(), [_HIDDEN, 1 - _HIDDEN])
    shown = slice(max(first - 1, 0), last + 2)
    if is_whole:
        panel.bar(ticks[shown], shares[shown])
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.set_ylabel("share of the time")
        return
    edges = np.concatenate([ticks[:1], (ticks[1:] + ticks[:-1]) / 2, ticks[-1:]])
    kept = edges[shown.start : shown.stop + 1]
    bins = kept if len(kept) <= _MOST_BINS else np.linspace(kept[0], kept[-1], _MOST_BINS + 1)
    below = np.interp(bins, edges, np.concatenate([[0], shares.cumsum()]))
    panel.stairs(np.diff(below) / np.diff(bins), bins, fill=True)
    panel.set_ylabel("density")
