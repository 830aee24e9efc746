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


def displaced_q_values(log, queries, gamma, k, penalty):
    """The displacement model as the manual states it, for two actions 0 and 1, no ends and no support rule."""
    states, actions, rewards, next_states = log

    def design(x, u):
        x = np.column_stack([x.clip(states.min(0), states.max(0)), np.ones(len(x))])
        products = [x[:, i] * x[:, j] for i in range(x.shape[1]) for j in range(i + 1)]
        return np.column_stack([*products, x * np.reshape(u, (-1, 1))])

    fit = np.linalg.lstsq(design(states, actions), next_states - states, rcond=None)[0]
    left_over = next_states - states - design(states, actions) @ fit

    def around(points, x):
        distances = np.linalg.norm(x[:, None] - points, axis=2)
        rows = np.argsort(distances, kind="stable")[:, :k]
        return rows, np.take_along_axis(distances, rows, 1)

    def weights(distances, spacing):
        inverse = 1 / (distances + 0.001 * spacing)
        return inverse / inverse.sum(1, keepdims=True)

    site_spacing = np.mean([around(states[actions == u], next_states)[1] for u in (0, 1)])

    def predict(x, u):
        rows, distances = around(states[actions == u], x)
        shares = weights(distances, site_spacing)
        moves = design(x, u) @ fit + (shares[..., None] * left_over[actions == u][rows]).sum(1)
        return (shares * rewards[actions == u][rows]).sum(1), *around(next_states, x + moves)

    node_spacing = np.mean([predict(next_states, u)[2] for u in (0, 1)])
    cost = penalty * np.abs(rewards - rewards.mean()).mean() / node_spacing

    def table(x):
        paid, moves = np.zeros((len(x), 2)), np.zeros((len(x), 2, len(next_states)))
        for u in (0, 1):
            reward, nodes, distances = predict(x, u)
            shares = gamma * weights(distances, node_spacing)
            paid[:, u] = reward - cost * (shares * distances).sum(1)
            np.put_along_axis(moves[:, u], nodes, shares, 1)
        return paid, moves

    paid, moves = table(queries)
    return paid + moves @ policy_iteration(*table(next_states))
