"""The Triton backend runs as it is, but its launches are only checked and counted. The CPU kernels give the results."""

import importlib
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from pretend_cuda.ledger import LEDGER, is_on_the_gpu, tensors_in
from torchrl_fe.graph.emitters import llvm
from torchrl_fe.kernels import cpu

_MODULES = ("accumulation", "backups", "curving", "location", "neighbours", "weighing")
_FUNCTIONS = ("accumulate", "backup", "corners", "curved", "displace", "locate", "weigh")


def _launch(kernel, count, *arguments, **constants):
    for place, tensor in enumerate(tensors_in(arguments)):
        assert is_on_the_gpu(tensor), f"argument {place} of {kernel.fn.__name__} is on the host"
        assert tensor.is_contiguous(), f"argument {place} of {kernel.fn.__name__} is not contiguous"
    if count:
        LEDGER.note("launches")


def _filled(results, compute):
    with torch._C.DisableTorchFunction():
        for result, answer in zip(tensors_in(results), tensors_in(compute()), strict=True):
            if result is not answer:
                result.copy_(answer)
    return results


def _with_results_from_llvm(emit):
    def both(checked, computing):
        def launch(*arguments):
            checked(*arguments)
            with torch._C.DisableTorchFunction():
                computing(*arguments)

        return launch

    return lambda segments: list(map(both, emit(segments), llvm.emit(segments)))


@contextmanager
def stand_ins():
    emitter = importlib.import_module("torchrl_fe.graph.emitters.triton")
    cuda = importlib.import_module("torchrl_fe.kernels.cuda")

    def standing_in(name):
        real = getattr(cuda, name)
        return lambda *arguments: _filled(real(*arguments), lambda: getattr(cpu, name)(*arguments))

    class Index(cuda.Index):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            with torch._C.DisableTorchFunction():
                self._on_the_host = cpu.Index(*arguments)

        def search(self, *arguments):
            return _filled(super().search(*arguments), lambda: self._on_the_host.search(*arguments))

    with ExitStack() as stack:
        for module in _MODULES:
            stack.enter_context(patch(f"{cuda.__name__}.{module}.launch", _launch))
        stack.enter_context(
            patch.multiple(cuda, Index=Index, **{name: standing_in(name) for name in _FUNCTIONS})
        )
        stack.enter_context(
            patch.multiple(emitter, launch=_launch, emit=_with_results_from_llvm(emitter.emit))
        )
        yield
