"""The default method for a mesh whose whole table would not fit in memory."""

from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.recomputing import solve_by_recomputing
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import Scheme, Solved, Task, let_rest
from torchrl_fe.methods.hjb.visibility import require_visible_rewards


def solve_with_best_rows(
    task: Task, scheme: Scheme, kept: int, settings: HjbSettings, start: Tensor | None
) -> Solved:
    """The same fixed point as from the whole table, for a few times the work."""
    mesh = scheme.mesh
    if scheme.goals is not None:
        require_visible_rewards(task.equation, scheme.goals)
    start = torch.zeros(mesh.size, dtype=torch.float64, device=mesh.device) if start is None else start
    found = solve_by_recomputing(
        scheme.models, mesh, partial(let_rest, task, mesh), kept, start, settings.tol, settings.max_sweeps
    )
    time_step = scheme.models[0].time_step
    report = {
        "dt": time_step.dt,
        "time_steps": len(scheme.models),
        "substeps": time_step.finest().substeps,
        "coverage": 1.0,
        **found.best.footprint(),
        "passes": found.passes,
        "sweeps": found.solution.sweeps,
        "error_bound": found.solution.error_bound,
    }
    return Solved(MeshLaw(mesh, found.q[None], None), report)
