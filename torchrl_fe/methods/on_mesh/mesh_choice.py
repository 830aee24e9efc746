"""Chooses the mesh: solve on finer and better placed ticks, until the result is accurate enough or a budget ends."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.evaluation.check import checks_from, starts_in_the_box
from torchrl_fe.evaluation.starts import starts_within
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.ticks import Layout
from torchrl_fe.methods.on_mesh.accuracy import Accuracy, Attempt, accuracy_of, earns_less
from torchrl_fe.methods.on_mesh.placement import MOST_CELLS, finer_layout, first_layout
from torchrl_fe.methods.on_mesh.repair import Unrepaired
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.memory import TooLarge
from torchrl_fe.support.monitoring import on_one_rank
from torchrl_fe.support.options import as_number
from torchrl_fe.support.progress import stage

_ACCURACY = 0.01
_WORK = 1e9  # for a controller; two cores do about 6e7 in a second
_POLISHING = 0.08  # of that, for the rest, unless an accuracy or a time was asked for
_FIRST_VERTICES = 1500
_FIRST_CELLS = (4, 200)  # on an axis, at least and at most
_MOST_GROWTH = 25  # of the vertices, from one mesh to the next
_MOST_FINER = 4.0  # each axis, on average
_USUAL_FINER = 2.0
_LEAST_FINER = 1.25  # a smaller change of mesh would say nothing of its error
_DRAWN_STARTS = 128
_MOST_OWN_STARTS = 256
_log = logging.getLogger("torchrl_fe")


class Unseen(ValueError):
    """The mesh is too coarse to show something that decides the answer."""


class Wishes(NamedTuple):
    """The options of a solver that bear on the choice."""

    accuracy: float | None
    seconds: float | None
    final_reward: Any
    final_clearance: Any


class _Budget:
    """Of work, which is the same on any machine; or of seconds, at the pace of the last mesh."""

    def __init__(self, wishes: Wishes) -> None:
        self._seconds = None if wishes.seconds is None else as_number("seconds", wishes.seconds, ends="(]")
        self._is_whole = wishes.accuracy is not None or self._seconds is not None
        self._whole = self._seconds or _WORK
        self._started = time.perf_counter()
        self._spent = self._last = 0.0
        self.name = "the budget of work" if self._seconds is None else f"the budget of {self._seconds:g} s"

    def charge(self, work: float) -> float:
        """For a mesh that has just been solved and checked. Gives the share that is spent."""
        elapsed = on_one_rank(lambda: time.perf_counter() - self._started)
        self._last = work if self._seconds is None else elapsed - self._spent
        self._spent += self._last
        return min(1.0, self._spent / self._whole)

    def room(self, is_for_the_controller: bool) -> float:
        """What is left, in times the last mesh."""
        share = 1.0 if is_for_the_controller or self._is_whole else _POLISHING
        return max(0.0, share * self._whole - self._spent) / self._last


def choose_cells(
    solve: Callable[[Layout, MeshPolicy | None], MeshPolicy],
    problem: ControlProblem | System,
    anchor: Tensor | None,
    wishes: Wishes,
) -> MeshPolicy:
    """`solve` may begin from the policy of the mesh before. Every mesh has a vertex on the `anchor`."""
    goal = _ACCURACY if wishes.accuracy is None else as_number("accuracy", wishes.accuracy, high=1)
    budget = _Budget(wishes)
    groups = [starts_in_the_box(problem, _DRAWN_STARTS, 0, None)]
    if problem.starts is not None:
        own = starts_within(problem.domain, problem.starts, None)
        groups.insert(0, own[:: (len(own) - 1) // _MOST_OWN_STARTS + 1])

    def attempt(layout: Layout, coarser: MeshPolicy | None = None) -> Attempt:
        policy = solve(layout, coarser)
        starts = [group.to(policy.device) for group in groups]
        ends = wishes.final_reward, wishes.final_clearance
        return Attempt(policy, on_one_rank(lambda: checks_from(starts, policy, problem, *ends)))

    with stage("Choosing the cells") as reached:
        last = _first_that_sees(attempt, problem.domain, anchor)
        accuracy = accuracy_of(last, None)
        while True:
            reached(budget.charge(last.policy.mesh_law.work))
            if accuracy.shortfall(goal) <= 1:
                return _reported(last, accuracy, goal, None)
            finer = _how_much_finer(last.policy, accuracy, goal, budget)
            if finer is None:
                return _reported(last, accuracy, goal, f"{budget.name} ran out")
            layout = on_one_rank(partial(finer_layout, last, finer, anchor))
            try:
                before, last = last, attempt(layout, last.policy)
            except TooLarge:
                return _reported(last, accuracy, goal, "the memory ran out")
            except (Unrepaired, Unseen, NotConverged):
                return _reported(last, accuracy, goal, "a finer mesh failed")
            if accuracy.has_two_meshes and earns_less(last, before, goal):
                return _reported(before, accuracy, goal, "a finer mesh earned less")
            accuracy = accuracy_of(last, before)


def _first_that_sees(attempt: Callable[[Layout], Attempt], domain: Box, anchor: Tensor | None) -> Attempt:
    dimension = len(domain.continuous)
    count = min(max(2 * round(_FIRST_VERTICES ** (1 / dimension) / 2), _FIRST_CELLS[0]), _FIRST_CELLS[1])
    while True:
        try:
            return attempt(first_layout(count, domain, anchor))
        except Unseen:
            count *= 2
            if count > MOST_CELLS or count**dimension > _FIRST_VERTICES**2:
                raise


def _how_much_finer(policy: MeshPolicy, accuracy: Accuracy, goal: float, budget: _Budget) -> float | None:
    """Each axis of the next mesh, on average. None if no mesh that is worth the work fits in the budget."""
    mesh = policy.mesh
    dimension = len(mesh.domain.continuous)
    # Vertices grow with the power d; substeps with about the root, and the sweeps of a feasible set with the cells.
    power = dimension + (0.5 if policy.mesh_law.guard is None else 1)
    affordable = budget.room(not accuracy.has_a_sound_controller(goal)) ** (1 / power)
    least = _LEAST_FINER ** min(1, 3 / dimension)
    if affordable < least or max(mesh.cells[axis] for axis in mesh.domain.continuous) >= MOST_CELLS:
        return None
    needed = accuracy.shortfall(goal) if accuracy.has_two_meshes else _MOST_FINER / dimension
    wanted = max(needed, _USUAL_FINER)
    wanted = min(wanted, _MOST_FINER, _MOST_GROWTH ** (1 / dimension))
    if affordable > wanted * _USUAL_FINER ** min(1, 2 / dimension):
        return wanted
    return affordable if dimension > 2 else min(wanted, affordable)  # there would be no room for another


def _reported(last: Attempt, accuracy: Accuracy, goal: float, limit: str | None) -> MeshPolicy:
    policy = last.policy
    verdict = f"within {goal:.2%}" if limit is None else f"short of {goal:.2%} when {limit}"
    words = f"{verdict}: on {policy.mesh.cells} cells, {accuracy.in_words(goal)}"
    if limit is not None:
        _log.warning("The accuracy is %s", words)
    policy.report |= {
        "accuracy": words,
        "accuracy_reached": limit is None,
        **accuracy.entries(),
        "check": last.checks[0].summary(),
    }
    return policy
