"""A GPU that is really CPU memory, so that the product takes its CUDA branches on any machine.

It enforces CUDA's rules on mixing devices, and counts launches and waits. It says nothing of speed. The arithmetic
of the Triton kernels is tested apart, in their interpreter.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from pretend_cuda.kernels import stand_ins
from pretend_cuda.ledger import LEDGER, counting
from pretend_cuda.rules import Rules
from torchrl_fe.support.devices import constant

__all__ = ["counting", "pretend_cuda"]

_FREE_BYTES = 80 * 10**9


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._stated = torch.device(device)

    @property
    def device(self):
        return self._stated


@contextmanager
def pretend_cuda(capability=(9, 0)):
    answers = {
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "a pretend GPU",
        "mem_get_info": (_FREE_BYTES, _FREE_BYTES),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer: answer))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(stand_ins())
        stack.enter_context(Rules())
        stack.callback(constant.cache_clear)
        yield LEDGER
