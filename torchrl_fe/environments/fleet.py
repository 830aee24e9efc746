"""Environments side by side, behind one interface that hides how each of them resets."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Outcome(NamedTuple):
    next_states: NDArray  # where the step really led, even if a reset followed
    rewards: NDArray
    terminated: NDArray
    ended: NDArray  # terminated or cut off
    real: NDArray  # false where the environment spent this call on a reset, or was left alone


class Fleet:
    """`states` `[size, d]` are where the next step starts. An episode that ends is followed by a new one."""

    states: NDArray

    def __init__(self, size: int, observation_space: Any, action_space: Any) -> None:
        from gymnasium import spaces

        parts = observation_space.spaces if isinstance(observation_space, spaces.Tuple) else None
        if observation_space.shape is None and not (parts and all(part.shape == () for part in parts)):
            raise ValueError(
                f"observations must be arrays of numbers, not {observation_space}; "
                "wrap the environment in gymnasium.wrappers.FlattenObservation"
            )
        self.size, self.observation_space, self.action_space = size, observation_space, action_space
        self.dimension = len(parts) if parts else int(np.prod(observation_space.shape))

    def reset(self, seed: int) -> None:
        """Start environment i from the seed `seed + i`."""
        raise NotImplementedError

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> Outcome:
        """Take actions from `cast`. Environments that are not `wanted` may be left alone."""
        raise NotImplementedError

    def default_actions(self) -> NDArray:
        """All discrete actions; of a continuous one, the ends and the middle of each axis."""
        from gymnasium import spaces

        space = self.action_space
        if isinstance(space, spaces.Discrete):
            return np.arange(space.start, space.start + space.n)
        if isinstance(space, spaces.MultiDiscrete):
            axes = [
                start + np.arange(size) for start, size in zip(space.start.flat, space.nvec.flat, strict=True)
            ]
        elif isinstance(space, spaces.Box) and space.is_bounded():
            ends = zip(space.low.flat, space.high.flat, strict=True)
            axes = [np.unique(np.linspace(low, high, 3).astype(space.dtype)) for low, high in ends]
        else:
            raise ValueError(f"there is no obvious finite set of actions in {space}; pass actions=")
        return axes[0] if len(axes) == 1 else np.array(list(itertools.product(*axes)))

    def cast(self, actions: NDArray) -> NDArray:
        """A batch of actions in the shape and type that the environment takes."""
        return actions.reshape(len(actions), *self.action_space.shape).astype(self.action_space.dtype)

    def require_actions(self, actions: NDArray) -> None:
        space = self.action_space
        for action in actions:
            fits = space.shape is not None and action.size == np.prod(space.shape)
            if fits:
                cast = self.cast(action[None])[0]
                fits = np.allclose(cast.ravel(), action.ravel()) and space.contains(cast)
            if not fits:
                raise ValueError(
                    f"the action {action.tolist()} is not in the environment's action space, {space}"
                )


class _Copies(Fleet):
    def __init__(self, environments: list[Any]) -> None:
        super().__init__(len(environments), environments[0].observation_space, environments[0].action_space)
        self._environments = environments

    def reset(self, seed: int) -> None:
        starts = [np.array(env.reset(seed=seed + number)[0]) for number, env in enumerate(self._environments)]
        self.states = np.stack(starts).reshape(self.size, -1)
        if self.states.dtype.kind != "f":  # an environment may start on whole numbers and leave them
            self.states = self.states.astype(np.float64)

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> Outcome:
        arrivals, self.states = self.states.copy(), self.states.copy()
        rewards, flags = np.zeros(self.size), np.zeros((3, self.size), bool)
        for number in range(self.size) if wanted is None else wanted.nonzero()[0]:
            env = self._environments[number]
            action = actions[number] if actions.ndim > 1 else actions[number].item()
            observation, reward, terminated, truncated, _ = env.step(action)
            arrivals[number], rewards[number] = np.ravel(observation), np.asarray(reward).item()
            flags[:, number] = terminated, terminated or truncated, True
            self.states[number] = np.ravel(env.reset()[0]) if terminated or truncated else arrivals[number]
        return Outcome(arrivals, rewards, *flags)


class _Vector(Fleet):
    def __init__(self, env: Any) -> None:
        from gymnasium.vector import AutoresetMode

        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._env = env
        # An instance's own mode comes first, because some versions share `metadata` between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", None) or declared).name

    def _flat(self, observations: Any) -> NDArray:
        batch = np.stack(observations, 1) if isinstance(observations, tuple) else np.array(observations)
        return batch.reshape(self.size, -1)

    def reset(self, seed: int) -> None:
        self.states = self._flat(self._env.reset(seed=seed)[0])
        self._resetting = np.zeros(self.size, bool)

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> Outcome:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        self.states = self._flat(observations)
        arrivals, ended, real = self.states.copy(), terminated | truncated, ~self._resetting
        if self._mode == "NEXT_STEP":
            self._resetting = ended
        elif self._mode == "SAME_STEP":
            for number in ended.nonzero()[0]:
                arrivals[number] = np.ravel(info["final_obs"][number])
        elif ended.any():
            self.states = self._flat(self._env.reset(options={"reset_mask": ended})[0])
        return Outcome(arrivals, np.array(rewards, float), np.array(terminated), ended, real)


@contextmanager
def open_fleet(env: Any, copies: int) -> Iterator[Fleet]:
    """`copies` environments of a registered id, or the user's own environment, which is left open."""
    import gymnasium

    if isinstance(env, gymnasium.vector.VectorEnv):
        yield _Vector(env)
    elif isinstance(env, gymnasium.Env):
        yield _Copies([env])
    elif isinstance(env, str):
        try:
            environments = [gymnasium.make(env, disable_env_checker=True) for _ in range(copies)]
        except (gymnasium.error.Error, ModuleNotFoundError) as error:
            raise ValueError(f"Gymnasium cannot make env {env!r}: {error}") from None
        try:
            yield _Copies(environments)
        finally:
            for environment in environments:
                environment.close()
    else:
        raise ValueError(f"env must be a Gymnasium id, environment or vector environment, got {env!r:.80}")
