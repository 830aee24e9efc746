"""What takes over on meshes too large for a test: best rows only."""

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.support import memory


@pytest.mark.parametrize(
    ("problem", "cells", "bytes_for_each_vertex"),
    [
        (fe.systems.pendulum(3), 4, 700),
        (fe.systems.pendulum(2), 7, 350),
        (fe.systems.cart_pole().replace(actions=np.linspace(-10, 10, 15)), 5, 500),
        (fe.systems.pendulum(gusts=0.3).replace(actions=np.linspace(-1, 1, 13)), 21, 500),
    ],
)
def test_best_rows_give_the_values_of_the_whole_table(
    problem, cells, bytes_for_each_vertex, device, monkeypatch
):
    whole = fe.solve_hjb(problem, cells, tol=1e-8, device=device)
    free = whole.report["vertices"] * bytes_for_each_vertex
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "_SCRATCH_PER_BYTE", 0)
    monkeypatch.setattr(memory, "free_memory", lambda device: (free, "here"))
    lean = fe.solve_hjb(problem, cells, tol=1e-8, device=device)
    assert lean.report["table_bytes_per_rank"] * 3 < whole.report["table_bytes_per_rank"]
    assert lean.report["error_bound"] <= 1e-8
    torch.testing.assert_close(lean.values, whole.values, rtol=0, atol=3e-8)
    with pytest.raises(ValueError, match="of memory"):
        fe.solve_hjb(problem, 2 * cells, device=device)
