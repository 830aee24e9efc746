"""Builds each Triton kernel for sm_90, with the arguments that the library really launches it with.

It is a script because the interpreter, which the other tests use, replaces the compiler for a whole process.
"""

import math

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from torchrl_fe.kernels import cuda
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import FlatRows, Grid


def compile_instead(kernel, *arguments, grid, warmup, num_warps, enable_fp_fusion, **constants):
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert built.asm["cubin"]
    print(kernel.__name__, "fused" if "fma.rn" in built.asm["ptx"] else "unfused")


triton.JITFunction.run = compile_instead
for metric, dtype, k in (
    (Metric.euclidean(4), torch.float32, 1),
    (Metric((1.0, 2.0), (3.0, math.inf), math.inf), torch.float64, 10),
):
    for count in (20, 5000):
        sites = torch.rand(count, len(metric.weights))
        cuda.Index(sites, [torch.arange(count)], metric).search(sites.to(dtype), k, False)
values = torch.zeros(5, dtype=torch.float64)
for k in (1, 10):
    rows = FlatRows(torch.zeros(5, 3).double(), torch.zeros(5, 3, k).int(), torch.zeros(5, 3, k).double())
    cuda.backup(rows, values, values.clone())
grid = Grid(torch.ones(2, 4).double(), torch.ones(3, 4).long())
for dtype in (torch.int32, torch.int64):
    first, codes = cuda.locate(grid, torch.zeros(150, 4), dtype)
    amounts, sums = torch.zeros(6, 150).double(), torch.zeros(5, 3, 6).double()
    cuda.accumulate(first, codes, torch.zeros(8).long(), first.long(), amounts, sums)
    cuda.curved(first, codes, torch.zeros(8).long(), torch.zeros(5, 5).double())
    codes = codes.view(5, 3, 10, 4)
    cuda.backup(rows._replace(codes=codes, moves=torch.zeros(8).long()), values, values.clone())
