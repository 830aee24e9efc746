"""The default scheme: how long each action is followed through the real flow."""

import math

import torch

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.tables import Scheme, Task
from torchrl_fe.models.ode import EquationModel, OdeModel
from torchrl_fe.models.scales import Scales, measure_scales
from torchrl_fe.models.sde import SdeModel
from torchrl_fe.models.time_steps import LONG_AND_SHORT, longer_steps, steps_in, substeps_per_time, time_step

_NOISE_STRIDE = 0.7  # a jump by noise, in sqrt(cells) cells
_SHARE_WITH_A_HORIZON = (1 / 3,)  # of the longer step; layers in time allow only one length
_SUBSTEPS_PER_VARIATION = 4


def semi_lagrangian(task: Task, mesh: Mesh, dt: float | None = None, horizon: float | None = None) -> Scheme:
    """A time step that all vertices share, and often a shorter one too. A user's `dt` is the only one."""
    equation = task.equation
    scales = measure_scales(equation, mesh.cells, mesh.device)
    durations = _choose_durations(task, mesh, scales, horizon) if dt is None else [dt]
    steps = 0
    if horizon is not None:
        steps = steps_in(horizon, durations[0])
        durations = [horizon / steps]
    looks_on_the_way = equation.has_terminal_set or (task.allowed is not None and dt is None)
    per_time = substeps_per_time(scales, mesh.cells, looks_on_the_way)
    time_steps = [
        time_step(each, max(per_time, _SUBSTEPS_PER_VARIATION * scales.variation)) for each in durations
    ]
    models: list[EquationModel] = [OdeModel(equation, each) for each in time_steps]
    if equation.has_noise:  # a jump looks for the terminal set every half a cell
        checks = math.ceil(2 * max(mesh.cells) * math.sqrt(scales.diffusion * durations[0])) or 1
        models = [SdeModel(equation, each, checks, scales.noise_sources) for each in time_steps]
    return Scheme(mesh, models, steps)


def _choose_durations(task: Task, mesh: Mesh, scales: Scales, horizon: float | None) -> list[float]:
    pace = max(scales.variation / 4, task.equation.discount.rate, 1 / (horizon or math.inf))
    shares = _SHARE_WITH_A_HORIZON if horizon else LONG_AND_SHORT
    durations = [mesh.time_step_scale * each for each in longer_steps(scales, mesh.cells, pace, shares)]
    if scales.diffusion > 0:  # noise smooths the values, so that one step of about a cell's time is best
        durations = [min(durations[0], _NOISE_STRIDE**2 / (scales.diffusion * max(mesh.cells)))]
    if task.allowed is None:
        return durations
    # A step that passes a constraint is ruled out, so one of a single cell must always be there.
    cells_per_time = float((scales.speeds * torch.tensor(mesh.cells)).max())
    one_cell = min(durations[-1], 1 / max(cells_per_time, 1e-300))
    return [one_cell] if horizon else [durations[0], one_cell]
