"""The one regression of a log: robust to jumps, with errors that may be correlated in time, and as an ensemble."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.sequences import MOST_LAGS, Series
from torchrl_fe.support.least_squares import RIDGE, ridge, size_of, solve_with_a_ridge

MEMBERS = (
    12  # of an ensemble. The first is the best fit, and the next two lean on opposite halves of the log.
)

_ORDINARY = 4.0  # mean absolute errors, beyond which a row counts less
_ROUNDS = 4
_ABOUT_AS_WELL = 1.02  # in the squared error of held-out rows
_DEGREES_OF_FREEDOM = 4  # of the Student distribution by which fits are compared
_LEAST_GAIN = 0.005  # nats for each row, that a term must add
_BLOCKS = 20
_PRIOR_RIDGE = 1e-7
_PRIOR_SIZE = 2.0  # spreads of the target, for a coefficient on which the log is silent


def ranks(columns: Tensor) -> Tensor:
    """Of the rows in each column, from -1 to 1, so that no outlier decides."""
    values = columns.T.contiguous()
    ordered = values.sort(1).values
    places = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return places.T.double() / len(columns) - 1


def ordinary_size(misses: Tensor, least: Tensor | float) -> Tensor:
    """For each output, the miss beyond which a row holds a jump, such as a bounce or a disturbance."""
    return (_ORDINARY * misses.abs().mean(0)).clamp(min=1e-300).clamp(min=least)


def robust_shares(misses: Tensor, least: Tensor | float = 0.0) -> Tensor:
    """What to multiply each row by, so that a large jump hardly pulls at all."""
    return (misses.abs() / ordinary_size(misses, least)).clamp(min=1).pow(-2)


class NestedFit(NamedTuple):
    """The weights `[features, outputs]`, how many features each output uses, and the shares `[n, 1]` of the rows."""

    weights: Tensor
    sizes: list[int]
    shares: Tensor


def fit_nested(
    design: Tensor,
    targets: Tensor,
    sizes: list[int],
    held_out: Tensor,
    least_jump: Tensor | float = 0.0,
    trust: Tensor | float = 1.0,
) -> NestedFit:
    """Each output takes the first `sizes[i]` features, for the least i that predicts held-out rows about as well.

    Args:
        trust: `[n, 1]`, what to multiply each row by in any case.
    """
    design = design * trust
    targets = targets * trust
    shares = torch.ones_like(targets[:, :1])
    few = design[:, : sizes[len(sizes) // 3]]  # which cannot follow the jumps that are to be found
    least_jump = least_jump + 1e-9 * targets.abs().mean(0)
    for _ in range(_ROUNDS):
        misses = targets - few @ ridge(few * shares, targets * shares)
        shares = robust_shares(misses, least_jump).amin(1, keepdim=True)
    x = (design * shares)[~held_out]
    gram = x.T @ x
    moments = x.T @ (targets * shares)[~held_out]
    options = design.new_zeros(len(sizes), design.shape[1], targets.shape[1])
    for option, size in zip(options, sizes, strict=True):
        option[:size] = solve_with_a_ridge(gram[:size, :size], moments[:size], RIDGE * len(x))
    errors = ((design[held_out] @ options - targets[held_out]) * shares[held_out]).square().mean(1)
    rounding = 1e-10 * targets.square().mean(0)
    chosen = (errors <= _ABOUT_AS_WELL * errors.amin(0) + rounding).int().argmax(0)
    outputs = torch.arange(targets.shape[1], device=design.device)
    return NestedFit(options[chosen, :, outputs].T, [sizes[i] for i in chosen.tolist()], shares * trust)


class SeriesFit(NamedTuple):
    """target = design @ `weights` + `misses`, where a miss is `noise` @ the last misses, plus an innovation."""

    weights: Tensor
    noise: Tensor  # it is empty if the misses are independent
    misses: Tensor
    innovations: Tensor
    shares: Tensor


def fit_series(
    design: Tensor, target: Tensor, series: Series, least_jump: Tensor, trust: Tensor
) -> SeriesFit:
    """By the method of prediction errors. Plain least squares is biased by a noisy sensor, or a load under feedback.

    Args:
        trust: `[n]`, which is 0 for a row that is not to be fitted.
    """
    design = design * trust[:, None]
    target = target * trust
    weights = ridge(design, target[:, None])[:, 0]
    innovations = target - design @ weights
    for number in range(_ROUNDS + 1):
        misses = target - design @ weights
        shares = shares_in_a_series(innovations, series, least_jump, trust, MOST_LAGS)
        scale = size_of(misses * shares)
        past = series.lagged(misses / scale, MOST_LAGS)
        noise = ridge(past * shares[:, None], (misses / scale * shares)[:, None])[:, 0]
        innovations = (misses - past @ noise * scale) * trust
        if number < _ROUNDS:  # a step of Gauss and Newton
            slopes = torch.cat([series.filtered(design, noise), past], 1).mul_(shares[:, None])
            weights = weights + ridge(slopes, (innovations * shares)[:, None])[: len(weights), 0]
    gain = (size_of(misses * shares) / size_of(innovations * shares)).log()
    if gain > price_of_terms(MOST_LAGS, len(target)):
        return SeriesFit(weights, noise, misses, innovations, shares)
    return SeriesFit(
        weights, noise[:0], misses, misses, shares_in_a_series(misses, series, least_jump, trust, 0)
    )


def shares_in_a_series(
    innovations: Tensor, series: Series, least_jump: Tensor, trust: Tensor, order: int
) -> Tensor:
    """A jump says nothing of how ordinary misses follow each other, so `order` rows after it count less too."""
    shares = robust_shares(innovations, least_jump)
    return trust * (shares * (1 - series.lagged(1 - shares, order).amax(1)) if order else shares)


def surprise(misses: Tensor, scale: Tensor) -> float:
    """In nats for each row, less a constant. The heavy tails keep a few jumps from deciding."""
    return (
        float((misses / scale).square().div(_DEGREES_OF_FREEDOM).log1p().mean())
        * (_DEGREES_OF_FREEDOM + 1)
        / 2
    )


def price_of_terms(count: int, rows: int) -> float:
    """In nats for each row: twice Schwarz's criterion, since many are tried, and enough to matter."""
    return _LEAST_GAIN + count * math.log(rows) / rows


