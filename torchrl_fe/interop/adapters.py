"""Policies in the forms that Gymnasium, Stable-Baselines3 and TorchRL expect. None of them is needed to import."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.interop.runner import Actor, Runner, time_of_step


def require_numbers(policy: Actor) -> None:
    """Raise if its actions are words."""
    if policy.action_names is not None:
        raise ValueError(
            f"the policy's actions are the words {policy.action_names}, whose numbers in the environment are "
            "unknown; use act, which gives places in that list, and translate them"
        )


def predict(policy: Actor, observation: Any, state: Any, episode_start: Any) -> tuple[NDArray, Any]:
    """`Policy.predict`."""
    require_numbers(policy)
    # A vector environment gives a Tuple space as one array for each variable.
    observation = np.stack(observation, -1) if isinstance(observation, tuple) else np.asarray(observation)
    if policy.observed == 1 and observation.dtype.kind in "iu" and observation.ndim == 1:
        observation = observation[:, None]  # a batch from a Discrete space
    runner = Runner(policy, state)
    if episode_start is not None:
        runner.reset(episode_start)
    actions = runner.act(observation).cpu().numpy()
    space = policy.action_space
    known = policy.actions.cpu().numpy()
    if space is not None:
        actions = actions.reshape(*observation.shape[:-1], *space.shape).astype(space.dtype)
    elif not policy.is_continuous and (known >= 0).all() and (known % 1 == 0).all():
        actions = actions.astype(np.int64)
    else:
        actions = actions.reshape(*observation.shape[:-1], -1).astype(np.float32)
    return actions, None if policy.horizon is None and policy.memory is None else runner.kept()


def tensordict_module(policy: Actor, env: Any) -> torch.nn.Module:
    """`Policy.as_tensordict_module`."""
    from tensordict.nn import TensorDictModule

    if policy.memory is not None:
        raise ValueError("a policy with a history cannot be a TensorDictModule; use policy.runner()")
    keys = ["observation"] if policy.horizon is None else ["observation", "step_count"]
    return TensorDictModule(SpecActor(policy, env), keys, ["action"], strict=True)


class SpecActor(torch.nn.Module):
    """Acts in the encoding of a TorchRL action spec: one-hot, an index, or a vector."""

    def __init__(self, policy: Actor, env: Any) -> None:
        from torchrl.data import OneHot

        require_numbers(policy)
        super().__init__()
        spec = env.action_spec_unbatched
        self.sees_one_hot = isinstance(env.observation_spec["observation"], OneHot)
        self.policy = policy
        self.dtype = spec.dtype
        self.shape = spec.shape
        self.one_hot = isinstance(spec, OneHot)

    def forward(self, observation: Tensor, step_count: Tensor | None = None) -> Tensor:
        if self.sees_one_hot:
            observation = observation.int().argmax(-1, keepdim=True)
        t = 0 if step_count is None else time_of_step(self.policy, step_count[..., 0].double())
        actions = self.policy.act(observation, t)
        if self.one_hot:
            actions = torch.nn.functional.one_hot(actions.long(), self.shape[-1])
        return actions.reshape((*observation.shape[:-1], *self.shape)).to(observation.device, self.dtype)
