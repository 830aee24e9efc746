"""The Markov chain of one choice at each node: its closed classes, and where it spends its time in the long run."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.bellman.fixed_point import FixedPoint
from torchrl_fe.bellman.operators import Mixtures, Operator
from torchrl_fe.bellman.sparse import as_matrix, is_worth_factorising, mixing_of
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.tolerance import Tolerance
from torchrl_fe.support.errors import NotConverged

LOST = 1e-9  # of a row's chances; less is their rounding
# Of inverse iteration. A solve then divides the error by 1 / (the shift times the steps to mix).
_SHIFT = 1e-9
_MOST_SOLVES = 100
_SETTLED = 1e-6  # the change in one of those, summed over the nodes
_ALIKE = 1e-3  # likewise, between the long runs from two starts
_ALWAYS_FACTORISED_NODES = 5000  # of the part that is reached
_STEPS_TO_MIX = 1e6  # that sweeps allow for


@dataclass(frozen=True)
class MarkovChain:
    """Its graph is searched, and a small one is factorised, on the CPU."""

    matrix: Any  # SciPy's, `[from, to]`. A row adds up to less than 1 where the chain can end.
    is_cheap_to_factorise: bool

    @classmethod
    def of(cls, table: Table) -> Self:
        """Of a table with one row for each node, all of them here."""
        return cls(as_matrix(table.rows) @ mixing_of(table), is_worth_factorising(table.rows))

    @property
    def chances_to_end(self) -> np.ndarray:
        chances = 1 - np.asarray(self.matrix.sum(1)).ravel()
        return chances * (chances > LOST)

    def ending_at(self, is_an_end: np.ndarray) -> Self:
        import scipy.sparse

        return dataclasses.replace(self, matrix=scipy.sparse.diags(1.0 - is_an_end) @ self.matrix)

    def closed_classes(self) -> np.ndarray:
        """For each node the number of its class, from 0; or -1 if the chain leaves it for good, or ends."""
        from scipy.sparse.csgraph import connected_components

        count, labels = connected_components(self.matrix, connection="strong")
        origins, arrivals = (labels[each] for each in self.matrix.nonzero())
        is_closed = np.ones(count, bool)
        is_closed[origins[origins != arrivals]] = False
        is_closed[labels[self.chances_to_end > 0]] = False
        return np.where(is_closed, is_closed.cumsum() - 1, -1)[labels]

    def reached_from(self, nodes: np.ndarray) -> np.ndarray:
        """A mask, which holds those too."""
        from scipy.sparse.csgraph import dijkstra

        return np.isfinite(dijkstra(self.matrix, indices=nodes, unweighted=True, min_only=True))

    def shares_from(self, initial: Tensor) -> Tensor:
        """Of the time at each node, from those first shares, from which the chain must never end."""
        classes = self.closed_classes()
        reached = self.reached_from(np.flatnonzero(initial.cpu().numpy()))
        is_recurrent = reached & (classes >= 0)
        if len(np.unique(classes[is_recurrent])) == 1:  # the way there is then of no account
            reached, initial = is_recurrent, torch.ones_like(initial)
        shares = self._limit_within(reached, initial)
        shares = shares.clamp_(min=0) * torch.from_numpy(is_recurrent).to(initial.device)
        return shares / shares.sum()

    def start_that_is_not_forgotten(self, shares: Tensor) -> int | None:
        """A node from which the long run is not `shares`, although its class is theirs.

        A class may have parts that the chain leaves too seldom for an iteration to see. Each class therefore starts
        again with all its share on one node, the least likely.
        """
        import scipy.ndimage

        classes = self.closed_classes()
        found = shares.cpu().numpy()
        visited = np.unique(classes[found > 0])
        rarest = np.ravel(scipy.ndimage.minimum_position(found, classes, visited))
        initial = np.zeros_like(found)
        initial[rarest] = scipy.ndimage.sum_labels(found, classes, visited)
        again = self._limit_within(np.isin(classes, visited), torch.from_numpy(initial).to(shares.device))
        changes = scipy.ndimage.sum_labels((again - shares).abs().cpu().numpy(), classes, visited)
        return int(rarest[changes.argmax()]) if changes.sum() > _ALIKE else None

    def _limit_within(self, is_closed: np.ndarray, initial: Tensor) -> Tensor:
        nodes = torch.from_numpy(np.flatnonzero(is_closed)).to(initial.device)
        part = dataclasses.replace(self, matrix=self.matrix[is_closed][:, is_closed])
        return torch.zeros_like(initial).index_copy_(
            0, nodes, part._limit(initial[nodes] / initial[nodes].sum())
        )

    def _limit(self, initial: Tensor) -> Tensor:
        if self.is_cheap_to_factorise or len(initial) <= _ALWAYS_FACTORISED_NODES:
            return torch.from_numpy(self._by_inverse_iteration(initial.cpu().numpy())).to(initial.device)
        tolerance = Tolerance(None, _STEPS_TO_MIX, 1 / len(initial))
        iteration = FixedPoint(_Forward(self.matrix.T.tocsr(), initial.device), initial, tolerance)
        iteration.description = "Finding the long run"
        iteration.run()
        return iteration.values

    def _by_inverse_iteration(self, shares: np.ndarray) -> np.ndarray:
        import scipy.sparse
        import scipy.sparse.linalg

        shifted = (1 + _SHIFT) * scipy.sparse.identity(len(shares)) - self.matrix.T
        factors = scipy.sparse.linalg.splu(shifted.tocsc(), diag_pivot_thresh=0.0)
        for _ in range(_MOST_SOLVES):
            before, shares = shares, factors.solve(shares)
            shares /= shares.sum()
            if abs(shares - before).sum() < _SETTLED:
                return shares
        raise NotConverged(
            "the chain takes over a billion steps to mix, so its long run depends on the start"
        )


class _Forward(Operator):
    """Moves shares on by a step."""

    def __init__(self, arrivals: Any, device: torch.device) -> None:
        self.size = arrivals.shape[0]
        self.device = device
        fields = arrivals.indptr.astype(np.int64), arrivals.indices.astype(np.int64), arrivals.data
        self._inflows = Mixtures(*(torch.from_numpy(field).to(device) for field in fields))

    def apply(self, values: Tensor, out: Tensor) -> None:
        out.copy_(self._inflows.of(values))

    def sweep(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        self.sweep_with_damping(values, spare, pairs)
