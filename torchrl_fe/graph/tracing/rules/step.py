"""What a rule is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchrl_fe.graph.tracing.hooks import Operator
from torchrl_fe.graph.tracing.symbols import Symbols


class Step(NamedTuple):
    """An operator that has just run on real rows."""

    symbols: Symbols
    operator: Operator
    dtype: torch.dtype  # of its first result, before that was written to an argument
    shape: tuple[int, ...]


# Takes a step and the operator's own arguments. Gives the codes of its results, in order but in any shape.
Rule = Callable[..., Any]
