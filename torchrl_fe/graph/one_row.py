"""A compiled function for one row at a time, whose memory is made beforehand, for control loops."""

import threading
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.kernel import build
from torchrl_fe.graph.tracing import Trace
from torchrl_fe.graph.trees import all_finite


class OneRow:
    """A trace with one result, on the CPU."""

    def __init__(self, trace: Trace) -> None:
        def answer(*arguments: Any) -> tuple[Any, Any]:
            (result,), excluded = trace.applied(arguments)
            return result, all_finite(arguments) & ~excluded

        parts = trace.recipe.arguments
        given = tuple(torch.zeros(1, *part.shape, dtype=torch.float64, device="cpu") for part in parts)
        built = build(answer, given, "auto")
        (segment,) = built.program.segments
        memory = built.tables | dict(zip(built.receivers, given, strict=True))
        for batch in built.program.results:
            memory[batch.buffer] = given[0].new_empty(1, *batch.shape, dtype=batch.buffer.dtype)
        self._memory = [memory[buffer] for buffer in segment.buffers]
        self._launch = built.launches[segment].bound(1, self._memory, {})  # type: ignore[attr-defined]
        self._arguments = [each.numpy() for each in given]
        self._result, self._holds = (memory[batch.buffer].numpy() for batch in built.program.results)
        self._type = torch.empty(0, dtype=trace.recipe.results[0].dtype, device="cpu").numpy().dtype
        self._lock = threading.Lock()

    def __call__(self, arguments: tuple[Any, ...], is_a_batch: bool) -> Tensor | None:
        """The result for arrays or numbers, or None if one is not finite or the trace does not hold there."""
        with self._lock:
            for own, argument in zip(self._arguments, arguments, strict=True):
                own[0] = argument
            self._launch()
            if not self._holds[0]:
                return None
            result = self._result if is_a_batch else self._result[0, ...]
            return torch.from_numpy(result.astype(self._type))
