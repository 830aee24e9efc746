"""Pictures of a safe set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.plots.figures import new_figure
from torchrl_fe.plots.policy import draw_paths
from torchrl_fe.plots.slices import Slice
from torchrl_fe.plots.trajectories import a_few
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.support.devices import ignoring_the_default_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESOLUTION = 300
_SLICES = (0.25, 0.5, 0.75)  # shares of a third axis
_NEAR = 1 / 16  # of the box
# Later ones are drawn over earlier ones.
_REGIONS = {
    "lost": "#f4a582",
    "safe, within the margin": "#fee8a8",
    "contained": "#a6cee3",
    "target": "#1f78b4",
    "failure": "#67001f",
}


@ignoring_the_default_device
def plot_safe_set(
    safe: SafeSet,
    trajectories: Trajectories | Check | None = None,
    *,
    axes: Sequence[int] | None = None,
    at: Any = None,
    t: float = 0,
) -> "Figure":
    """The set over one or two `axes`, through the state `at`, or else in three slices along the next axis.

    A few `trajectories`, or the paths of a check, are projected onto it, and are faint where they are far from it.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    if not isinstance(safe, SafeSet):
        raise ValueError(f"safe must be what fe.solve_safety gives, got {type(safe).__name__}")
    views = _views(safe, axes, at)
    figure, panels = new_figure(len(views))
    colours = list(_REGIONS.values())
    seen: set[int] = set()
    for panel, view in zip(panels, views, strict=True):
        regions = np.atleast_2d(_regions(safe, view, t))
        seen.update(np.unique(regions).tolist())
        extent = [*view.ticks[0][[0, -1]], *(view.ticks[1][[0, -1]] if len(view.axes) == 2 else (0, 1))]
        style = {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": len(colours) - 0.5}
        panel.imshow(regions, origin="lower", extent=extent, aspect="auto", interpolation="none", **style)
        panel.set(title=view.caption(), xlabel=view.names[view.axes[0]])
        panel.set(ylabel=view.names[view.axes[-1]])
        panel.yaxis.set_visible(len(view.axes) == 2)
        if trajectories is not None:
            paths = trajectories.paths if isinstance(trajectories, Check) else trajectories.states
            paths = paths.reshape(-1, *paths.shape[-2:])
            _draw_near(panel, paths[a_few(len(paths))].cpu(), view, safe.bounds.cpu())
    handles = [Patch(color=colours[region], label=list(_REGIONS)[region]) for region in sorted(seen)]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), fontsize="small")
    return figure


def _draw_near(panel: Any, paths: torch.Tensor, view: Slice, bounds: torch.Tensor) -> None:
    offsets = (paths - view.held).abs() / (bounds[2] - bounds[0])
    offsets[..., view.axes] = 0
    shown = paths[..., view.axes]
    draw_paths(panel, shown.numpy(), view, "#00000030")
    draw_paths(panel, shown.where(offsets.amax(2, keepdim=True) < _NEAR, torch.nan).numpy(), view, "black")


def _views(safe: SafeSet, axes: Sequence[int] | None, at: Any) -> list[Slice]:
    view = Slice(safe.bounds, safe.state_names, axes, at, _RESOLUTION)
    others = [axis for axis in range(safe.dimension) if axis not in view.axes]
    if at is not None or not others:
        return [view]
    low, middle, high = safe.bounds.cpu()
    states = middle.repeat(len(_SLICES), 1)
    states[:, others[0]] = torch.lerp(low[others[0]], high[others[0]], middle.new_tensor(_SLICES))
    return [Slice(safe.bounds, safe.state_names, axes, state, _RESOLUTION) for state in states]


def _regions(safe: SafeSet, view: Slice, t: float) -> np.ndarray:
    """The place in `_REGIONS` of each state."""
    regions = (safe.value(view.states, t) >= 0).long() + safe.contains(view.states, t)
    law = safe.free_law
    assert isinstance(law, SafetyLaw)
    own = law.read(view.states.flatten(0, -2).to(safe.device), t).values[:, -2:]
    clearance, target = own.view(*regions.shape, 2).unbind(-1)
    return regions.masked_fill(target >= 0, 3).masked_fill(clearance < 0, 4).cpu().numpy()
