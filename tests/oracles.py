"""Slow, plain implementations in NumPy, which share no code with the library."""

import itertools

import numpy as np


def nearest(sites, query, k=1, norm=2, weights=None, periods=None):
    """The k nearest rows by the documented rule, for points already within half a period of 0."""
    real = np.result_type(sites, query).type
    total = np.zeros(len(sites), real)
    for axis in range(sites.shape[1]):
        gap = np.abs(sites[:, axis].astype(real) - real(query[axis]))
        if periods is not None:
            gap = np.minimum(gap, np.maximum(real(periods[axis]) - gap, 0))
        gap = gap * real(1 if weights is None else weights[axis])
        total = np.maximum(total, gap) if norm == np.inf else total + (gap * gap if norm == 2 else gap)
    return sorted(range(len(sites)), key=lambda row: (total[row], row))[:k]


def model_return(log, start, sequence, gamma=1.0, **metric):
    """Equations 10, 11 and 15-19 of Fonteneau and Ernst (2010)."""
    states, actions, rewards, next_states, terminated = log
    total, state = 0.0, start
    for step, action in enumerate(sequence):
        rows = np.flatnonzero(actions == action)
        row = rows[nearest(states[rows], state, **metric)[0]]
        total, state = total + gamma**step * rewards[row], next_states[row]
        if terminated[row]:
            break
    return total


def policy_iteration(rewards, transitions):
    """Exact V for rewards [N, m] and discounted transition weights [N, m, N]."""
    nodes, choice = np.arange(len(rewards)), rewards.argmax(1)
    for _ in itertools.count():
        values = np.linalg.solve(np.eye(len(nodes)) - transitions[nodes, choice], rewards[nodes, choice])
        q = rewards + transitions @ values
        better = q.max(1) > q[nodes, choice] + 1e-13 * (1 + np.abs(values))
        if not better.any():
            return values
        choice = np.where(better, q.argmax(1), choice)
