"""The one place where Triton kernels are launched."""

from typing import Any

import torch
import triton


def launch(kernel: Any, count: int, *arguments: Any, warps: int, **constants: Any) -> None:
    """Run `kernel` over `count` items, `BLOCK` to a program, on the device of its first argument."""
    if count:
        grid = (triton.cdiv(count, constants["BLOCK"]),)
        with torch.cuda.device_of(arguments[0]):
            # A fused multiply-add rounds differently from the reference, and would break near-ties.
            kernel[grid](*arguments, count, **constants, num_warps=warps, enable_fp_fusion=False)
