"""Scores a policy on an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.checks import as_count, as_number
from torchrl_fe.environments.fleet import open_fleet
from torchrl_fe.inputs.actions import place_of_word
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.policies.adapters import time_of_step
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Returns
from torchrl_fe.progress import stage
from torchrl_fe.team import cooperative, current_team

_MOST_COPIES = 128


@dataclass(frozen=True)
class Score(Returns):
    """One entry for each episode."""

    lengths: Tensor
    unfinished: Tensor  # stopped by the policy's horizon or by `max_steps`, not by the environment


@cooperative
def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 100,
    *,
    seed: int = 0,
    gamma: float | None = None,
    max_steps: int = 10_000,
    action_names: Sequence[str] | None = None,
    allowed: Allowed | None = None,
    group: Any = None,
) -> Score:
    """Run `episodes` episodes side by side; episode i starts from the seed `seed + i`.

    `env` is a Gymnasium id, an environment or a vector environment. An episode also stops at the policy's
    horizon and after `max_steps`. Returns are discounted only if `gamma` is given. If the policy's actions
    are words, `action_names` says what the environment's actions 0, 1, ... are called.
    """
    policy = policy.obeying(allowed)
    episodes, seed = as_count("episodes", episodes), as_count("seed", seed, least=0)
    gamma = 1.0 if gamma is None else as_number("gamma", gamma, high=1, ends="(]")
    max_steps = as_count("max_steps", max_steps)
    if policy.horizon is not None:
        max_steps = min(max_steps, policy.steps)
    team, total = current_team(), episodes
    own = team.share(total)
    episodes, seed = own.stop - own.start, seed + own.start
    results, translate = [], _translator(policy, action_names)
    with open_fleet(env, min(episodes, _MOST_COPIES)) as fleet, stage("Evaluating") as reached:
        if fleet.dimension != policy.dimension:
            raise ValueError(
                f"env gives {fleet.dimension} state variable(s) but the policy takes {policy.dimension}; "
                "evaluate it on the environment that it was made for"
            )
        fleet.require_actions(translate(policy.actions))
        for first in range(0, episodes, fleet.size):
            fleet.reset(seed + first)
            running = first + np.arange(fleet.size) < episodes
            returns, lengths = np.zeros(fleet.size), np.zeros(fleet.size, np.int64)
            for step in range(max_steps):
                t = time_of_step(policy, step)
                outcome = fleet.step(fleet.cast(translate(policy.act(fleet.states, t))), running)
                returns[running] += gamma**step * outcome.rewards[running]
                lengths += running
                running &= ~outcome.ended
                reached((min(first + fleet.size, episodes) - running.sum()) / episodes)
                if not running.any():
                    break
            results.append((returns, lengths, running))
    fields = (np.concatenate(field)[:episodes] for field in zip(*results, strict=True))
    return Score(*(team.gather(torch.from_numpy(field).to(policy.device), total) for field in fields))


def _translator(policy: Policy, names: Sequence[str] | None) -> Callable[[Tensor], np.ndarray]:
    """From the policy's actions to the environment's. The alphabetical order of words is no guide to that."""
    if policy.action_names is None:
        return lambda actions: actions.cpu().numpy()
    if names is None:
        raise ValueError(
            f"the policy's actions are the words {policy.action_names}; list them in the order of the "
            "environment's actions 0, 1, ... with action_names= (--action-names)"
        )
    numbers = np.array([place_of_word(word, names, "action_names") for word in policy.action_names])
    return lambda actions: numbers[actions.cpu().numpy()]
