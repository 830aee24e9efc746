"""Bellman backups in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.rows import MOVE_BITS, FlatRows, code_unit

_ENTRIES_PER_TILE = 512  # bounds the registers, the shared memory and the length of the code


@triton.jit(do_not_specialize=["count"])
def backup_kernel(
    values: tl.tensor,
    out: tl.tensor,
    rewards: tl.tensor,
    nodes: tl.tensor,
    weights: tl.tensor,
    codes: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    PER_UNIT: tl.constexpr,
    SHIFT: tl.constexpr,
    ACTIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program reads one contiguous stretch of the table, a tile at a time. D is 0 for explicit rows."""
    node = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # offsets pass 2**31
    best = tl.full((BLOCK, ACTIONS), -float("inf"), tl.float64)
    for first_action in range(0, M, ACTIONS):
        action = first_action + tl.arange(0, ACTIONS)[None, :]
        row = node[:, None] * M + action
        real_row = (node < count)[:, None] & (action < M)
        following = tl.zeros((BLOCK, ACTIONS, SLOTS), tl.float64)
        for first_slot in range(0, K, SLOTS):
            slot = first_slot + tl.arange(0, SLOTS)[None, None, :]
            entry = row[:, :, None] * K + slot
            real = real_row[:, :, None] & (slot < K)
            corner = tl.load(nodes + entry, real, 0).to(tl.int64)
            value = tl.load(values + corner, real, 0)
            before = value
            for axis in tl.static_range(D):
                code = tl.load(codes + entry * D + axis, real, 0)
                corner += tl.load(moves + (code & (1 << SHIFT) - 1))
                after = tl.load(values + corner, real, 0)
                value += (code >> SHIFT).to(tl.float64) * PER_UNIT * (after - before)
                before = after
            following += tl.load(weights + entry, real, 0) * value
        best = tl.maximum(best, tl.load(rewards + row, real_row, -float("inf")) + tl.sum(following, 2))
    tl.store(out + node, tl.max(best, 1), node < count)


def backup(rows: FlatRows, values: Tensor, out: Tensor) -> None:
    """As `reference.backup`."""
    count, m, k = rows.nodes.shape
    slots = min(triton.next_power_of_2(k), _ENTRIES_PER_TILE)
    actions = min(triton.next_power_of_2(m), _ENTRIES_PER_TILE // slots)
    codes = rows.nodes if rows.codes is None else rows.codes
    launch(
        backup_kernel,
        count,
        *(values, out, *rows[:3], codes, rows.nodes if rows.moves is None else rows.moves),
        M=m,
        K=k,
        D=0 if rows.codes is None else codes.shape[3],
        PER_UNIT=1 / code_unit(codes.dtype),
        SHIFT=MOVE_BITS,
        ACTIONS=actions,
        SLOTS=slots,
        BLOCK=_ENTRIES_PER_TILE // (actions * slots),
        warps=4,
    )
