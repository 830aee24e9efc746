"""A clone that remembers: a PI or PID controller, a lag, or a relay with hysteresis."""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.identification.cloning import Objective, fit_clone, linear_shape, objective_for
from torchrl_fe.identification.history import states_at, whole_memory
from torchrl_fe.identification.regression import fit_series
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.laws.clone import Imitation
from torchrl_fe.laws.memory import IntegralAction, Matrix, Memory
from torchrl_fe.laws.network import Network
from torchrl_fe.support.least_squares import size_of

_MOST_STEPS_BACK = 4  # for a filtered derivative, and a reading that comes late
_ROWS = 10_000
_FREE_RUNS = 32
_FREE_STEPS = 150
_WORTH_A_STEP = 0.85  # of the error without it
_EXPLAINS_IT = 0.2  # of that error; curves of the state then have nothing to add
_FAITHFUL = 0.01  # of the actions' spread
_ROUNDING = 1e-4  # of the actions' spread
_FEWEST_STARTS = 10  # for each observed variable, to learn from them how the controller starts


def clones_of(
    study: Study, limits: Tensor | None, history: int | None
) -> list[tuple[Imitation, Memory | None]]:
    """The most faithful comes first. One with memory is there only if it follows the log clearly better on its own.

    One step ahead the last action would always seem to help, since the state changes slowly.

    Args:
        limits: of continuous actions.
    """

    def limited(imitation: Imitation) -> Imitation:
        return (
            imitation if limits is None else dataclasses.replace(imitation, limits=limits, is_continuous=True)
        )

    linear, richer = fit_clone(study)
    linear = limited(linear)
    most_steps = 1 if study.coding.is_categorical else _MOST_STEPS_BACK
    most_steps = min(most_steps, most_steps if history is None else history) * study.sequences.are_runs
    fit = _fit_scores if study.coding.is_categorical else _fit_commands
    best = None
    least_error = linear_error = _free_error(study, linear, None)
    for steps in range(1, most_steps + 1):
        found = fit(study, linear, whole_memory(study, steps)) if least_error > _FAITHFUL else None
        if found is not None and (error := _free_error(study, *found)) < _WORTH_A_STEP * least_error:
            best, least_error = found, error
    if best is not None and least_error < _EXPLAINS_IT * linear_error:
        return [best, (linear, None)]
    plain = limited(richer())
    if best is not None and least_error < _WORTH_A_STEP * _free_error(study, plain, None):
        return [best, (plain, None)]
    return [(plain, None)]


def _free_error(study: Study, imitation: Imitation, memory: Memory | None) -> float:
    """Along the logged readings, from the logged past but then with its own actions."""
    sequences = study.sequences
    data = study.data
    starts = some_of(sequences.run_ages % _FREE_STEPS == 0, _FREE_RUNS)
    path = [starts]
    for _ in range(_FREE_STEPS - 1):
        path.append(sequences.following[path[-1]].where(path[-1] >= 0, -1))
    rows = torch.stack(path)
    if memory is None:
        actions = imitation.actions(data.states[rows.flatten()])
    else:
        states = states_at(sequences, starts, memory)
        parts = [imitation.actions(states)]
        for readings in data.states[rows[1:]].double():
            states = memory.next_states(states, parts[-1].double(), readings)
            parts.append(imitation.actions(states))
        actions = torch.cat(parts)
    own, logged = (study.coding.features(each) for each in (actions, data.actions[rows.flatten()]))
    return float((own - logged)[rows.flatten() >= 0].abs().mean())


def _fit_scores(study: Study, plain: Imitation, memory: Memory) -> tuple[Imitation, Memory]:
    rows = some_of(study.sequences.run_ages >= memory.steps, _ROWS)
    states = states_at(study.sequences, rows, memory)
    shape = linear_shape(states, memory.periods)
    layer = objective_for(study).fit_layer(shape.inputs(states), rows)
    return dataclasses.replace(plain, network=dataclasses.replace(shape, layers=(layer,))), memory


def _fit_commands(study: Study, plain: Imitation, memory: Memory) -> tuple[Imitation, Memory] | None:
    """On the rows where no action is at a stop. Dither and rounding are errors that follow each other."""
    objective = objective_for(study)
    series = study.sequences.series(_ROWS)
    is_free = ~objective.is_at_a_stop(series.rows)
    is_free &= series.lagged(is_free.double(), memory.steps).all(1)
    if is_free.sum() < FEWEST_ROWS // 2:
        return None
    states = states_at(study.sequences, series.rows, memory)
    shape = linear_shape(states, ())
    design = torch.nn.functional.pad(shape.inputs(states), (0, 1), value=1.0)
    targets = study.coding.standardised(study.data.actions[series.rows]).T
    fits = [fit_series(design, each, series, _ROUNDING * size_of(each), is_free.double()) for each in targets]
    network = objective.in_the_logs_units(shape, (torch.stack([fit.weights for fit in fits], 1),))
    assert plain.limits is not None
    command = _affine_map(network)
    frozen = _frozen(command, memory)
    opening = _opening(study, objective, command, memory)
    integrator = IntegralAction(*map(_as_matrix, (command, frozen, opening, plain.limits)))
    return dataclasses.replace(plain, network=network), dataclasses.replace(memory, integrator=integrator)


def _affine_map(network: Network) -> Tensor:
    """Of a linear network of states that do not wrap."""
    (scale, offset), (layer,) = network.frame, network.layers
    return torch.cat([scale[:, None] * layer[:-1], (layer[-1] + offset @ layer[:-1])[None]])


def _frozen(command: Tensor, memory: Memory) -> Tensor:
    """The last command, and what changes add to it. The rest of `command` is its integral action."""
    observed = memory.observed
    frozen = torch.zeros_like(command)
    frozen[observed:-1] = command[observed:-1]
    on_the_past = frozen[observed:-1].view(memory.steps, memory.width, -1)[:, observed:]
    on_the_past[0] = torch.eye(command.shape[1], device=command.device) - on_the_past[1:].sum(0)
    return frozen


def _opening(study: Study, objective: Objective, command: Tensor, memory: Memory) -> Tensor:
    """The command before an episode, so that the first action is what the controller took at such a start.

    With few starts in the log, that is what it took at such a reading at any time.
    """
    observed = memory.observed
    rows = (study.sequences.ages == 0).nonzero()[:, 0]
    rows = rows if len(rows) >= _FEWEST_STARTS * observed else study.sample
    states = study.data.states[rows]
    shape = linear_shape(states, ())
    first = _affine_map(
        objective.in_the_logs_units(shape, (objective.fit_layer(shape.inputs(states), rows),))
    )
    carried = command[observed:-1].view(memory.steps, memory.width, -1)[:, observed:].sum(0)
    return (first - torch.cat([command[:observed], command[-1:]])) @ torch.linalg.pinv(carried)


def _as_matrix(tensor: Tensor) -> Matrix:
    return tuple(map(tuple, tensor.tolist()))
