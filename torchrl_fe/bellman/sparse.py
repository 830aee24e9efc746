"""Howard's policy iteration with a sparse factorisation, which solves a small table to rounding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.tolerance import ROUNDING
from torchrl_fe.kernels import reference

_MOST_OPERATIONS = 20_000**2
_MOST_ENTRIES = 1 << 23  # of the table, which is copied
_MOST_POLICIES = 300
_TIE = 64 * ROUNDING  # of the terms of a row


def is_worth_factorising(rows: Rows, is_finite: bool = False) -> bool:
    """On a mesh of d axes, n nodes take about n^(3 - 3 / d) operations; or n b^2, if no row reaches over b nodes."""
    count = len(rows)
    axes = 3 if rows.codes is None or is_finite else max(rows.codes.shape[-1], 3)
    if count ** (3 - 3 / axes) <= _MOST_OPERATIONS:
        return True
    own = torch.arange(count, device=rows.nodes.device)
    lowest, highest = rows.nodes.flatten(1).aminmax(dim=1)
    band = int((own - lowest).maximum(highest - own).max()) + (
        0 if rows.moves is None else int(rows.moves.max())
    )
    return count * band**2 <= _MOST_OPERATIONS and rows.weights.numel() <= _MOST_ENTRIES


def solve_exactly(table: Table, guess: Tensor) -> Tensor | None:
    """The values that the rows read at their fixed point, or None if the policies do not settle.

    The adversary's answers are improved before the controller's choices (Hoffman and Karp 1966).
    """
    import scipy.sparse
    import scipy.sparse.linalg

    rows = table.rows
    count = len(rows)
    moves = as_matrix(rows)
    mixing = mixing_of(table)
    # Without pivoting, a huge value does not round those that never lead to it. Relative values do need it.
    pivoting = float(table.relative is not None)
    rewards = rows.rewards.cpu().numpy().ravel()
    nodes = np.arange(count)
    places = np.arange(len(rewards)).reshape(count, -1, rows.disturbances)
    q = (rewards + moves @ guess.cpu().numpy())[places]
    choices = q.min(2).argmax(1)
    answers = q[nodes, choices].argmin(1)
    for _ in range(_MOST_POLICIES):
        picked = places[nodes, choices, answers]
        system = (scipy.sparse.identity(count) - moves[picked] @ mixing).tocsc()
        values = mixing @ scipy.sparse.linalg.splu(system, diag_pivot_thresh=pivoting).solve(rewards[picked])
        q = (rewards + moves @ values)[places]
        own = q[nodes, choices, answers]
        ties = _TIE * (np.abs(rewards[picked]) + moves[picked] @ np.abs(values))
        is_outdone = q[nodes, choices].min(1) < own - ties
        if not is_outdone.any():
            is_outdone = q.min(2).max(1) > own + ties
            choices = np.where(is_outdone, q.min(2).argmax(1), choices)
        if not is_outdone.any():
            return torch.from_numpy(values).to(guess.device)
        answers = np.where(is_outdone, q[nodes, choices].argmin(1), answers)
    return None


def as_matrix(rows: Rows) -> Any:
    """`[rows, nodes]`: the weight that each row gives each node."""
    import scipy.sparse

    nodes = rows.nodes.cpu()
    weights = rows.weights.cpu()
    if rows.codes is not None and rows.moves is not None:
        nodes, shares = reference.corners(nodes, rows.codes.cpu(), rows.moves.cpu())
        weights = weights[..., None] * shares
    count = rows.rewards.numel()
    offsets = np.arange(count + 1) * (nodes.numel() // count)
    entries = weights.numpy().flatten(), nodes.numpy().flatten(), offsets
    matrix = scipy.sparse.csr_matrix(entries, shape=(count, len(rows)))
    matrix.eliminate_zeros()
    return matrix


def mixing_of(table: Table) -> Any:
    """`[nodes, nodes]`: from the results of a backup, to the values that the rows read."""
    import scipy.sparse

    count = table.node_count

    def picking(nodes: np.ndarray) -> Any:
        return scipy.sparse.csr_matrix((np.ones(count), nodes, np.arange(count + 1)), (count, count))

    mixing = picking(np.arange(count) if table.proxies is None else table.proxies.cpu().numpy())
    if table.chain is not None:
        before, after = (scipy.sparse.identity(each) for each in table.chain.other_counts)
        modes = scipy.sparse.kron(before, table.chain.matrix.cpu().numpy())
        mixing = scipy.sparse.kron(modes, after, format="csr") @ mixing
    if table.relative is not None:
        mixing = table.relative.discount * (
            mixing - picking(np.full(count, table.relative.reference)) @ mixing
        )
    return mixing