def fit_ensemble(design: Tensor, target: Tensor, seed: int) -> Tensor:
    """`[MEMBERS, features]`, from rows in order of time. Members differ as far as the log leaves them free to.

    Each refits after the misses have had their signs drawn afresh, by blocks and by rows: a wild bootstrap. Each is
    also drawn a little towards random weights of its own, so that they disagree where the log says nothing.
    """
    count, size = design.shape
    generator = torch.Generator().manual_seed(seed)
    by_block, by_row = (
        2.0 * torch.randint(2, (length, MEMBERS), generator=generator) - 1 for length in (_BLOCKS, count)
    )
    by_block[:, 1] = 2.0 * (torch.randperm(_BLOCKS, generator=generator) % 2) - 1
    by_block[:, 2] = -by_block[:, 1]
    by_row[:, 1:3] = 0
    signs = by_block[torch.arange(count) * _BLOCKS // count] + by_row
    priors = _PRIOR_SIZE * torch.randn(size, MEMBERS, generator=generator, dtype=torch.float64)
    signs[:, 0] = priors[:, 0] = 0
    gram = design.T @ design
    strength = _PRIOR_RIDGE * count
    best = solve_with_a_ridge(gram, design.T @ target[:, None], strength)
    misses = target[:, None] - design @ best
    pulls = design.T @ (misses * signs.to(misses)) + strength * target.std() * priors.to(misses)
    return (best + solve_with_a_ridge(gram, pulls, strength)).T


def share_explained(
    base: Tensor,
    extra: Tensor,
    targets: Tensor,
    held_out: Tensor,
    enough: float = 1e-4,
    strength: float = 1e-6,
) -> Tensor:
    """For each output, the share of what `base` leaves that the `extra` features explain, on held-out rows.

    What is already predicted to within `enough` of its variance needs no explanation.
    """
    left = []
    for design in (base, torch.cat([base, extra], 1)):
        misses = design[held_out] @ ridge(design[~held_out], targets[~held_out], strength) - targets[held_out]
        cap = 5 * misses.abs().mean(0)  # or a few rare events would decide
        left.append(misses.clamp(-cap, cap).square().mean(0))
    negligible = enough * targets.var(0) + 1e-300
    return ((left[0] - left[1]) / (left[0] + negligible)).clamp(min=0)
