"""Howard's policy iteration with a sparse factorisation, which solves a small table to rounding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.tolerance import ROUNDING
from torchrl_fe.kernels import reference
from torchrl_fe.models.chain import Chain

_MOST_POLICIES = 300
_TIE = 64 * ROUNDING  # of the terms of a row


def solve_exactly(rows: Rows, chain: Chain | None, guess: Tensor) -> Tensor | None:
    """The values that the rows read at their fixed point, or None if the policies do not settle.

    The adversary's answers are improved before the controller's choices (Hoffman and Karp 1966).
    """
    import scipy.sparse
    import scipy.sparse.linalg

    count = len(rows)
    moves = _as_matrix(rows)
    mixing = scipy.sparse.identity(count, format="csr") if chain is None else _chain_as_matrix(chain)
    rewards = rows.rewards.cpu().numpy().ravel()
    nodes = np.arange(count)
    places = np.arange(len(rewards)).reshape(count, -1, rows.disturbances)
    q = (rewards + moves @ guess.cpu().numpy())[places]
    choices = q.min(2).argmax(1)
    answers = q[nodes, choices].argmin(1)
    for _ in range(_MOST_POLICIES):
        picked = places[nodes, choices, answers]
        system = (scipy.sparse.identity(count) - moves[picked] @ mixing).tocsc()
        # Without pivoting, a huge value does not round those that never lead to it.
        values = mixing @ scipy.sparse.linalg.splu(system, diag_pivot_thresh=0.0).solve(rewards[picked])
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


def _as_matrix(rows: Rows) -> Any:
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


def _chain_as_matrix(chain: Chain) -> Any:
    import scipy.sparse

    before, after = (scipy.sparse.identity(count) for count in chain.other_counts)
    return scipy.sparse.kron(scipy.sparse.kron(before, chain.matrix.cpu().numpy()), after, format="csr")
