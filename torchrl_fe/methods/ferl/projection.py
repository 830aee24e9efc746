"""The general rule: back up a vertex along any velocity, as in equation 4 of Munos (1996)."""

import math

import torch
from torch import Tensor

from torchrl_fe.discounting import discounted_time
from torchrl_fe.equations.schemes import FORGOTTEN
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.methods.ferl.ledger import Endings


def project(
    mesh: KuhnMesh,
    endings: Endings,
    gamma: float,
    vertices: Tensor,
    columns: Tensor,
    rates: Tensor,
    velocities: Tensor,
) -> Rows:
    """One row `[B, d + 1]` for each vertex, moved onto the far face of the simplex that its velocity enters.

    Where Hypothesis 6 holds this is rule (6). Unlike that rule it is always a convex combination.
    """
    states, domain = mesh.states(vertices), mesh.domain
    hazards, prizes, exits, exit_prizes = (field[vertices, columns] for field in endings[:4])
    # A face counts as an exit only where one was seen: a flow that converges on it also averages outwards.
    outwards = domain.pushes_on("exit", states, velocities)
    leaves = exits & (outwards.any(1) | ~velocities.any(1))
    velocities = velocities.masked_fill(outwards | domain.pushes_on("wall", states, velocities), 0)
    tau = mesh.crossing_time(velocities).minimum(1 / hazards).clamp(max=FORGOTTEN / -math.log(gamma))
    corners, weights = mesh.corners(torch.addcmul(states, velocities, tau[:, None]))
    # Next to an end, a corner where nothing was ever seen lies beyond it.
    weights.masked_fill_((hazards > 0)[:, None] & ~endings.known[corners], 0)
    reached = weights.sum(1)
    going_on = (1 - (hazards * tau).nan_to_num(nan=1)).minimum(reached).clamp(min=0)
    decay = torch.exp(math.log(gamma) * tau)
    rewards = discounted_time(tau, gamma) * rates + decay * (1 - going_on) * prizes
    weights *= (decay * going_on / reached.where(reached > 0, 1)).masked_fill_(leaves, 0)[:, None]
    return Rows(rewards.where(~leaves, exit_prizes), corners.int(), weights)
