"""The processes that share one call, and where that call keeps its checkpoint.

A public function takes `group=` explicitly, so the library never joins a user's own job by accident. From
there on the engine finds it here, and the methods only ask which rows are theirs.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchrl_fe.archives import read_archive, write_archive
from torchrl_fe.checks import as_number

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Checkpoint:
    """A file that long work rewrites every `seconds`, and resumes from if it is already there."""

    def __init__(self, path: str | os.PathLike[str], seconds: float = 60.0) -> None:
        self.path, self.seconds = Path(path), as_number("seconds", seconds, ends="[)")
        self.written = time.monotonic()


class Team:
    def __init__(self, group: Any = None, checkpoint: Checkpoint | None = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a torch.distributed process group, got {group!r:.80}")
        self.group: Any = group
        self.checkpoint = checkpoint
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def _bounds(self, total: int, rank: int) -> tuple[int, int]:
        each = -(-total // self.size)
        return min(rank * each, total), min((rank + 1) * each, total)

    def share(self, total: int) -> slice:
        """This rank's rows. One that has none repeats row 0, so that no code meets an empty batch."""
        start, stop = self._bounds(total, self.rank)
        return slice(start, stop) if start < stop else slice(0, min(total, 1))

    def gather(self, part: Tensor, total: int) -> Tensor:
        """All `total` rows, from each rank's `share` of them."""
        if self.size == 1:
            return part
        each = self._bounds(total, 0)[1]
        padded = part.new_empty(each, *part.shape[1:], device=self._wire())
        padded[: len(part)] = part
        whole = padded.new_empty(self.size, *padded.shape)
        # As bytes, since not every backend carries every type.
        dist.all_gather(
            list(whole.view(self.size, -1).view(torch.uint8)), padded.view(-1).view(torch.uint8), self.group
        )
        return whole.flatten(0, 1)[:total].to(part.device)

    def divided(self, work: Callable[..., Sequence[Tensor | None]], *batches: Tensor) -> list[Any]:
        """`work(*batches)`, with each rank doing its share of the rows."""
        total = len(batches[0])
        results = work(*(batch[self.share(total)] for batch in batches))
        return [None if result is None else self.gather(result, total) for result in results]

    def reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """The "SUM", "MIN" or "MAX" over all ranks."""
        if self.size == 1:
            return tensor
        carried = tensor.to(self._wire(), copy=True)
        dist.all_reduce(carried, getattr(dist.ReduceOp, operation), self.group)
        return carried.to(tensor.device)

    def _wire(self) -> torch.device:
        return torch.device("cuda" if "nccl" in dist.get_backend(self.group) else "cpu")

    def keep(self, kind: str, state: Callable[[], tuple[dict[str, Tensor], dict[str, Any]]]) -> None:
        """Have rank 0 write the checkpoint, if one is due."""
        checkpoint = self.checkpoint
        if checkpoint and self.rank == 0 and time.monotonic() - checkpoint.written >= checkpoint.seconds:
            write_archive(checkpoint.path, kind, *state())
            checkpoint.written = time.monotonic()

    def discard_checkpoint(self) -> None:
        if self.checkpoint and self.rank == 0:
            self.checkpoint.path.unlink(missing_ok=True)

    def recall(self, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """What rank 0 finds in the checkpoint, if it is of this kind. Other ranks need not see its disk."""
        if self.checkpoint is None:
            return None
        found = [
            read_archive(self.checkpoint.path) if self.rank == 0 and self.checkpoint.path.exists() else None
        ]
        if self.size > 1:
            dist.broadcast_object_list(found, dist.get_global_rank(self.group, 0), self.group)
        if found[0] is not None and found[0][0] != kind:
            raise ValueError(
                f"{self.checkpoint.path} holds a {found[0][0]}, not a {kind}; choose another checkpoint"
            )
        return found[0] and found[0][1:]


ALONE = Team()
_current: ContextVar[Team] = ContextVar("team", default=ALONE)


def current_team() -> Team:
    return _current.get()


def run_as(
    team: Team, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    token = _current.set(team)
    try:
        return function(*args, **kwargs)
    finally:
        _current.reset(token)


def cooperative(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public function with the team that its `group=` and `checkpoint=` describe."""

    @functools.wraps(function)
    def with_team(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        checkpoint: Any = kwargs.get("checkpoint")
        if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint(checkpoint)
        return run_as(Team(kwargs.get("group"), checkpoint), function, *args, **kwargs)

    return with_team
