"""Scores a policy on an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.evaluation.controllers import actions_from, has_act, pure_answer, type_of_the_states
from torchrl_fe.evaluation.rollout import obeying
from torchrl_fe.interop.environments import Environments, open_environments
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Returns
from torchrl_fe.statement.actions import place_of_word
from torchrl_fe.support.checks import require_finite
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_names, as_number, refuse_options
from torchrl_fe.support.progress import stage
from torchrl_fe.support.ranks import current_ranks

_MOST_COPIES = 128


@dataclass(frozen=True)
class Score(Returns):
    """One entry for each episode."""

    lengths: Tensor
    unfinished: Tensor  # stopped by the policy's horizon or by `max_steps`, not by the environment


@entry_point
def evaluate(
    policy: Policy | Callable[..., Any],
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
    are words, `action_names` says what the environment's actions 0, 1, ... are called. In place of a policy it
    takes a pure function of a batch of states, whose parameter `t`, if it has one, counts the steps.
    """
    controller = obeying(policy, allowed)
    episodes = as_count("episodes", episodes)
    seed = as_count("seed", seed, least=0)
    gamma = 1.0 if gamma is None else as_number("gamma", gamma, high=1, ends="(]")
    max_steps = as_count("max_steps", max_steps)
    if isinstance(controller, Policy):
        player: _Player = _PolicyPlayer(controller, action_names)
        max_steps = max_steps if controller.horizon is None else min(max_steps, controller.steps)
    else:
        refuse_options("is for a policy whose actions are words", action_names=action_names)
        player = _FunctionPlayer(controller)
    ranks = current_ranks.get()
    own = range(seed, seed + episodes)[ranks.shard(episodes)]
    fields = _play(player, env, own, gamma, max_steps)
    return Score(*(ranks.gather(torch.from_numpy(field).to(player.device), episodes) for field in fields))


class _PolicyPlayer:
    def __init__(self, policy: Policy, action_names: Sequence[str] | None) -> None:
        self.device = policy.device
        self._policy = policy
        self._translate = _translator(policy, action_names)

    def begin(self, envs: Environments) -> None:
        policy = self._policy
        if envs.dimension != policy.observed:
            raise ValueError(
                f"env gives {envs.dimension} state variable(s) but the policy takes {policy.observed}; "
                "evaluate it on the environment that it was made for"
            )
        envs.require_actions(self._translate(policy.actions))
        self._runner = policy.runner()

    def act(self, envs: Environments, step: int) -> np.ndarray:
        return self._translate(self._runner.act(envs.states))


class _FunctionPlayer:
    device = torch.device("cpu")

    def __init__(self, function: Any) -> None:
        if has_act(function):
            raise ValueError(
                "an object with act may keep state, which would pass from one episode to the next; "
                "give a fe.Policy or a pure function"
            )
        self._function = function

    def begin(self, envs: Environments) -> None:
        states = torch.tensor(envs.states)
        self._state_type = type_of_the_states(self._function, states)
        pure_answer(self._function, states.to(self._state_type))

    def act(self, envs: Environments, step: int) -> np.ndarray:
        actions = actions_from(self._function, torch.tensor(envs.states, dtype=self._state_type), step)
        require_finite("the result of the controller", actions)
        envs.require_actions(np.unique(actions.numpy(), axis=0))
        return actions.numpy()


_Player = _PolicyPlayer | _FunctionPlayer


def _play(player: _Player, env: Any, seeds: range, gamma: float, max_steps: int) -> list[np.ndarray]:
    """The fields of `Score`, for an episode from each seed."""
    results = []
    copies = min(len(seeds), _MOST_COPIES)
    with open_environments(env, copies, own_seeds=True) as envs, stage("Evaluating") as reached:
        for first in range(0, len(seeds), envs.size):
            envs.reset(seeds[first])
            running = first + np.arange(envs.size) < len(seeds)
            returns = np.zeros(envs.size)
            lengths = np.zeros(envs.size, np.int64)
            player.begin(envs)
            for step in range(max_steps):
                outcome = envs.step(envs.cast(player.act(envs, step)), running)
                returns[running] += gamma**step * outcome.rewards[running]
                lengths += running
                running &= ~outcome.ended
                reached((min(first + envs.size, len(seeds)) - running.sum()) / len(seeds))
                if not running.any():
                    break
            results.append((returns, lengths, running))
    return [np.concatenate(field)[: len(seeds)] for field in zip(*results, strict=True)]


def _translator(policy: Policy, names: Sequence[str] | None) -> Callable[[Tensor], np.ndarray]:
    """From the policy's actions to the environment's. The alphabetical order of words is no guide to that."""
    names = as_names("action_names", names)
    if policy.action_names is None:
        refuse_options("is for a policy whose actions are words", action_names=names)
        return lambda actions: actions.cpu().numpy()
    if names is None:
        raise ValueError(
            f"the policy's actions are the words {policy.action_names}; list them in the order of the "
            "environment's actions 0, 1, ... with action_names= (--action-names)"
        )
    numbers = np.array([place_of_word(word, names, "action_names") for word in policy.action_names])
    return lambda actions: numbers[actions.cpu().numpy()]
