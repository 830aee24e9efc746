"""Compares controllers in the model of a log, by one rule, and says how the winner stands against the log's own."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.trials import Contender, Runs, course_of, simulate
from torchrl_fe.support.discounting import Discount, usual_duration

BEHAVIOUR = "the log's controller"
MOST_LOST = 0.25  # of the episodes; if more leave the log, their mean is a guess
WORTHWHILE = 0.05  # of a controller's cost; a smaller gain in a model does not repay the risk of a change

_MORE_LOST = 0.1  # than the favourite's, which rules a challenger out
_OUTLOOKS = 3  # times 1 / (1 - gamma), after which rewards hardly count
_MOST_STEPS = 1000
_EPISODES = 40
_EPISODES_IN_NOISE = 120
_LONE_EPISODES = 16
_LONE_STEPS = 200
_STANDARD_ERRORS = 2  # of the mean over episodes, by which luck may have flattered a lead
_CAPS = (0.5, 0.75, 1.0)  # quantiles of the leads
_DEVIATIONS = 2.5  # over members, by which the model's error may have
_UNACCEPTABLE = 0.1  # of the log's cost; a winner that may cost this much more is refused


class Verdict(NamedTuple):
    """The entries of a report that say what was chosen, and how sure that is."""

    verdict: str  # "better", "no better" or "unknown"
    chosen: str
    reason: str
    race: dict[str, Any] | None = None


def unknown(chosen: str, why: str, evidence: dict[str, Any] | None = None) -> Verdict:
    """Where there is no evidence to judge by."""
    return Verdict("unknown", chosen, f"There is no evidence to judge by: {why}.", evidence)


class Standing(NamedTuple):
    """How much more a controller earns than the log's, and how much of that may be error."""

    lead: float
    margin: float

    @property
    def assured(self) -> float:
        return self.lead - self.margin


def standing(runs: Runs, than: Tensor, independent: int) -> Standing:
    """Of paired episodes, of which so many are not repeats."""
    leads = runs.returns - than
    # A few large gains widen the error more than they prove, so the lead is also taken without them.
    capped = leads.minimum(leads.quantile(leads.new_tensor(_CAPS))[:, None])
    errors = capped.std(1, correction=0) / math.sqrt(max(1, independent - 1))
    assured = capped.mean(1) - torch.hypot(
        _STANDARD_ERRORS * errors, errors.new_tensor(_DEVIATIONS * runs.deviation)
    )
    return Standing(float(leads.mean()), float(leads.mean() - assured.max()))


def cost_of(returns: Tensor, model: LogSimulator, steps: float) -> float:
    """The size against which a difference of returns is measured.

    Where nothing ends, a constant in the reward means nothing, so it is at most the shortfall from the best reward.
    """
    data = model.study.data
    size = float(returns.abs().mean())
    return (
        size if data.terminated.any() else min(size, abs(float(data.rewards.max() * steps - returns.mean())))
    )


