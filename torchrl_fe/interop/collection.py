"""Collects a log by acting at random, or by a policy, in an environment."""

from typing import Any

import numpy as np
import torch

from torchrl_fe.interop.adapters import require_numbers
from torchrl_fe.interop.environments import open_environments
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import as_action_set
from torchrl_fe.statement.user_functions import call_on_batch, require_function
from torchrl_fe.support.checks import Device, as_tensor, require_finite
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.options import as_count, as_number, refuse_options
from torchrl_fe.support.progress import stage


@ignoring_the_default_device
def collect(
    env: Any,
    total_steps: int,
    *,
    seed: int = 0,
    actions: Any = None,
    keep_action: float = 0.0,
    policy: Any = None,
    epsilon: float | None = None,
    device: Device = None,
) -> Transitions:
    """Log exactly `total_steps` transitions under random actions, or under a policy.

    Args:
        env: a Gymnasium id, an environment, or a vector environment in any autoreset mode.
        actions: the set to draw from. By default all discrete actions, or the ends and the middle of each
            continuous axis.
        keep_action: the probability of repeating the last action rather than drawing anew. Systems that
            must gather momentum need 0.7 to 0.9.
        policy: a `Policy`, or a function from observations `[B, d]` to actions. Random actions are then by default
            drawn from a `Policy`'s own.
        epsilon: with a policy, the probability of a random action at each step; 0.1 by default.
    """
    total_steps = as_count("total_steps", total_steps)
    seed = as_count("seed", seed, least=0)
    keep_action = as_number("keep_action", keep_action, high=1, ends="[]")
    if policy is None:
        refuse_options("applies only with a policy", epsilon=epsilon)
    guide = None if policy is None else _Guide(policy, epsilon)
    actions = getattr(policy, "actions", None) if actions is None else actions
    # Gymnasium seeds its own generator with `seed`, and the actions must not echo its draws.
    random = np.random.default_rng(seed).spawn(1)[0]
    with open_environments(env, copies=1) as envs, stage("Collecting") as reached:
        work = f"collecting {total_steps:,} steps"
        require_memory(total_steps * (32 * envs.dimension + 64), "cpu", work, "lower total_steps")
        action_set = envs.default_actions() if actions is None else as_action_set(actions, "cpu").numpy()
        envs.require_actions(action_set)
        envs.reset(seed)
        episodes = np.arange(envs.size)
        started = envs.size
        choices = random.integers(len(action_set), size=envs.size)
        columns: list[np.ndarray] = []
        count = 0
        while count < total_steps:
            states = envs.states
            taken = action_set[choices] if guide is None else guide.act(states, action_set[choices], random)
            outcome = envs.step(envs.cast(taken))
            if guide is not None:
                guide.restart(outcome.ended | ~outcome.real)
            fields = states, taken, outcome.rewards, outcome.next_states, outcome.terminated, episodes
            columns = columns or [np.empty((total_steps + envs.size, *f.shape[1:]), f.dtype) for f in fields]
            added = int(np.count_nonzero(outcome.real))
            for column, field in zip(columns, fields, strict=True):
                column[count : count + added] = field if added == envs.size else field[outcome.real]
            count += added
            if ended := int(np.count_nonzero(outcome.ended)):
                episodes[outcome.ended] = started + np.arange(ended)
                started = started + ended
            keeps, draws = random.random((2, envs.size))
            choices = np.where(keeps < keep_action, choices, (draws * len(action_set)).astype(np.int64))
            reached(count / total_steps)
    states, taken, rewards, next_states, terminated, episodes = (column[:total_steps] for column in columns)
    return Transitions(states, taken, rewards, next_states, terminated, episodes=episodes, device=device)


class _Guide:
    """A policy's actions, with random ones among them."""

    def __init__(self, policy: Any, epsilon: float | None) -> None:
        require_function("policy", policy)
        self._epsilon = 0.1 if epsilon is None else as_number("epsilon", epsilon, high=1, ends="[]")
        self._policy = policy
        self._runner = policy.runner() if hasattr(policy, "runner") else None
        self._applied: np.ndarray | None = None
        if self._runner is not None:
            require_numbers(policy)

    def act(self, states: np.ndarray, at_random: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if self._runner is None:
            answer = call_on_batch("policy", self._policy, torch.tensor(states))
        else:
            answer = self._runner.act(states, self._applied)
        chosen = as_tensor("the result of policy", answer, "cpu")
        require_finite("the result of policy", chosen)
        if chosen.numel() != at_random.size:
            raise ValueError(
                f"policy returned shape {list(chosen.shape)}; it must be {list(at_random.shape)}"
            )
        explores = random.random(len(states)).reshape(-1, *[1] * (at_random.ndim - 1)) < self._epsilon
        self._applied = np.where(explores, at_random, chosen.numpy().reshape(at_random.shape))
        return self._applied

    def restart(self, which: np.ndarray) -> None:
        if self._runner is not None:
            self._runner.reset(which)
