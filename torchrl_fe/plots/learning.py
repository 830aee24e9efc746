"""Pictures of learning from trajectories: what was visited, and how that grew."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchrl_fe.plots.figures import new_figure
from torchrl_fe.plots.slices import Slice
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.support.devices import ignoring_the_default_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@ignoring_the_default_device
def plot_coverage(policy: Policy, *, axes: Sequence[int] | None = None, at: Any = None) -> "Figure":
    """The share of actions that were seen at each state, on a slice chosen as in `plot_policy`."""
    if not isinstance(policy, MeshPolicy) or not hasattr(policy, "visited"):
        raise ValueError("only a policy that was learned from trajectories has a coverage to draw")
    view = Slice(policy.bounds, policy.state_names, axes, at, resolution=240)
    shares = policy.mesh.interpolate(
        policy.get_buffer("visited").double().mean(1), view.states.flatten(0, -2).to(policy.device)
    )
    figure, (panel,) = new_figure(1)
    view.draw(
        panel,
        shares.view(view.states.shape[:-1]),
        f"Actions seen ({policy.report['coverage']:.0%} of all pairs)",
    )
    for image in panel.images:
        image.set_clim(0, 1)
    if at is not None:
        view.mark(panel)
    figure.suptitle(view.caption(), fontsize="medium", wrap=True)
    return figure


def plot_learning(*policies: Policy) -> "Figure":
    """The learning curves in the reports of policies from `learn_ferl`: coverage, and the score if one was taken."""
    if not policies or any("curve" not in policy.report for policy in policies):
        raise ValueError("only a policy from learn_ferl has a learning curve")
    names = [name for name in ("coverage", "score") if all(name in p.report["curve"][0] for p in policies)]
    figure, panels = new_figure(len(names))
    for panel, name in zip(panels, names, strict=True):
        for policy in policies:
            points = [(point["segments"], point[name]) for point in policy.report["curve"]]
            panel.semilogx(*zip(*points, strict=True), marker="o", label=policy.report["method"])
        panel.set(xlabel="segments observed", ylabel=name)
        panel.legend()
    return figure
