"""Bellman backups in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.rows import Rows

_ENTRIES_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["count"])
def explicit_kernel(
    values: tl.tensor,
    out: tl.tensor,
    rewards: tl.tensor,
    nodes: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # offsets pass 2**31
    slot = tl.arange(0, SLOTS)[None, :]
    live = node < count
    real = live[:, None] & (slot < K)
    best = tl.full([BLOCK], -float("inf"), tl.float64)
    for action in range(M):
        row = node * M + action
        entry = row[:, None] * K + slot
        terms = tl.load(weights + entry, real, 0) * tl.load(values + tl.load(nodes + entry, real, 0), real, 0)
        best = tl.maximum(best, tl.load(rewards + row, live, 0) + tl.sum(terms, 1))
    tl.store(out + node, best, live)


def backup(rows: Rows, values: Tensor, out: Tensor) -> None:
    count, actions, k = rows.nodes.shape
    slots = triton.next_power_of_2(k)
    block = max(1, _ENTRIES_PER_PROGRAM // slots)
    launch(explicit_kernel, count, values, out, *rows, M=actions, K=k, SLOTS=slots, BLOCK=block, warps=4)
