"""Backups of tables with many actions, or many entries for each."""

import pytest
import torch

from torchrl_fe.kernels import reference, select
from torchrl_fe.kernels.cpu import backups
from torchrl_fe.kernels.rows import MOVE_BITS, FlatRows, code_unit

NODES = 5


def table(actions, entries, axes=0):
    """Rows, and values to back up. Every Q is negative, so that padding would win if it counted."""
    generator = torch.Generator().manual_seed(0)
    shape = (NODES, actions, entries)

    def uniform(*size):
        return torch.rand(size, generator=generator, dtype=torch.float64)

    rewards = -2 - uniform(NODES, actions)
    rewards[0, -1] = rewards[1, 0] = -1
    rewards[2] = -torch.inf
    rows = FlatRows(rewards, (NODES * uniform(*shape)).int(), uniform(*shape) / entries)
    if axes:
        fractions = (code_unit(torch.int32) * uniform(*shape, axes)).int().sort(descending=True).values
        codes = (fractions << MOVE_BITS) | torch.arange(axes).int()
        rows = rows._replace(codes=codes, moves=torch.ones(2 * axes, dtype=torch.int64))
    return rows, uniform(NODES + axes)


@pytest.mark.parametrize("axes", [0, 2])
@pytest.mark.parametrize(("actions", "entries"), [(21, 101), (1100, 1), (2, 1100)])
def test_wide_backups_equal_the_reference(tuned, actions, entries, axes):
    rows, values = table(actions, entries, axes)
    expected = values.new_empty(NODES)
    reference.backup(rows, values, expected)
    device = tuned["device"]
    rows = FlatRows(*(None if field is None else field.to(device) for field in rows))
    found = torch.empty_like(expected, device=device)
    select(**tuned).backup(rows, values.to(device), found)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "shapes", [[(10, 1), (11, 1), (500, 1)], [(3, 33), (3, 34), (3, 700)], [(10, 33), (201, 101)]]
)
def test_long_loops_share_one_compilation_on_the_cpu(shapes):
    compiled = []
    for shape in shapes:
        rows, values = table(*shape)
        backups.backup(rows, values, values.clone())
        compiled.append(len(backups._sweep.signatures))
    assert compiled[-1] == compiled[0]
