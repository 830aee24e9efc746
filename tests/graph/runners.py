"""Runs a function of nodes with each emitter, on tensors that begin and end on the host."""

from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from torchrl_fe.graph.emitters import llvm
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.trees import map_parts


@dataclass(frozen=True)
class Runner:
    backend: str
    device: str = "cpu"
    lanes_per_vector: int | None = None  # LLVM splits a vector that is too wide for this processor
    is_tuned: bool = False  # from the first launch

    def __call__(self, function, *arguments):
        if self.backend == "triton":
            pytest.importorskip("triton")
        moved = [self._moved(argument) for argument in arguments]
        widened = patch.object(llvm, "_lanes_per_vector", lambda: self.lanes_per_vector)
        tuned = patch.object(llvm, "_SECONDS_TO_TUNE", (-1, 0))
        with widened if self.lanes_per_vector else nullcontext(), tuned if self.is_tuned else nullcontext():
            results = Kernel(function, self.backend)(*moved)
        for argument, there in zip(arguments, moved, strict=True):
            if isinstance(argument, Whole):
                argument.tensor.copy_(there.tensor)
        return map_parts(torch.Tensor.cpu, results)

    def _moved(self, argument):
        if isinstance(argument, Whole):
            return Whole(argument.tensor.to(self.device))
        return argument.to(self.device) if isinstance(argument, torch.Tensor) else argument


RUNNERS = {
    "eager": Runner("torch"),
    "llvm4": Runner("numba", lanes_per_vector=4),
    "llvm8": Runner("numba", lanes_per_vector=8, is_tuned=True),
    "triton": Runner("triton", "cuda" if torch.cuda.is_available() else "cpu"),
}
# `test_ptx.py` also runs each test that takes nothing but `run`.
with_each_emitter = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)


def uniform(*shape, low=-1.0, high=1.0):
    """The same random numbers for the same arguments."""
    generator = torch.Generator().manual_seed(sum(shape))
    return low + (high - low) * torch.rand(shape, dtype=torch.float64, generator=generator)
