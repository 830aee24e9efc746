"""Where a system tips over, V jumps at the edge of the set, and interpolation spreads the jump over a few cells.

The zero then lies on the unsafe side if the jump is higher than it is deep.
"""

from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh

_SPREAD = 3  # cells, to each side
_STEEP = 2.0  # times the clearance's own slope
_MUCH = 0.2  # of the edge. Less may be a sharp corner of the set, unless it is twice as steep
_DEEPER = 2.0  # than it is high, which puts the zero on the safe side
_MOST = 50.0


def depth_scale(mesh: KuhnMesh, values: Tensor, unit: float) -> float:
    """How many times a negative clearance must count, for each jump to be deep enough. 1 if they all are."""
    heights = mesh.greatest_nearby(values, _SPREAD)
    depths = mesh.greatest_nearby(-values, 2 * _SPREAD)
    is_at_the_edge = (values < 0) & (mesh.greatest_nearby(values, 1) >= 0)
    heights, depths = heights[is_at_the_edge], depths[is_at_the_edge]
    slopes = (heights / (_SPREAD * unit)).where(heights > depths, 0)
    is_a_cliff = slopes > _STEEP
    if is_a_cliff.sum() <= _MUCH * len(slopes):
        is_a_cliff = slopes > 2 * _STEEP
    return min(_DEEPER * float((heights / depths)[is_a_cliff].max()), _MOST) if is_a_cliff.any() else 1.0
