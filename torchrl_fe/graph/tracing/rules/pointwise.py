"""The operators that work entry by entry."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import REAL
from torchrl_fe.graph.tracing.memory import Codes
from torchrl_fe.graph.tracing.refusals import MIXES_ROWS, Untraceable
from torchrl_fe.graph.tracing.row_graph import known
from torchrl_fe.graph.tracing.rules import formulas
from torchrl_fe.graph.tracing.rules.formulas import add_product, angle, choose
from torchrl_fe.graph.tracing.rules.step import Rule, Step

Formula = Callable[..., Any]


def _rounding(method: Formula) -> Formula:
    return lambda x: method(x) if x.kind is REAL else x


def _literal(formula: Formula) -> Formula:
    """For masks and shifts, which are cheaper in the kernel's code and are never the size of a mesh."""
    return lambda *nodes: formula(*[n if known(n) is None else n.graph.constant(n.detail) for n in nodes])


# Each argument that is a number or a tensor comes as a node of the result's type.
_PROMOTING: dict[str, Formula] = {
    "add": lambda a, b, alpha=None: a + b if alpha is None else add_product(a, b, alpha),
    "sub": lambda a, b, alpha=None: a - b if alpha is None else add_product(a, b, -alpha),
    "rsub": lambda a, b, alpha=None: b - a if alpha is None else add_product(b, a, -alpha),
    "mul": operator.mul,
    "neg": operator.neg,
    "addcmul": lambda x, a, b, value=1: add_product(x, a * value, b),
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lerp": formulas.lerp,
    "reciprocal": lambda x: 1 / x,
    "remainder": formulas.remainder,
    "fmod": formulas.fmod,
    "sqrt": Node.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": formulas.hypot,
    # Signs, steps and limits
    "abs": Node.abs,
    "sign": formulas.sign,
    "sgn": formulas.sign,
    "copysign": formulas.copysign,
    "heaviside": lambda x, middle: middle.where(x == 0, x > 0),
    "floor": _rounding(Node.floor),
    "ceil": _rounding(Node.ceil),
    "trunc": _rounding(Node.trunc),
    "frac": lambda x: x - x.trunc(),
    "minimum": Node.minimum,
    "maximum": Node.maximum,
    "fmin": lambda a, b: b.where((b < a) | a.isnan(), a),
    "fmax": lambda a, b: b.where((b > a) | a.isnan(), a),
    "clamp": Node.clamp,
    "clamp_min": Node.maximum,
    "clamp_max": Node.minimum,
    # Bits
    "bitwise_and": _literal(operator.and_),
    "bitwise_or": _literal(operator.or_),
    "bitwise_xor": _literal(operator.xor),
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _literal(formulas.shift_left)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _literal(formulas.shift_right)),
    # Angles
    "sin": lambda x: angle(x).sin(),
    "cos": lambda x: angle(x).cos(),
    "tan": lambda x: angle(x).sin() / x.cos(),
    "sinc": lambda x: choose(x == 0, 1.0, angle(math.pi * x).sin() / (math.pi * x)),
    "asin": lambda x: x.atan2(formulas.other_leg(x)),
    "acos": lambda x: formulas.other_leg(x).atan2(x),
    "atan": lambda x: x.atan2(1.0),
    "atan2": Node.atan2,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    # Exponentials and logarithms
    "exp": Node.exp,
    "exp2": lambda x: x.graph.constant(2.0).pow(x),
    "expm1": Node.expm1,
    "log": Node.log,
    "log1p": Node.log1p,
    "log2": lambda x: formulas.logarithm(x, 2),
    "log10": lambda x: formulas.logarithm(x, 10),
    "logaddexp": formulas.logaddexp,
    "logit": formulas.logit,
    "xlogy": lambda x, y: choose((x == 0) & ~y.isnan(), 0.0, x * y.log()),
    "sinh": formulas.sinh,
    "cosh": formulas.cosh,
    "tanh": Node.tanh,
    "asinh": formulas.asinh,
    "acosh": formulas.acosh,
    "atanh": formulas.atanh,
    "erf": Node.erf,
    "erfc": formulas.erfc,
    # Activations
    "sigmoid": formulas.sigmoid,
    "relu": lambda x: x.maximum(0),
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, x * slope),
    "_prelu_kernel": lambda x, slope: x.where(x > 0, x * slope),
    "threshold": lambda x, threshold, value: value.where(x <= threshold, x),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "softshrink": lambda x, width=0.5: x - x.clamp(-width, width),
    "softplus": formulas.softplus,
    "log_sigmoid_forward": lambda x: x.minimum(0) - (-x.abs()).exp().log1p(),
    "elu": formulas.elu,
    "celu": lambda x, alpha=1.0: formulas.elu(x, alpha, 1.0, 1 / alpha),
    "gelu": formulas.gelu,
    "silu": lambda x: x / (1 + (-x).exp()),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    # For functions that differentiate an energy or a network
    "tanh_backward": lambda slope, y: slope * (1 - y * y),
    "sigmoid_backward": lambda slope, y: slope * (1 - y) * y,
    "threshold_backward": lambda slope, x, threshold: choose(x <= threshold, 0.0, slope),
}

