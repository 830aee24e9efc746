"""The controllers that a policy is compared with: the true optimum, and the textbook design."""

import numpy as np
from scipy import linalg, ndimage, sparse

GAMMA = 0.99


def lqr_gain(dynamics, cost):
    """The gain K of u = -K x, where the next x is `dynamics @ [x, u]`, and `cost` is a quadratic form in [x, u]."""
    n = len(dynamics)
    value = np.zeros((n, n))
    for _ in range(600):
        q = cost + GAMMA * dynamics.T @ value @ dynamics
        gain = np.linalg.solve(q[n:, n:], q[n:, :n])
        value = q[:n, :n] - q[:n, n:] @ gain
        value = (value + value.T) / 2
    return gain


def true_gain(plant, caution=1.0):
    """LQR for the plant's slope at the origin, with `caution` times the true price of effort."""
    n, probes = len(plant.noise), 0.3 * np.eye(len(plant.noise) + plant.inputs)
    dynamics = (plant.move(probes[:, :n], probes[:, n:]) - plant.move(-probes[:, :n], -probes[:, n:])).T / 0.6
    if plant.set_point:
        dynamics[plant.set_point[0]] *= 1 - plant.set_point[1]
    unseen = np.zeros((n - len(plant.weights),) * 2)
    return lqr_gain(
        dynamics, linalg.block_diag(plant.weights, unseen, caution * plant.effort * np.eye(plant.inputs))
    )


def optimum_by_riccati(plant):
    """Optimal with the true state, except while the actuator saturates."""
    gain = true_gain(plant)
    return lambda: lambda y, z, rng: -z @ gain.T


def optimum_by_grid(plant, size=121, edge=1.8):
    """Value iteration on a grid, for two states and one input. With little noise it may miss the optimum by a tenth."""
    axis = np.linspace(-edge, edge, size)
    width = axis[1] - axis[0]
    points = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)

    def try_all(z, inputs):
        u, z = np.tile(inputs, len(z))[:, None], z.repeat(len(inputs), 0)
        return plant.cost(z, u), ((plant.move(z, u) + edge) / width).clip(0, size - 1.001)

    coarse, fine = (np.linspace(-1, 1, m) if plant.levels is None else plant.levels for m in (15, 81))
    cost, place = try_all(points, coarse)
    (i, j), (s, t) = place.astype(int).T, (place % 1).T
    columns = (i * size + j)[:, None] + [0, 1, size, size + 1]
    shares = np.stack([(1 - s) * (1 - t), (1 - s) * t, s * (1 - t), s * t], 1)
    moves = sparse.csr_array(
        (shares.ravel(), columns.ravel(), np.arange(0, shares.size + 1, 4)), (len(cost), size**2)
    )
    ahead = np.zeros((size, size))
    for _ in range(120):
        value = (cost + GAMMA * (moves @ ahead.ravel())).reshape(size, size, -1).min(-1)
        ahead = ndimage.gaussian_filter(value, plant.noise / width, mode="nearest")
    spline = ndimage.spline_filter(ahead)

    def act(y, z, rng):
        cost, place = try_all(z, fine)
        later = ndimage.map_coordinates(spline, place.T, mode="mirror", prefilter=False)
        return fine[(cost + GAMMA * later).reshape(len(z), -1).argmin(1), None]

    return lambda: act


def textbook_design(plant, run, lags=0):
    """From the log alone: least squares for a linear model and a quadratic cost, then LQR, within the logged actions.

    The model may use the last `lags` inputs. Returns None if the log does not separate the input from the state.
    """
    y, u, steps = run.measured, run.inputs, run.inputs.shape[1]
    padded = np.pad(u, ((0, 0), (lags, 0), (0, 0)))
    past = [padded[:, lags - k : lags - k + steps] for k in range(1, lags + 1)]
    rows = np.concatenate([np.ones_like(u[..., :1]), y[:, :-1], *past, u], -1).reshape(u[..., 0].size, -1)
    if np.linalg.cond(rows) > 1e4:
        return None
    d, c, size = y.shape[-1], plant.inputs, rows.shape[1]
    fitted = np.linalg.lstsq(rows, y[:, 1:].reshape(-1, d))[0].T
    unit = np.eye(size)
    shifted = np.vstack([unit[-c:], unit[1 + d : -c]])[: lags * c]
    i, j = np.triu_indices(size)
    cost = np.zeros((size, size))
    cost[i, j] = np.linalg.lstsq(rows[:, i] * rows[:, j], run.costs.ravel())[0]
    gain = lqr_gain(np.vstack([unit[:1], fitted, shifted]), (cost + cost.T) / 2)
    logged_range = u.min((0, 1)), u.max((0, 1))

    def start():
        memory = None

        def act(y, z, rng):
            nonlocal memory
            memory = np.zeros((len(y), lags * c)) if memory is None else memory
            u = plant.limit((-np.hstack([np.ones((len(y), 1)), y, memory]) @ gain.T).clip(*logged_range))
            memory = np.hstack([u, memory])[:, : lags * c]
            return u

        return act

    return start
