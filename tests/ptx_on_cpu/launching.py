"""The process of `on_ptx`, in which a Triton launch compiles for sm_90 and runs the translation of its PTX."""

import ctypes
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from ptx_on_cpu import Usage
from ptx_on_cpu.translation import translate

_FAULTS = {
    1: "an access out of bounds",
    2: "a misaligned access",
    3: "lanes that part at a warp's instruction",
}


class _Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def _words(numbers):
    return (ctypes.c_uint64 * len(numbers))(*numbers)


class Launcher:
    """Takes the place of Triton's launches, and keeps its files in a folder."""

    def __init__(self, folder):
        self.usages = []
        self._folder = folder
        self._libraries = {}
        self._triton_run = triton.JITFunction.run

    def install(self):
        triton.runtime.driver.set_active(_Driver())
        triton.JITFunction.run = lambda *arguments, **options: self._run(*arguments, **options)
        from torchrl_fe.kernels import cuda

        cuda.DEVICES = ("cuda", "cpu")

    def _run(self, function, *arguments, grid, warmup, **options):
        compiled = self._triton_run(function, *arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in self._libraries:
            self.usages.append(self._usage(compiled))
            self._libraries[compiled.hash] = self._library(compiled)
        # Triton leaves out an argument that it has specialised to a constant.
        types = compiled.src.signature.values()
        passed = [argument for argument, kind in zip(arguments, types, strict=False) if kind != "constexpr"]
        words = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in passed]
        tensors = [each for each in passed if isinstance(each, torch.Tensor)]
        bounds = [end for each in tensors for end in (each.data_ptr(), each.data_ptr() + each.nbytes)]
        scratch_pointers = [0, 0]  # which Triton adds to each kernel
        (programs,) = grid
        fault = self._libraries[compiled.hash].launch(
            programs,
            compiled.metadata.num_warps,
            _words(words + scratch_pointers),
            _words(bounds),
            len(tensors),
        )
        assert not fault, f"{compiled.name} has {_FAULTS[fault]}"

    def _usage(self, compiled):
        cubin = self._folder / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
        return Usage(compiled.name, registers, stack_bytes, compiled.metadata.shared, compiled.asm["ptx"])

    def _library(self, compiled):
        path = self._folder / f"{compiled.hash}.so"
        flags = ["-O0", "-ffp-contract=off", "-w", "-shared", "-fPIC", "-I", Path(__file__).parent]
        source = translate(compiled.asm["ptx"])
        subprocess.run(["cc", *flags, "-xc", "-", "-o", path, "-lm"], input=source, text=True, check=True)
        return ctypes.CDLL(path)


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    launcher = Launcher(exchange.parent)
    launcher.install()
    file, name, arguments = pickle.loads(exchange.read_bytes())
    result = runpy.run_path(file)[name](*arguments)
    exchange.write_bytes(pickle.dumps((result, launcher.usages)))
