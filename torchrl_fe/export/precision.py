"""Whether a controller's states and actions survive being rounded to float32."""

import torch
from torch import Tensor

from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.voronoi import VoronoiLaw

# Of the width of the known region. A line across it meets some tens of switches, so a few actions in 1,000 change.
_COARSEST_ROUNDING = 5e-5
_LARGEST_SIZE = 1e17  # whose square still fits
_REMEDY = "export with precision='float64' (--precision float64), or subtract an offset"


def require_float32_suits_the_states(controller: Controller) -> None:
    """Refuse states that lie so far from 0, for their spread, that float32 cannot tell them apart."""
    law = controller.law
    low, _, high = controller.bounds.cpu()
    _require_in_range("states", torch.cat([low, high]))
    if isinstance(law, VoronoiLaw | CloneLaw):
        sites = law.predictor.sites
        _require_in_range("distances between states", (high - low) * torch.tensor(sites.metric.weights))
        _require_in_range("rewards", law.predictor.steps.rewards)
        if sites.points.dtype == torch.float32:
            return  # it never knew more digits
    elif isinstance(law, MeshLaw):
        is_exact = torch.tensor([axis.is_whole for axis in law.mesh.domain.axes]) & (
            low.abs().maximum(high) < 2**24
        )
        high = high.where(~is_exact, low)
    _require_fine_enough("state variable", low, high)


def _require_in_range(what: str, numbers: Tensor) -> None:
    size = float(numbers.abs().max())
    if size and not 1 / _LARGEST_SIZE <= size <= _LARGEST_SIZE:
        raise ValueError(
            f"float32 cannot compute with {what} of about {size:.0e}; "
            "export with precision='float64' (--precision float64), or change their unit"
        )


def require_float32_suits_the_actions(controller: Controller) -> None:
    """Likewise; and whole numbers must be exact, and listed actions stay apart."""
    if controller.actions.dtype == torch.float32:
        return
    listed = controller.actions.cpu().reshape(len(controller.actions), -1)
    if not listed.is_floating_point():
        if (listed.float().long() != listed).any():
            raise ValueError(f"some actions are too large to be exact in float32; {_REMEDY}")
        return
    _require_fine_enough("the action's number", *listed.aminmax(dim=0))
    if len(listed.float().unique(dim=0)) < len(listed.unique(dim=0)):
        raise ValueError(f"float32 is too coarse to tell some of the actions apart; {_REMEDY}")


def _require_fine_enough(what: str, low: Tensor, high: Tensor) -> None:
    rounding = torch.finfo(torch.float32).eps / 2 * torch.maximum(low.abs(), high.abs())
    too_coarse = (high > low) & (rounding > _COARSEST_ROUNDING * (high - low))
    for place in too_coarse.nonzero()[:, 0].tolist():
        raise ValueError(
            f"float32 is too coarse for {what} {place}, which runs from {low[place]:.12g} to {high[place]:.12g}; "
            + _REMEDY
        )
