"""Traces of NumPy code against NumPy."""

import pytest
from graph.test_tracing_cases import Cases, drawn, edges_of, pairs
from graph.test_tracing_rules import MODERATE, TABLES, matrices, moderate_pairs
from torch import bool as flag
from torch import float32, float64, int8, int32, int64, uint8

from torchrl_fe.graph.tracing.rules.translations import TRANSLATIONS

PROMOTION = """
    a + b; a * b; a / b; 0.1 * a; a + 3; a * np.float64(0.1); np.float32(0.1) * a; a[:, None] * [1, 2]
    a < b; a <= b; a > b; a >= b; a == b; a != b; a < 0.1; 2 > a; np.minimum(a, b); np.maximum(a, 0.5)
    np.where(a, a, b); np.where(a > b, 1, 0.5); np.stack([a, b], 1); np.clip(a, 0.5, b); a % b; a // b
    a.astype(float); a.astype(np.float32); a.astype(int); a.astype(bool); np.logical_and(a, b); np.logical_not(a)
    np.logical_or(a, b); np.logical_xor(a, b); np.full_like(a, 2.5); np.ones_like(a, dtype=float); np.zeros_like(a)
"""
NUMBERS = """
    a - b; -a; +a; abs(a); np.sign(a); np.fmod(a, b); a % -3; a // -3; 7 % a; a ** 2; np.square(a); np.copy(a)
    np.fmin(a, b); np.fmax(a, b); a.clip(1, 3); np.clip(a, 3, 1); np.clip(a, None, 2); np.conjugate(a); np.round(a)
    np.searchsorted(ticks, a); np.searchsorted(ticks, a, side="right"); np.interp(a, [0, 1, 3], [5, -1, 2])
"""
REALS = """
    np.floor(a); np.ceil(a); np.trunc(a); np.rint(a); a.round(1); np.around(a, -1); np.fabs(a)
    np.copysign(a, b); np.reciprocal(a); np.isnan(a); np.isinf(a); np.isfinite(a); np.signbit(a); a % 0.1
    1 / (a % b); 1 / (a // b); 1 / np.sign(a); np.interp(a, ticks[1:], ticks[1:] ** 2 + np.arange(6), -7, 7)
    np.interp(a, [1, 1, 3, 3], [1, 2, 3, 4]); np.divide(a, b, out=np.zeros_like(a), where=b != 0)
"""
ELEMENTARY = """
    np.sqrt(a); np.hypot(a, b); np.sin(a); np.cos(a); np.tan(a); np.arcsin(a); np.arccos(a); np.arctan(a)
    np.arctan2(a, b); np.deg2rad(a); np.rad2deg(a); np.radians(a); np.degrees(a); np.exp(a); np.exp2(a)
    np.expm1(a); np.log(a); np.log1p(a); np.log2(a); np.log10(a); np.sinh(a); np.cosh(a); np.tanh(a)
    np.arcsinh(a); np.arccosh(a); np.arctanh(a); a ** b; 2 ** a; a ** 0.5; a ** 3; a ** -1; a ** 1.7
"""
LINES = """
    x.sum(1); np.sum(x, axis=-1, keepdims=True); x.prod(1); x.mean(1); x.var(1); np.std(x, 1, ddof=1); x.max(1)
    np.amax(x, 1); x.min(axis=1); np.amin(x, 1); x.argmax(1); (x > 1).argmin(1); x.any(1); x.all(1); (x > 1).sum(1)
    x.cumsum(1); np.cumprod(x, axis=1); np.diff(x); np.sort(x); np.linalg.norm(x, axis=1); np.linalg.norm(x, 1, 1)
    x @ square; x.dot(square[0]); (square @ x.T).T; np.dot(x, 2); np.einsum("bi,ji->bj", x, square)
    np.cross(x, square[0]); np.stack([np.outer(r, r) for r in x]); np.logaddexp(x[:, 0], x[:, 1])
    np.stack([np.linalg.norm(r) + r.sum() for r in x])
"""
MOVES = """
    np.stack([x[:, 0], x[:, 1]], axis=-1); np.column_stack((x, x[:, 0], np.ones(len(x)))); np.hstack([x, x > 1])
    np.concatenate([x, x[:, :1]], axis=1); np.vstack([x[:, 0], x[:, 2]]).T; x.reshape(-1, 1, 3); x[:, None]
    x[..., ::-1]; x[:, [2, 0]]; x[:, ::2]; x[:, np.array([True, False, True])]; x[:, :1].ravel(); x[:, :1].flatten()
    x[:, :1].squeeze(1); np.expand_dims(x, 1); x[:, None].transpose(0, 2, 1); x[:, None].swapaxes(1, 2)
    np.moveaxis(x[None], 0, 2); np.broadcast_to(x[:, :1], np.shape(x)); np.atleast_2d(x); np.atleast_1d(x)
    np.flip(x, 1); np.roll(x, 1, axis=1); np.tile(x, 2); x.repeat(2, 1); x[np.arange(len(x)), x.argmin(1)]
    np.zeros_like(x, shape=(len(x), 2)); np.add(x, 1, out=np.empty_like(x)); np.stack(list(x.T), 1)
    torch.as_tensor(x).flip(1); torch.tensor(x, dtype=torch.float32); np.array([x[:, 0], x[:, 1] * 2]).T
"""
SYSTEMS = "np.linalg.det(m); np.linalg.inv(m); np.linalg.solve(m, m[:, :1].swapaxes(1, 2))"
ON_TENSORS = """
    np.sin(a); np.isnan(a); np.maximum(a, b); np.clip(a, 0, 1); np.stack([a, b], 1); np.where(a > 1, a, 0.1)
    np.sin(a).clamp(min=0); np.interp(a, [0, 1], [2, 3]); a[:, None] * ticks[1:]; a * b.numpy(); np.invert(a > b)
    np.float64(0.1) * a; np.multiply(np.float64(0.1), a); np.float64(0.1) * (a > 1); np.float64(1) < a
    np.less(np.float64(1), a); np.float64(1) - a; np.linalg.norm(torch.stack([a, b], 1), axis=1)
"""
AS_ARRAYS = """
    np.asarray(x); np.array(x) * 2; np.sin(np.asarray(x)[:, 0]) - np.asarray(x)[:, 1] ** 2; np.asarray(x) @ square
    np.linalg.norm(np.asarray(x), axis=1); np.asarray(x).sum(1); np.abs(np.asarray(x)) % 2; np.asarray(x).mean(1)
    np.column_stack([np.asarray(x), np.zeros(len(x))]); np.arctan2(*np.asarray(x).T[:2]); np.asarray(x) * x.numpy()
    np.array([[r[1], -np.sin(r[0]), 1] for r in x.numpy()]); torch.as_tensor(np.exp(np.asarray(x))).relu()
"""
NAMES = {name: table.numpy() for name, table in TABLES.items()}


