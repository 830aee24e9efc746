"""Safety problems."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.statement.point_sets import points_in_box


def braking(push: float = 0.3) -> SafetyProblem:
    """Keep |x| <= 1 against a push. V = 1 - max(|x|, |x + v |v| / (2 (1 - push))|)."""
    return SafetyProblem(
        dynamics=lambda x, u, d: torch.stack([x[:, 1], u + d], 1),
        actions=points_in_box(-1, 1),
        domain=Box([-1.5, -2], [1.5, 2], "open"),
        clearance=lambda x: 1 - x[:, 0].abs(),
        disturbances=points_in_box(-push, push),
        state_names=["position", "speed"],
    )


def air3d(speed: float = 5.0, radius: float = 5.0) -> SafetyProblem:
    """An aircraft keeps away from a pursuer, in its own frame (Mitchell, Bayen and Tomlin 2005)."""

    def dynamics(x: Tensor, u: Tensor, d: Tensor) -> Tensor:
        ahead, left, heading = x.unbind(1)
        return torch.stack(
            [speed * (heading.cos() - 1) + u * left, speed * heading.sin() - u * ahead, d - u], 1
        )

    return SafetyProblem(
        dynamics,
        actions=points_in_box(-1, 1),
        domain=Box([-6, -10, 0], [20, 10, 2 * math.pi], ["open", "open", "periodic"]),
        clearance=lambda x: torch.hypot(x[:, 0], x[:, 1]) - radius,
        disturbances=points_in_box(-1, 1),
        state_names=["ahead", "left", "heading"],
    )
