"""The default: fit the candidates that suit the log, and keep the holder unless a race clearly beats it.

The holder is a clone where a controller made the log, and otherwise the planner on the log itself.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from torchrl_fe.identification.cloning import fit_clone
from torchrl_fe.identification.counts import Counts
from torchrl_fe.identification.diagnosis import TOO_SMALL, Examination
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.trials import Actor, Runs
from torchrl_fe.methods.vrl import candidates
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.race import Race, logged_behaviour, winner
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.tabular import from_counts
from torchrl_fe.methods.vrl.task import Task
from torchrl_fe.methods.vrl.verdict import Verdict, judged, unknown
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.monitoring import on_one_rank

PLANNER = "a planner on the log"
_IN_THE_MODEL = "a planner in a model of the log"
_SMOOTH = "a planner that averages widely"
_CLONE = "a clone of the log's controller"
_COUNTS = "a planner on the log's counts"
BEHAVIOUR = "the log's controller"
# How often an action must have been logged at a state to be taken in place of the commonest.
_TABLES = {_COUNTS: 1, "a planner on the well-tried actions": 20, _CLONE: math.inf}

_EPISODES = 64
_EPISODES_IN_NOISE = 160
# With one candidate the race only gives the verdict, and must not cost more than the fit.
_LONE_EPISODES = 16
_LONE_STEPS = 200
_MOST_AXES_TO_AVERAGE = 4  # with more, so many neighbours are not near
_UNEVEN = 0.2  # by which an action's share may differ from an even one, if the actions were drawn at random


def choose(
    task: Task, settings: VoronoiSettings, study: Study, found: Examination
) -> tuple[VoronoiPolicy, Verdict]:
    """`study` is of the task's whole log, and `found` may be of a sample."""
    if found.is_table:
        return _for_a_table(task, settings, study, found)
    model = found.model
    if not isinstance(model, FittedDynamics):
        return plan(task, settings), unknown(PLANNER, TOO_SMALL)
    diagnosis = found.diagnosis
    doubt = found.doubt
    recipes = _planners(task, settings, found, model)
    is_blurred = model.sensor_noise.any() or (diagnosis.oversampled and not task.timing.steps)
    holder = _IN_THE_MODEL if is_blurred and not doubt else PLANNER
    behaviour = logged_behaviour(found.study, None, 0.0)
    if diagnosis.closed_loop:
        copy = fit_clone(found.study, is_constrained=task.allowed is not None)
        # Actions that were rounded to levels are not the controller's, so their copy is not safe by birth.
        is_safest = diagnosis.closed_loop.is_strong and "action_levels" not in task.data.source
        holder = _CLONE if is_safest or doubt or holder not in recipes else holder
        recipes[_CLONE] = lambda part: candidates.clone(task, settings, copy.imitation)
        behaviour = logged_behaviour(found.study, copy.imitation.actions, copy.random_share)
    if doubt:
        return recipes[holder](task), unknown(holder, doubt)

    is_lone = len(recipes) == 1
    part = task if is_lone or found.study.rows is None else task.part(found.study.rows)
    policies = {name: recipe(part) for name, recipe in recipes.items()}
    episodes = _EPISODES_IN_NOISE if model.is_random else _EPISODES
    race = Race(task, study, _LONE_EPISODES, _LONE_STEPS) if is_lone else Race(task, study, episodes)

    def run() -> Verdict:
        results = race.run(model, {**policies, BEHAVIOUR: behaviour})
        bias = race.bias(results[BEHAVIOUR])
        if (
            holder == _CLONE
            and PLANNER in results
            and race.shows_a_failure(results[_CLONE], results[PLANNER])
        ):
            del results[BEHAVIOUR]  # it is made from the clone, and fails with it
            return _decide(race, {PLANNER: results[PLANNER]}, PLANNER, 0.0)._replace(
                race=race.evidence(results)
            )
        refuted: list[str] = []
        verdict = _decide(race, results, holder, bias)
        # A planner finds the errors of its model. Those of another model are elsewhere.
        while holder == _CLONE and verdict.chosen != holder:
            pair = {name: policies[name] for name in (holder, verdict.chosen)}
            wins = (winner(race.run(half, pair), holder, 0.0) != holder for half in found.models_of_halves)
            if verdict.verdict == "better" and all(wins):
                break
            refuted.append(verdict.chosen)
            verdict = _decide(race, results, holder, bias, refuted)
        return verdict

    verdict = on_one_rank(run)
    chosen = verdict.chosen
    policy = policies[chosen] if part is task or chosen in (_CLONE, _IN_THE_MODEL) else recipes[chosen](task)
    if model.is_random and not diagnosis.closed_loop and _are_uneven(found.study):
        why = "neither an even draw nor the state chose its actions, so something unlogged may have"
        return policy, unknown(chosen, why)
    return policy, verdict


