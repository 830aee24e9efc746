"""An equation that depends on time, or has hard limits: one step length, at which it must also be acted on."""

import math

import torch

from torchrl_fe.bellman.choosing import Chooser
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.schemes import jump_chain, step_length, with_modes
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import Scheme, Solved, Task, wrapped_models
from torchrl_fe.methods.stepwise import Stepwise
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.ode import EquationModel, OdeModel
from torchrl_fe.models.sde import SdeModel
from torchrl_fe.simulation.limits import TOUCHING, Limits
from torchrl_fe.simulation.survey import Survey, sampled_times
from torchrl_fe.simulation.time_steps import steps_in, substeps_per_time, time_step
from torchrl_fe.statement.inputs import Inputs

_MARGIN = 1e-3  # cells, for the error of integration
_PROBED_TIMES = 400
_PROBED_STATES = 8
_STEPS_PER_SWING = 6  # of a function, from its lowest to its highest


def solve(task: Task, mesh: KuhnMesh, settings: HjbSettings, caution: float) -> Solved:
    """By `Stepwise`, on the same flow as the default."""
    equation = task.equation
    horizon = settings.horizon
    limits = Limits.on(equation, mesh, task.final_clearance, horizon)
    if limits is not None:
        equation.require_no_noise(
            "a hard limit", "noise can cross any limit, so end the trajectory there at a cost"
        )
    is_timed = bool(task.timed_functions)
    scales = Survey(equation, mesh.device).scales(mesh.resolution, sampled_times(horizon, is_timed))
    dt = settings.dt or step_length(task, mesh, scales, horizon)
    steps = 0
    if horizon is not None:
        steps = (
            steps_in(horizon, dt) if settings.dt or not is_timed else _steps_in_time(task, mesh, horizon, dt)
        )
        dt = horizon / steps
    looks_on_the_way = equation.has_terminal_set or equation.clearance.is_given
    step = time_step(
        dt,
        max(
            substeps_per_time(scales, mesh.resolution, looks_on_the_way),
            4 * scales.variation,
            1.5 * is_timed / dt,
        ),
    )
    model: EquationModel = OdeModel(equation, step, limits)
    if equation.has_noise:
        checks = math.ceil(2 * max(mesh.resolution) * math.sqrt(scales.diffusion * dt)) or 1
        model = SdeModel(equation, step, checks, scales.noise_sources, mesh)
    model = with_modes(model, scales, limits)
    model = jump_chain(equation, scales, settings.dt or horizon, limits) or model
    interval = task.equation.interval
    margin = TOUCHING if interval is None else _MARGIN
    (wrapped,) = wrapped_models(task, Scheme(mesh, [model]))
    chooser = Chooser(wrapped, mesh, interval, margin, caution)
    problem = Stepwise(chooser, limits, model.outcome_count, is_timed)
    problem.require_room(steps)
    if horizon is None:
        law, report = problem.for_ever(bool(equation.discount.rate), settings.tol, settings.max_sweeps)
    else:
        law, report = problem.over_time(task.final_values(mesh, horizon), steps, horizon, settings.max_sweeps)
    period = (
        {}
        if (limits is None and not equation.disturbances.are_given) or not equation.domain.continuous
        else {"control_period": dt}
    )
    return Solved(
        law,
        {"dt": dt, **period, "time_steps": 1, "substeps": step.finest().substeps, "coverage": 1.0, **report},
    )


def _steps_in_time(task: Task, mesh: KuhnMesh, horizon: float, dt: float) -> int:
    """Enough to follow how the functions change. Schedules change on the hour, so steps fit into a whole unit."""
    equation = task.equation
    survey = Survey(equation, mesh.device)
    at = Inputs(*every_pair(survey.free_states(_PROBED_STATES), equation.actions[[0, -1]]))
    times = (torch.arange(_PROBED_TIMES, dtype=torch.float64) + 0.5) * horizon / _PROBED_TIMES
    signals = survey.signals(
        lambda at: torch.column_stack([equation.dynamics(*at), equation.running_reward(*at)]), at, times
    ).flatten(1)
    swings = (signals.diff(dim=0).abs().sum(0) / (signals.amax(0) - signals.amin(0))).nan_to_num()
    steps = max(
        steps_in(horizon, dt), math.ceil(_STEPS_PER_SWING * float(swings.max()) if len(swings) else 0)
    )
    is_on_the_hour = horizon.is_integer() and horizon <= 4 * steps
    return int(horizon) * math.ceil(steps / horizon) if is_on_the_hour else steps
