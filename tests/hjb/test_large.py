"""What takes over on meshes too large for a test: best rows only, and a compiled integrator."""

import shutil

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.models.compiling import CompiledOde
from torchrl_fe.models.ode import OdeModel
from torchrl_fe.models.time_steps import TimeStep
from torchrl_fe.problems.control import equation_of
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


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("is_traceable", [True, False])
def test_a_compiled_integrator_gives_the_plain_ones_outcomes(is_traceable):
    def through_python(x, u):
        return torch.from_numpy(np.stack([x.numpy()[:, 1], np.vectorize(float)(u.numpy())], 1))

    problem = (
        fe.systems.pendulum() if is_traceable else fe.systems.pendulum().replace(dynamics=through_python)
    )
    equation = equation_of(problem)
    compiled, plain = (kind(equation, TimeStep(0.4, 3)) for kind in (CompiledOde, OdeModel))
    for count in (1500, 1777):
        states = problem.domain.sample(count, torch.Generator().manual_seed(count))
        found, expected = (model.outcomes(states, equation.actions)[:3] for model in (compiled, plain))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert compiled.is_compiled == is_traceable
