"""Pictures of trajectories."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from torchrl_fe.plots.figures import new_figure, state_labels
from torchrl_fe.policies.trajectories import Trajectories

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PATHS = 12


def a_few(count: int) -> list[int]:
    """Evenly spread rows, as many as a picture can show."""
    return np.unique(np.linspace(0, count - 1, min(count, _MOST_PATHS)).astype(int)).tolist()


def cut_at_seams(path: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """A jump across most of the picture is a periodic axis wrapping round, and gets no line."""
    seams = (np.abs(np.diff(path, axis=0)) > 0.8 * widths).any(1).nonzero()[0] + 1
    return np.insert(path, seams, np.nan, axis=0)


def plot_trajectories(trajectories: Trajectories, state_names: Sequence[str] | None = None) -> "Figure":
    """Each state variable against the step, for a few of the trajectories."""
    paths = trajectories.states.reshape(-1, *trajectories.states.shape[-2:])
    chosen = a_few(len(paths))
    shown = paths[chosen].cpu().numpy()
    lengths = trajectories.lengths.flatten()[chosen].tolist()
    figure, panels = new_figure(shown.shape[2], stacked=True)
    for axis, (panel, name) in enumerate(zip(panels, state_labels(state_names, len(panels)), strict=True)):
        widths = np.array([np.inf, np.ptp(shown[..., axis])])
        for path, length in zip(shown, lengths, strict=True):
            points = np.stack([np.arange(length + 1), path[: length + 1, axis]], 1)
            panel.plot(*(cut_at_seams(points, widths) if length > 8 else points).T, linewidth=1)
        panel.set(ylabel=name)
    panels[-1].set(xlabel="step")
    return figure
