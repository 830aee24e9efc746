"""Environments side by side, behind one interface that hides how each of them resets."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_VECTOR_OPTIONS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


class EnvironmentStep(NamedTuple):
    """One step of each environment."""

    next_states: NDArray  # where the step really led, even if a reset followed
    rewards: NDArray
    terminated: NDArray
    ended: NDArray  # terminated or cut off
    real: NDArray  # false where the environment spent this call on a reset, or was left alone


class Environments:
    """`states` `[size, d]` are where the next step starts. An episode that ends is followed by a new one."""

    states: NDArray
    description: str  # the same only for the same environment, as far as Gymnasium can tell

    def __init__(self, size: int, observation_space: Any, action_space: Any) -> None:
        from gymnasium import spaces

        parts = observation_space.spaces if isinstance(observation_space, spaces.Tuple) else None
        if observation_space.shape is None and not (parts and all(part.shape == () for part in parts)):
            raise ValueError(
                f"observations must be arrays of numbers, not {observation_space}; "
                "wrap the environment in gymnasium.wrappers.FlattenObservation"
            )
        self.size = size
        self.observation_space = observation_space
        self.action_space = action_space
        self.dimension = len(parts) if parts else int(np.prod(observation_space.shape))

    def reset(self, seed: int) -> None:
        """Start environment i from the seed `seed + i`."""
        raise NotImplementedError

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> EnvironmentStep:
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


def _describe(env: Any) -> str:
    options = {} if env.spec is None else env.spec.kwargs
    return (
        f"{env} { {name: value for name, value in options.items() if isinstance(value, int | float | str)} }"
    )


class _Copies(Environments):
    def __init__(self, environments: list[Any]) -> None:
        super().__init__(len(environments), environments[0].observation_space, environments[0].action_space)
        self._environments = environments
        self.description = _describe(environments[0])

    def reset(self, seed: int) -> None:
        starts = [np.array(env.reset(seed=seed + number)[0]) for number, env in enumerate(self._environments)]
        self.states = np.stack(starts).reshape(self.size, -1)
        if self.states.dtype.kind != "f":  # an environment may start on whole numbers and leave them
            self.states = self.states.astype(np.float64)

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> EnvironmentStep:
        arrivals = self.states.copy()
        self.states = self.states.copy()
        rewards = np.zeros(self.size)
        flags = np.zeros((3, self.size), bool)
        for number in range(self.size) if wanted is None else wanted.nonzero()[0]:
            env = self._environments[number]
            action = actions[number] if actions.ndim > 1 else actions[number].item()
            observation, reward, terminated, truncated, _ = env.step(action)
            arrivals[number] = np.ravel(observation)
            rewards[number] = np.asarray(reward).item()
            flags[:, number] = terminated, terminated or truncated, True
            self.states[number] = np.ravel(env.reset()[0]) if terminated or truncated else arrivals[number]
        return EnvironmentStep(arrivals, rewards, *flags)


class _Vector(Environments):
    def __init__(self, env: Any) -> None:
        from gymnasium.vector import AutoresetMode

        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._env = env
        self.description = _describe(env)
        # An instance's own mode comes first, because some versions share `metadata` between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", None) or declared).name

    def _flat(self, observations: Any) -> NDArray:
        batch = np.stack(observations, 1) if isinstance(observations, tuple) else np.array(observations)
        return batch.reshape(self.size, -1)

    def reset(self, seed: int) -> None:
        self.states = self._flat(self._env.reset(seed=seed)[0])
        self._resetting = np.zeros(self.size, bool)

    def step(self, actions: NDArray, wanted: NDArray | None = None) -> EnvironmentStep:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        self.states = self._flat(observations)
        arrivals = self.states.copy()
        ended = terminated | truncated
        real = ~self._resetting
        if self._mode == "NEXT_STEP":
            self._resetting = ended
        elif self._mode == "SAME_STEP":
            for number in ended.nonzero()[0]:
                # DictInfoToList turns the dictionary of arrays into a list of dictionaries.
                final = info[number]["final_obs"] if isinstance(info, list) else info["final_obs"][number]
                arrivals[number] = np.ravel(final)
        elif ended.any():
            self.states = self._flat(self._env.reset(options={"reset_mask": ended})[0])
        return EnvironmentStep(arrivals, np.array(rewards, float), np.array(terminated), ended, real)


def _seeded_one_by_one(env: Any) -> Any:
    """The same wrappers round separate copies, if `env` is vectorised natively and has one generator for all."""
    import gymnasium

    if env.unwrapped is not env:
        inner = _seeded_one_by_one(env.env)
        if inner is not env.env:
            env = copy.copy(env)
            env.env = inner
        return env
    spec = env.spec
    if (
        spec is None
        or spec.entry_point is None
        or spec.kwargs.get("vectorization_mode") != "vector_entry_point"
    ):
        return env
    options = {name: value for name, value in spec.kwargs.items() if name not in _VECTOR_OPTIONS}
    options.setdefault("max_episode_steps", getattr(env, "max_episode_steps", spec.max_episode_steps))
    copies = gymnasium.make_vec(spec.id, env.num_envs, vectorization_mode="sync", **options)
    # The user may have changed constants such as gravity after making it.
    constants = {name: value for name, value in vars(env).items() if isinstance(value, int | float | str)}
    for single in copies.envs:  # type: ignore[attr-defined]
        own = vars(single.unwrapped)
        own.update({name: value for name, value in constants.items() if name in own and name[0] != "_"})
    return copies


@contextmanager
def open_environments(env: Any, copies: int, own_seeds: bool = False) -> Iterator[Environments]:
    """`copies` environments of a registered id, or the user's own environment, which is left open.

    Args:
        own_seeds: each must start as it would alone from its seed, even if that is slower.
    """
    import gymnasium

    if isinstance(env, gymnasium.vector.VectorEnv):
        yield _Vector(_seeded_one_by_one(env) if own_seeds else env)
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
