"""The linear-quadratic regulator, in continuous or in discrete time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_NEGLIGIBLE = 1e-6  # beside the largest eigenvalue


class LinearQuadratic(NamedTuple):
    """The state x changes by `motion` @ z, at the cost z' `cost` z, where z is x and then the action.

    Attributes:
        discount_rate: for each unit of time, or for each step.
        is_discrete: whether the change and the cost are those of a step, and not rates.
    """

    motion: NDArray  # [d, d + c]
    cost: NDArray  # [d + c, d + c]
    discount_rate: float
    is_discrete: bool


class Riccati(NamedTuple):
    """The action -`gain` @ x costs x' `curvature` x from then on."""

    gain: NDArray  # [c, d]
    curvature: NDArray  # [d, d]
    slowest_decay: float  # of the closed loop's modes, for each unit of time or each step
    fastest_pole: float


def best_gain(plant: LinearQuadratic) -> tuple[NDArray, NDArray] | None:
    """The gain and the curvature, or None if there is no best law."""
    import scipy.linalg  # slow to load, and most solves have no set point

    dimension = len(plant.motion)
    a, b = np.hsplit(plant.motion, [dimension])
    cost = (plant.cost + plant.cost.T) / 2
    q, cross, r = cost[:dimension, :dimension], cost[:dimension, dimension:], cost[dimension:, dimension:]
    eye = np.eye(dimension)
    try:
        if plant.is_discrete:
            root = np.exp(-plant.discount_rate / 2)
            curvature = scipy.linalg.solve_discrete_are(root * (eye + a), root * b, q, r, s=cross)
            cross = cross + root**2 * (eye + a).T @ curvature @ b
            r = r + root**2 * b.T @ curvature @ b
        else:
            curvature = scipy.linalg.solve_continuous_are(a - plant.discount_rate / 2 * eye, b, q, r, s=cross)
            cross = cross + curvature @ b
        return scipy.linalg.cho_solve(scipy.linalg.cho_factor(r), cross.T), curvature
    except (np.linalg.LinAlgError, ValueError):
        return None


def solve_riccati(plant: LinearQuadratic) -> Riccati | None:
    """None unless there is a best law, and it is stable. A mode that costs nothing may stay where it is."""
    found = best_gain(plant)
    if found is None:
        return None
    gain, curvature = found
    a, b = np.hsplit(plant.motion, [len(plant.motion)])
    poles = np.linalg.eigvals(a - b @ gain).astype(complex)
    if plant.is_discrete:
        poles = np.log(1 + poles + np.finfo(float).eps)
    fastest = float(np.abs(poles).max())
    decays = -poles.real[np.abs(poles) > _NEGLIGIBLE * fastest]
    sizes = np.linalg.eigvalsh(curvature)
    if not len(decays) or decays.min() <= 0 or not sizes[0] > -_NEGLIGIBLE * sizes[-1] < 0:
        return None
    return Riccati(gain, curvature, float(decays.min()), fastest)
