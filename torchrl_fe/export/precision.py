"""Whether a controller's states and actions survive being rounded to float32."""

import torch
from torch import Tensor

from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.voronoi import VoronoiLaw

# Of the width of the known region. A line across it meets some tens of switches, so a few actions in 1,000 change.
_COARSEST_ROUNDING = 5e-5
_REMEDY = "export with precision='float64' (--precision float64), or subtract an offset"


def require_float32_suits_the_states(controller: Controller) -> None:
    """Refuse states that lie so far from 0, for their spread, that float32 cannot tell them apart."""
    law = controller.law
    if isinstance(law, VoronoiLaw | CloneLaw) and law.predictor.sites.points.dtype == torch.float32:
        return  # it never knew more digits
    _require_fine_enough("state variable", controller.bounds[0], controller.bounds[2])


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
