"""TorchRL's rollouts, collector batches and replay buffer samples."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.logs.formats.stored import Stored, stored_table
from torchrl_fe.logs.table import LogTable

# A step's outcome lies under "next". The same keys at the root describe the step before.
_OUTCOMES = ("reward", "done", "terminated", "truncated")
_BOOKKEEPING = ("step_count", "is_init", "episode_reward")  # they have next values, yet are not states


def tensordict_table(steps: Any) -> LogTable:
    """A row for each step. Padding is left out, and one-hot actions and observations become indices."""
    if "time" in steps.names:
        steps = steps.permute(*sorted(range(steps.ndim), key=lambda axis: steps.names[axis] == "time"))
    count = steps.batch_size.numel()
    tensors = {
        key.removeprefix("collector/"): value.reshape(count, *value.shape[steps.ndim :])
        for key, value in steps.flatten_keys("/").items()
        if isinstance(value, Tensor) and key.removeprefix("next/") not in _BOOKKEEPING
    }
    if not any(key.startswith("next/") for key in tensors):
        raise ValueError("TensorDict: there is no 'next' entry; pass steps as env.rollout() gives them")
    if not steps.ndim and tensors.get("next/reward", torch.zeros(1)).numel() > 1:
        raise ValueError("TensorDict: batch_size is empty; set it to the number of steps")
    for key in _OUTCOMES:
        tensors.pop(key, None)
        if f"next/{key}" in tensors:
            tensors[key] = tensors.pop(f"next/{key}")
    if steps.ndim > 1:
        tensors["env_id"] = torch.arange(count) // steps.batch_size[-1]
    real = np.ones(count, bool)
    if "mask" in tensors and tensors["mask"].numel() == count:
        real = tensors.pop("mask").reshape(count).bool().numpy(force=True)

    def read(key: str) -> np.ndarray:
        tensor = tensors[key]
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)[real]

    def read_indices(key: str) -> np.ndarray:
        array = read(key)
        if key == "action":
            return array.argmax(axis=1) if _is_one_hot(array) else array
        # A OneHot spec gives whole numbers. Floats are features, which a policy is handed unchanged.
        pair = (key.removeprefix("next/"), "next/" + key.removeprefix("next/"))
        is_index = array.dtype.kind in "biu" and all(
            each in tensors and _is_one_hot(read(each)) for each in pair
        )
        return array.argmax(axis=1) if is_index else array

    return stored_table(
        "TensorDict",
        "TorchRL",
        {key: Stored(0, partial(read_indices, key)) for key in tensors},
        left_out={"padding": int((~real).sum())},
        done_terminates=True,
        device=next(iter(tensors.values())).device,
    )


def _is_one_hot(array: np.ndarray) -> bool:
    is_wide = array.ndim == 2 and array.shape[1] > 1
    return is_wide and bool(np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all())
