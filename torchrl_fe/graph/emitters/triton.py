"""Compiles segments with Triton, and launches them on a GPU."""

import hashlib
import linecache
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.graph.emitters.triton_source import KERNEL_NAME, SourceWriter
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import REAL
from torchrl_fe.graph.program import Segment
from torchrl_fe.graph.running import Launch
from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.support.devices import constant

# One warp finds whether any of its rows is going with no barrier, and no row waits for those of another warp.
_ROWS_PER_PROGRAM = 32
_MOST_CONSTANT_ARGUMENTS = 384  # older drivers allow 512 arguments in all. Further constants come in a table.


def emit(segments: Sequence[Segment]) -> list[Launch]:
    """A launch for each segment. Triton compiles each when it first runs."""
    return [_Launch(segment) for segment in segments]


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, and a tie to the even one. Triton has this only in libdevice."""
    size = tl.abs(x)
    whole = tl.where(size < 2.0**52, (size + 2.0**52) - 2.0**52, size)
    sign = x.to(tl.int64, bitcast=True) ^ size.to(tl.int64, bitcast=True)
    return (whole.to(tl.int64, bitcast=True) | sign).to(tl.float64, bitcast=True)


@cache
def _jitted(text: str) -> Any:
    """The kernel that a text defines. It is specialised on no argument, so that it compiles only once."""
    name = f"<segment {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        name,
    )  # where Triton looks for it
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "rounded": _rounded}
    exec(compile(text, name, "exec", dont_inherit=True), scope)
    function = scope[KERNEL_NAME]
    places = list(range(function.__code__.co_argcount - 1))  # all but BLOCK
    return triton.jit(function, do_not_specialize=places, do_not_specialize_on_alignment=places)


def _word(node: Node, value: Any) -> int:
    """Its 64 bits. Triton would round a Python float to float32."""
    return struct.unpack("q", struct.pack("d", value))[0] if node.kind is REAL else int(value)


class _Launch:
    def __init__(self, segment: Segment) -> None:
        self._parameters = [node for node in segment.given if node.detail is None]
        constants = [node for node in segment.given if node.detail is not None]
        passed = constants[:_MOST_CONSTANT_ARGUMENTS]
        tabled = constants[_MOST_CONSTANT_ARGUMENTS:]
        self._kernel = _jitted(SourceWriter(segment, [*self._parameters, *passed], tabled).text())
        self._passed_words = [_word(node, node.detail) for node in passed]
        self._tabled_words = tuple(_word(node, node.detail) for node in tabled)
        self._counted = [place for place, buffer in enumerate(segment.buffers) if buffer.width is None]

    def __call__(self, rows: int, tensors: Sequence[Tensor], values: dict[Node, Any]) -> None:
        arguments: list[Any] = list(tensors)
        if self._tabled_words:
            arguments.append(constant(self._tabled_words, tensors[0].device, torch.int64))
        arguments += [tensors[place].shape[-1] for place in self._counted]
        arguments += [_word(node, values[node]) for node in self._parameters]
        with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy, which warns of each NaN
            launch(self._kernel, rows, *arguments, *self._passed_words, warps=1, BLOCK=_ROWS_PER_PROGRAM)
