"""The default: fit the candidates that suit the log, and race them in its model."""

import math

from torch import Tensor

from torchrl_fe.identification.counts import Counts
from torchrl_fe.identification.diagnosis import TOO_SMALL, Examination
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.findings import experiment_for
from torchrl_fe.identification.race import WORTHWHILE, Race, Verdict, unknown
from torchrl_fe.identification.trials import Contender, Runs, can_act_under, joined
from torchrl_fe.methods.vrl.candidates import CLONE, PLANNER, Candidates
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.tabular import from_counts
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.monitoring import on_one_rank

_COUNTS = "a planner on the log's counts"
# How often an action must have been logged at a state to be taken in place of the commonest.
_TABLES = {CLONE: math.inf, "a planner on the well-tried actions": 20, _COUNTS: 1}


def choose(task: LogTask, settings: VoronoiSettings, found: Examination) -> tuple[VoronoiPolicy, Verdict]:
    """Raises if the log shows that no candidate is fit for its goal."""
    model = found.model
    if isinstance(model, Counts):
        return _for_a_table(task, settings, found, model)
    if not isinstance(model, FittedDynamics):
        return plan(task, settings), unknown(PLANNER, TOO_SMALL)
    field = Candidates(task, settings, found, model)
    candidates = field.all()
    if found.doubt:
        favourite = next(iter(candidates))
        return candidates[favourite].policy(), unknown(favourite, found.doubt)
    contenders = {name: candidate.contender() for name, candidate in candidates.items()}

    def decide() -> tuple[Verdict, str | None]:
        race = Race(
            model, task.timing.discount, task.timing.steps, settings.seed, is_lone=len(contenders) == 1
        )
        results = race.run(contenders, can_act_under(task.allowed, len(task.actions)))
        chosen = race.winner(
            results, {name: each.in_hand for name, each in candidates.items()}, field.favours_a_clone
        )
        return race.verdict(results, chosen, found.caveat(task.limits)), race.shortcoming(results, chosen)

    verdict, shortcoming = on_one_rank(decide)
    if shortcoming is not None:
        raise ValueError(
            f"this log supports no controller for its goal: {shortcoming}. Log all that the controller looked at, such "
            f"as its set point, or {experiment_for(model.study)}. For a planner regardless, pass neighbours=16"
        )
    return candidates[verdict.chosen].policy(), verdict


def _for_a_table(
    task: LogTask, settings: VoronoiSettings, found: Examination, model: Counts
) -> tuple[VoronoiPolicy, Verdict]:
    """Counts flatter the policy that they gave, so with chance in play each half judges the other's."""
    study = found.study
    if not study.is_large_enough:
        return from_counts(task, settings), unknown(_COUNTS, TOO_SMALL)
    names = list(_TABLES) if found.diagnosis.closed_loop and not model.is_exact else [_COUNTS]
    if found.doubt:
        return from_counts(task, settings, _TABLES[names[0]]), unknown(names[0], found.doubt)
    whole = from_counts(task, settings)

    def decide() -> Verdict:
        race = Race(model, task.timing.discount, task.timing.steps, settings.seed)

        def run(policies: dict[str, VoronoiPolicy], judge: Counts) -> dict[str, Runs]:
            # The states of the log already hold any history.
            contenders = {
                name: Contender.of(each.obeying(task.allowed))._replace(memory=None)
                for name, each in policies.items()
            }
            return race.run(contenders, can_act_under(task.allowed, len(task.actions)), judge)

        def from_a_half(own: Tensor) -> dict[str, Runs]:
            part = task.part(own.nonzero()[:, 0])
            policies = {name: from_counts(part, settings, _TABLES[name] / 2) for name in names}
            return run(policies, Counts(study.of_part(~own), task.backend))

        if model.is_exact:
            results = run({_COUNTS: whole}, model)
        else:
            half = study.sequences.share_of_blocks(0.5, settings.seed)
            first, second = from_a_half(half), from_a_half(~half)
            results = {name: joined([first[name], second[name]]) for name in first}
        return race.verdict(
            results, race.winner(results, {name: WORTHWHILE * (name == CLONE) for name in names}, False)
        )

    verdict = on_one_rank(decide)
    return whole if verdict.chosen == _COUNTS else from_counts(
        task, settings, _TABLES[verdict.chosen]
    ), verdict
