"""Each rule of the tracer against torch. A row must agree, or be excluded."""

import math

import pytest
import torch
from graph.runners import uniform
from graph.test_tracing_cases import Cases, drawn, edges_of, ordinary, pairs
from torch import bool as flag
from torch import float32, float64, int8, int16, int32, int64, uint8

from torchrl_fe.graph.tracing.rules import RULES

ANY_TYPE = """
    a + b; a * b; a / b; a.minimum(b); a.maximum(b); a.fmin(b); a.fmax(b); a.where(a > b, b)
    a < b; a <= b; a > b; a >= b; a == b; a != b; a < 0.1; a == 300; a >= -1; a.isnan(); a.isinf(); a.signbit()
    a.logical_and(b); a.logical_or(b); a.logical_xor(b); a.logical_not(); a.masked_fill(b > 0, 1)
    a.double(); a.float(); a.long(); a.int(); a.to(torch.int8); a.byte(); a.bool(); 0.1 * a; a + 3; a + True
    a.nan_to_num(); a.clone().copy_(b); torch.stack([a, b], 1); a * torch.tensor(0.1, dtype=torch.float64)
"""
NUMBERS = """
    a - b; -a; 3 - a; a.abs(); a.sign(); a.sgn(); a.floor(); a.ceil(); a.trunc(); a.round(); a.relu()
    a // b; a % b; a.fmod(b); a.div(b, rounding_mode="trunc"); a.div(b, rounding_mode="floor")
    a // 3; a % 3; a // -3; a % -3; a.fmod(3); a.div(3, rounding_mode="trunc"); 7 // a; 7 % a; a / 4; a / 3
    a.clamp(1, 3); a.clamp(3, 1); a.clamp(max=b); a.clamp_min(b); a.clamp_max(2); a.clamp(0, 9) % 4
    a ** 0; a ** 1; a ** 2; a.isposinf(); a.isneginf(); a.isfinite()
"""
REALS = """
    a.reciprocal(); a.frac(); a.copysign(b); a.heaviside(b); a.nan_to_num(1.0, 2.0, 3.0); a // 0.1; a % 0.1
    a.round(decimals=1); a.round(decimals=-1); F.threshold(a, 0.1, 2.0); F.hardtanh(a); F.relu6(a)
    F.softshrink(a); F.leaky_relu(a, 0.1); F.prelu(a, a.new_full((1,), 0.25))
    1 / a.abs(); 1 / (a % b); 1 / (a // b); 1 / -a; 1 / a.round(); 1 / a.relu(); 1 / a.sign(); 1 / (a * 0)
    torch.ops.aten.threshold_backward(a, b, 0.5)
"""
WHOLE = """
    a & b; a | b; a ^ b; ~a; a & 5; a << b; a >> b; a << 3; a >> 3; a.bitwise_left_shift(b); 1 << a
    a.bitwise_right_shift(b); a ** b; 2 ** a; a ** 5; a.add(b, alpha=3); a.sub(b, alpha=3); a * 100 // 7
    (a + b) // 2; (a * b).double(); a.clone().mul_(b); a.addcmul(a, b, value=2); a.abs() % 5; a.clamp(0.5, 2.5)
"""
ELEMENTARY = """
    a.sqrt(); a.rsqrt(); a.hypot(b); a.sin(); a.cos(); a.tan(); a.asin(); a.acos(); a.atan(); a.atan2(b)
    a.deg2rad(); a.rad2deg(); a.exp(); a.exp2(); a.expm1(); a.log(); a.log1p(); a.log2(); a.log10()
    a.xlogy(b); a.sinh(); a.cosh(); a.tanh(); a.asinh()
    a.acosh(); a.atanh(); a.erf(); a.sigmoid(); F.softplus(a); F.softplus(a, 2, 5); F.logsigmoid(a)
    a ** b; 2 ** a; a ** 0.5; a ** -0.5; a ** -1; a ** -2; a ** 5; a ** 1.7; a ** 3; a ** -3; 3 / a
    F.elu(a); F.selu(a); F.celu(a, 2.0); F.silu(a); F.mish(a); F.hardsigmoid(a)
"""
CANCELLING = """
    a.add(b, alpha=0.3); a.sub(b, alpha=0.3); torch.rsub(a, b, alpha=0.3); a.addcmul(a, b, value=0.3)
    a.addcdiv(a, b, value=0.3); a.lerp(b, 0.3); a.lerp(b, 0.8); a.lerp(a + 1, b); a.logaddexp(b); a.sinc()
    a.logit(); a.logit(0.2); F.hardswish(a); F.gelu(a); F.gelu(a, approximate="tanh")
    torch.ops.aten.tanh_backward(a, b); torch.ops.aten.sigmoid_backward(a, b)
"""
MIXED = """
    a + b; a * b; a / b; a < b; a == b; a.maximum(b); a.where(a > 1, b); torch.stack([a, b], 1); a % b
    a.clone().copy_(b); a.double().add_(b); a.float().mul_(b); a.clone().lt_(b); a.to(b.dtype)
    torch.add(a, b, out=torch.empty(len(a), dtype=torch.float64)); a.float().clamp(max=b)
"""
ORDER = """
    x.amax(1); x.amin(1); x.aminmax(dim=1); x.max(1); x.min(1, keepdim=True); x.argmax(1); x.argmin(-1)
    x.any(1); x.all(1); x.count_nonzero(1); x.median(1)
    x.sort(dim=1, stable=True); x.sort(dim=1, descending=True, stable=True); x.argsort(1); x.topk(2, 1)[0]
    x.topk(2, 1, largest=False)[0]; x.gather(1, x.argsort(dim=1, stable=True)); x.view(-1, 2, 2).amax((1, 2))
"""
SUMS = """
    x.sum(1); x.nansum(1); x.prod(1); x.cumsum(1); x.cumprod(1); x.sum(1, dtype=torch.float64); x[:, :0].sum(1)
    x.view(-1, 2, 2).sum((1, 2), keepdim=True); x.T.sum(0); x.diff(dim=1); (x > 1).sum(1)
    x.cumsum(1, dtype=torch.float64); x.clone().cumsum_(1)
"""
STATISTICS = """
    x.mean(1); x.var(1); x.std(1, correction=0); x.var(1, False)
    x.logsumexp(1); x.softmax(1); x.log_softmax(1); x.norm(dim=1); x.norm(1, 1)
    x.norm(0, 1); x.norm(3, 1); x.norm(inf, 1); x.norm(-inf, 1); F.normalize(x); F.layer_norm(x, [4])
    F.layer_norm(x, [4], row.to(x), row.to(x)); F.batch_norm(x, row.to(x), row.to(x), row.to(x), row.to(x))
"""
MOVES = """
    torch.cat([x, 2 * x, x.new_ones(len(x), 1)], 1); torch.stack([x, x], 2); x.flip(1); x.roll(1, 1)
    x.repeat(1, 2); x.view(-1, 2, 2).tril(); x.view(-1, 2, 2).triu(1)
    x.diag_embed(); F.pad(x, (1, 2), value=0.5); F.pad(x, (1, 2), "reflect"); F.pad(x, (1, 2), "replicate")
    x.slice_scatter(x[:, 2:], 1, 0, 2); x.select_scatter(x[:, 0], 1, 2); x.T.contiguous().T; x[:, [2, 0]]
    x.view(-1, 2, 2).diagonal_scatter(x[:, :2], 0, 1, 2)
    torch.ops.aten.select_backward(x[:, 0], x.shape, 1, 2); x.repeat_interleave(2, 1); x.unfold(1, 2, 1)
    torch.ops.aten.slice_backward(x[:, :2], x.shape, 1, 1, 3, 1); x[:, row > 1]; x.clone().fill_(2)
    torch.stack([row.clone().fill_(each[0]) for each in x]); torch.stack([torch.block_diag(r, r) for r in x])
"""
LOOKUPS = """
    row[i]; grid[i]; grid[i, j]; grid.T[i, j]; grid[1:, ::2][i.clamp(0, 2), 1]; grid[:, i].T; row.float()[i]
    (row > 1)[i]; row[torch.tensor([3, 0, 9, 1])[i] % 9]; row[i % 4]; row[i.clamp(0, 3)]; row[i.int()]
    x[torch.arange(len(x)), i]; x.gather(1, i[:, None]); grid.expand(len(i), 4, 4)[torch.arange(len(i)), i, j]
    row.gather(0, i); grid.index_select(0, i); grid.take(i); grid.T.take(i); x.index_select(1, torch.tensor([2]))
    F.embedding(i, grid); F.one_hot(i, 4); F.embedding_bag(torch.stack([i, j], 1), grid, mode="sum")
    F.embedding_bag(torch.stack([i, j], 1), grid.clone().requires_grad_()).detach(); row[x[:, 0].long() % 4]
    x.scatter(1, i[:, None], 7.0); x.scatter(1, i[:, None], x); x.scatter_add(1, torch.stack([i, j], 1), x)
    x.scatter_reduce(1, torch.stack([i, j], 1), x, "amax"); x.scatter_reduce(1, i[:, None], x, "prod")
    x.index_put((torch.arange(len(x)), i), x[:, 0]); x.index_put((torch.arange(len(x)), i), x[:, 0], True)
    x.index_put((x > 2,), row[0]); x.index_put((i > 1,), row); x.index_fill(1, torch.tensor([-1]), 2.0)
    torch._index_put_impl_(x.clone(), (x > 2,), row[0]); x.index_add(1, torch.tensor([1, 1]), x[:, :2])
    x.index_copy(1, torch.tensor([3, 0]), x[:, :2]); row[i.clamp(min=0).clamp(max=j)]; row[i.abs() % 4]
"""
SEARCHES = """
    torch.searchsorted(ticks, a); torch.searchsorted(ticks, a, right=True); torch.bucketize(a, ticks)
    torch.searchsorted(ticks[:4], a, side="right"); torch.bucketize(a, ticks[:1], right=True, out_int32=True)
    torch.bucketize(a, ticks.float()); torch.bucketize(a, torch.arange(3)); torch.bucketize(a, ticks[:0])
    torch.searchsorted(ticks.repeat(len(a), 1), a[:, None]); ticks[torch.bucketize(a, ticks[:-1])]
    torch.searchsorted(ticks + b.clamp(-1, 1).nan_to_num()[:, None], a[:, None], right=True)
"""
PRODUCTS = """
    x @ square; x @ square[0]; (m @ x[:, :, None]); torch.stack([r @ r for r in x]); F.linear(x, square, square[0])
    m.baddbmm(m, m, beta=0.5, alpha=2); x[:, 0].addmv(x, square[0])
    x.addmm(x, square, beta=0); torch.einsum("bi,bij,bj->b", x, m, x); torch.linalg.cross(x, m[:, 0])
    torch.cdist(x, square, 1); torch.cdist(x, square, compute_mode="donot_use_mm_for_euclid_dist")
"""
SYSTEMS = """
    m.det(); m[:, :2, :2].det(); m.inverse(); torch.linalg.solve(m, x[:, :, None]); torch.linalg.solve(square, x.T).T
    torch.linalg.solve(m[:, :1, :1], x[:, :1]); torch.linalg.solve(m, x[:, None], left=False)
    torch.linalg.solve_triangular(m, x[:, :, None], upper=True); torch.linalg.cholesky(m @ m.mT - torch.eye(3))
    torch.linalg.solve_triangular(m, x[:, None], upper=False, left=False, unitriangular=True)
    torch.linalg.cholesky(m @ m.mT - torch.eye(3), upper=True); torch.cdist(x, square.repeat(9, 1) + 9)
"""

