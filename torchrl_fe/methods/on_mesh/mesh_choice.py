"""Chooses the cells: solve on finer and finer meshes, until the result is accurate enough or a budget ends."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.geometry.box import Box
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.memory import TooLarge
from torchrl_fe.support.monitoring import on_one_rank
from torchrl_fe.support.options import as_number
from torchrl_fe.support.progress import stage

_ACCURACY = 0.01
_SECONDS = 8.0
_FIRST_VERTICES = 1500
_FIRST_CELLS = (4, 64)  # on an axis, at least and at most
_FINER = 2.0  # each axis, on average
_LEAST_FINER = 1.25  # a smaller change of mesh would say nothing of its error
_UNEVEN = 2.0  # by which an axis may get more or less than the average
_MOST_CELLS = 1 << 14
_CHECKING = 0.25  # of the budget, for one check at most
_CAUTION = 1.3  # on the time foreseen for the next mesh
_LEAST_SIZE = 0.05  # of the spread of the values, for starts that are worth about nothing
_log = logging.getLogger("torchrl_fe")


class Unseen(ValueError):
    """The mesh is too coarse to show something that decides the answer."""


class _Trial(NamedTuple):
    policy: MeshPolicy
    result: Check
    solving: float  # seconds
    checking: float


def choose_cells(
    solve: Callable[[list[int]], MeshPolicy],
    check: Callable[..., Check],
    domain: Box,
    asked: float | None,
    budget: float | None,
) -> MeshPolicy:
    """To the accuracy `asked`, in a `budget` of seconds. The time to compile the kernels is not counted."""
    accuracy = _ACCURACY if asked is None else as_number("accuracy", asked, high=1)
    seconds = _SECONDS if budget is None else as_number("seconds", budget, ends="(]")

    def attempt(cells: list[int]) -> _Trial:
        started = time.perf_counter()
        policy = solve(cells)
        solved = time.perf_counter()
        limit = _CHECKING * seconds if policy.horizon is None and seconds < math.inf else None
        result = on_one_rank(lambda: check(policy, seconds=limit))
        return _Trial(policy, result, *on_one_rank(lambda: (solved - started, time.perf_counter() - solved)))

    with stage("Choosing the cells") as reached:
        with suppress(ValueError, NotConverged):
            solve([2] * domain.dimension)
        trials = [_first_that_sees(attempt, domain)]
        spent = trials[0].solving + trials[0].checking
        while True:
            figures = _errors(trials)
            if max(figures["gap"], figures["change"]) <= accuracy:
                limit = None
                break
            cells = _finer(trials[-1], seconds - spent)
            if cells is None:
                limit = f"the budget of {seconds:g} s"
                break
            try:
                trials = [trials[-1], attempt(cells)]
            except TooLarge:
                limit = "the memory"
                break
            spent += trials[-1].solving + trials[-1].checking
            reached(min(1.0, spent / seconds))
    return _reported(trials[-1], figures, accuracy, limit)


def _first_that_sees(attempt: Callable[[list[int]], _Trial], domain: Box) -> _Trial:
    dimension = len(domain.continuous)
    count = min(max(2 * round(_FIRST_VERTICES ** (1 / dimension) / 2), _FIRST_CELLS[0]), _FIRST_CELLS[1])
    while True:
        try:
            return attempt([count] * domain.dimension)
        except Unseen:
            count *= 2
            if count > _MOST_CELLS or count**dimension > _FIRST_VERTICES**2:
                raise


def _errors(trials: list[_Trial]) -> dict[str, float]:
    """As shares of the size of the returns. An offset in the rewards must not make that large."""
    policy, result, *_ = trials[-1]
    hopeful = result.promised.isfinite()
    values = policy.free_law.values(policy.mesh.states(), 0.0)
    values = values[values.isfinite()] if values.isfinite().any() else torch.zeros_like(values)
    size = float(result.earned[hopeful].nan_to_num(neginf=0).abs().mean()) if hopeful.any() else 0.0
    spread = float(values.max() - values.min())
    size = (min(max(size, _LEAST_SIZE * spread), spread) if spread > 1e-6 * size else size) or 1.0
    change = math.inf
    if len(trials) > 1:
        changes = result.promised - trials[-2].result.promised
        change = float(changes.nan_to_num(nan=0.0, posinf=size, neginf=size).abs().mean())
    return {
        "gap": max(0.0, result.gap - 2 * result.standard_error) / size,
        "change": change / size,
        "size": size,
    }


def _finer(trial: _Trial, seconds: float) -> list[int] | None:
    """The next mesh, if one that is worth the work fits in the time left."""
    policy, result, solving, checking = trial
    axes = policy.mesh.domain.continuous
    cells = torch.tensor(policy.mesh.cells, dtype=torch.float64)[axes]
    dimension = len(cells)
    finer = min(_FINER, 16 ** (1 / dimension))
    # Vertices grow with the power d, and sweeps and substeps each with about the root.
    while finer > 1 and _CAUTION * (solving * finer ** (dimension + 0.5) + checking * finer) > seconds:
        finer *= 0.95
    if finer < _LEAST_FINER ** min(1, 3 / dimension) or cells.max() >= _MOST_CELLS:
        return None
    # The error is the sum over the axes of curvature times width squared, which is least where those are equal.
    shares = _bends(policy, result)[axes].sqrt()
    shares = shares.clamp(min=float(shares.max()) / _UNEVEN**2 or 1.0)
    factors = (finer * shares / shares.log().mean().exp()).clamp(min=1)
    factors = factors ** (dimension * math.log(finer) / factors.log().sum())
    return (2 * (cells * factors / 2).round()).long().tolist()


def _bends(policy: MeshPolicy, result: Check) -> Tensor:
    """`[d]`: the mean second difference of the values along each axis, where the checked trajectories go."""
    paths = result.paths[:, :-1]
    steps = torch.arange(paths.shape[1], dtype=torch.float64, device=paths.device).expand(paths.shape[:2])
    moving = (result.paths.diff(dim=1) != 0).any(2) | (steps == 0)
    states = torch.cat([result.starts, paths[moving]])
    times = torch.cat([0 * result.promised.nan_to_num(neginf=0), result.dt * steps[moving]])
    weights = policy.discount.after(times)
    mesh = policy.mesh
    low, high = policy.bounds[0], policy.bounds[2]
    bends = []
    for axis, step in enumerate(mesh.widths.diag()):
        centres = states if mesh.domain.periodic[axis] else states.clamp(low + step, high - step)
        behind, here, ahead = (
            policy.free_law.finite_values(centres + way * step, times) for way in (-1, 0, 1)
        )
        bends.append(((behind + ahead - 2 * here).abs() * weights).mean())
    return torch.stack(bends).cpu()


def _reported(trial: _Trial, figures: dict[str, float], accuracy: float, limit: str | None) -> MeshPolicy:
    policy = trial.policy
    found = (
        f"on {policy.mesh.cells} cells, promised and earned returns differ by {figures['gap']:.2%} of "
        f"{figures['size']:.4g}, and the last change of mesh moved the values by {figures['change']:.2%}"
    )
    if math.isinf(figures["change"]):
        found = found.rpartition(", and")[0] + ", and no second mesh was solved"
    unfinished = trial.result.summary()["unfinished"]
    found += f"; {unfinished:.0%} of the runs were cut off unfinished" if unfinished else ""
    words = f"within {accuracy:.2%}: {found}"
    if limit is not None:
        words = f"short of {accuracy:.2%} when {limit} ran out: {found}"
        _log.warning("The accuracy is %s", words)
    entries: dict[str, Any] = {
        "accuracy": words,
        "accuracy_reached": limit is None,
        "check": trial.result.summary(),
    }
    policy.report |= entries
    return policy
