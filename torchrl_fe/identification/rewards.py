"""The reward function that goes with a log."""

from typing import Any

import torch

from torchrl_fe.geometry.metrics import as_periods
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.logs.episodes.functions import with_rewards
from torchrl_fe.logs.episodes.holding import held_round
from torchrl_fe.models.step_rewards import StepReward
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.discounting import usual_duration

_CHECKED_ROWS = 97
_AFTER_ROUNDING = 0.2  # of the rewards' spread, by which reducing the actions to levels may change them


def with_reward_function(
    data: Transitions, reward: Any, periods: Any
) -> tuple[Transitions, StepReward | None]:
    """The log as `reward` pays it, and that function; or else the one that `read_log` was given, if any."""
    if reward is not None:
        require_function("reward", reward)
        data = with_rewards(data, reward)
    elif data.reward_function is None or not _still_gives_the_rewards(data):
        return data, None
    data = held_round(data, as_periods(periods, data.dimension))
    assert data.reward_function is not None
    duration = usual_duration(data.durations, data.terminated) or 1.0
    return data, StepReward(data.reward_function.call, data.dimension, bool(data.action_names), duration)


def _still_gives_the_rewards(data: Transitions) -> bool:
    """The log may have been changed since, and a function written for the whole log may not serve single steps."""
    assert data.reward_function is not None
    part = (
        data[some_of(torch.ones_like(data.terminated), _CHECKED_ROWS).flip(0)[1:]] if len(data) > 1 else data
    )
    try:
        misses = (with_rewards(part, data.reward_function.call).rewards - part.rewards).abs()
    except ValueError:
        return False
    allowance = _AFTER_ROUNDING * part.rewards.std(correction=0) * ("action_levels" in data.source)
    return bool(misses.mean() <= allowance + 1e-6 * part.rewards.abs().mean())
