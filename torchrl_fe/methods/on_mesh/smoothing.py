"""The very best action lands on a vertex, where interpolation loses least. Such actions jump from one vertex to the
next, and between them a state can come to rest. So they are moved to the peaks of parabolas that span more than a cell.
"""

import math

import torch
from torch import Tensor

from torchrl_fe.bellman.judging import Following
from torchrl_fe.methods.on_mesh.scheme import Scheme

_SPAN = 0.5  # of the interval, over sqrt(cells): a change that moves the arrival by about 1.5 cells
_HARMLESS = 0.4  # of what that change loses
_COUPLED_PASSES = 3


def smoothed(
    scheme: Scheme,
    commands: Tensor,
    time_steps: Tensor,
    following: Following,
    needed: Tensor | None,
    widths: Tensor | None,
) -> Tensor:
    """Those of this rank's vertices. `widths` `[c]` are of the actions in use, by default the interval's."""
    interval = scheme.interval
    assert interval is not None
    low, high = interval.limits.to(commands.device)
    strides = (
        _SPAN * (high - low if widths is None else widths.to(low)) / math.sqrt(max(scheme.mesh.resolution))
    )
    nothing = following._replace(values=torch.zeros_like(following.values))
    moved = commands.clone()
    for step, judge in enumerate(scheme.judges):
        places = (time_steps == step).nonzero()[:, 0]
        states = scheme.states[scheme.shard][places]
        ends = interval.ends_at(states, 0.0)
        own = commands[places]

        def q_with(number: int, tried: Tensor, following: Following = following) -> Tensor:
            actions = own.select_scatter(tried, 1, number).view(-1, *interval.low.shape)  # noqa: B023
            q, clearance = judge.of_pairs(states, actions, following)  # noqa: B023
            return q if needed is None else q.where(clearance >= needed[places], -math.inf)  # noqa: B023

        best = at_centre = q_with(0, own[:, 0])
        for number in list(range(len(low))) * (1 if len(low) == 1 else _COUPLED_PASSES):
            least, most = (low[number], high[number]) if ends is None else ends[..., number].T
            centre = own[:, number]
            offsets = _either_side(centre, strides[number], least, most)
            rises = torch.stack([q_with(number, centre + offset) - at_centre for offset in offsets])
            peak = (centre + _peak(offsets, rises).clamp(-strides[number], strides[number])).clamp(
                least, most
            )
            at_peak = q_with(number, peak)
            # At a real kink, such as the edge of a target, the parabola is wrong, and its peak loses much.
            # Nor can interpolation explain a loss where the values hardly bend.
            rewards = torch.stack([q_with(number, centre + offset, nothing) for offset in offsets])
            of_the_values = rises - rewards + q_with(number, centre, nothing)
            bend = (_bend(offsets, of_the_values) * offsets.prod(0)).abs()
            is_harmless = best - at_peak <= bend.minimum(-_HARMLESS * rises.mean(0)).nan_to_num(posinf=0)
            is_harmless &= (least < centre) & (centre < most)
            centre.copy_(peak.where(is_harmless, centre))
            at_centre = at_peak.where(is_harmless, at_centre)
        moved[places] = own
    return moved


def _either_side(centre: Tensor, stride: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`[2, B]` offsets. At an end of the interval, both lie on the inner side."""
    below = (low - centre).maximum(-stride)
    above = (high - centre).minimum(stride)
    return torch.stack([below.where(below < 0, above / 2), above.where(above > 0, below / 2)])


def _peak(offsets: Tensor, rises: Tensor) -> Tensor:
    """Of the parabola through these two points and the origin. If it has none, far in the direction that rises."""
    bend = _bend(offsets, rises)
    slope = rises[0] / offsets[0] - bend * offsets[0]
    return torch.where(bend < 0, -slope / (2 * bend), slope * math.inf).nan_to_num(nan=0.0)


def _bend(offsets: Tensor, rises: Tensor) -> Tensor:
    """Half the second derivative of that parabola."""
    slopes = rises / offsets
    return (slopes[1] - slopes[0]) / (offsets[1] - offsets[0])
