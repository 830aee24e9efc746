"""Finite sets of actions: `[m]` numbers or `[m, c]` vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.support.checks import Device, as_tensor, require_finite

MOST_INFERRED = 256
_FEW = 16  # so many fractional levels are believable in a log of any size


def as_action_set(value: Any, device: Device = None) -> Tensor:
    """A user's list of actions, checked."""
    actions = as_tensor("actions", value, device)
    if actions.ndim not in (1, 2) or actions.numel() == 0:
        raise ValueError(f"actions must have shape [m] or [m, c], with m >= 1; got {list(actions.shape)}")
    require_finite("actions", actions)
    if len(distinct_actions(actions)[0]) < len(actions):
        raise ValueError(f"actions lists the same action twice: {actions.tolist()}")
    return actions.clone()


def distinct_actions(taken: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted set of actions taken, and each one's place in it."""
    # One column at a time, since torch.unique along a dimension is very slow.
    for number, column in enumerate(taken.reshape(len(taken), -1).T):
        levels, codes = column.unique(return_inverse=True)
        if number == 0:
            found = levels
            places = codes
        else:
            found, places = (places * len(levels) + codes).unique(return_inverse=True)
    actions = taken.new_empty(len(found), *taken.shape[1:])
    actions[places] = taken
    return actions, places


def looks_continuous(seen: Tensor, steps: int) -> bool:
    """Whether so many distinct actions in so many steps are samples of a continuous one."""
    fractional = seen.is_floating_point() and bool((seen != seen.round()).any())
    return len(seen) > (min(MOST_INFERRED, max(_FEW, steps // 10)) if fractional else MOST_INFERRED)


def infer_actions(taken: Tensor) -> tuple[Tensor, Tensor]:
    """`distinct_actions`, unless they look like samples of a continuous action."""
    seen, places = distinct_actions(taken)
    if looks_continuous(seen, len(taken)):
        raise ValueError(
            f"actions looks continuous, with {len(seen):,} distinct values in {len(taken):,} steps; "
            "reduce it to a few with action_levels= (--action-levels), or list every one with actions="
        )
    return seen, places


def places_in(actions: Tensor, taken: Tensor) -> Tensor:
    """The place in a known set of each action taken."""
    known = actions.reshape(len(actions), -1)
    logged = taken.reshape(len(taken), -1)
    if known.shape[1] != logged.shape[1]:
        raise ValueError(f"each action has {known.shape[1]} number(s), but the log's have {logged.shape[1]}")
    if torch.float32 in (known.dtype, logged.dtype):  # 0.1 in a float32 log is the 0.1 of a list
        known = known.float()
        logged = logged.float()
    places = logged.new_zeros(len(logged), dtype=torch.int16 if len(known) < 2**15 else torch.int32)
    for place, action in enumerate(known, 1):
        places.add_(logged[:, 0] == action if len(action) == 1 else (logged == action).all(1), alpha=place)
    if places.min() == 0:
        row = int(places.argmin())
        raise ValueError(
            f"row {row} takes the action {taken[row].tolist()}, which is not in {actions.tolist()}"
        )
    return places.long().sub_(1)


def holds_words(value: Any) -> bool:
    """Whether this is a sequence of strings."""
    if isinstance(value, Tensor) or not hasattr(value, "__iter__") or getattr(value, "ndim", 1) == 0:
        return False
    return all(isinstance(entry, str) for entry in value)


def place_of_word(word: str, words: Sequence[str], among: str) -> int:
    """Where an action's name stands in a list, which `among` describes for the error."""
    if word not in words:
        raise ValueError(f"the action {word!r} is not among {among}, {list(words)}")
    return list(words).index(word)
