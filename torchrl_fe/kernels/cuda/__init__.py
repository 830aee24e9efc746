"""Triton kernels. Under TRITON_INTERPRET=1 they also run on CPU tensors, which is how CI checks them."""

import os

from torchrl_fe.kernels.cuda.accumulation import accumulate
from torchrl_fe.kernels.cuda.backups import backup
from torchrl_fe.kernels.cuda.curving import curved
from torchrl_fe.kernels.cuda.location import corners, locate
from torchrl_fe.kernels.cuda.neighbours import Index
from torchrl_fe.kernels.cuda.tree import spatial_order
from torchrl_fe.kernels.cuda.weighing import displace, weigh

DEVICES = ("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)

__all__ = [
    "DEVICES",
    "Index",
    "accumulate",
    "backup",
    "corners",
    "curved",
    "displace",
    "locate",
    "spatial_order",
    "weigh",
]
