"""The default scheme: how long each action is followed through the real flow."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.discretisation import Discretisation, scheme_of
from torchrl_fe.methods.hjb.goals import Goals, NearGoals, find_goals
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.binding import has_a_binding_limit
from torchrl_fe.methods.on_mesh.scheme import NO_CAUTION, Caution
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.modes import JumpChain, Jumping, Switching
from torchrl_fe.models.ode import EquationModel, OdeModel
from torchrl_fe.models.sde import RowClock, SdeModel
from torchrl_fe.simulation.limits import TOUCHING, Limits
from torchrl_fe.simulation.survey import Scales, Survey
from torchrl_fe.simulation.time_steps import (
    LONG_AND_SHORT,
    STRIDE,
    longer_steps,
    steps_in,
    substeps_per_time,
    time_step,
)
from torchrl_fe.statement.inputs import Inputs, sampled_times
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction

_NOISE_STRIDE = 0.7  # the longest jump by noise, in sqrt(cells) cells, where all rows share their time step
_OWN_NOISE_STRIDE = 0.2  # and where each has its own
_LEAST_STRIDE = 1.2  # cells
_SHARE_WITH_A_HORIZON = (1 / 3,)  # of the longer step; layers in time allow only one length
_SUBSTEPS_PER_VARIATION = 4
_MOST_LOOKS = 4  # for the terminal set in a substep, which is then two cells long
_CARE_OF_JUMPS = 4  # a step holds at most one, so two must be rare
_SUBSTEPS_PER_CELL_AT_A_JUMP = 4
_STEPS_PER_SWING = 6  # of a function of the time, from its lowest to its highest
_MARGIN = 1e-3  # cells, for the error of integration, where an action can be as near a limit as it likes
_SHORTEST_MOVE = 1e-5  # cells in a step at top speed; a row places its arrival to about 1e-8
_OUT_OF_STEP = 0.9137  # moves of whole cells would part the vertices into classes that never meet
_SPARE_RATE = 2  # times the highest rate of jumps under the levels, for the actions between
_MOST_SUBSTEPS = 100_000


class _Traits(NamedTuple):
    """What the survey and the mesh show of an equation. They choose the time steps, and leave the model as it is."""

    scales: Scales
    goals: Goals
    cells_per_time: float  # at top speed
    switches: bool
    varies_in_time: bool
    swings: float  # over the horizon


def semi_lagrangian(
    task: EquationTask,
    mesh: Mesh,
    dt: float | None = None,
    horizon: float | None = None,
    caution: Caution = NO_CAUTION,
) -> Discretisation:
    """A long time step and a shorter one, between which the controller chooses. A user's `dt` is the only one.

    There is only one, which is the control period, where a limit binds or a disturbance or the time has an effect.
    """
    equation = task.equation
    survey = Survey(equation, mesh.device)
    is_timed = bool(task.timed_functions)
    scales = survey.scales(mesh.resolution, sampled_times(horizon, is_timed), task.usual_actions)
    cells_per_time = float((scales.speeds * torch.tensor(mesh.resolution)).max())
    if dt is not None and 0 < dt * cells_per_time < _SHORTEST_MOVE:
        raise ValueError(
            f"dt = {dt:g} moves the state by only {dt * cells_per_time:.2g} cells, which the mesh cannot resolve; "
            f"leave it out, or raise it to at least {_SHORTEST_MOVE / cells_per_time:.2g}"
        )
    masks: Any = [task.allowed] * task.is_mask_timed
    changes = survey.swings_in_time(horizon, masks) if is_timed and horizon else (False, 0.0)
    traits = _Traits(
        scales, find_goals(equation, mesh), max(cells_per_time, 1e-300), survey.switches(), *changes
    )
    period = None
    if task.has_limits:
        equation.require_no_noise(
            "a hard limit", "noise can cross any limit, so end the trajectory there at a cost"
        )
        limits = Limits.on(equation, mesh, task.final_clearance, horizon)  # type: ignore[arg-type]
        limited = _discretised(task, mesh, traits, dt, horizon, True, limits, caution)
        period = limited.scheme.dt if mesh.domain.continuous else None
        if has_a_binding_limit(limited.scheme):
            return limited._replace(control_period=period)
    is_disturbed = len(equation.disturbances) > 1 and survey.feels_the_disturbance()
    free = _discretised(task, mesh, traits, dt, horizon, traits.varies_in_time or is_disturbed)
    if equation.disturbances.are_given and mesh.domain.continuous:
        period = free.models[-1].time_step.dt
    return free._replace(control_period=period)


def _discretised(
    task: EquationTask,
    mesh: Mesh,
    traits: _Traits,
    dt: float | None,
    horizon: float | None,
    is_sampled: bool,
    limits: Limits | None = None,
    caution: Caution = NO_CAUTION,
) -> Discretisation:
    equation = task.equation
    scales, goals, cells_per_time, *_ = traits
    durations = _durations(task, mesh, traits, horizon, is_sampled) if dt is None else [dt]
    steps = 0
    if horizon is not None:
        steps = steps_in(horizon, durations[0])
        steps = (
            _steps_that_follow(traits.swings, horizon, steps)
            if dt is None and traits.varies_in_time
            else steps
        )
        durations = [horizon / steps]
    has_obstacles = equation.has_terminal_set or (limits is not None and equation.clearance.is_given)
    looks_closely = has_obstacles or (task.allowed is not None and dt is None)
    cells = mesh.finest if looks_closely and task.has_own_ticks else mesh.resolution
    per_time = substeps_per_time(scales, cells, looks_closely)
    per_time = max(per_time, _SUBSTEPS_PER_VARIATION * scales.variation)
    if traits.varies_in_time:  # at least two, so that the middle of a step is not all that is seen of it
        per_time = max(per_time, 1.5 / durations[0])
    if per_time * durations[0] > _MOST_SUBSTEPS:
        raise ValueError(
            f"a step of {durations[0]:g} would take {per_time * durations[0]:.2g} substeps; "
            f"leave dt out, or lower it to at most {_MOST_SUBSTEPS / per_time:.2g}"
        )
    looks = 1
    if equation.has_terminal_set and task.allowed is None and goals.jumps is None and not is_sampled:
        smooth = max(
            substeps_per_time(scales, mesh.resolution, False), _SUBSTEPS_PER_VARIATION * scales.variation
        )
        looks = min(max(int(per_time / max(smooth, 1e-300)), 1), _MOST_LOOKS)
    has_own_clocks = (
        scales.diffusion > 0
        and dt is None
        and not _has_one_step(task, horizon, is_sampled)
        and task.allowed is None
    )
    clock = _row_clock(task, mesh, scales, durations[0]) if has_own_clocks else None

    def model(duration: float, substeps_in_unit_time: float) -> EquationModel:
        step = time_step(duration, substeps_in_unit_time, looks)
        if not equation.has_noise:
            return OdeModel(equation, step, limits)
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
    marks = [each for each in (goals.targets, goals.jumps, _place_of_rest(task, goals)) if each is not None]
    if marks and len(models) > 1 and durations[-1] > 1.01 / cells_per_time:
        one_cell = model(1 / cells_per_time, per_time)
        models[-1] = _near(goals, torch.stack(marks).any(0), scales, models[-1], one_cell)
    chain = jump_chain(equation, scales, dt or horizon, limits, mesh if task.is_average else None)
    models = [with_modes(each, scales, limits) for each in models] if chain is None else [chain]
    margin = TOUCHING if equation.interval is None else _MARGIN
    scheme = scheme_of(
        task, mesh, models, steps=steps, is_sampled=is_sampled, limits=limits, margin=margin, caution=caution
    )
    if chain is not None:
        return Discretisation(scheme, models)
    needs_both = equation.can_end or task.allowed is not None or traits.switches or one_cell is not None
    return Discretisation(scheme, models, goals, one_cell and with_modes(one_cell, scales), needs_both)


def _has_one_step(task: EquationTask, horizon: float | None, is_sampled: bool) -> bool:
    """Whether all rows must last as long."""
    return horizon is not None or is_sampled or task.is_average


def model_for_the_long_run(equation: Problem, mesh: Mesh, actions: torch.Tensor) -> EquationModel:
    """One whose rows all last as long, for a policy that takes these actions at the vertices."""
    nothing = UserFunction("final_reward", None)
    free = dataclasses.replace(equation, interval=None, actions=_some_of(actions))
    task = EquationTask(free, nothing, nothing, None, False, None, is_average=True)
    return semi_lagrangian(task, mesh).models[0]


def _some_of(actions: torch.Tensor) -> torch.Tensor:
    """A few that span them."""
    rows = actions.reshape(len(actions), -1)
    return actions[torch.cat([rows.argmin(0), rows.argmax(0), rows.norm(dim=1).argmin()[None]]).unique()]


def _place_of_rest(task: EquationTask, goals: Goals) -> torch.Tensor | None:
    """With no discount a set point is a target: listed actions must land on it, or go on paying."""
    if task.rest is None or task.equation.discount.rate or task.equation.interval is not None:
        return None
    grid = goals.grid
    marks = torch.zeros(grid.size, dtype=torch.bool, device=grid.device)
    return marks.index_fill_(0, grid.nearest_vertex(task.rest.states), True).view(grid.shape)


def _durations(
    task: EquationTask, mesh: Mesh, traits: _Traits, horizon: float | None, is_sampled: bool
) -> list[float]:
    """Where there is only one, a jump of the reward or a switch must be timed to a cell."""
    durations = _choose_durations(task, mesh, traits.scales, horizon)
    if not _has_one_step(task, horizon, is_sampled):
        return durations
    if task.is_average:
        durations = [_OUT_OF_STEP * each for each in durations]
    needs_timing = traits.goals.jumps is not None or (is_sampled and traits.switches)
    return [min(durations[-1], 1 / traits.cells_per_time) if needs_timing else durations[-1]]


def _steps_that_follow(swings: float, horizon: float, least: int) -> int:
    """Enough to follow how the functions change. Schedules change on the hour, so steps fit into a whole unit."""
    steps = max(least, math.ceil(_STEPS_PER_SWING * swings))
    is_on_the_hour = horizon.is_integer() and horizon <= 4 * steps
    return int(horizon) * math.ceil(steps / horizon) if is_on_the_hour else steps


def with_modes(model: EquationModel, scales: Scales, limits: Limits | None = None) -> EquationModel:
    """With the equation's jumps and its switch, if it has any."""
    equation = model.problem
    if scales.jump_kinds:
        model = Jumping(equation, model.time_step, model, scales.jump_kinds, limits)
    return model if not equation.switch.is_given else Switching(equation, model.time_step, model)


