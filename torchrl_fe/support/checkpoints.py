"""Checkpoints: the state of each stage of a call, with a signature of what it was made from."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.support.archives import CHECKPOINT, CHECKPOINT_FILE, Archive, read_archive, write_archive
from torchrl_fe.support.options import as_number
from torchrl_fe.support.outputs import FilePath, as_path, require_writable
from torchrl_fe.support.ranks import Ranks

_ROUNDING = 1e-7  # by which the same work may differ on another number of ranks or threads
_log = logging.getLogger("torchrl_fe")


class Checkpoint:
    """A file that long work rewrites every `seconds`, and that the same work resumes from."""

    def __init__(self, path: FilePath, seconds: float = 60.0) -> None:
        self.path = as_path(path, "checkpoint")
        self.seconds = as_number("seconds", seconds, ends="[)")


class SavedStage(NamedTuple):
    """One stage of a call, as a checkpoint keeps it."""

    signature: Tensor  # float64 [n, columns], equal up to rounding only for the same work
    state: Archive


class CheckpointWriter:
    """One call's use of a checkpoint. A call may have several stages, such as solves on finer meshes."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks) -> None:
        self._checkpoint = checkpoint
        self._writes = ranks.rank == 0
        self._found = ranks.from_first(self._read)
        self._stages: list[tuple[Tensor, Callable[[], Archive] | None]] = []
        self._written = time.monotonic()
        self.resumed = False

    def _read(self) -> list[SavedStage]:
        path = self._checkpoint.path
        try:
            require_writable(path, CHECKPOINT_FILE)
        except ValueError as error:
            raise ValueError(f"checkpoint: {error}") from None
        return stages_in(read_archive(path)) if path.exists() and path.stat().st_size else []

    def begin(self, signature: Tensor) -> Archive | None:
        """Start a stage, and give the state that the same work reached before, if it did."""
        signature = signature.cpu()
        state = next((stage.state for stage in self._found if _agree(stage.signature, signature)), None)
        self._stages.append((signature, None if state is None else lambda: state))
        if state is not None and not self.resumed:
            self.resumed = True
            if self._writes:
                _log.warning("Resuming from the checkpoint %s", self._checkpoint.path)
        return state

    def update(self, state: Callable[[], Archive]) -> None:
        """Note the present stage's state, and write the file if that is due."""
        self._stages[-1] = self._stages[-1][0], state
        if not self._writes or time.monotonic() - self._written < self._checkpoint.seconds:
            return
        stages = [SavedStage(signature, state()) for signature, state in self._stages if state is not None]
        write_archive(self._checkpoint.path, CHECKPOINT_FILE, _packed(stages))
        self._written = time.monotonic()

    def discard(self) -> None:
        path = self._checkpoint.path
        if self._writes and path.is_file() and CHECKPOINT_FILE.is_in(path):
            path.unlink()


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    typical = second.abs().median(0).values
    return bool(((first - second).abs() <= _ROUNDING * (second.abs() + typical)).all())


def _packed(stages: list[SavedStage]) -> Archive:
    tensors = {}
    for number, (signature, state) in enumerate(stages):
        tensors[f"signature {number}"] = signature
        tensors |= {f"{number}/{name}": tensor for name, tensor in state.tensors.items()}
    return Archive(CHECKPOINT, tensors, {"stages": [[state.kind, state.contents] for _, state in stages]})


def stages_in(archive: Archive) -> list[SavedStage]:
    """The stages of a checkpoint. Any other archive has none."""
    stages = []
    for number, (kind, contents) in enumerate(archive.contents.get("stages", [])):
        prefix = f"{number}/"
        names = [name for name in archive.tensors if name.startswith(prefix)]
        tensors = {name.removeprefix(prefix): archive.tensors[name] for name in names}
        stages.append(SavedStage(archive.tensors[f"signature {number}"], Archive(kind, tensors, contents)))
    return stages


def signature_of(text: str) -> Tensor:
    """A signature that only the same text has."""
    return torch.tensor(list(text.encode()), dtype=torch.float64)[:, None]


def over_time(signatures: Iterable[Tensor]) -> Tensor:
    """One signature from those of many steps: their sum, and beside it a mean of each over its rows."""
    total: Any = 0
    means = []
    for step, signature in enumerate(signatures):
        rows = torch.arange(len(signature), dtype=signature.dtype, device=signature.device)
        total = total + signature * (2 + math.sin(step))
        means.append((2 + rows.sin()) @ signature / len(signature))
    flat = torch.cat(means)
    places = torch.arange(math.ceil(len(flat) / len(total)) * len(total), device=flat.device) % len(flat)
    return torch.cat([total, flat[places].view(len(total), -1)], 1)
