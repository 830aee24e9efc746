"""The default scheme: how long each action is followed through the real flow."""

import math

import torch

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.goals import Goals, NearGoals, find_goals
from torchrl_fe.methods.hjb.tables import Scheme, Task
from torchrl_fe.models.modes import JumpChain, Jumping, Switching
from torchrl_fe.models.ode import EquationModel, OdeModel
from torchrl_fe.models.sde import RowClock, SdeModel
from torchrl_fe.simulation.limits import Limits
from torchrl_fe.simulation.survey import Scales, Survey
from torchrl_fe.simulation.time_steps import (
    LONG_AND_SHORT,
    STRIDE,
    longer_steps,
    steps_in,
    substeps_per_time,
    time_step,
)
from torchrl_fe.statement.problem import Problem

_NOISE_STRIDE = 0.7  # the longest jump by noise, in sqrt(cells) cells, where all rows share their time step
_OWN_NOISE_STRIDE = 0.2  # and where each has its own
_SHARE_WITH_A_HORIZON = (1 / 3,)  # of the longer step; layers in time allow only one length
_SUBSTEPS_PER_VARIATION = 4
_MOST_LOOKS = 4  # for the terminal set in a substep, which is then two cells long
_CARE_OF_JUMPS = 4  # a step holds at most one, so two must be rare
_SUBSTEPS_PER_CELL_AT_A_JUMP = 4


def semi_lagrangian(task: Task, mesh: Mesh, dt: float | None = None, horizon: float | None = None) -> Scheme:
    """A long time step, and often a shorter one too. A user's `dt` is the only one."""
    equation = task.equation
    scales = Survey(equation, mesh.device).scales(mesh.resolution, actions=task.usual_actions)
    goals = find_goals(equation, mesh)
    cells_per_time = max(float((scales.speeds * torch.tensor(mesh.resolution)).max()), 1e-300)
    durations = _choose_durations(task, mesh, scales, horizon) if dt is None else [dt]
    if horizon is not None and dt is None and goals.jumps is not None:
        durations = [min(durations[0], 1 / cells_per_time)]
    steps = 0
    if horizon is not None:
        steps = steps_in(horizon, durations[0])
        durations = [horizon / steps]
    looks_on_the_way = equation.has_terminal_set or (task.allowed is not None and dt is None)
    per_time = substeps_per_time(scales, mesh.resolution, looks_on_the_way)
    per_time = max(per_time, _SUBSTEPS_PER_VARIATION * scales.variation)
    looks = 1
    if equation.has_terminal_set and task.allowed is None and goals.jumps is None:
        smooth = max(
            substeps_per_time(scales, mesh.resolution, False), _SUBSTEPS_PER_VARIATION * scales.variation
        )
        looks = min(max(int(per_time / max(smooth, 1e-300)), 1), _MOST_LOOKS)
    has_own_clocks = scales.diffusion > 0 and dt is None and horizon is None and task.allowed is None
    clock = _row_clock(task, mesh, scales, durations[0]) if has_own_clocks else None

    def model(duration: float, substeps_in_unit_time: float) -> EquationModel:
        step = time_step(duration, substeps_in_unit_time, looks)
        if not equation.has_noise:
            return OdeModel(equation, step)
        # A jump looks for the terminal set every half a cell.
        checks = math.ceil(2 * max(mesh.resolution) * math.sqrt(scales.diffusion * durations[0])) or 1
        return SdeModel(equation, step, checks, scales.noise_sources, mesh, clock)

    models = [model(each, per_time) for each in durations]
    if goals.jumps is not None:
        per_time = max(per_time, _SUBSTEPS_PER_CELL_AT_A_JUMP * cells_per_time)
        models = [
            _near(goals, goals.jumps, scales, each, model(each.time_step.dt, per_time)) for each in models
        ]
    one_cell = None
    marks = [each for each in (goals.targets, goals.jumps) if each is not None]
    if marks and len(models) > 1 and durations[-1] > 1.01 / cells_per_time:
        one_cell = model(1 / cells_per_time, per_time)
        models[-1] = _near(goals, torch.stack(marks).any(0), scales, models[-1], one_cell)
    chain = jump_chain(equation, scales, dt or horizon)
    if chain is not None:
        return Scheme(mesh, [chain])
    models = [with_modes(each, scales) for each in models]
    return Scheme(mesh, models, steps, goals, one_cell and with_modes(one_cell, scales))


