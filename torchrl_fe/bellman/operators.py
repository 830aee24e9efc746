"""Bellman operators. The solvers see nothing else."""

from collections.abc import Callable
from typing import NamedTuple, final

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman.rows import RowAxis, Rows

_NODES_PER_CHUNK = 1 << 16
_DAMPED = 0.75  # of a step


class Operator:
    """A backup T on vectors of `size` values. A new kind needs only `apply` and `contraction`."""

    size: int
    device: torch.device
    sweeps_in_place = False  # whether `sweep` is better than repeating `apply`

    def apply(self, values: Tensor, out: Tensor) -> None:
        """out = T values."""
        raise NotImplementedError

    def contraction(self) -> float:
        """A factor by which T shrinks the largest difference between any two vectors."""
        raise NotImplementedError

    def sweep(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        """Move `values` towards the fixed point by `2 * pairs` sweeps of whatever kind is fastest."""
        for _ in range(pairs):
            self.apply(values, spare)
            self.apply(spare, values)

    def sweep_with_damping(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        """For an operator that does not contract. On a periodic chain, whole steps would go round for ever."""
        for _ in range(2 * pairs):
            self.apply(values, spare)
            values.lerp_(spare, _DAMPED)

    def signature(self) -> Tensor:
        """`[nodes, columns]`: tells this operator from others, so that a checkpoint is tied to it."""
        results = torch.empty(2, self.size, dtype=torch.float64, device=self.device)
        for result, values in zip(
            results, (torch.zeros_like(results[0]), _probe(self.size, self.device)), strict=True
        ):
            self.apply(values, result)
        return results.T


def _probe(size: int, device: torch.device) -> Tensor:
    """Fixed numbers between 1 and 2 that follow no pattern."""
    return (
        torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float64).add_(1).to(device)
    )


@final  # its sweeps are the kernels' own, so they would not follow another `apply`
class Expectation(Operator):
    """The best choice by its mean outcome, on the kernels that suit the rows' device.

    Args:
        size: how many values the rows read, if that is more than they write.
    """

    def __init__(self, rows: Rows, backend: str = "auto", size: int | None = None) -> None:
        self.size = size or len(rows)
        self.device = rows.rewards.device
        self._rows = rows
        self._flat = rows.flat()
        self._kernels = kernels.select(backend, self.device)
        self.sweeps_in_place = hasattr(self._kernels, "relax")

    def apply(self, values: Tensor, out: Tensor) -> None:
        self._kernels.backup(self._flat, values, out[: len(self._rows)])

    def contraction(self) -> float:
        parts = self._rows.weights.split(_NODES_PER_CHUNK)
        return float(torch.stack([part.sum(RowAxis.OUTCOME).max() for part in parts]).max())

    def sweep(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        """Gauss-Seidel, where the kernels have it."""
        if self.sweeps_in_place:
            self._kernels.relax(self._flat, values, spare, pairs)
        else:
            super().sweep(values, spare, pairs)

    def signature(self) -> Tensor:
        """Of every choice, since one that is not the best now may be at another time."""
        values = _probe(self.size, self.device)
        mixture = _probe(self._flat.rewards.shape[1], self.device)
        parts = []
        for start in range(0, len(self._rows), _NODES_PER_CHUNK):
            rows = self._flat.part(slice(start, start + _NODES_PER_CHUNK))
            possible = rows.rewards.isfinite()
            following = torch.zeros_like(rows.rewards)
            self._kernels.backup(
                rows._replace(rewards=following).one_choice_each(), values, following.view(-1)
            )
            parts.append(
                torch.stack([field.where(possible, 0) @ mixture for field in (rows.rewards, following)], 1)
            )
        return torch.cat(parts)


class Followed(Operator):
    """An operator, and then an average of its results."""

    def __init__(self, first: Operator, average: Callable[[Tensor], Tensor]) -> None:
        self.size = first.size
        self.device = first.device
        self._first = first
        self._average = average

    def apply(self, values: Tensor, out: Tensor) -> None:
        self._first.apply(values, out)
        out.copy_(self._average(out))

    def contraction(self) -> float:
        return self._first.contraction()

    def signature(self) -> Tensor:
        return torch.cat([self._first.signature(), self._average(_probe(self.size, self.device))[:, None]], 1)


class Relative(NamedTuple):
    """Discounted values, less that of one node. They stay bounded as the discount nears 1."""

    reference: int
    discount: float

    def of(self, values: Tensor) -> Tensor:
        return (values - values[self.reference]).mul_(self.discount)


class Relatively(Followed):
    """An undiscounted operator, whose results are then made `Relative`."""

    def sweep(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        self.sweep_with_damping(values, spare, pairs)


class Mixtures(NamedTuple):
    """Averages of any number of nodes, which rows can point to as if they were nodes N, N + 1, ...

    They keep rows at a fixed width when a state-action pair was logged with thousands of outcomes.
    """

    offsets: Tensor  # [mixtures + 1]: where each one's entries start
    nodes: Tensor
    weights: Tensor  # those of one mixture add up to 1

    @property
    def number(self) -> int:
        return len(self.offsets) - 1

    def of(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(
            self.weights * values[self.nodes], "sum", offsets=self.offsets, unsafe=True
        )

    def update(self, values: Tensor) -> None:
        """Bring the last entries of `values` up to date with the nodes."""
        values[-self.number :] = self.of(values)


class WithMixtures(Operator):
    """An operator on the nodes, after which the mixtures follow them."""

    def __init__(self, on_nodes: Operator, mixtures: Mixtures) -> None:
        self.size = on_nodes.size
        self.device = on_nodes.device
        self.sweeps_in_place = on_nodes.sweeps_in_place
        self._on_nodes = on_nodes
        self._mixtures = mixtures

    def apply(self, values: Tensor, out: Tensor) -> None:
        self._on_nodes.apply(values, out)
        self._mixtures.update(out)

    def contraction(self) -> float:
        return self._on_nodes.contraction()

    def sweep(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        if not self.sweeps_in_place:
            super().sweep(values, spare, pairs)
            return
        for _ in range(pairs):
            self._on_nodes.sweep(values, spare, 1)
            self._mixtures.update(values)

    def signature(self) -> Tensor:
        values = _probe(self.size, self.device)
        self._mixtures.update(values)
        of_nodes = self._on_nodes.signature()
        return torch.cat([of_nodes, values[-self._mixtures.number :, None].expand(-1, of_nodes.shape[1])])
