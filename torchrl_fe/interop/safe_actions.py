"""A Gymnasium wrapper that filters each action before the environment gets it."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray


class SafeActions(gymnasium.Wrapper):
    """In a discrete space, action i stands for row i of the `listed` ones.

    Args:
        filtered: from a state, a proposed action, the number of steps so far, and whether it must be listed.
    """

    def __init__(
        self, env: Any, filtered: Callable[[Any, NDArray, int, bool], NDArray], listed: NDArray, state: Any
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ValueError("env must be one Gymnasium environment; wrap each one of a vector")
        super().__init__(env)
        space = env.action_space
        self._is_discrete = isinstance(space, gymnasium.spaces.Discrete)
        size = getattr(space, "n", None) if self._is_discrete else int(np.prod(space.shape or 0))
        if size != (len(listed) if self._is_discrete else listed[0].size):
            raise ValueError(
                f"the action space {space} does not match the safe set's actions, {listed.tolist()}"
            )
        self._filtered = filtered
        self._listed = listed
        self._state = state or np.ravel
        self._observation: Any = None
        self._steps = 0

    def reset(self, **options: Any) -> Any:
        self._observation, info = self.env.reset(**options)
        self._steps = 0
        return self._observation, info

    def step(self, action: Any) -> Any:
        space: Any = self.action_space
        proposed = (
            self._listed[action - space.start]
            if self._is_discrete
            else np.reshape(action, self._listed.shape[1:])
        )
        chosen = self._filtered(self._state(self._observation), proposed, self._steps, self._is_discrete)
        intervened = not np.allclose(chosen, proposed, rtol=1e-6, atol=0)  # a float32 limit may be clipped
        if intervened and self._is_discrete:
            action = space.start + int(
                (self._listed == chosen).reshape(len(self._listed), -1).all(1).argmax()
            )
        elif intervened:
            action = chosen.reshape(space.shape).astype(space.dtype)
        self._observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        return self._observation, reward, terminated, truncated, {**info, "intervened": intervened}
