"""Scores a policy on an environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.checks import as_count, as_number
from torchrl_fe.environments.fleet import open_fleet
from torchrl_fe.policies.base import Policy
from torchrl_fe.progress import stage

_MOST_COPIES = 128


@dataclass(frozen=True)
class Score:
    """One entry for each episode."""

    returns: Tensor
    lengths: Tensor
    unfinished: Tensor  # stopped by the policy's horizon or by `max_steps`, not by the environment

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std(correction=0))


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 100,
    *,
    seed: int = 0,
    gamma: float | None = None,
    max_steps: int = 10_000,
) -> Score:
    """Run `episodes` episodes side by side; episode i starts from the seed `seed + i`.

    `env` is a Gymnasium id, an environment or a vector environment. An episode also stops at the policy's
    horizon and after `max_steps`. Returns are discounted only if `gamma` is given.
    """
    episodes, seed = as_count("episodes", episodes), as_count("seed", seed, least=0)
    gamma = 1.0 if gamma is None else as_number("gamma", gamma, high=1, ends="(]")
    max_steps = as_count("max_steps", max_steps)
    if policy.horizon is not None:
        max_steps = min(max_steps, policy.steps)
    results = []
    with open_fleet(env, min(episodes, _MOST_COPIES)) as fleet, stage("Evaluating") as reached:
        if fleet.dimension != policy.dimension:
            raise ValueError(
                f"env gives {fleet.dimension} state variable(s) but the policy takes {policy.dimension}; "
                "evaluate it on the environment that it was made for"
            )
        fleet.require_actions(policy.actions.cpu().numpy())
        for first in range(0, episodes, fleet.size):
            fleet.reset(seed + first)
            running = first + np.arange(fleet.size) < episodes
            returns, lengths = np.zeros(fleet.size), np.zeros(fleet.size, np.int64)
            for step in range(max_steps):
                t = 0 if policy.horizon is None else step * policy.horizon / policy.steps
                outcome = fleet.step(fleet.cast(policy.act(fleet.states, t).cpu().numpy()), running)
                returns[running] += gamma**step * outcome.rewards[running]
                lengths += running
                running &= ~outcome.ended
                reached((min(first + fleet.size, episodes) - running.sum()) / episodes)
                if not running.any():
                    break
            results.append((returns, lengths, running))
    fields = (np.concatenate(field)[:episodes] for field in zip(*results, strict=True))
    return Score(*(torch.from_numpy(field).to(policy.device) for field in fields))
