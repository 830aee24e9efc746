"""Pictures of a policy's values, actions and trajectories."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.plots.figures import literal, new_figure
from torchrl_fe.plots.slices import Slice
from torchrl_fe.plots.trajectories import a_few, cut_at_seams
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.networks import NetworkPolicy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.devices import ignoring_the_default_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@ignoring_the_default_device
def plot_policy(
    policy: Policy,
    trajectories: Trajectories | None = None,
    *,
    axes: Sequence[int] | None = None,
    at: Any = None,
    t: float = 0,
    resolution: int = 240,
) -> "Figure":
    """The value and the action over one or two `axes`, with a few `trajectories` drawn on top.

    Other variables are held as in the state `at`, by default the middle of the region the policy knows. For a
    policy from a log, states outside the data are hatched, and the rows behind the decision at `at` are dots. A
    mesh of variable resolution also shows its cells.
    """
    view = Slice(policy.bounds, policy.state_names, axes, at, resolution)
    mesh: Any = getattr(policy, "mesh", None)
    figure, (left, right, *more) = new_figure(3 if isinstance(mesh, TreeMesh) else 2)
    if isinstance(mesh, TreeMesh):
        view.outline(more[0], *mesh.leaf_boxes())
    values = policy.value(view.states, t)
    title = "A rough value, which it does not act by" if isinstance(policy, NetworkPolicy) else "Value"
    title += "" if values.isfinite().all() else " (blank: infeasible)"
    view.draw(left, values.where(values.isfinite(), np.nan), title)
    best, choices = policy.q_values(view.states, t).max(-1)
    title = "Action" if best.isfinite().all() else "Action (blank: none is allowed)"
    if policy.is_continuous and policy.actions[0].numel() == 1:
        view.draw(right, policy.act(view.states, t).reshape(best.shape), title)
    else:
        view.draw(right, choices.double().where(best.isfinite(), np.nan), title, action_labels(policy))
    for panel in (left, right) if mesh is not None else ():
        for axis, ruler in zip(view.axes, (panel.xaxis, panel.yaxis), strict=False):
            ruler.get_major_locator().set_params(integer=axis in mesh.domain.integer)
    if isinstance(policy, VoronoiPolicy):
        for panel in (left, right):
            view.hatch(panel, policy.remoteness(view.states) > 1)
        sites = policy.predictor.sites
        if at is not None and len(view.axes) == 2 and max(view.axes) < sites.points.shape[1]:
            behind = sites.search(policy.predictor.known_part(view.held[None].to(policy.device)))[0]
            right.plot(*sites.points[behind[behind >= 0]][:, view.axes].T.cpu(), "k.", markersize=3)
    if at is not None:
        view.mark(right)
    figure.suptitle(view.caption(), fontsize="medium", wrap=True)
    if trajectories is not None:
        paths = trajectories.states.reshape(-1, *trajectories.states.shape[-2:])
        shown = paths[a_few(len(paths))][..., view.axes].cpu().numpy()
        for panel, colour in ((left, "white"), (right, "black")):
            draw_paths(panel, shown, view, colour)
    return figure


def action_labels(policy: Policy) -> list[str]:
    """A short text for each action."""
    if policy.action_names is not None:
        return [literal(policy.action_names[action]) for action in policy.actions.tolist()]
    vectors = policy.actions.reshape(len(policy.actions), -1).tolist()
    return [", ".join(f"{number:.4g}" for number in vector) for vector in vectors]


def draw_paths(panel: Any, paths: np.ndarray, view: Slice, colour: str) -> None:
    """`[B, T, axes]`, on a panel that keeps its limits."""
    widths = np.array([ticks[-1] - ticks[0] for ticks in view.ticks])
    panel.autoscale_view()
    panel.autoscale(False)
    if len(view.axes) == 1:  # the line has no room for paths, so each gets a row of dots below it
        heights = np.linspace(0.02, 0.2, len(paths))
        for path, height in zip(paths, heights, strict=True):
            panel.plot(
                path, np.full(len(path), height), "k.", markersize=2, transform=panel.get_xaxis_transform()
            )
        return
    for path in paths:
        panel.plot(*cut_at_seams(path, widths).T, color=colour, linewidth=0.9)
        panel.plot(*path[0], "o", color=colour, markersize=3)
