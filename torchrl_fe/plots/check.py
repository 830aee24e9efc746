"""The picture of a check."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.plots.figures import new_figure, state_labels
from torchrl_fe.plots.trajectories import cut_at_seams

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_AXES = 3


def plot_check(result: Check, state_names: Sequence[str] | None = None) -> "Figure":
    """Earned against promised for each start, and the first state variables of a few trajectories against time."""
    if not isinstance(result, Check):
        raise ValueError(f"result must be what fe.check gives, got {type(result).__name__}")
    paths = result.paths.cpu().numpy()
    figure, (returns, *panels) = new_figure(1 + min(paths.shape[2], _MOST_AXES))
    promised, earned, ended, on_a_wall = (
        field.cpu().numpy()
        for field in (result.promised, result.earned, result.ended, result.on_a_wall > 0.01)
    )
    has_promises = not np.isnan(promised).all()
    across = promised if has_promises else np.arange(len(earned))
    kinds = {"ended": (ended, "C0o"), "still running": (~ended, "C1o"), "pushed on a wall": (on_a_wall, "kx")}
    for label, (rows, style) in kinds.items():
        if rows.any():
            returns.plot(across[rows], earned[rows], style, markersize=4, label=label)
    returns.set(xlabel="start", ylabel="earned")
    if has_promises:
        middle = float(np.median(earned))
        returns.axline((middle, middle), slope=1, color="0.6", linewidth=1, label="as promised")
        returns.set_aspect("equal", adjustable="datalim")
        returns.set(xlabel="promised", title=f"Mean gap {result.gap:.3g}")
    returns.legend()
    moving = (paths != paths[:, -1:]).any((0, 2)).sum() + 1
    times = result.dt * np.arange(moving)
    for axis, (panel, name) in enumerate(
        zip(panels, state_labels(state_names, paths.shape[2]), strict=False)
    ):
        widths = np.array([np.inf, np.ptp(paths[..., axis])])
        for path in paths[:, :moving, axis]:
            panel.plot(*cut_at_seams(np.stack([times, path], 1), widths).T, linewidth=1)
        panel.set(xlabel="time", ylabel=name)
    return figure