def with_modes(model: EquationModel, scales: Scales, limits: Limits | None = None) -> EquationModel:
    """With the equation's jumps and its switch, if it has any."""
    equation = model.problem
    if scales.jump_kinds:
        model = Jumping(equation, model.time_step, model, scales.jump_kinds, limits)
    return model if not equation.switch.is_given else Switching(equation, model.time_step, model)


def jump_chain(
    equation: Problem, scales: Scales, clock: float | None, limits: Limits | None = None
) -> EquationModel | None:
    """The exact model of a problem that only jumps, unless a `clock` of fixed steps is asked for."""
    if equation.domain.continuous or clock is not None or not scales.jump_kinds:
        return None
    chain = JumpChain(equation, time_step(1 / (scales.jump_rate or 1.0), 0), scales.jump_kinds, limits)
    return with_modes(chain, scales._replace(jump_kinds=0))


def step_length(task: Task, mesh: Mesh, scales: Scales, horizon: float | None) -> float:
    """The one time step of a scheme that has no other. A switch should be timed to a cell."""
    dt = _choose_durations(task, mesh, scales, horizon)[-1]
    cells_per_time = float((scales.speeds * torch.tensor(mesh.resolution)).max())
    return dt if not task.equation.switch.is_given else min(dt, 1 / max(cells_per_time, 1e-300))


def _near(
    goals: Goals, marks: torch.Tensor, scales: Scales, usual: EquationModel, closer: EquationModel
) -> EquationModel:
    """`closer` takes over wherever a step of `usual` could reach a mark."""
    region = goals.near(marks, scales.speeds * usual.time_step.dt)
    return NearGoals(usual.problem, usual.time_step, usual, closer, region)


def _pace(task: Task, scales: Scales, horizon: float | None = None) -> float:
    """How fast anything but the state changes."""
    return max(
        scales.variation / 4,
        task.equation.discount.rate,
        _CARE_OF_JUMPS * scales.jump_rate,
        1 / (horizon or math.inf),
    )


def _choose_durations(task: Task, mesh: Mesh, scales: Scales, horizon: float | None) -> list[float]:
    shares = _SHARE_WITH_A_HORIZON if horizon else LONG_AND_SHORT
    pace = _pace(task, scales, horizon)
    durations = [mesh.time_step_scale * each for each in longer_steps(scales, mesh.resolution, pace, shares)]
    if scales.diffusion > 0:  # noise smooths the values, so that one time step is enough
        durations = [min(durations[0], _NOISE_STRIDE**2 / (scales.diffusion * max(mesh.resolution)))]
    if task.allowed is None:
        return durations
    # A step that passes a constraint is ruled out, so one of a single cell must always be there.
    cells_per_time = float((scales.speeds * torch.tensor(mesh.resolution)).max())
    one_cell = min(durations[-1], 1 / max(cells_per_time, 1e-300))
    return [one_cell] if horizon else [durations[0], one_cell]


def _row_clock(task: Task, mesh: Mesh, scales: Scales, shared: float) -> RowClock:
    """An axis that moves without noise still needs the long step, or it would be smeared."""
    roots = torch.tensor(mesh.resolution, dtype=torch.float64).sqrt()
    has_quiet_axes = bool(((scales.speeds > 0) & ~scales.noisy).any())
    pace = max(_pace(task, scales), 1e-3 * scales.diffusion)
    return RowClock(
        spreads=((_OWN_NOISE_STRIDE * roots).clamp(min=1.2).to(mesh.device) * mesh.widths),
        strides=(STRIDE / 5 * roots).clamp(min=1.2).to(mesh.device) * mesh.widths,
        noisy=scales.noisy.to(mesh.device),
        shortest=shared if has_quiet_axes else 0.0,
        longest=max(shared, 1 / (pace * float(roots.min()))),
    )