def on_arrays(source, columns, **options):
    return Cases(source, columns, NAMES, receive=lambda column: column.numpy(), **options)


def all_cases():
    inexact = {"roundings": 64, "least_size": 1}
    for first, second in ((flag, float64), (flag, int8), (int64, float32), (uint8, int8), (float32, float64)):
        yield f"{first} with {second}", on_arrays(PROMOTION, pairs(first, second))
    yield "whole", on_arrays(PROMOTION + NUMBERS + "a & b; a | b; a ^ b; ~a; a ** b", pairs(int32))
    for dtype in (float64, float32):
        yield f"exact {dtype}", on_arrays(PROMOTION + NUMBERS + REALS, pairs(dtype))
        yield f"elementary {dtype}", on_arrays(ELEMENTARY, pairs(dtype), roundings=16)
        yield f"tensors {dtype}", Cases(ON_TENSORS, moderate_pairs(dtype), NAMES, **inexact)
    lines = {"x": drawn(MODERATE, 3)}
    yield "lines", on_arrays(LINES, lines, **inexact)
    yield "whole lines", on_arrays(LINES, {"x": drawn([-9, 0, 1, 100], 3, dtype=int32)}, **inexact)
    yield "moves", on_arrays(MOVES, {"x": drawn(edges_of(float64), 3)})
    yield "systems", on_arrays(SYSTEMS, {"m": matrices()}, **inexact)
    yield "as arrays", Cases(AS_ARRAYS, lines, NAMES, **inexact)


CASES = dict(all_cases())


@pytest.mark.parametrize("name", CASES)
def test_translations_agree_with_numpy(name):
    assert CASES[name].faults() == {}


def test_each_translation_has_a_case():
    reached = set().union(*(cases.reached for cases in CASES.values() if cases.traces))
    assert set(TRANSLATIONS) - reached == set()
