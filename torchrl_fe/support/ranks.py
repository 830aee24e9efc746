"""The processes that share one call.

A public function takes `group=` explicitly, so the library never joins a user's own job by accident. From
there on the engine finds the ranks here, and the methods do not deal with them.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Found = TypeVar("Found")


class Ranks:
    """This process's place in a torch.distributed group, or alone. A shard is one rank's rows."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a torch.distributed process group, got {group!r:.80}")
        self.group: Any = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def _rows_each(self, total: int) -> int:
        return -(-total // self.size)

    def shard(self, total: int) -> slice:
        """This rank's rows. One that has none repeats row 0, so that no code meets an empty batch."""
        start = self.rank * self._rows_each(total)
        stop = min(start + self._rows_each(total), total)
        return slice(start, stop) if start < stop else slice(0, min(total, 1))

    def gather(self, part: Tensor, total: int) -> Tensor:
        """All `total` rows, from each rank's shard of them."""
        if self.size == 1:
            return part
        padded = part.new_empty(self._rows_each(total), *part.shape[1:], device=self._wire(part))
        padded[: len(part)] = part
        whole = padded.new_empty(self.size, *padded.shape)
        # As bytes, since not every backend carries every type.
        pieces = list(whole.view(self.size, -1).view(torch.uint8))
        dist.all_gather(pieces, padded.view(-1).view(torch.uint8), self.group)
        return whole.flatten(0, 1)[:total].to(part.device)

    def divided(self, work: Callable[..., Sequence[Tensor | None]], *batches: Tensor) -> list[Any]:
        """`work(*batches)`, with each rank doing its shard of the rows."""
        total = len(batches[0])
        results = work(*(batch[self.shard(total)] for batch in batches))
        return [None if result is None else self.gather(result, total) for result in results]

    def reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """The "SUM", "MIN" or "MAX" over all ranks."""
        if self.size == 1:
            return tensor
        carried = tensor.to(self._wire(tensor), copy=True)
        dist.all_reduce(carried, getattr(dist.ReduceOp, operation), self.group)
        return carried.to(tensor.device)

    def from_first(self, work: Callable[[], Found]) -> Found:
        """What `work` gives on rank 0, on every rank. The others need not see its disk."""
        found: list[Any] = [work() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(found, dist.get_global_rank(self.group, 0), self.group)
        return found[0]

    def from_each(self, own: Found) -> list[Found]:
        """What every rank has, in their order."""
        found = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(found, own, self.group)
        return found

    def _wire(self, tensor: Tensor) -> torch.device:
        """Where it travels. A group that was made with no backend's name may have NCCL alone."""
        backends = dist.get_backend_config(self.group)
        if "cuda:nccl" in backends and (tensor.is_cuda or "cpu:" not in backends):
            return tensor.device if tensor.is_cuda else torch.device("cuda")
        return torch.device("cpu")


ALONE = Ranks()
current_ranks: ContextVar[Ranks] = ContextVar("ranks", default=ALONE)
