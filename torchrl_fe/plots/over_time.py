"""A picture of what a policy does as time goes on."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchrl_fe.plots.figures import new_figure, state_labels
from torchrl_fe.plots.slices import Slice
from torchrl_fe.policies.base import Policy, require_policy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_number, refuse_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TIMES = 240
_HEIGHTS = 120
_MOST_PATHS = 4
_STEPS_SHOWN = 145  # about, over all the paths; more would be a blur


@ignoring_the_default_device
def plot_over_time(
    policy: Policy, trajectories: Trajectories, *, dt: float = 1.0, axis: int | None = None, at: Any = None
) -> "Figure":
    """The states, actions and rewards of a few trajectories, whose steps lasted `dt`.

    With a horizon, the first panel maps the action over the time and one `axis`. Other variables are as in `at`.
    """
    require_policy(policy)
    dt = as_number("dt", dt)
    has_map = policy.horizon is not None
    if not has_map:
        refuse_options("needs a policy with a horizon", axis=axis, at=at)
    lengths = trajectories.lengths.flatten()
    steps = trajectories.rewards.shape[-1]
    count = min(len(lengths), _MOST_PATHS, _STEPS_SHOWN // steps + 1)
    rows = np.linspace(0, len(lengths) - 1, count).astype(int).tolist()
    states, actions, rewards = (
        field.reshape(len(lengths), count, -1)[rows].cpu().numpy()
        for field, count in (
            (trajectories.states, steps + 1),
            (trajectories.actions, steps),
            (trajectories.rewards, steps),
        )
    )
    names = state_labels(policy.state_names, policy.dimension)
    signals = [(name, states[..., number], "default") for number, name in enumerate(names[: policy.observed])]
    for number in range(actions.shape[2]):
        signals.append(
            ("action" if actions.shape[2] == 1 else f"action {number}", actions[..., number], "steps-post")
        )
    signals.append(("reward", rewards[..., 0], "steps-post"))
    figure, panels = new_figure(len(signals) + has_map, stacked=True)
    for panel, (name, paths, style) in zip(panels[has_map:], signals, strict=True):
        for path, length in zip(paths, lengths[rows].tolist(), strict=True):
            shown = path[: length + 1] if style == "default" else np.append(path[:length], path[length - 1])
            panel.plot(dt * np.arange(len(shown)), shown, drawstyle=style, linewidth=1)
        panel.set(ylabel=name)
    panels[-1].set(xlabel="time")
    if has_map:
        _draw_map(panels[0], policy, Slice(policy.bounds, policy.state_names, [axis or 0], at, _HEIGHTS))
    return figure


def _draw_map(panel: Any, policy: Policy, view: Slice) -> None:
    assert policy.horizon is not None
    count = min(policy.steps, _MOST_TIMES)
    states = view.states.expand(count, -1, -1)
    times = (torch.arange(count, dtype=torch.float64) * policy.horizon / count)[:, None].expand(-1, _HEIGHTS)
    actions = policy.act(states, times).reshape(count, _HEIGHTS, -1)[..., 0].double()
    shown = actions.where(policy.value(states, times).isfinite(), np.nan).T.cpu().numpy()
    extent = (0, policy.horizon, *view.ticks[0][[0, -1]])
    image = panel.imshow(
        shown, origin="lower", extent=extent, aspect="auto", interpolation="none", cmap="coolwarm"
    )
    panel.figure.colorbar(image, ax=panel, label="action")
    panel.set(ylabel=view.names[view.axes[0]])
