"""The operators that only move entries. Torch does them itself, on tensors of codes.

What they fill in gets the code 0, which is plain, so its value is read from the real result.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.tracing.memory import Codes
from torchrl_fe.graph.tracing.rules.step import Rule, Step

_MOVING = (
    *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag"),
    *("reflection_pad1d", "replication_pad1d", "slice_scatter", "select_scatter", "diagonal_scatter"),
    *("select_backward", "slice_backward"),
)


def code_tensor(step: Step, value: Any) -> Tensor:
    """The codes of a tensor or a number, in the result's type."""
    return torch.from_numpy(np.array(step.symbols.sparse_codes(value, step.dtype)))


def _moved(step: Step, *arguments: Any, **options: Any) -> Codes:
    def coded(value: Any) -> Any:
        if isinstance(value, list):
            return [coded(each) for each in value]
        return code_tensor(step, value) if isinstance(value, Tensor) else value

    return step.operator.functional(*map(coded, arguments), **options).numpy()


def _copied(step: Step, source: Any, *_: Any, **options: Any) -> Codes:
    codes = step.symbols.sparse_codes(source, step.dtype)
    return codes if codes.shape == step.shape else np.broadcast_to(codes, step.shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_MOVING, _moved),
    "constant_pad_nd": lambda step, x, widths, value=0: _moved(step, x, widths),
    "clone": _copied,
    "_to_copy": _copied,
    "copy": lambda step, target, source, *_: _copied(step, source),
    "fill": lambda step, target, value: _copied(step, value),
}
