"""Torch's functions of single numbers, in terms of the graph's operations."""

import math

import torch

from torchrl_fe.graph.nodes import Node, Operand
from torchrl_fe.graph.operations import FLAG, REAL
from torchrl_fe.graph.tracing.refusals import no_rule
from torchrl_fe.graph.tracing.row_graph import Span, known, row_graph_of

_LARGEST_ANGLE = 2.0**40  # that the polynomials reduce accurately
_EXACT_IN_REALS = Span(-(2**52), 2**52)
_SQUARE_SWAMPS_ONE = 2.0**28
_ERFC_TAIL = 2.5  # from here on, 1 - erf has lost more digits than the continued fraction
_ERFC_TERMS = 14


def choose(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    """`torch.where`."""
    return condition.graph.operand(chosen).where(condition, otherwise)


def add_product(total: Node, a: Node, b: Node) -> Node:
    """`total + a * b`, which torch fuses too."""
    if total.kind is not REAL or a.equals(1) or b.equals(1):
        return total + a * b
    return a.fma(b, total)


def sign(x: Node) -> Node:
    """0 for NaN."""
    graph = row_graph_of(x)
    return choose(x > 0, graph.operand(1, x.kind), choose(x < 0, graph.operand(-1, x.kind), 0))


def signbit(x: Node) -> Node:
    """Set for -0 as well."""
    return (x.bits() if x.kind is REAL else x) < 0


def copysign(x: Node, signed: Node) -> Node:
    """The size of one with the sign of the other."""
    return (-x.abs()).where(signbit(signed), x.abs())


def isinf(x: Node) -> Node:
    """Of either sign."""
    return x.abs() == math.inf if x.kind is REAL else x.graph.constant(False)


def angle(x: Node) -> Node:
    """The argument of a sine or a cosine. A huge one excludes its row."""
    size = x.abs()
    row_graph_of(x).require(~((size > _LARGEST_ANGLE) & (size < math.inf)))
    return x


def _divided_integers(a: Node, b: Node, rounds_down: bool) -> tuple[Node, Node]:
    """The quotient and the remainder. Division by 0 excludes its row."""
    graph = row_graph_of(a)
    dividends = graph.span(a)
    divisors = graph.span(b)
    if divisors.low <= 0:
        size = b.abs()
        graph.require(size > 0)
        quotient = a.quotient(size.where(size > 0, 1))
        quotient = quotient.where(b > 0, -quotient)
        rest = a - quotient * b
        is_over = (rest != 0) & ((rest ^ b) < 0) & rounds_down
        return quotient - is_over, rest + b.where(is_over, 0)
    if graph.divides_in_reals and _EXACT_IN_REALS.holds(dividends) and _EXACT_IN_REALS.holds(divisors):
        ratio = a / graph.cast(b, REAL.value)
        quotient = (ratio.floor() if rounds_down else ratio).long()
    else:
        quotient = a.quotient(b)
        if rounds_down and dividends.low < 0:
            quotient = quotient - (quotient * b > a)
    graph.bounded(quotient, min(dividends.low, 0), max(dividends.high, 0))
    least = 0 if rounds_down else 1 - divisors.high
    return quotient, graph.bounded(a - quotient * b, least, divisors.high - 1)


def fmod(a: Node, b: Node) -> Node:
    """With the sign of `a`. A quotient too large to be exact excludes its row."""
    if a.kind is not REAL:
        return _divided_integers(a, b, rounds_down=False)[1]
    row_graph_of(a).require(~(a.abs() >= b.abs() * float(_EXACT_IN_REALS.high)))
    return a.fmod(b)


def _has_the_wrong_sign(rest: Node, b: Node) -> Node:
    if b.op == "constant":
        return rest < 0 if b.detail > 0 else rest > 0
    return (rest != 0) & ((b < 0) ^ (rest < 0))


def remainder(a: Node, b: Node) -> Node:
    """With the sign of `b`."""
    if a.kind is not REAL:
        return _divided_integers(a, b, rounds_down=True)[1]
    rest = fmod(a, b)
    return choose(_has_the_wrong_sign(rest, b), rest + b, rest)


def _floor_divide(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """As in Python, it agrees with `remainder`. A quotient whose roundings could add up to a half excludes its row."""
    rest = fmod(a, b)
    quotient = ((a - rest) / b).round() - _has_the_wrong_sign(rest, b)
    row_graph_of(a).require(~(quotient.abs() >= 0.25 / torch.finfo(dtype).eps))
    return quotient.where(quotient != 0, copysign(quotient, a / b))


def divide(a: Node, b: Node, rounding_mode: str | None, dtype: torch.dtype) -> Node:
    """`torch.div`, in that type."""
    if rounding_mode is None:
        return a / b
    if a.kind is not REAL:
        return _divided_integers(a, b, rounds_down=rounding_mode == "floor")[0]
    if rounding_mode == "floor":
        return _floor_divide(a, b, dtype)
    return row_graph_of(a).cast(a / b, dtype).trunc()


def shift_left(x: Node, places: Node) -> Node:
    """0, for a count of places that is out of range."""
    return (x << (places & 63)).where((places & -64) == 0, 0)


def shift_right(x: Node, places: Node) -> Node:
    """The sign, for a count of places that is out of range."""
    return x >> places.where((places & -64) == 0, 63)


_POWERS = {
    0: lambda x: x.graph.constant(1.0),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_MOST_FACTORS = 8  # whose product is within a few roundings of the power


def _by_squaring(x: Node, exponent: int) -> Node:
    if exponent <= 1:
        return x if exponent else x.graph.operand(1, x.kind)
    half = _by_squaring(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def constant_power(x: Node, exponent: Node) -> Node:
    """For an exponent that is a Python number."""
    number = known(exponent)
    if x.kind is REAL and number in _POWERS:
        return _POWERS[number](x)
    if x.kind is not REAL or number in range(_MOST_FACTORS + 1):
        return _by_squaring(x, int(number))
    return x.pow(exponent)


def power(x: Node, exponent: Node) -> Node:
    """A negative power of an integer excludes its row."""
    if x.kind is REAL:
        return x.pow(exponent)
    if x.kind is FLAG:
        raise no_rule("aten.pow of booleans")
    graph = row_graph_of(x)
    bits = min(max(graph.span(exponent).high, 0).bit_length(), 6)
    graph.require((exponent >> bits) == 0)
    result = graph.constant(1)
    for bit in range(bits):
        result = result.where((exponent & (1 << bit)) == 0, result * x)
        x = x * x
    return result


def lerp(start: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, so that both are exact."""
    is_near_start = weight.abs() < 0.5
    return weight.where(is_near_start, weight - 1).fma(end - start, start.where(is_near_start, end))


def hypot(a: Node, b: Node) -> Node:
    """Scaled where the squares would overflow or vanish."""
    size = a.abs() + b.abs()
    scale = choose(size > 2.0**500, 2.0**-600, choose(size < 2.0**-500, 2.0**600, 1.0))
    unscale = choose(size > 2.0**500, 2.0**600, choose(size < 2.0**-500, 2.0**-600, 1.0))
    x = a * scale
    y = b * scale
    return choose(isinf(a) | isinf(b), math.inf, x.fma(x, y * y).sqrt() * unscale)


def logarithm(x: Node, base: float) -> Node:
    """Whole for a whole power of the base."""
    rough = x.log() * (1 / math.log(base))
    whole = rough.round()
    return whole.where((rough - whole).abs() < whole.abs() * 2.0**-51, rough)


def other_leg(x: Node) -> Node:
    """`sqrt(1 - x^2)`."""
    return ((1 - x) * (1 + x)).sqrt()


def sinh(x: Node) -> Node:
    """From half the argument, so that nothing overflows early."""
    rise = (0.5 * x.abs()).expm1()
    inverse = 1 / (rise + 1)
    return copysign(0.5 * rise * (1 + inverse) * (rise + 1 + inverse), x)


def cosh(x: Node) -> Node:
    """Likewise."""
    root = (0.5 * x.abs()).exp()
    return 0.5 * root * root + 0.5 / (root * root)


def _log_of_sum(x: Node, excess: Node) -> Node:
    """`log(1 + excess)`, where that sum tends to 2 x."""
    is_large = x > _SQUARE_SWAMPS_ONE
    return x.where(is_large, excess).log1p() + choose(is_large, math.log(2) - 1 / x, 0.0)


def asinh(x: Node) -> Node:
    """`log(x + sqrt(x^2 + 1))`."""
    size = x.abs()
    return copysign(_log_of_sum(size, size + x * x / (1 + (1 + x * x).sqrt())), x)


def acosh(x: Node) -> Node:
    """`log(x + sqrt(x^2 - 1))`."""
    return _log_of_sum(x, x - 1 + (x - 1).sqrt() * (x + 1).sqrt())


def atanh(x: Node) -> Node:
    """`log((1 + x) / (1 - x)) / 2`."""
    size = x.abs()
    return copysign(0.5 * (2 * size / (1 - size)).log1p(), x)


def erfc(x: Node) -> Node:
    """In the tail, by Laplace's continued fraction, two terms at a time."""
    square = x * x
    denominator = square + (2 * _ERFC_TERMS + 0.5)
    for n in range(_ERFC_TERMS, 0, -1):
        denominator = square + (2 * n - 1.5) - n * (n - 0.5) / denominator
    tail = (-square).exp() * (x.minimum(1e3) / math.sqrt(math.pi)) / denominator
    return tail.where(x > _ERFC_TAIL, 1 - x.erf())


def sigmoid(x: Node) -> Node:
    """The logistic function."""
    return 1 / (1 + (-x).exp())


def logit(x: Node, eps: Node | None = None) -> Node:
    """The inverse of the logistic function."""
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def logaddexp(a: Node, b: Node) -> Node:
    """`log(exp(a) + exp(b))`."""
    return a.where(isinf(a) & (a == b), a.maximum(b) + (-(a - b).abs()).exp().log1p())


def softplus(x: Node, beta: Operand = 1.0, threshold: Operand = 20.0) -> Node:
    """Linear beyond the threshold."""
    return x.where(x * beta > threshold, (x * beta).exp().log1p() / beta)


def elu(x: Node, alpha: Operand = 1.0, scale: Operand = 1.0, input_scale: Operand = 1.0) -> Node:
    """With the scales that make it SELU and CELU."""
    return choose(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def gelu(x: Node, approximate: str = "none") -> Node:
    """`x` times the normal distribution function."""
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())
