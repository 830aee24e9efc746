"""Numba kernels, run on as many threads as torch uses."""

from torchrl_fe.kernels.cpu.accumulation import accumulate
from torchrl_fe.kernels.cpu.backups import backup, relax
from torchrl_fe.kernels.cpu.curving import curved
from torchrl_fe.kernels.cpu.location import corners, locate
from torchrl_fe.kernels.cpu.neighbours import Index
from torchrl_fe.kernels.cpu.ordering import spatial_order
from torchrl_fe.kernels.cpu.weighing import displace, weigh

DEVICES = ("cpu",)

__all__ = [
    "DEVICES",
    "Index",
    "accumulate",
    "backup",
    "corners",
    "curved",
    "displace",
    "locate",
    "relax",
    "spatial_order",
    "weigh",
]
