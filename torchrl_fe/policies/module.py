"""A torch module that stays right whatever torch or multiprocessing does to it."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.support.checks import as_device
from torchrl_fe.support.devices import ignoring_the_default_device

_EXTRA_STATE = "_extra_state"  # torch's name for it in a state dict
_WRITES = attrgetter("_version")  # torch's count of the writes to a tensor


class _Snapshot:
    """Something derived from tensors, and what they were then."""

    def __init__(self, derived: Any, tensors: Iterable[Any], backend: str) -> None:
        self.derived = derived
        self.compiled: Any = None
        self.coverage: Any = None
        self._backend = backend
        self._tensors = list(tensors)  # held, so that their ids cannot be reused
        self._ids = list(map(id, self._tensors))
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._writes = list(map(_WRITES, self._counted))

    def is_of(self, tensors: Iterable[Any], backend: str) -> bool:
        same = backend == self._backend and self._ids == list(map(id, tensors))
        return same and self._writes == list(map(_WRITES, self._counted))


class _Cache:
    """Shared by the copies of a module."""

    snapshot: _Snapshot | None = None


class TensorsAndSettings(torch.nn.Module):
    """The tensors and the settings mean nothing apart, so they change together or not at all.

    What is derived from them, such as a search tree, is built on first use, built again if a tensor is replaced
    or written to, and never pickled.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], settings: dict[str, Any], report: dict[str, Any]
    ) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.report = report
        self.backend = "auto"
        self._adopt(settings)

    def _adopt(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._cache = _Cache()

    def _derive(self) -> Any:
        raise NotImplementedError

    def _derived(self) -> Any:
        snapshot = self._cache.snapshot
        if snapshot is not None and snapshot.is_of(self._buffers.values(), self.backend):
            return snapshot.derived
        return self._remember(ignoring_the_default_device(self._derive)())

    def _remember(self, derived: Any) -> Any:
        self._cache.snapshot = _Snapshot(derived, self._buffers.values(), self.backend)
        return derived

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": _Cache()}

    def __copy__(self) -> Self:
        """Shares the tensors and what is derived from them, until either module moves or loads."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _buffers=dict(self._buffers), _modules=dict(self._modules))
        return twin

    def _on_the_reference(self) -> Self:
        """A copy that uses the torch kernels, and so waits for no compiler."""
        twin = copy.copy(self)
        twin._cache = _Cache()
        twin.backend = "torch"
        return twin

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As torch's, but only to the CPU or a CUDA GPU."""
        for target in (*args, kwargs.get("device")):
            if isinstance(target, str | torch.device) and str(target) != "meta":
                as_device(target)
        return super().to(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device but not of type: rounding would merge states and corrupt the values."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        before = next(self.buffers()).device
        super()._apply(move, recurse)
        if next(self.buffers()).device != before:
            self._cache = _Cache()
            self.backend = "torch" if self.backend == "torch" else "auto"
        return self

    def get_extra_state(self) -> Tensor:
        text = json.dumps({**self.settings, "report": self.report})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        settings = json.loads(bytes(state.tolist()))
        self.report = settings.pop("report", {})
        self._adopt(settings)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *torchs_own: Any) -> None:
        """All or nothing, even when not strict. Torch would load whatever fits, and only then complain."""
        errors = torchs_own[-1]
        given = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        given = {name: value for name, value in given.items() if "." not in name}
        own: dict[str, Any] = dict(self._buffers)
        if not given:
            torchs_own[-3].extend(prefix + name for name in (*own, _EXTRA_STATE))  # the missing keys
            return
        faults = sorted(given.keys() ^ {*own, _EXTRA_STATE})
        faults += [name for name in own if name in given and _form(given[name]) != _form(own[name])]
        if faults or given[_EXTRA_STATE].dtype != torch.uint8:
            errors.append(
                f"nothing was loaded, because the state is of another kind or size of policy (see {faults}); "
                "use policy.save and fe.load"
            )
            return
        self.set_extra_state(given[_EXTRA_STATE])
        for name, tensor in own.items():  # new tensors, since a copy of this module may share the old ones
            device = given[name].device if tensor.is_meta else tensor.device
            self._buffers[name] = given[name].detach().to(device, copy=True)


def _form(tensor: Any) -> tuple[Any, Any]:
    return getattr(tensor, "shape", None), getattr(tensor, "dtype", None)
