"""Collects a log by acting at random in an environment."""

from typing import Any

import numpy as np

from torchrl_fe.interop.environments import open_environments
from torchrl_fe.models.actions import as_action_set
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.checks import Device, as_count, as_number
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.progress import stage


def collect(
    env: Any,
    total_steps: int,
    *,
    seed: int = 0,
    actions: Any = None,
    keep_action: float = 0.0,
    device: Device = None,
) -> Transitions:
    """Log exactly `total_steps` transitions under random actions.

    Args:
        env: a Gymnasium id, an environment, or a vector environment in any autoreset mode.
        actions: the set to draw from. By default all discrete actions, or the ends and the middle of each
            continuous axis.
        keep_action: the probability of repeating the last action rather than drawing anew. Systems that
            must gather momentum need 0.7 to 0.9.
    """
    total_steps = as_count("total_steps", total_steps)
    seed = as_count("seed", seed, least=0)
    keep_action = as_number("keep_action", keep_action, high=1, ends="[]")
    # Gymnasium seeds its own generator with `seed`, and the actions must not echo its draws.
    random = np.random.default_rng(seed).spawn(1)[0]
    with open_environments(env, copies=1) as envs, stage("Collecting") as reached:
        work = f"collecting {total_steps:,} steps"
        require_memory(total_steps * (32 * envs.dimension + 64), "cpu", work, "lower total_steps")
        action_set = envs.default_actions() if actions is None else as_action_set(actions, "cpu").numpy()
        envs.require_actions(action_set)
        commands = envs.cast(action_set)
        envs.reset(seed)
        episodes = np.arange(envs.size)
        started = envs.size
        choices = random.integers(len(action_set), size=envs.size)
        columns: list[np.ndarray] = []
        count = 0
        while count < total_steps:
            states = envs.states
            outcome = envs.step(commands[choices])
            fields = states, choices, outcome.rewards, outcome.next_states, outcome.terminated, episodes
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
    states, choices, rewards, next_states, terminated, episodes = (column[:total_steps] for column in columns)
    return Transitions(
        states, action_set[choices], rewards, next_states, terminated, episodes=episodes, device=device
    )