def jump_chain(
    equation: Problem,
    scales: Scales,
    clock: float | None,
    limits: Limits | None = None,
    evened_on: Mesh | None = None,
) -> EquationModel | None:
    """The exact model of a problem that only jumps, unless a `clock` of fixed steps is asked for.

    Args:
        evened_on: the states at which its steps must all last as long.
    """
    if equation.domain.continuous or clock is not None or not scales.jump_kinds:
        return None
    rate = scales.jump_rate
    if evened_on is not None:
        at = equation.under_each_disturbance(Inputs(*every_pair(evened_on.states(), equation.actions)))
        rate = _SPARE_RATE * max(rate, float(equation.jumps_from(at)[0].sum(1).max()))
    chain = JumpChain(
        equation, time_step(1 / (rate or 1.0), 0), scales.jump_kinds, limits, evened_on is not None
    )
    return with_modes(chain, scales._replace(jump_kinds=0))


def _near(
    goals: Goals, marks: torch.Tensor, scales: Scales, usual: EquationModel, closer: EquationModel
) -> EquationModel:
    """`closer` takes over wherever a step of `usual` could reach a mark."""
    region = goals.near(marks, scales.speeds * usual.time_step.dt)
    return NearGoals(usual.problem, usual.time_step, usual, closer, region)


