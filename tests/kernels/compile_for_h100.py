"""Builds each Triton kernel for sm_90, with the arguments that the library really launches it with.

It is a script because the interpreter, which the other tests use, replaces the compiler for a whole process.
"""

import math
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchrl_fe.kernels import cuda
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import FlatRows, Grid
from torchrl_fe.models.trend import flat_trend, raw_features

MOST_SHARED_BYTES = 48 * 1024  # what every CUDA GPU gives a block
jit_run = triton.JITFunction.run


class AbsentH100:
    """As much of a driver as Triton needs to compile."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def registers(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    assert "STACK:0 " in usage, usage  # nothing is spilled
    return re.search(r"REG:(\d+)", usage)[1]


def compile_instead(kernel, *arguments, warmup, **constants):
    """A launch specialises on alignment and on arguments that equal 1. So does a warm-up, which runs nothing."""
    built = jit_run(kernel, *arguments, warmup=True, **constants)
    assert built.metadata.shared <= MOST_SHARED_BYTES, (kernel.__name__, constants, built.metadata.shared)
    assert built.asm["cubin"]
    if kernel.__name__ == "walk_kernel" and constants["K"] == 16:
        print("registers", registers(built.asm["cubin"]))
    print(kernel.__name__, "fused" if "fma.rn" in built.asm["ptx"] else "unfused")


triton.runtime.driver.set_active(AbsentH100())
triton.JITFunction.run = compile_instead
for metric, dtype, k in (
    (Metric.euclidean(4), torch.float32, 1),
    (Metric.euclidean(4), torch.float64, 16),
    (Metric((1.0, 2.0), (3.0, math.inf), math.inf), torch.float64, 10),
):
    sites = torch.rand(5000, len(metric.weights), dtype=dtype)
    found, separations = cuda.Index(sites, [torch.arange(5000)] * 3, metric).search(sites, k, k == 1)
    weights = cuda.weigh(found, separations, metric, Averaging(k, k == 1, 0.2, 3.0))[0]
    trend = flat_trend(sites, 3, metric)
    cuda.displace(sites, raw_features(sites, metric), trend, found, weights, sites.double())
values = torch.zeros(5, dtype=torch.float64)
for m, k in ((3, 1), (3, 10), (201, 101), (40_000, 1), (1, 40_000)):
    rows = FlatRows(torch.zeros(5, m).double(), torch.zeros(5, m, k).int(), torch.zeros(5, m, k).double())
    cuda.backup(rows, values, values.clone())
for m, k, d, dtype in ((3, 10, 4, torch.int32), (3, 10, 4, torch.int64), (201, 101, 1, torch.int64)):
    rows = FlatRows(torch.zeros(5, m).double(), torch.zeros(5, m, k).int(), torch.zeros(5, m, k).double())
    rows = rows._replace(codes=torch.zeros(5, m, k, d, dtype=dtype), moves=torch.zeros(2 * d).long())
    cuda.backup(rows, values, values.clone())
grid = Grid(torch.ones(2, 4).double(), torch.ones(3, 4).long())
for dtype in (torch.int32, torch.int64):
    first, codes = cuda.locate(grid, torch.zeros(150, 4), dtype)
    amounts, sums = torch.zeros(6, 150).double(), torch.zeros(5, 3, 6).double()
    cuda.accumulate(first, codes, torch.zeros(8).long(), first.long(), amounts, sums)
    cuda.corners(first, codes, torch.zeros(8).long())
    cuda.curved(first, codes, torch.zeros(8).long(), torch.zeros(5, 5).double())