class Race:
    """Episodes from the starts of the log's own, for as long as those ran.

    Args:
        steps: of a horizon, or 0.
        is_lone: whether there is one controller. The race then serves only the verdict, and must cost less than a fit.
    """

    def __init__(
        self, model: LogSimulator, discount: Discount, steps: int, seed: int, is_lone: bool = False
    ) -> None:
        self._model = model
        self._seed = seed
        sequences = model.study.sequences
        data = sequences.data
        rate = discount.rate * (usual_duration(data.durations, data.terminated) or 1.0)
        outlook = _OUTLOOKS / rate if rate else math.inf

        def count(longest: int, is_a_limit: bool) -> int:
            wanted = longest if is_a_limit and longest <= 2 * outlook else outlook
            return math.ceil(min(wanted, steps or math.inf, _LONE_STEPS if is_lone else _MOST_STEPS))

        course = course_of(sequences, count)
        episodes = _LONE_EPISODES if is_lone else _EPISODES_IN_NOISE if model.is_random else _EPISODES
        self._independent = min(episodes, len(course.starts)) if sequences.are_runs else episodes
        # A model that replays the log has only one outcome from each start.
        self._course = course = course.some(self._independent if model.replays else episodes)
        self._logged = course.returns if sequences.are_runs else None
        # An episode that the log cut short is compared over the same steps.
        self._limits = course.lengths.masked_fill(course.ended | (self._logged is None), course.steps)

    def run(
        self,
        contenders: Mapping[str, Contender],
        can_act: Callable[[Tensor], Tensor] | None = None,
        model: LogSimulator | None = None,
    ) -> dict[str, Runs]:
        """In the race's model, or in one of some of its rows. A log without runs has its controller imitated."""
        model = model or self._model
        if self._logged is None:
            contenders = {**contenders, BEHAVIOUR: Contender(model.logged_actor())}
        starts, sequences = self._course.starts, self._model.study.sequences
        runs = simulate(
            model, list(contenders.values()), starts, self._limits, self._seed, can_act, sequences
        )
        return dict(zip(contenders, runs, strict=True))

    def winner(self, results: Mapping[str, Runs], in_hand: Mapping[str, float], is_a_clone: bool) -> str:
        """The one that is assured of the most, with a share of its cost in hand. None may often leave the log.

        Args:
            in_hand: its first is the favourite, which is always in the running and wins a tie.
            is_a_clone: whether the favourite is. It is then assured of what the log earned, unless it is shown to fail.
        """
        favourite = next(iter(in_hand))
        held = results[favourite]
        assured = {name: self._standing(results, name).assured for name in in_hand}
        if is_a_clone and held.lost_share <= MOST_LOST and not self.shortcoming(results, favourite):
            assured[favourite] = max(assured[favourite], 0.0)
        most_lost = min(held.lost_share + _MORE_LOST, MOST_LOST)
        running = [name for name in in_hand if name == favourite or results[name].lost_share <= most_lost]
        return max(
            running, key=lambda name: assured[name] + in_hand[name] * self._cost(results[name].returns)
        )

    def verdict(self, results: Mapping[str, Runs], chosen: str, caveat: str | None = None) -> Verdict:
        runs = results[chosen]
        logged = None if self._logged is None else float(self._logged.mean())
        returns = {
            name: each.mean if each.lost_share <= MOST_LOST else None for name, each in results.items()
        }
        steps = self._course.steps
        evidence = {"steps": steps, "episodes": len(runs.returns), "logged": logged, "returns": returns}
        if caveat is not None:
            return unknown(chosen, caveat, evidence)
        if runs.lost_share > MOST_LOST:
            why = f"in {runs.lost_share:.0%} of its simulated episodes it goes where the log never did"
            return unknown(chosen, why, evidence)
        lead, margin = self._standing(results, chosen)
        earned = "" if logged is None else f", where the log earned {logged:.4g}"
        reason = (
            f"In a model of the log it earns {runs.mean:.4g} in up to {steps} steps{earned}. "
            f"It is {abs(lead):.3g} {'ahead of' if lead >= 0 else 'behind'} the log's controller, "
            f"and chance and the model's error could account for {margin:.3g}."
        )
        is_better = lead - margin > WORTHWHILE * self._cost(self._reference(results, chosen))
        return Verdict("better" if is_better else "no better", chosen, reason, evidence)

    def shortcoming(self, results: Mapping[str, Runs], chosen: str) -> str | None:
        """Why even the winner is unfit. Only a linear model that gives the log again can show that."""
        reference = self._reference(results, chosen)
        lead, margin = self._standing(results, chosen).lead, _DEVIATIONS * results[chosen].deviation
        if not (
            self._model.replays and self._model.is_linear
        ) or lead - margin >= -_UNACCEPTABLE * self._cost(reference):
            return None
        return (
            f"the best, {chosen}, earns {results[chosen].mean:.4g} give or take {margin:.2g} in a model of the log, "
            f"where the log earned {float(reference.mean()):.4g}"
        )

    def _reference(self, results: Mapping[str, Runs], name: str) -> Tensor:
        if self._logged is None:
            return results[BEHAVIOUR].returns
        return self._logged.repeat(len(results[name].returns) // len(self._logged))

    def _standing(self, results: Mapping[str, Runs], name: str) -> Standing:
        return standing(results[name], self._reference(results, name), self._independent)

    def _cost(self, returns: Tensor) -> float:
        return cost_of(returns, self._model, float(self._limits.double().mean()))
