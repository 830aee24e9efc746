"""Action constraints: `allowed(x [B, d]) -> bool [B, m]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.checks import as_tensor

Allowed = Callable[[Tensor], Tensor]


def permitted(allowed: Allowed, states: Tensor, action_count: int) -> Tensor:
    if not callable(allowed):
        raise ValueError(f"allowed must be a function from states to bool [B, m], got {allowed!r:.80}")
    mask = as_tensor("the result of allowed", allowed(states.contiguous().clone()), states.device)
    if mask.dtype != torch.bool or mask.shape != (len(states), action_count):
        raise ValueError(
            f"allowed returned {mask.dtype} of shape {list(mask.shape)}; it must return booleans of shape "
            f"[{len(states)}, {action_count}], with columns in the order of the actions"
        )
    return mask


def require_a_way_on(states: Tensor, stuck: Tensor) -> None:
    if stuck.any():
        raise ValueError(
            f"no action is allowed at the state {states[stuck][0].tolist()}; allow at least one there"
        )
