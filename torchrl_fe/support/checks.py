"""Turns what users pass into tensors, or says what is wrong with it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.support.tracing import current_tracer, seldom_any

Device = torch.device | str | None
_FLOATS = (torch.float32, torch.float64)
_PLAIN_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


def as_device(device: torch.device | str) -> torch.device:
    """The CPU, or a CUDA GPU that this machine has."""
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device {device!r} is unknown; use 'cpu', 'cuda' or 'cuda:N'") from None
    if chosen.type != "cpu" and (chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"device '{chosen}' is neither the CPU nor a CUDA GPU of this machine; use 'cpu'")
    # Tensors always name their GPU, and devices are compared with theirs.
    return torch.device("cuda", torch.cuda.current_device()) if chosen == torch.device("cuda") else chosen


def as_tensor(name: str, value: Any, device: Device = None) -> Tensor:
    """A detached tensor of the same type. Lists go through NumPy, so their floats become float64."""
    if type(value) is np.ndarray and value.dtype in _PLAIN_TYPES and value.flags.carray:
        value = torch.from_numpy(value)  # what a control loop passes, so it skips the slower checks below
    if not isinstance(value, Tensor) and (tracer := current_tracer.get()) is not None:
        value = tracer.as_tensor(value)
    if not isinstance(value, Tensor):
        _refuse_masked(name, value)
        try:
            if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
                value = torch.stack(list(value))
            else:
                array = np.asarray(value)
                # torch cannot share memory that is read-only, reversed or big-endian.
                value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{name} must be a rectangular array of numbers, got {value!r:.80}") from None
    if value.is_complex():
        raise ValueError(f"{name} must be real, got {value.dtype}")
    value = value.detach() if value.requires_grad else value
    return value if device is None else value.to(device)


def as_plain_array(value: Any) -> np.ndarray | None:
    """Floats on the host, as an array that shares their memory. None for anything that needs a closer look."""
    if type(value) is Tensor and value.is_cpu and not value.requires_grad and value.dtype in _FLOATS:
        return value.numpy()
    if type(value) is list and all(type(entry) in (int, float) for entry in value):
        return np.array(value, np.float64)
    return value if type(value) is np.ndarray and value.dtype in _PLAIN_TYPES else None


def _refuse_masked(name: str, value: Any) -> None:
    """Conversion would drop the mask, and whatever lies under it would pass for a reading."""
    has_rows = isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray)
    if any(map(np.ma.is_masked, value if has_rows else [value])):
        raise ValueError(f"{name} has masked entries; drop those rows, or fill them in")


def as_floats(name: str, value: Any, device: Device = None) -> Tensor:
    """Finite float32 or float64 numbers, never narrower than they came."""
    tensor = as_tensor(name, value, device)
    if tensor.dtype not in _FLOATS:
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64)
    require_finite(name, tensor)
    return tensor


def first_row_not_finite(tensor: Tensor) -> int | None:
    """None if no entry is NaN or infinite."""
    # The sum is one fast pass. It can overflow, so only the search below is proof.
    if current_tracer.get() is None and math.isfinite(tensor.sum()):
        return None
    faults = torch.atleast_1d(~tensor.isfinite())
    return int(faults.nonzero()[0, 0]) if seldom_any(faults) else None


def require_finite(name: str, tensor: Tensor) -> None:
    """Raise, naming the first row that holds NaN or infinity."""
    row = first_row_not_finite(tensor)
    if row is not None:
        found = tensor[~tensor.isfinite()][0].item()
        place = f" in row {row}" if tensor.ndim else ""
        raise ValueError(f"{name} holds {found}{place}; every entry must be finite")


def as_flags(name: str, value: Any, device: Device = None) -> Tensor:
    """Booleans, from booleans or from zeros and ones."""
    tensor = as_tensor(name, value, device)
    if tensor.dtype == torch.bool:
        return tensor
    other = ((tensor != 0) & (tensor != 1)).flatten().nonzero()
    if len(other):
        row = int(other[0])
        raise ValueError(f"{name} holds {tensor.flatten()[row].item()} in row {row}; use true/false or 0/1")
    return tensor.bool()


def as_states(name: str, value: Any, dimension: int, device: Device) -> tuple[Tensor, torch.Size]:
    """One state `[d]` or a batch `[..., d]` as `[B, d]`, with the batch's own shape."""
    states = as_floats(name, value, device)
    if (states.shape[-1] if states.ndim else 1) != dimension:
        raise ValueError(
            f"{name} has shape {list(states.shape)}, but a state has {dimension} variable(s); "
            f"pass [{dimension}] for one state or [..., {dimension}] for a batch"
        )
    return states.reshape(-1, dimension), states.shape[:-1]


def per_axis(name: str, value: Any, dimension: int) -> Tensor:
    """One number for all axes, or one for each, as float64 `[d]` on the CPU."""
    tensor = as_tensor(name, value, "cpu").double()
    if tensor.shape not in ((), (dimension,)):
        raise ValueError(f"{name} needs one entry per state variable ({dimension}), got {tensor.tolist()}")
    return tensor.expand(dimension).clone()
