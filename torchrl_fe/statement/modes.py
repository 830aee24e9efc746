"""What `switch` and `jumps` return, each as one tensor."""

from typing import Any

import torch
from torch import Tensor

from torchrl_fe.support.checks import as_tensor


def packed_switch(name: str, returned: Any, states: Tensor) -> Tensor:
    """`[B, d + 1]`, from the user's pair."""
    landings, paid = _pair(name, "(states [B, d], rewards [B])", returned, states)
    if landings.shape != states.shape or paid.shape not in ((), (len(states),)):
        raise ValueError(
            f"switch returned shapes {list(landings.shape)} and {list(paid.shape)}; they must be [B, d] and [B]"
        )
    return torch.cat([landings, paid.expand(len(states))[:, None]], 1)


def packed_jumps(name: str, returned: Any, states: Tensor) -> Tensor:
    """`[B, J, d + 1]`, from the user's pair, in which J may be left out."""
    landings, rates = _pair(name, "(states [B, J, d], rates [B, J])", returned, states)
    if landings.ndim == 2:
        landings = landings[:, None]
        rates = rates[:, None] if rates.ndim == 1 else rates
    if landings.shape[::2] != states.shape or rates.shape not in ((), landings.shape[:2]):
        raise ValueError(
            f"jumps returned shapes {list(landings.shape)} and {list(rates.shape)}; they must be [B, J, d] and [B, J]"
        )
    return torch.cat([landings, rates.expand(landings.shape[:2])[..., None]], 2)


def _pair(name: str, form: str, returned: Any, states: Tensor) -> list[Tensor]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise ValueError(f"{name} must return {form}")
    return [as_tensor(f"the result of {name}", field, states.device).double() for field in returned]
