"""Whether a controller's states survive being rounded to float32."""

import torch

from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.voronoi import VoronoiLaw

# Of the width of the known region. A line across it meets some tens of switches, so a few actions in 1,000 change.
_COARSEST_ROUNDING = 5e-5


def require_float32_suffices(controller: Controller) -> None:
    """Refuse states that lie so far from 0, for their spread, that float32 cannot tell them apart."""
    law = controller.law
    if isinstance(law, VoronoiLaw | CloneLaw) and law.predictor.sites.points.dtype == torch.float32:
        return  # it never knew more digits
    low, _, high = controller.bounds.cpu()
    rounding = torch.finfo(torch.float32).eps / 2 * torch.maximum(low.abs(), high.abs())
    too_coarse = (high > low) & (rounding > _COARSEST_ROUNDING * (high - low))
    for axis in too_coarse.nonzero()[:, 0].tolist():
        raise ValueError(
            f"float32 is too coarse for state variable {axis}, which runs from {low[axis]:.12g} to "
            f"{high[axis]:.12g}; export with precision='float64' (--precision float64), or subtract an offset"
        )