TABLES = {
    "row": torch.tensor([0.5, 2.0, 1.0, 3.0], dtype=float64),
    "grid": uniform(4, 4),
    "square": uniform(3, 3) + 2 * torch.eye(3),
    "ticks": torch.tensor([-math.inf, -1.0, 0.0, 0.1, 1.5, 1.5, 3.0], dtype=float64),
}
MODERATE = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -3.0, 0.1, 1.0, 2.0, math.inf, -math.inf, math.nan]
INDICES = [*range(-6, 7), *range(4), -(2**63), 2**63 - 1, 2**32]


def moderate_pairs(dtype):
    columns = pairs(dtype)
    is_kept = sum((each.abs() > 30) & each.isfinite() for each in columns.values()) == 0
    return {name: each[is_kept] for name, each in columns.items()}


def matrices():
    """Well conditioned or exactly singular, and with their rows in any order."""
    regular = uniform(400, 3, 3) + 4 * torch.eye(3)
    shuffled = regular.take_along_dim(uniform(400, 3, 1).argsort(1), 1)
    shuffled[::7, :, 0] = 0.0
    return torch.cat([ordinary(3, 3, low=-1, high=1) + 4 * torch.eye(3), shuffled])


def all_cases():
    yield "flags", Cases(ANY_TYPE + "a & b; a | b; a ^ b; ~a", pairs(flag))
    for dtype in (int64, int32, int16, int8, uint8):
        yield f"whole {dtype}", Cases(ANY_TYPE + NUMBERS + WHOLE, pairs(dtype))
    for dtype in (float64, float32):
        lines = {"x": drawn(MODERATE, 4, dtype=dtype)}
        yield f"exact {dtype}", Cases(ANY_TYPE + NUMBERS + REALS, pairs(dtype))
        yield f"elementary {dtype}", Cases(ELEMENTARY, pairs(dtype), roundings=16)
        yield f"erfc {dtype}", Cases("a.erfc()", pairs(dtype), roundings=2000)
        yield f"cancelling {dtype}", Cases(CANCELLING, moderate_pairs(dtype), roundings=16, least_size=1)
        yield f"statistics {dtype}", Cases(SUMS + STATISTICS, lines, TABLES, roundings=16, least_size=1)
    for first, second in ((float32, float64), (int64, float32), (uint8, int8), (flag, int32)):
        yield f"{first} with {second}", Cases(MIXED, pairs(first, second))
    for dtype in (float64, int8):
        yield f"order {dtype}", Cases(ORDER, {"x": drawn(edges_of(dtype), 4, dtype=dtype)})
    for dtype in (int64, int8):
        yield f"sums {dtype}", Cases(SUMS, {"x": drawn(edges_of(dtype), 4, dtype=dtype)})
    for dtype in (float64, float32, int64):
        yield f"searches {dtype}", Cases(SEARCHES, pairs(dtype), TABLES)
    lines = drawn(edges_of(float64), 4)
    i, j = drawn(INDICES, 2, dtype=int64, low=0, high=4).T
    yield "moves", Cases(MOVES, {"x": lines}, TABLES)
    yield "lookups", Cases(LOOKUPS, {"x": lines, "i": i, "j": j}, TABLES)
    factors = {"x": drawn(MODERATE, 3), "m": drawn(MODERATE, 3, 3)}
    yield "products", Cases(PRODUCTS, factors, TABLES, roundings=64, least_size=1)
    systems = {"x": drawn([0.0, 1.0, -2.5, math.nan], 3), "m": matrices()}
    yield "systems", Cases(SYSTEMS, systems, TABLES, roundings=1000, least_size=1)


CASES = dict(all_cases())


@pytest.mark.parametrize("name", CASES)
def test_rules_agree_with_torch(name):
    assert CASES[name].faults() == {}


def test_each_rule_has_a_case():
    reached = set().union(*(cases.reached for cases in CASES.values() if cases.traces))
    assert set(RULES) - reached == set()
