"""The types and the operations of the graph. Each operation means what its torch function does."""

import operator
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(Enum):
    """The type of a node, and of the tensors that hold one."""

    REAL = torch.float64
    INTEGER = torch.int64
    FLAG = torch.bool


REAL, INTEGER, FLAG = Kind


def kind_of(dtype: torch.dtype) -> Kind:
    """The kind that holds every value of a tensor type."""
    if dtype == torch.bool:
        return FLAG
    return REAL if dtype.is_floating_point else INTEGER


class Operation(NamedTuple):
    """One row of the table of operations."""

    eager: Callable[..., Tensor]
    result: Kind | None = None  # None for the kind of its last operand
    fold: Callable[..., Any] | None = None  # the same on Python numbers, where that cannot raise


def _shift_in_zeros(bits: Tensor, places: Tensor) -> Tensor:
    return (bits >> places) & ~(torch.iinfo(torch.int64).min >> places << 1)


OPERATIONS = {
    # Reals and integers. Integers wrap at 64 bits.
    "add": Operation(torch.add, fold=operator.add),
    "sub": Operation(torch.sub, fold=operator.sub),
    "mul": Operation(torch.mul, fold=operator.mul),
    "neg": Operation(torch.neg, fold=operator.neg),
    "lt": Operation(torch.lt, FLAG, operator.lt),
    "le": Operation(torch.le, FLAG, operator.le),
    "eq": Operation(torch.eq, FLAG, operator.eq),
    "ne": Operation(torch.ne, FLAG, operator.ne),
    # Reals. `round` takes a tie to the even number, and `single` rounds to float32. Only `fma` is ever fused.
    "div": Operation(torch.div),
    "fma": Operation(lambda a, b, c: torch.addcmul(c, a, b)),
    "abs": Operation(torch.abs, fold=abs),
    "sqrt": Operation(torch.sqrt),
    "floor": Operation(torch.floor),
    "ceil": Operation(torch.ceil),
    "trunc": Operation(torch.trunc),
    "round": Operation(torch.round),
    "single": Operation(lambda x: x.float().double()),
    # Integers and flags.
    "and": Operation(torch.bitwise_and, fold=operator.and_),
    "or": Operation(torch.bitwise_or, fold=operator.or_),
    "xor": Operation(torch.bitwise_xor, fold=operator.xor),
    # Integers. A shift is by 0 to 63 places. `quotient` rounds to 0, and its divisor must be positive.
    "shift_left": Operation(torch.bitwise_left_shift, fold=operator.lshift),
    "shift_right": Operation(torch.bitwise_right_shift, fold=operator.rshift),
    "shift_in_zeros": Operation(_shift_in_zeros),
    "quotient": Operation(lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    # Between kinds. `integer` rounds to 0, and may give anything for a real that does not fit.
    "real": Operation(Tensor.double, REAL, float),
    "integer": Operation(Tensor.long, INTEGER),
    "bits": Operation(lambda x: x.view(torch.int64), INTEGER),
    "from_bits": Operation(lambda x: x.view(torch.float64), REAL),
    "where": Operation(torch.where),
    # Reals. Emitters that have no library get these as polynomials, from `elementary.py`.
    **{
        name: Operation(getattr(torch, name))
        for name in ("sin", "cos", "exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "atan2", "fmod")
    },
}