def _planners(
    task: Task, settings: VoronoiSettings, found: Examination, model: FittedDynamics
) -> dict[str, Callable[[Task], VoronoiPolicy]]:
    """Those that could win on this kind of log."""
    recipes: dict[str, Callable[[Task], VoronoiPolicy]] = {PLANNER: partial(plan, settings=settings)}
    slow = found.diagnosis.oversampled
    hold = slow.window if slow and not task.timing.steps else 1
    is_clean = not (model.is_random or model.sensor_noise.any() or found.study.coding.is_continuous)
    if found.diagnosis.closed_loop or hold > 1 or not is_clean:
        recipes[_IN_THE_MODEL] = lambda part: candidates.planner_in_the_model(task, settings, model, hold)
    if found.diagnosis.closed_loop and found.study.coding.is_continuous:
        del recipes[PLANNER]  # a controller's actions, rounded to levels, show next to nothing of the others
    elif model.is_random and task.data.dimension <= _MOST_AXES_TO_AVERAGE:
        recipes[_SMOOTH] = partial(candidates.smooth_planner, settings=settings)
    return recipes


def _decide(
    race: Race, results: dict[str, Runs], holder: str, bias: float, refuted: Sequence[str] = ()
) -> Verdict:
    evidence = race.evidence(results) | {"refuted": list(refuted)}
    behaviour = results.get(BEHAVIOUR)
    left = {name: runs for name, runs in results.items() if name not in (BEHAVIOUR, *refuted)}
    # The model's error favours a planner over a clone, but no planner over another.
    chosen = winner(left, holder, bias if holder == _CLONE else 0.0)
    # That one races in its own model, so it must clearly beat the runner-up too.
    if chosen == _IN_THE_MODEL and chosen != holder:
        others = {name: runs for name, runs in left.items() if name != chosen}
        runner_up = winner(others, holder, bias if holder == _CLONE else 0.0)
        chosen = winner({name: left[name] for name in (runner_up, chosen)}, runner_up, 0.0)
    return judged(chosen, results[chosen], race.against_the_log(results[chosen], behaviour, bias), evidence)


def _are_uneven(study: Study) -> bool:
    counts = study.columns.bincount().double()
    mean = counts.mean()
    return study.coding.is_categorical and bool(
        ((counts - mean).abs() > _UNEVEN * mean + 4 * mean.sqrt()).any()
    )


def _for_a_table(
    task: Task, settings: VoronoiSettings, study: Study, found: Examination
) -> tuple[VoronoiPolicy, Verdict]:
    """Counts flatter the policy that they gave, so with chance in play each half judges the other's."""
    model = found.model
    assert model is not None
    if not study.is_large_enough:
        return from_counts(task, settings), unknown(_COUNTS, TOO_SMALL)
    is_cautious = found.diagnosis.closed_loop and not model.is_exact
    names = list(_TABLES) if is_cautious else [_COUNTS]
    if found.doubt:
        return from_counts(task, settings, _TABLES[names[-1]]), unknown(names[-1], found.doubt)
    race = Race(task, study, _EPISODES_IN_NOISE)
    whole = from_counts(task, settings)

    def run(part: Task | None, judge: Counts) -> dict[str, Runs]:
        entrants: dict[str, Policy | Actor] = {
            name: whole if part is None else from_counts(part, settings, _TABLES[name] / 2) for name in names
        }
        if race.logged is None:
            entrants[BEHAVIOUR] = judge.logged_actor()
        return race.run(judge, entrants)

    def decide() -> Verdict:
        if isinstance(model, Counts) and model.is_exact:
            return _decide(race, run(None, model), _COUNTS, 0.0)
        half = study.sequences.share_of_blocks(0.5)
        halves = [
            run(task.part(own.nonzero()[:, 0]), Counts(study.of_part(~own), task.backend))
            for own in (half, ~half)
        ]
        results = {
            name: Runs(*map(torch.cat, zip(*(each[name] for each in halves), strict=True)))
            for name in halves[0]
        }
        return _decide(race, results, names[-1], 0.0)

    verdict = on_one_rank(decide)
    if verdict.chosen == _COUNTS:
        return whole, verdict
    return from_counts(task, settings, _TABLES[verdict.chosen]), verdict
