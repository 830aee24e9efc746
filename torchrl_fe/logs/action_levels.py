"""Reduces continuous actions to a few levels in each column."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchrl_fe.logs.recording import Recording
from torchrl_fe.logs.table import option
from torchrl_fe.statement.actions import MOST_INFERRED
from torchrl_fe.support.checks import as_tensor, require_finite
from torchrl_fe.support.options import as_count

Log = TypeVar("Log", bound=Recording)

_NAME = option("action_levels")


def with_action_levels(data: Log, levels: Any) -> Log:
    """`Transitions.with_action_levels`."""
    if data.action_names is not None:
        raise ValueError(f"{_NAME} needs numbers, but the actions are words; leave it out")
    columns = data.actions.reshape(len(data), -1).T
    sets = [levels_of(*pair) for pair in zip(columns, _for_each_column(levels, len(columns)), strict=True)]
    actions = torch.stack([_nearest(*pair) for pair in zip(columns, sets, strict=True)], dim=1)
    actions = actions.reshape(data.actions.shape)
    note = {
        "levels": [each.tolist() for each in sets] if len(sets) > 1 else sets[0].tolist(),
        "mean_change": float((actions.double() - data.actions.double()).abs().mean()),
    }
    return data.replace(actions=actions, source=data.source | {"action_levels": note})


def _for_each_column(levels: Any, width: int) -> list[Any]:
    levels = levels.tolist() if hasattr(levels, "tolist") else levels
    if not isinstance(levels, list | tuple):
        return [levels] * width
    if any(hasattr(entry, "__len__") for entry in levels):
        if len(levels) != width:
            raise ValueError(f"{_NAME} has {len(levels)} entries, but there are {width} action column(s)")
        return list(levels)
    if len(levels) == width > 1 and all(isinstance(entry, int) and entry > 1 for entry in levels):
        raise ValueError(
            f"{_NAME} {list(levels)} could be counts or levels; give each column its own entry, as in "
            f"{[[count] for count in levels]} for counts (on the command line, repeat the option)"
        )
    return [levels] * width


def levels_of(column: Tensor, wanted: Any) -> Tensor:
    """The levels for one column of actions, from a count or a list."""
    given = as_tensor(_NAME, wanted, column.device)
    if given.ndim > 1 or not given.numel():
        raise ValueError(f"{_NAME} takes a count or a list of levels, got {wanted!r:.80}")
    require_finite(_NAME, given)
    if given.numel() > 1:
        return given.unique()
    count = as_count(_NAME, given.item(), least=2)
    if count > MOST_INFERRED:
        raise ValueError(f"{_NAME} must be at most {MOST_INFERRED}, got {count}")
    if len(distinct := column.unique()) <= count:
        return distinct
    ranked = column.double().sort().values
    outliers = max(len(ranked) // 100, min(3, len(ranked) // 20))  # at each end
    low = float(ranked[outliers])
    high = float(ranked[-1 - outliers])
    if low == high:  # nearly always at rest, so the rare values are the ones that matter
        low = float(ranked[0])
        high = float(ranked[-1])
    # Round ends make round levels, but must not ask for more than the actuator ever gave.
    digits = -math.floor(math.log10((high - low) / 20))
    low = max(round(low, digits), float(ranked[0]))
    high = min(round(high, digits), float(ranked[-1]))
    levels = torch.linspace(low, high, count, dtype=torch.float64, device=column.device)
    return levels.to(column.dtype) if column.is_floating_point() else levels.round().to(column.dtype).unique()


def _nearest(column: Tensor, levels: Tensor) -> Tensor:
    """A tie goes to the lower level."""
    edges = (levels[1:].double() + levels[:-1].double()) / 2
    return levels[torch.bucketize(column.double().contiguous(), edges)]
