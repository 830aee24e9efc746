"""The learning rules of Munos, "A convergent reinforcement learning algorithm in the continuous case: the
finite-element reinforcement learning" (1996), section 5.

A trajectory under the action u enters a simplex at x, and after a time tau_x leaves it at y, through the face
opposite the vertex xi. With lambda the barycentric coordinate of x at xi, Thales' theorem turns that crossing
into one that starts from xi, of length tau = tau_x / lambda:

    (6)  Q(xi, u) <- gamma^tau [ (V(y) - V(x)) / lambda + V(xi) ] + tau r
    (7)  the same, but moving only a share alpha of the way
    (5)  where the trajectory ends, the nearest vertex outside takes the terminal reward

Hypothesis 5 asks that lambda is not small. Hypothesis 6 asks that the other coordinates all grow on the way, which
makes (6) a convex combination. Crossings that break either are skipped. It departs from the paper in these ways:
- The discount is integrated exactly over tau, in place of tau r, as in the scheme.
- r is the mean reward rate of the crossing, and not that at x, which a segment does not show.
- Rule (5) sets Q for the action taken, not V. Another action may do better than leaving.
- At an end inside the box, "outside" means ahead of the trajectory. The learner does not know the terminal set.
- A batch of crossings all read the values from before it.
"""

import math

import torch
from torch import Tensor

from torchrl_fe.methods.ferl.crossings import ON_A_FACE, Crossings, find_crossings
from torchrl_fe.methods.ferl.direct import DirectValues
from torchrl_fe.models.flow_statistics import FlowStatistics
from torchrl_fe.models.segments import Segments
from torchrl_fe.support.discounting import Discount


def apply_published_rules(
    direct: DirectValues,
    segments: Segments,
    statistics: FlowStatistics,
    step_size: float,
    least_coordinate: float,
) -> None:
    """Rules (6) and (7) on each crossing, and rule (5) at each end."""
    values = direct.filled(statistics.lowest_return()).amax(1)
    moving = segments.where(segments.durations > 0)
    if len(moving.durations):
        crossings = find_crossings(direct.mesh, moving)
        _rules_6_and_7(direct, crossings, values, statistics.discount, step_size, least_coordinate)
    if segments.terminated.any():
        _rule_5(direct, segments.select(segments.terminated), statistics.discount)


def _rules_6_and_7(
    direct: DirectValues,
    crossings: Crossings,
    values: Tensor,
    discount: Discount,
    step_size: float,
    least_coordinate: float,
) -> None:
    vertices, at_x, at_y, columns, durations, rewards = crossings
    gains = at_y - at_x
    # xi is opposite the exit face: its coordinate is the first to run out.
    corner = (gains / at_x.clamp(min=ON_A_FACE)).argmin(1, keepdim=True)
    xi = vertices.gather(1, corner)[:, 0]
    coordinate = at_x.gather(1, corner)[:, 0]

    tau = durations / coordinate
    reached = (gains * values[vertices]).sum(1) / coordinate + values[xi]
    targets = discount.after(tau) * reached + discount.during(tau) * rewards / durations

    hypothesis_5 = coordinate >= least_coordinate
    hypothesis_6 = (
        ((gains > least_coordinate) | _opposite_the_entry(at_x, at_y)).scatter_(1, corner, True).all(1)
    )
    used = hypothesis_5 & hypothesis_6 & ~direct.fixed[xi, columns]
    direct.blend(xi[used], columns[used], targets[used], coordinate[used], step_size)


def _opposite_the_entry(at_x: Tensor, at_y: Tensor) -> Tensor:
    """Hypothesis 6 is about the vertices that both faces have, which leaves this one out."""
    off_the_entry = at_x < ON_A_FACE
    corner = at_y.where(off_the_entry, -1).argmax(1, keepdim=True)
    return torch.zeros_like(off_the_entry).scatter_(1, corner, True) & off_the_entry


def _rule_5(direct: DirectValues, last: Segments, discount: Discount) -> None:
    mesh = direct.mesh
    arrivals = mesh.domain.confined(last.starts + last.moves)
    vertices, weights, changes = mesh.simplex_along(arrivals, last.moves)
    outside = torch.where(last.leave_the_box(mesh)[:, None], weights > ON_A_FACE, changes >= 0)
    offsets = mesh.domain.displacement(arrivals[:, None], mesh.states(vertices)) / mesh.widths
    nearest = vertices.gather(1, offsets.square().sum(2).where(outside, math.inf).argmin(1, keepdim=True))[
        :, 0
    ]
    # The reward comes a step after the start, which may itself be that vertex.
    paid = last.terminal_rewards * discount.after(last.durations * ~last.moves.any(1))
    # A state that began inside the terminal set speaks only for a vertex that nothing else has reached.
    moved = last.durations > 0
    used = moved | ~direct.updated[nearest].any(1)
    direct.blend(nearest[used], last.columns[used], paid[used], torch.ones_like(paid[used]), 1.0)
    direct.fixed[nearest[moved], last.columns[moved]] = True
