"""The starts of a check."""

from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.support.checks import as_states

_ROUNDING = 1e-6  # of the box, which covers that of float32


def starts_within(domain: Box, given: Any, device: torch.device | None) -> Tensor:
    """`[B, d]`, of float64. From outside the box a run would only show what happens on its face."""
    states = as_states("starts", given, domain.dimension, device)[0].double()
    outside = states[~domain.holds(states, _ROUNDING * (domain.high - domain.low))]
    if len(outside):
        raise ValueError(
            f"the start {outside[0].tolist()} lies outside the problem's box; leave it out, or widen the box"
        )
    return states