# The arguments come in their common type.
_TESTS: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": Node.isnan,
    "isinf": formulas.isinf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "signbit": formulas.signbit,
}

_LOGICAL: dict[str, Formula] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}


def _applied(step: Step, formula: Formula, dtype: torch.dtype, *arguments: Any, **options: Any) -> Codes:
    """The formula on each entry, with its numbers in that type."""
    symbols = step.symbols
    graph = symbols.graph
    operands = [symbols.codes(each, dtype) for each in arguments if isinstance(each, Tensor)]
    fixed = [... if isinstance(each, Tensor) else each for each in arguments]

    def as_node(value: Any) -> Any:
        return graph.number(value, dtype) if isinstance(value, int | float) else value

    def on_entries(*nodes: Node) -> Node:
        remaining = iter(nodes)
        given = [next(remaining) if each is ... else as_node(each) for each in fixed]
        named = {name: as_node(value) for name, value in options.items()}
        return graph.cast(formula(*given, **named), step.dtype)

    memo = symbols.memos[formula, dtype, step.dtype, repr((fixed, options))]  # 0.0 would equal -0.0
    return symbols.each(on_entries, *operands, memo=memo)


def _promoting(formula: Formula) -> Rule:
    return lambda step, *arguments, **options: _applied(step, formula, step.dtype, *arguments, **options)


def _testing(formula: Formula) -> Rule:
    def rule(step: Step, *operands: Any) -> Codes:
        return _applied(step, formula, torch.result_type(operands[0], operands[-1]), *operands)

    return rule


def _logical(formula: Formula) -> Rule:
    return lambda step, *operands: _applied(step, formula, torch.bool, *operands)


def _divide(step: Step, a: Any, b: Any, rounding_mode: str | None = None) -> Codes:
    is_power_of_two = isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5 and 2**-99 < abs(b) < 2**99
    if rounding_mode is None and is_power_of_two:
        return _applied(step, operator.mul, step.dtype, a, 1 / b)
    return _applied(step, formulas.divide, step.dtype, a, b, rounding_mode, step.dtype)


def _power(step: Step, base: Any, exponent: Any) -> Codes:
    formula = formulas.power if isinstance(exponent, Tensor) else formulas.constant_power
    return _applied(step, formula, step.dtype, base, exponent)


def _round(step: Step, x: Tensor, decimals: int = 0) -> Codes:
    graph = step.symbols.graph
    there, back = (operator.mul, operator.truediv) if decimals >= 0 else (operator.truediv, operator.mul)

    def formula(x: Node, scale: Node) -> Node:
        return back(graph.cast(there(x, scale), step.dtype).round(), scale) if x.kind is REAL else x

    return _applied(step, formula, step.dtype, x, 10 ** abs(decimals))


def _nan_to_num(step: Step, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Codes:
    if not x.is_floating_point():
        return step.symbols.codes(x)

    def formula(x: Node, nan: Node, high: Node, low: Node) -> Node:
        return nan.where(x.isnan(), high.where(x == math.inf, low.where(x == -math.inf, x)))

    limits = torch.finfo(x.dtype)
    high = limits.max if posinf is None else posinf
    low = limits.min if neginf is None else neginf
    return _applied(step, formula, step.dtype, x, nan or 0.0, high, low)


def _where(step: Step, condition: Tensor, chosen: Any, otherwise: Any) -> Codes:
    symbols = step.symbols
    branches = [symbols.codes(branch, step.dtype) for branch in (chosen, otherwise)]
    return symbols.each(choose, symbols.codes(condition, torch.bool), *branches, memo=symbols.memos[choose])


def _batch_norm(
    step: Step,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> Codes:
    def formula(x: Node, weight: Node, bias: Node, mean: Node, variance: Node, eps: Node) -> Node:
        return add_product(bias, x - mean, weight / (variance + eps).sqrt())

    if training:
        raise Untraceable(MIXES_ROWS)
    by_channel = [
        default if field is None else field.view(-1, *[1] * (x.ndim - 2))
        for field, default in ((weight, 1.0), (bias, 0.0), (mean, 0.0), (variance, 1.0))
    ]
    return _applied(step, formula, step.dtype, x, *by_channel, eps)


RULES: dict[str, Rule] = {
    **{name: _promoting(formula) for name, formula in _PROMOTING.items()},
    **{name: _testing(formula) for name, formula in _TESTS.items()},
    **{name: _logical(formula) for name, formula in _LOGICAL.items()},
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "pow": _power,
    "round": _round,
    "nan_to_num": _nan_to_num,
    "where": _where,
    "masked_fill": lambda step, x, mask, value: _where(step, mask, value, x),
    "native_batch_norm": _batch_norm,
}
