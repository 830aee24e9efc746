"""A policy's decision, as a function that a graph can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.support.devices import ignoring_the_default_device

_TRIED_STATES = 128


def decision_of(policy: Any, starts: Sequence[Tensor], holds_only_data: bool) -> RowFunction:
    """It is compared with the policy on those starts, and on states from all over its bounds and its horizon."""

    @ignoring_the_default_device
    def examples() -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        shares = torch.rand(_TRIED_STATES, policy.dimension, generator=generator, dtype=torch.float64)
        low, _, high = policy.bounds.cpu().double()
        states = torch.cat([*starts, torch.lerp(low, high, shares)]).to(policy.device)
        times = torch.arange(len(states), dtype=torch.float64, device=policy.device) / len(states)
        return [states, times * (policy.horizon or 0.0)]

    return RowFunction(
        "the policy",
        lambda states, t: [policy.decide(states, t)],
        examples,
        fails_where_excluded=holds_only_data,
    )
