"""Finds out whether the shocks only move one whole-number axis, as a Markov chain of incomes or prices does."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.models.chain import Chain
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.statement.inputs import Inputs, cycled

_WORTH_IT = 1 << 18  # outcomes in the whole table


def find_chain(model: StepModel, mesh: KuhnMesh) -> Chain | None:
    """From the graph of the step, which shows what each result depends on at every state and action."""
    problem = model.problem
    shocks = problem.shocks
    if shocks is None or not mesh.domain.integer or problem.clearance.is_given:
        return None
    if mesh.size * len(model.actions) * len(shocks.values) < _WORTH_IT:
        return None
    problem.compilation.offer(mesh.some_states())
    of_results = _sources(model, mesh, lambda at: [field for field in problem.step(*at) if field is not None])
    if of_results is None:
        return None
    moved = [place for place, each in enumerate(of_results) if "w" in each]
    if len(moved) != 1 or moved[0] not in mesh.domain.integer:
        return None
    (axis,) = moved
    needed = [of_results[axis]]
    if problem.probabilities.is_given and shocks.markov_axis != axis:
        needed += _sources(model, mesh, lambda at: [problem.probabilities(*at)]) or [{"anything"}]
    matrix = _chances_of_modes(model, mesh, axis) if all(each <= {"w", axis} for each in needed) else None
    return None if matrix is None else Chain(axis, matrix, mesh.shape)


def _sources(
    model: StepModel, mesh: KuhnMesh, read: Callable[[Inputs], list[Tensor]]
) -> list[set[int | str]] | None:
    """What each number that is read depends on: axes of the state, and letters of "udwt". None if it has no trace."""
    examples = partial(model.problem.compilation.examples, "xudwt")
    trace = RowFunction("step", lambda *batches: read(Inputs(*batches)), examples, device=mesh.device).trace
    if trace is None:
        return None
    recipe = trace.recipe
    states, *others = recipe.arguments
    sources: dict[int, set[int | str]] = {number: {axis} for axis, number in enumerate(states.numbers)}
    for role, part in zip("udwt", others, strict=True):
        sources |= {number: {role} for number in part.numbers}
    for number, _, operands, _ in recipe.instructions:
        sources[number] = set().union(*(sources[operand] for operand in operands))
    return [sources[number] for part in recipe.results for number in part.numbers]


def _chances_of_modes(model: StepModel, mesh: KuhnMesh, axis: int) -> Tensor | None:
    """`[modes, modes]`, or None if a shock can lead to what is not a mode in the box."""
    assert model.problem.shocks is not None
    count = mesh.shape[axis]
    states = mesh.states(torch.arange(count, device=mesh.device) * mesh.strides[axis])
    at = Inputs(states, cycled(model.actions[:1], states))
    taken = model.stepped(at, len(model.problem.shocks.values))
    modes = (taken.next_states[:, axis] - mesh.domain.low[axis]).view(count, -1)
    if not torch.equal(modes, modes.round().clamp(0, count - 1)):
        return None
    chances = model.problem.chances(at).cpu()
    return chances.new_zeros(count, count).scatter_add_(1, modes.long().cpu(), chances).to(mesh.device)
