"""Least squares on nested sets of features, with the simplest set that predicts held-out rows about as well."""

from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 1e-8  # for each row; the features are of order 1
_HUBER = 3.0  # mean absolute errors, beyond which a row counts less
_REWEIGHTINGS = 2
_ABOUT_AS_WELL = 1.1


class Fit(NamedTuple):
    """The weights `[features, outputs]`, and for each output how many features it uses and its held-out error."""

    weights: Tensor
    sizes: list[int]
    errors: Tensor


def ridge(design: Tensor, targets: Tensor, strength: float = _RIDGE) -> Tensor:
    """The weights that best give `targets` `[n, outputs]` from `design` `[n, features]`."""
    return _solve(design.T @ design, design.T @ targets, strength * len(design))


def _solve(gram: Tensor, moments: Tensor, strength: float) -> Tensor:
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve(gram + strength * identity, moments)


def fit_nested(
    design: Tensor, targets: Tensor, sizes: list[int], held_out: Tensor, strength: float = _RIDGE
) -> Fit:
    """Each output takes the first `sizes[i]` features, for the least i that serves it.

    Rows that fit badly, such as bounces, count less, or they would bend the fit everywhere else.
    """
    x = design[~held_out]
    y = targets[~held_out]
    shares = torch.ones_like(y[:, :1])
    for _ in range(_REWEIGHTINGS):  # on few features, which cannot follow the rows that are to be found
        few = x[:, : sizes[min(1, len(sizes) - 1)]]
        misses = (y - few @ ridge(few * shares, y * shares)).abs()
        usual = _HUBER * misses.mean(0) + 1e-9 * y.abs().mean(0) + 1e-300
        shares = (misses / usual).amax(1, keepdim=True).clamp(min=1).reciprocal()
    x = x * shares
    gram = x.T @ x
    moments = x.T @ (y * shares)
    options = design.new_zeros(len(sizes), design.shape[1], targets.shape[1])
    for option, size in zip(options, sizes, strict=True):
        option[:size] = _solve(gram[:size, :size], moments[:size], strength * len(x))
    errors = (design[held_out] @ options - targets[held_out]).abs().mean(1)
    rounding = 1e-6 * targets.abs().mean(0)
    chosen = (errors <= _ABOUT_AS_WELL * errors.amin(0) + rounding).int().argmax(0)
    outputs = torch.arange(targets.shape[1], device=design.device)
    return Fit(options[chosen, :, outputs].T, [sizes[i] for i in chosen.tolist()], errors[chosen, outputs])


def share_explained(
    base: Tensor, extra: Tensor, targets: Tensor, held_out: Tensor, enough: float = 1e-4
) -> Tensor:
    """For each output, the share of what `base` leaves that the `extra` features explain, on held-out rows.

    What is already predicted to within `enough` of its variance needs no explanation.
    """
    left = []
    for design in (base, torch.cat([base, extra], 1)):
        misses = design[held_out] @ ridge(design[~held_out], targets[~held_out], 1e-6) - targets[held_out]
        cap = 5 * misses.abs().mean(0)  # or a few rare events would decide
        left.append(misses.clamp(-cap, cap).square().mean(0))
    negligible = enough * targets.var(0) + 1e-300
    return ((left[0] - left[1]) / (left[0] + negligible)).clamp(min=0)
