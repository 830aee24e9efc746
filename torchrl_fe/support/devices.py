"""Where work runs, and what keeps a GPU from waiting for the host."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.lru_cache(maxsize=4096)
def constant(numbers: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """A shared tensor of (nested) tuples, never to be written. Each copy to a GPU would wait for all work before it."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)


def ignoring_the_default_device(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For public calls. Their `device=`, or their tensors, say where they work, whatever torch's default is."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.empty(0).is_cpu:
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return call
