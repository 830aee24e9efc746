"""Each operation and elementary function, against torch, on the values where they most often go wrong."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from graph.runners import uniform, with_each_emitter

from torchrl_fe.graph.elementary import POLYNOMIALS
from torchrl_fe.graph.emitters.triton_source import _TEMPLATES
from torchrl_fe.graph.nodes import Graph
from torchrl_fe.graph.operations import OPERATIONS, REAL
from torchrl_fe.graph.trees import all_finite, graph_of

_SIZES = [
    0,
    5e-324,
    1e-310,
    2.3e-308,
    1e-40,
    1e-17,
    0.5 - 2**-54,
    0.5,
    1 - 2**-53,
    1,
    1 + 2**-52,
    1.5,
    2,
    2.5,
    3,
]
_SIZES += [709.7, 709.8, 745, 745.2, 2.0**52 - 0.5, 2.0**53 - 1, 2.0**53, 1e39, 1.79e308, math.inf, math.nan]
REALS = torch.tensor([sign * float(size) for size in _SIZES for sign in (1, -1)], dtype=torch.float64)
INTEGERS = torch.tensor([0, 1, -1, 7, -7, 63, 2**31, 2**32 - 1, -(2**31) - 1, 2**53 + 1, 2**63 - 1, -(2**63)])

_ARITHMETIC = [operator.add, operator.sub, operator.mul]
_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
_BITWISE = [operator.and_, operator.or_, operator.xor]
_ULPS = {"sin": 2, "cos": 2, "exp": 1, "expm1": 2, "log": 1, "log1p": 1, "tanh": 3, "erf": 3}


def pairs(values):
    return torch.cartesian_prod(values, values).T.contiguous()


def assert_same(found, expected, name, ulps=0):
    """Zeros must have the same sign, and infinities and NaN the same places."""
    assert found.dtype == expected.dtype, name
    if expected.is_floating_point():
        distance = (found.view(torch.int64) - expected.view(torch.int64)).abs()
        is_near = (distance <= ulps * expected.isfinite()) & (found.signbit() == expected.signbit())
        is_wrong = ~torch.where(expected.isnan(), found.isnan(), is_near)
    else:
        is_wrong = found != expected
    assert not is_wrong.any(), f"{name}: {found[is_wrong][:4].tolist()} for {expected[is_wrong][:4].tolist()}"


def assert_as_on_tensors(run, function, *arguments):
    for number, pair in enumerate(zip(run(function, *arguments), function(*arguments), strict=True)):
        assert_same(*pair, f"result {number}")


def skip_without_fused_multiplication(run):
    if run.backend == "triton" and not run(lambda x: x.fma(x, -(x * x)), uniform(1)):
        pytest.skip("this interpreter rounds fma twice")


def on_reals(a, b):
    return [
        *(operation(a, b) for operation in (*_ARITHMETIC, operator.truediv, *_COMPARISONS)),
        *(getattr(a, name)() for name in ("abs", "floor", "ceil", "trunc", "round", "isnan", "isfinite")),
        -a,
        a + 0.0,
        a * -0.0,
        1 - a,
        a.where(a < b, b),
        a.where(a.abs() < 2.0**63, 0.0).long(),
        (a + 0.0).minimum(b + 0.0),  # torch gives either of two zeros
        (a + 0.0).maximum(b + 0.0),
        a.clamp(-2.0, 3.0),
    ]


@with_each_emitter
def test_operations_on_reals(run):
    assert_as_on_tensors(run, on_reals, *pairs(REALS))


@with_each_emitter
def test_operations_on_integers_and_flags(run):
    def function(a, b):
        p = a < b
        q = a < 0
        return [
            *(operation(a, b) for operation in (*_ARITHMETIC, *_COMPARISONS, *_BITWISE)),
            *(operation(p, q) for operation in (*_BITWISE, operator.eq, operator.lt)),
            *(-a, ~a, a.abs(), a.double(), a << (b & 63), a >> (b & 63), a + 2**40, a.where(p, b)),
            *(~p, p.where(a > 1, q), p.long(), p.double()),
        ]

    assert_as_on_tensors(run, function, *pairs(INTEGERS))


@with_each_emitter
def test_operations_that_tensors_lack(run):
    def function(a, b):
        return a.shift_in_zeros(b & 63), a.quotient(b.where(b > 0, 3))

    a, b = pairs(INTEGERS)
    shifted, quotients = run(function, a, b)
    assert [n % 2**64 for n in shifted.tolist()] == [
        m % 2**64 >> n % 64 for m, n in torch.stack([a, b], 1).tolist()
    ]
    assert_same(quotients, a.div(b.where(b > 0, 3), rounding_mode="trunc"), "quotient")

    single, bits, back, is_finite = run(
        lambda x, bits: (x.single(), x.bits(), bits.from_bits(), all_finite([x, x * x])),
        REALS,
        REALS.view(torch.int64),
    )
    assert_same(single, REALS.float().double(), "single")
    assert_same(bits, REALS.view(torch.int64), "bits")
    assert_same(back, REALS, "from_bits")
    assert_same(is_finite, (REALS * REALS).isfinite(), "all_finite")


@with_each_emitter
def test_uniform_operations_give_what_those_on_rows_do(run):
    def function(rows, a, b, n):
        whole = [n + n, n * n, -n, n >> 1, n.double(), ~(n < 5) & (a < b), (a < b) ^ (rows > 0)]
        return on_reals(a, b) + whole

    rows = torch.tensor([-1.0, 1.0], dtype=torch.float64)
    for a, b, n in ((2.5, -0.0, 1), (-0.0, math.inf, 2**31), (math.nan, 5e-324, -(2**40))):
        columns = [torch.full((2,), a, dtype=torch.float64), torch.full((2,), b, dtype=torch.float64)]
        expected = function(rows, *columns, torch.full((2,), n))
        for number, pair in enumerate(zip(run(function, rows, a, b, n), expected, strict=True)):
            assert_same(*pair, f"result {number}")


@with_each_emitter
def test_division_and_roots_are_rounded_once_and_products_are_not_fused(run):
    a, b = torch.cat([uniform(2, 200), pairs(REALS)[:, :: len(REALS) + 1]], 1)
    found = run(lambda a, b: (a / b, a / 3.0, a.sqrt(), a * b + b), a, b)
    with np.errstate(all="ignore"):  # NumPy's root is rounded correctly, which torch's need not be
        expected = a / b, torch.from_numpy(a.numpy() / 3), torch.from_numpy(np.sqrt(a.numpy())), a * b + b
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_same(*pair, f"result {number}", ulps=int(run.backend == "torch"))


@with_each_emitter
def test_compiled_fma_is_rounded_once(run):
    skip_without_fused_multiplication(run)
    a, b = uniform(2, 50)
    found = run(lambda a, b: a.fma(b, -(a * b)), a, b)
    exact = [
        float(Fraction(p) * Fraction(q) - Fraction(p * q))
        for p, q in zip(a.tolist(), b.tolist(), strict=True)
    ]
    assert found.tolist() == pytest.approx(exact, rel=0, abs=2**-53 if run.backend == "torch" else 0)


def samples_for(run):
    """Few for Triton, whose interpreter runs each operation in Python for every 32 rows."""
    return 32 if run.backend == "triton" else 20_000


@with_each_emitter
def test_functions_of_one_real(run):
    skip_without_fused_multiplication(run)
    count = samples_for(run)
    spread = uniform(count, low=-745, high=709).exp() * uniform(count + 1)[1:].sign()
    quarter_turns = uniform(count, low=0, high=27).exp().round() * (math.pi / 2)
    x = torch.cat([REALS, uniform(count), 7 * uniform(count), 750 * uniform(count), spread, quarter_turns])
    found = run(lambda x: [getattr(x, name)() for name in _ULPS], x)
    for (name, ulps), result in zip(_ULPS.items(), found, strict=True):
        is_too_large = x.isfinite() & (x.abs() > 2**40) & (name in ("sin", "cos"))
        is_lost_by_torch = (x.abs() == 5e-324) & (name == "log1p")
        is_compared = ~is_too_large & ~is_lost_by_torch
        assert_same(result[is_compared], getattr(x, name)()[is_compared], name, ulps)


@with_each_emitter
def test_functions_of_two_reals(run):
    skip_without_fused_multiplication(run)
    count = samples_for(run)
    bases = torch.cat([uniform(count, low=0.5, high=2), uniform(count, low=-700, high=700).exp()])
    largest_powers = torch.stack([bases, uniform(2 * count, low=-745, high=709) / bases.log()])
    whole_powers = torch.stack([5 * uniform(count), (300 * uniform(count + 1)[1:]).round()])
    near_multiples = torch.stack(
        [uniform(count) * uniform(count + 1, low=0, high=36)[1:].exp().round(), uniform(count)]
    )
    edges = REALS[_is_special(REALS)] if run.backend == "triton" else REALS
    a, b = torch.cat([pairs(edges), 10 * uniform(2, count), largest_powers, whole_powers, near_multiples], 1)
    power, angle, remainder = run(lambda a, b: (a.pow(b), a.atan2(b), a.fmod(b)), a, b)
    assert_same(power, a.pow(b), "pow", ulps=2)
    assert_same(angle, a.atan2(b), "atan2", ulps=2)
    is_promised = ~((a / b).abs() >= 2**52) | a.isinf() | (b == 0)
    assert_same(remainder[is_promised], a.fmod(b)[is_promised], "fmod")


def _is_special(values):
    return ~values.isfinite() | torch.isin(
        values.abs(), values.new_tensor([0, 5e-324, 0.5, 1, 2, 3, 1.79e308])
    )


@with_each_emitter
def test_whole_powers_are_exact(run):
    skip_without_fused_multiplication(run)
    bases, exponents = torch.cartesian_prod(torch.arange(-12, 13), torch.arange(8)).T
    assert torch.equal(
        run(lambda a, b: a.pow(b), bases.double(), exponents.double()), (bases**exponents).double()
    )


@with_each_emitter
def test_small_constant_powers_are_those_of_torch(run):
    x = torch.cat([REALS[(REALS.abs() > 1e-100) == (REALS.abs() < 1e100)], uniform(50)])
    exponents = (1.0, 2.0, 3.0, -1.0, -2.0)
    for exponent, found in zip(exponents, run(lambda x: [x.pow(n) for n in exponents], x), strict=True):
        assert_same(found, x.pow(exponent), exponent, ulps=2 if run.backend == "torch" else 0)


def test_the_cosine_adds_little_to_the_sine():
    graph = Graph(POLYNOMIALS)
    x = graph.leaf("input", REAL, None, graph.top)
    x.sin()
    for_the_sine = len(graph.top.statements)
    x.cos()
    assert len(graph.top.statements) - for_the_sine <= 9


def test_triton_has_every_operation():
    assert set(OPERATIONS) == (set(_TEMPLATES) | set(POLYNOMIALS)) - {"row"}


@with_each_emitter
def test_a_kernel_may_have_more_constants_than_a_launch_has_arguments(run):
    weights = uniform(520).tolist()

    def function(x):
        return [sum(x * weight for weight in weights)]

    assert_as_on_tensors(run, function, uniform(3))


@with_each_emitter
def test_a_table_is_read_by_row_and_uniformly(run):
    reals = uniform(9)
    integers = torch.arange(9) * 2**40

    def function(index, place):
        graph = graph_of(index)
        lone = graph.table(reals[4])
        return graph.table(reals)[index], graph.table(integers)[index], graph.table(reals)[place], lone[0]

    index = torch.arange(37) % 9
    found = run(function, index, 5)
    expected = reals[index], integers[index], reals[5].expand(37), reals[4].expand(37)
    assert all(map(torch.equal, found, expected))
