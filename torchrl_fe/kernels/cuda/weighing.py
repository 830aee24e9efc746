"""From the neighbours of a state to a prediction, in Triton."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging, Trend
from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.devices import constant

_ENTRIES_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["count"])
def weigh_kernel(
    found: tl.tensor,
    separations: tl.tensor,
    settings: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    count: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
    IS_SQUARED: tl.constexpr,
    IS_UNIFORM: tl.constexpr,
    HAS_SUPPORT: tl.constexpr,
    ACTIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`settings` are the farthest distance, the softening, the cost of a distance of 1, and the support."""
    query = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    action = tl.arange(0, ACTIONS)[None, :]
    slot = tl.arange(0, SLOTS)[None, None, :]
    pair = query[:, None] * M + action
    is_a_pair = (query < count)[:, None] & (action < M)
    entry = pair[:, :, None] * K + slot
    real = is_a_pair[:, :, None] & (slot < K)
    rows = tl.load(found + entry, real, -1)
    present = rows >= 0
    distance = tl.load(separations + entry, present, 0).to(tl.float64)
    distance = tl.minimum(tl.sqrt(distance) if IS_SQUARED else distance, tl.load(settings))
    exact = present & (distance == 0)
    is_logged = tl.max(exact.to(tl.int32), 2) > 0
    weight = present.to(tl.float64)
    if not IS_UNIFORM:
        is_tabular = tl.sum(is_logged.to(tl.int32), 1) == M
        weight = tl.where(
            is_tabular[:, None, None], exact.to(tl.float64), weight / (distance + tl.load(settings + 1))
        )
    weight /= tl.where(is_a_pair, tl.sum(weight, 2), 1)[:, :, None]
    cost = tl.sum(weight * distance, 2) * tl.load(settings + 2)
    if HAS_SUPPORT:
        counts = tl.sum(present.to(tl.int32), 2)
        means = tl.sum(distance, 2) / tl.maximum(counts, 1).to(tl.float64)
        standard = tl.min(tl.where(counts == tl.max(counts, 1)[:, None], means, float("inf")), 1)
        cost = tl.where((means > tl.load(settings + 3) * standard[:, None]) & ~is_logged, float("inf"), cost)
    tl.store(weights + entry, weight, real)
    tl.store(costs + pair, cost, is_a_pair)
    tl.store(found + entry, 0, real & ~present)


def weigh(found: Tensor, separations: Tensor, metric: Metric, averaging: Averaging) -> tuple[Tensor, Tensor]:
    """As `reference.weigh`."""
    count, m, k = found.shape
    weights = found.new_empty(found.shape, dtype=torch.float64)
    costs = weights.new_empty(count, m)
    spacing = averaging.spacing
    settings = constant(
        (FARTHEST, SOFTENING * spacing, averaging.penalty / spacing, averaging.support), found.device
    )
    actions = triton.next_power_of_2(m)
    slots = triton.next_power_of_2(k)
    launch(
        weigh_kernel,
        count,
        *(found, separations, settings, weights, costs),
        M=m,
        K=k,
        IS_SQUARED=metric.norm == 2,
        IS_UNIFORM=averaging.uniform,
        HAS_SUPPORT=averaging.support < math.inf,
        ACTIONS=actions,
        SLOTS=slots,
        BLOCK=max(1, _ENTRIES_PER_PROGRAM // (actions * slots)),
        warps=4,
    )
    return weights, costs


@triton.jit
def _standardised(feature: tl.tensor, live: tl.tensor, frame: tl.tensor, E: tl.constexpr) -> tl.tensor:
    held = tl.minimum(tl.maximum(tl.load(feature, live, 0), tl.load(frame)), tl.load(frame + E))
    return held * tl.load(frame + 2 * E) + tl.load(frame + 3 * E)


@triton.jit(do_not_specialize=["count"])
def displace_kernel(
    states: tl.tensor,
    features: tl.tensor,
    frame: tl.tensor,
    coefficients: tl.tensor,
    found: tl.tensor,
    weights: tl.tensor,
    outcomes: tl.tensor,
    rewards: tl.tensor,
    discounts: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of a program's tile is one state under one action."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    axis = tl.arange(0, AXES)[None, :]
    query = pair // M
    live = pair < count
    real = live[:, None] & (axis < D)
    reward = tl.zeros([BLOCK], tl.float64)
    discount = tl.zeros([BLOCK], tl.float64)
    move = tl.zeros([BLOCK, AXES], tl.float64)
    for slot in range(K):
        weight = tl.load(weights + pair * K + slot, live, 0)
        outcome = outcomes + tl.load(found + pair * K + slot, live, 0).to(tl.int64) * (2 + D)
        reward += weight * tl.load(outcome, live, 0)
        discount += weight * tl.load(outcome + 1, live, 0)
        move += weight[:, None] * tl.load(outcome[:, None] + 2 + axis, real, 0)
    move /= tl.where(discount > 0, discount, 1)[:, None]
    own = coefficients + (pair % M)[:, None] * D + axis
    for i in range(E):
        first = _standardised(features + query * E + i, live, frame + i, E)
        for j in range(E):
            product = first * _standardised(features + query * E + j, live, frame + j, E)
            move += product[:, None] * tl.load(own + (i * E + j) * M * D, real, 0)
    tl.store(rewards + pair, reward, live)
    tl.store(discounts + pair, discount, live)
    tl.store(
        arrivals + pair[:, None] * D + axis, tl.load(states + query[:, None] * D + axis, real, 0) + move, real
    )


def displace(
    states: Tensor, features: Tensor, trend: Trend, found: Tensor, weights: Tensor, outcomes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `reference.displace`."""
    count, m, k = found.shape
    dimension = states.shape[1]
    results = (
        weights.new_empty(count, m),
        weights.new_empty(count, m),
        weights.new_empty(count * m, dimension),
    )
    inputs = (field.contiguous() for field in (states, features, *trend, found, weights, outcomes))
    axes = triton.next_power_of_2(dimension)
    sizes = {"M": m, "K": k, "D": dimension, "E": features.shape[1], "AXES": axes}
    launch(
        displace_kernel,
        count * m,
        *inputs,
        *results,
        **sizes,
        BLOCK=max(1, _ENTRIES_PER_PROGRAM // axes),
        warps=4,
    )
    return results
