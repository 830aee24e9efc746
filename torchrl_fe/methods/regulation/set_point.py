"""The best steady state, by Newton's method on the maximum principle, and the linear law round it.

It need not earn the highest rate of all: to hold a load against gravity costs something.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.laws.linear import LinearLaw
from torchrl_fe.methods.regulation.riccati import LinearQuadratic, Riccati, solve_riccati

_DRAWN = 256
_STARTS = 8  # the best of those, beside the origin and the middle
_MOST_ROUNDS = 20
_LONGEST_MOVE = 0.25  # of the box or the interval, in a round
_DIFFERENCES = {torch.float64: 1e-4, torch.float32: 5e-3}  # likewise, by the precision of the functions
_SOLVED = 1e-2  # of a difference: the move, and what is left of the conditions


class Local(NamedTuple):
    """A problem, as its derivatives need it.

    Attributes:
        changes: from states `[B, d]` and actions `[B, c]`, to `[B, d + 1]`: the change of the state and the reward,
            as rates or over a step. They are NaN where there is none.
        limits: `[2, c]`, of the actions.
        discount_rate: for each unit of time, or for each step.
    """

    changes: Callable[[Tensor, Tensor], Tensor]
    domain: Box
    limits: Tensor
    discount_rate: float
    is_discrete: bool
    dtype: torch.dtype


class _Expansion(NamedTuple):
    """Of the changes, at some points."""

    value: NDArray  # [B, d + 1]
    jacobian: NDArray  # [B, d + 1, d + c]
    hessian: NDArray  # [B, d + 1, d + c, d + c]


class _Scaled:
    """A point is the shares of the box and of the interval. Changes are over their largest, among some points."""

    def __init__(self, local: Local) -> None:
        self.local = local
        self.dimension = local.domain.dimension
        self.low, high = torch.cat(
            [torch.stack([local.domain.low, local.domain.high]), local.limits], 1
        ).numpy()
        self.widths = high - self.low
        self.difference = _DIFFERENCES[local.dtype]
        self.units = np.append(self.widths[: self.dimension], 1)
        drawn = np.random.default_rng(0).random((_DRAWN, len(high)))
        found = self.changes(drawn)
        known = found[~np.isnan(found).any(1)]
        self.speed = float(np.abs(known[:, :-1]).max(initial=0)) or 1.0
        rewards = known[:, -1] if len(known) else np.zeros(1)
        self.reward = float(rewards.max() - np.median(rewards)) or 1.0
        self.units *= [*[self.speed] * self.dimension, self.reward]
        promise = np.nan_to_num(
            found[:, -1] / self.reward - np.square(found[:, :-1] / self.speed).sum(1), nan=-np.inf
        )
        likely = np.stack([-self.low / self.widths, np.full_like(high, 0.5)])
        self.starts = np.vstack([likely, drawn[np.argsort(-promise)[:_STARTS]]])

    def place(self, points: NDArray) -> tuple[Tensor, Tensor]:
        states, actions = torch.from_numpy(self.low + points * self.widths).tensor_split([self.dimension], -1)
        return self.local.domain.confined(states), actions

    def changes(self, points: NDArray) -> NDArray:
        found = self.local.changes(*self.place(points))
        return found.where(found.isfinite(), math.nan).cpu().numpy() / self.units

    def within_reach(self, points: NDArray) -> NDArray:
        """Far enough inside for differences."""
        wraps = np.pad(self.local.domain.periodic, (0, len(self.low) - self.dimension))
        return np.where(wraps, points % 1, points.clip(2 * self.difference, 1 - 2 * self.difference))

    def expansion(self, points: NDArray) -> _Expansion:
        """By central differences."""
        size = points.shape[1]
        steps = self.difference * np.array([1, -1])[:, None, None] * np.eye(size)
        offsets = steps[:, None, :, None] + steps[None, :, None, :]
        found = self.changes((points[:, None] + offsets.reshape(-1, size)).reshape(-1, size))
        (both, first), (second, neither) = found.reshape(len(points), 2, 2, size, size, -1).transpose(
            1, 2, 0, 5, 3, 4
        )
        jacobian = (both - neither).diagonal(0, 2, 3) / (4 * self.difference)
        return _Expansion(
            first[..., 0, 0], jacobian, (both - first - second + neither) / (4 * self.difference**2)
        )

    @property
    def interest(self) -> float:
        """What the multipliers of a steady state must earn."""
        rate = self.local.discount_rate
        return (math.expm1(rate) if self.local.is_discrete else rate) / self.speed


def linear_law(
    local: Local, guesses: Tensor | None, device: torch.device
) -> tuple[LinearLaw, Riccati] | None:
    """Round the steady state that earns most, of those inside the box and the interval that have a regulator.

    Args:
        guesses: `[n, d + c]`, states with their actions.
    """
    scaled = _Scaled(local)
    starts = scaled.starts
    if guesses is not None:
        starts = np.vstack([(guesses.cpu().numpy() - scaled.low) / scaled.widths, starts])
    points, multipliers = _steady_states(scaled, starts)
    if not len(points):
        return None
    expansion = scaled.expansion(points)
    rates = expansion.value[:, -1]
    for number in np.argsort(-np.round(rates / scaled.difference**2), kind="stable"):
        if not local.discount_rate and abs(rates[number]) > scaled.difference**2:
            continue
        own = _Expansion(*(field[number] for field in expansion))
        hessian = np.tensordot(np.append(multipliers[number], 1), own.hessian, 1)
        plant = LinearQuadratic(
            scaled.speed * own.jacobian[:-1], -hessian / 2, local.discount_rate, local.is_discrete
        )
        if (riccati := solve_riccati(plant)) is not None:
            return _in_the_users_units(
                scaled, points[number], multipliers[number], rates[number], riccati, device
            ), riccati
    return None


def _steady_states(scaled: _Scaled, starts: NDArray) -> tuple[NDArray, NDArray]:
    """The points at which Newton's method ends, with their multipliers."""
    dimension, size = scaled.dimension, starts.shape[1]
    starts = np.vstack([starts, starts])
    points = scaled.within_reach(starts)
    multipliers = np.zeros((len(points), dimension))
    ends: list[NDArray] = [np.zeros((0, size + dimension))]
    for number in range(_MOST_ROUNDS):
        value, jacobian, hessian = scaled.expansion(points)
        motion = jacobian[:, :-1]
        adjoint = (motion - scaled.interest * np.eye(dimension, size)).swapaxes(1, 2)
        if (
            not number
        ):  # 0 suits a set point that is free, but would stay 0 where the reward ignores the state
            multipliers = -(np.linalg.pinv(np.nan_to_num(adjoint)) @ jacobian[:, -1, :, None])[..., 0]
            multipliers[: len(starts) // 2] = 0
        conditions = np.hstack([jacobian[:, -1] + (adjoint @ multipliers[..., None])[..., 0], value[:, :-1]])
        bends = hessian[:, -1] + np.einsum("bi,bijk->bjk", multipliers, hessian[:, :-1])
        matrix = np.block([[bends, adjoint], [motion, np.zeros((len(points), dimension, dimension))]])
        is_known = np.isfinite(matrix).all((1, 2)) & np.isfinite(conditions).all(1)
        moves = -(np.linalg.pinv(np.nan_to_num(matrix), 1e-10) @ conditions[..., None])[..., 0]
        lengths = np.abs(moves[:, :size]).max(1)
        moves /= np.maximum(lengths / _LONGEST_MOVE, 1)[:, None]
        before, points = points, scaled.within_reach(points + moves[:, :size])
        multipliers = multipliers + moves[:, size:]
        is_solved = np.maximum(lengths, np.abs(conditions).max(1)) < _SOLVED * scaled.difference
        ends.append(np.hstack([points, multipliers])[is_solved])
        is_stuck = (np.abs(points - before).max(1) < _SOLVED * scaled.difference) & (
            lengths > scaled.difference
        )
        goes_on = is_known & ~is_solved & ~is_stuck
        points, multipliers = points[goes_on], multipliers[goes_on]
        if not len(points):
            break
    points, multipliers = np.hsplit(np.vstack(ends), [size])
    return points, multipliers


def _in_the_users_units(
    scaled: _Scaled, point: NDArray, multipliers: NDArray, rate: float, riccati: Riccati, device: torch.device
) -> LinearLaw:
    local = scaled.local
    of_states, of_actions = np.split(scaled.widths, [scaled.dimension])
    origin = -scaled.low / scaled.widths
    point = np.where(np.abs(point - origin) < _SOLVED * scaled.difference**2, origin, point)
    centre, action = (field[0] for field in scaled.place(point[None]))
    loss = -math.expm1(-local.discount_rate) if local.is_discrete else local.discount_rate
    ahead = math.exp(local.discount_rate) if local.is_discrete else 1.0  # a step's multipliers are discounted
    fields = {
        "centre": centre,
        "action": action,
        "gain": of_actions[:, None] * riccati.gain / of_states,
        "limits": local.limits,
        "slope": ahead * scaled.reward / scaled.speed * multipliers / of_states,
        "curvature": scaled.reward * riccati.curvature / np.outer(of_states, of_states),
    }
    is_free = abs(rate) < (_SOLVED * scaled.difference) ** 2
    value = scaled.reward * float(rate) / loss if loss and not is_free else 0.0
    tensors = {name: torch.as_tensor(field).to(device).contiguous() for name, field in fields.items()}
    return LinearLaw(local.domain, value=value, **tensors)