def _pace(task: EquationTask, scales: Scales, horizon: float | None = None) -> float:
    """How fast anything but the state changes."""
    return max(
        scales.variation / 4,
        task.equation.discount.rate,
        _CARE_OF_JUMPS * scales.jump_rate,
        1 / (horizon or math.inf),
    )


def _choose_durations(task: EquationTask, mesh: Mesh, scales: Scales, horizon: float | None) -> list[float]:
    shares = _SHARE_WITH_A_HORIZON if horizon else LONG_AND_SHORT
    pace = _pace(task, scales, horizon)
    durations = [mesh.time_step_scale * each for each in longer_steps(scales, mesh.resolution, pace, shares)]
    if scales.diffusion > 0:  # noise smooths the values, so that one time step is enough
        cells = max(mesh.resolution)
        stride = _NOISE_STRIDE
        if task.is_average and not _has_quiet_axes(scales):  # as each row's own clock would have it
            stride = max(_OWN_NOISE_STRIDE, _LEAST_STRIDE / cells**0.5)
        durations = [min(durations[0], stride**2 / (scales.diffusion * cells))]
    if task.allowed is None:
        return durations
    # A step that passes a constraint is ruled out, so one of a single cell must always be there.
    cells_per_time = float((scales.speeds * torch.tensor(mesh.resolution)).max())
    one_cell = min(durations[-1], 1 / max(cells_per_time, 1e-300))
    return [one_cell] if horizon else [durations[0], one_cell]


def _row_clock(task: EquationTask, mesh: Mesh, scales: Scales, shared: float) -> RowClock:
    """An axis that moves without noise still needs the long step, or it would be smeared."""
    roots = torch.tensor(mesh.resolution, dtype=torch.float64).sqrt()
    pace = max(_pace(task, scales), 1e-3 * scales.diffusion)
    return RowClock(
        spreads=(_OWN_NOISE_STRIDE * roots).clamp(min=_LEAST_STRIDE).to(mesh.device),
        strides=(STRIDE / 5 * roots).clamp(min=_LEAST_STRIDE).to(mesh.device),
        noisy=scales.noisy.to(mesh.device),
        shortest=shared if _has_quiet_axes(scales) else 0.0,
        longest=max(shared, 1 / (pace * float(roots.min()))),
    )


def _has_quiet_axes(scales: Scales) -> bool:
    """Whether some move without noise."""
    return bool(((scales.speeds > 0) & ~scales.noisy).any())
