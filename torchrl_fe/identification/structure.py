"""What each variable of a log depends on: how far back, and whether the action can move it at all."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.history import memory_of, states_at, whole_memory
from torchrl_fe.identification.places import Places
from torchrl_fe.identification.regression import SeriesFit, fit_nested, fit_series, price_of_terms, surprise
from torchrl_fe.identification.sequences import MOST_LAGS
from torchrl_fe.identification.study import Study
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.memory import Memory
from torchrl_fe.support.least_squares import left_by, ridge, size_of

LONGEST_DELAY = 24  # steps, unless the user says how far back to look
WAVES = 120

_ROWS = 8000
_CHANGES_BACK = 2  # steps; that is enough for a speed and an acceleration that are not measured
_MOST_TERMS = 6  # from the past, for one variable
_STANDS = 0.9  # of the rows, in which a set point keeps its slope
_FORMULA = 0.02  # of its moves, by which a signal's own past may miss it
_EXACT = 1e-3  # of the moves
_NEGLIGIBLE = (
    0.1  # of the spread of the moves. The past mends smaller misses only by standing in for a curve.
)
_LOAD = 0.3  # of the variance of the misses
_SENSOR_COLOUR = math.sqrt(
    2
)  # the most by which a sensor's noise makes the misses larger than their innovations


class Structure(NamedTuple):
    """Attributes:
    memory: whose states the model steps.
    inputs: `[d, variables of such a state]`, which of them the change of each observed one depends on.
    unmoved: `[d]`, those that depend only on their own past.
    stands: `[d]`, those of them that change only by steps and ramps.
    set_points: `[d]`, those of them that the reward depends on.
    has_a_load: `[d]`, those that something slow and unlogged pushes, against a controller. They are fitted to what
        varies within each stretch of the log, or the action, which follows the load, would be given its effect.
    explained_by_the_past: the largest share of a variable's misses that its history removes.
    """

    memory: Memory | None
    inputs: Tensor
    unmoved: Tensor
    stands: Tensor
    set_points: Tensor
    has_a_load: Tensor
    explained_by_the_past: float

    @property
    def has_a_delay(self) -> bool:
        """Whether an earlier action still has an effect."""
        memory = self.memory
        return memory is not None and any(
            (place - memory.observed) % memory.width >= memory.observed for place in memory.kept
        )


def find_structure(study: Study, steps: int | None = None, backend: str = "auto") -> Structure:
    """Terms from at most so many steps back are added one by one, for as long as each pays its price."""
    search = _Search(study, steps)
    observed = study.data.dimension
    stands = search.keeps_its_slope.double().mean(0) >= _STANDS
    in_the_reward = study.relevance.in_the_reward
    # Good control makes a variable in the reward look unmoved. So it must also stand, or follow a formula.
    is_certain = stands | stands.new_tensor([search.follows_a_formula(axis) for axis in range(observed)])
    is_eligible = is_certain | ~in_the_reward
    may_be_unmoved = (is_eligible & ~_is_switched(study, stands, backend)).tolist()
    unmoved = stands.new_tensor([may and search.is_unmoved(axis) for axis, may in enumerate(may_be_unmoved)])
    # So does a load that the controller cancels. Some variable must be left for the action to move.
    if unmoved[study.relevance.matters].all():
        unmoved &= stands & ~stands.all()

    def grow() -> dict[int, _Equation]:
        # A controller ties its action to a set point, which would take the credit for the action's effect.
        return search.grow(*((~mask).nonzero()[:, 0].tolist() for mask in (unmoved, unmoved & in_the_reward)))

    grown = grow()
    if (unmoved & ~is_certain).any() and not any(
        search.is_pushed(axis, each.places) for axis, each in grown.items()
    ):
        unmoved &= is_certain
        grown = grow()
    found = [grown[axis].places if axis in grown else [axis] for axis in range(observed)]
    memory = memory_of(study, [place for places in found for place in places if place >= observed])
    variables = [*range(observed), *(memory.kept if memory else ())]
    inputs = stands.new_tensor([[place in places for place in variables] for places in found])
    explained = max((each.explained for each in grown.values()), default=0.0)
    return Structure(
        memory,
        inputs,
        unmoved,
        unmoved & stands,
        unmoved & in_the_reward,
        unmoved.new_tensor(search.has_a_load) & ~unmoved,
        explained,
    )


def _keeps_its_slope(study: Study, rows: Tensor) -> Tensor:
    """Whether each variable stands, or moves as it just did. The start of a run counts if the log has runs."""
    before = study.sequences.previous[rows]
    moves = study.moves(rows)
    rounding = 4 * torch.finfo(study.data.states.dtype).eps * study.data.states[rows].abs()
    is_straight = ((moves - study.moves(before)).abs() <= rounding) | (before < 0)[:, None]
    return (moves == 0) | (is_straight & study.sequences.are_runs)


def _is_switched(study: Study, stands: Tensor, backend: str) -> Tensor:
    """Those that stand, but change at certain places or under certain actions, as a contact or a mode does."""
    if not stands.any():
        return stands
    states = study.data.states[study.sample].double()
    changes = (~_keeps_its_slope(study, study.sample)).double()
    return (
        stands & Places(study, states, torch.ones_like(stands), backend).dependence(changes, changes).in_mean
    )


class _Equation(NamedTuple):
    places: list[int]  # that a variable depends on
    explained: float  # the share of its misses that those from the past remove


class _Search:
    """Fits of one variable's change on some places of the full state of a memory, and on the action."""

    def __init__(self, study: Study, steps: int | None) -> None:
        data = study.data
        self._study = study
        self._series = series = study.sequences.series(_ROWS)
        self._ages = study.sequences.run_ages[series.rows]
        self.moves = study.moves(series.rows)
        self.keeps_its_slope = _keeps_its_slope(study, series.rows)
        features = Features(data.states[study.sample], study.shapes, study.axes.metric)
        linear = features.sizes[0]
        design = features(data.states[series.rows], data.actions[series.rows], linear)
        self._curves = self._fit_curves(None)
        axes = torch.eye(data.dimension, dtype=torch.bool, device=data.device)
        first_action = linear - 1 - study.shapes.width
        self._columns = {
            axis: design[:, :first_action][:, features.linear_in(own)] for axis, own in enumerate(axes)
        }
        self._actions_and_one = design[:, first_action:linear]
        self._steps_back = dict.fromkeys(self._columns, 0)
        self._kinds = [list(self._columns)]
        self._past_actions: list[int] = []
        is_steered = study.is_steered and 4 * series.stretch_count < len(series.rows)
        self.has_a_load = [is_steered and self._needs_offsets(axis) for axis in range(data.dimension)]
        longest = min(LONGEST_DELAY if steps is None else steps, int(self._ages.median()))
        if longest:
            self._add_the_past(longest, _CHANGES_BACK if steps is None else steps)

    def _fit_curves(self, memory: Memory | None) -> Tensor:
        """One column stands for all the curves of a variable, which keeps each of the many fits small."""
        study = self._study
        sample, own = (states_at(study.sequences, rows, memory) for rows in (study.sample, self._series.rows))
        added = sample.shape[1] - study.data.dimension
        metric = Metric((1.0,) * sample.shape[1], (*study.axes.metric.periods, *[math.inf] * added))
        matters = torch.nn.functional.pad(study.relevance.matters.double(), (0, added), value=1.0)
        features = Features(sample, study.shapes, metric, WAVES, matters)
        design = features(sample, study.data.actions[study.sample])
        is_known = (study.sequences.run_ages[study.sample, None] >= (memory.steps if memory else 0)).double()
        moves, held_out = study.moves(study.sample), study.held_out[study.sample]
        fit = fit_nested(design, moves, features.sizes, held_out, study.axes.least_jumps, is_known)
        curved = slice(features.sizes[0], max(fit.sizes))
        curves = (
            features(own, study.data.actions[self._series.rows], curved.stop)[:, curved] @ fit.weights[curved]
        )
        return curves / size_of(curves)

    def _needs_offsets(self, axis: int) -> bool:
        """Whether a constant for each stretch removes much of the misses. They themselves need not show the load."""
        both = torch.cat([self._design(axis, self._kinds[0]), self.moves[:, axis, None]], 1)
        count = len(both)
        plain, centred = (
            left_by(each[:, :-1], each[:, -1:]).abs().mean()
            for each in (both, self._series.centred(both, torch.ones_like(both[:, 0])))
        )
        is_large = plain > _NEGLIGIBLE / 4 * self.moves[:, axis].std()
        return bool(
            is_large & (centred**2 * count / (count - self._series.stretch_count) < (1 - _LOAD) * plain**2)
        )

    def _add_the_past(self, steps: int, changes_back: int) -> None:
        study = self._study
        observed = study.data.dimension
        whole = whole_memory(study, steps)
        self._steps_back |= {place: (place - observed) // whole.width + 1 for place in whole.kept}
        actions = [place for place in whole.kept if (place - observed) % whole.width >= observed]
        changes = [place for place in whole.kept[: changes_back * whole.width] if place not in actions]
        memory = memory_of(study, actions + changes)
        assert memory is not None
        past = states_at(study.sequences, self._series.rows, memory)[:, observed:]
        past = past - past.mean(0)
        self._columns |= zip(memory.kept, (past / size_of(past)).split(1, 1), strict=True)
        self._kinds += [actions, changes]
        self._past_actions = actions

    def is_unmoved(self, axis: int) -> bool:
        """Whether its own past predicts it about as well as all that is observed, and the action."""
        return not self._is_worth_it(axis, self._design(axis, self._kinds[0]), self._alone(axis))

    def follows_a_formula(self, axis: int) -> bool:
        """Whether its own past predicts it all but exactly."""
        if not self._study.sequences.are_runs:
            return False
        usual = self._fit(axis, self._alone(axis)).innovations.abs().quantile(0.5)
        return bool(usual < _FORMULA * size_of(self.moves[:, axis]))

    def _alone(self, axis: int) -> Tensor:
        return torch.cat([self._columns[axis], self._actions_and_one[:, -1:]], 1)

    def is_pushed(self, axis: int, places: list[int]) -> bool:
        """Whether it clearly depends on the action, now or earlier."""
        states = [self._columns[place] for place in places if place not in self._past_actions]
        without = torch.cat([*states, self._actions_and_one[:, -1:]], 1)
        return self._is_worth_it(axis, self._design(axis, places), without)

    def _is_worth_it(self, axis: int, design: Tensor, than: Tensor) -> bool:
        # Until the filter has its past, even a signal that follows a formula is missed.
        rows = self._series.ages >= min(MOST_LAGS, int(self._series.ages.double().mean()))
        larger, smaller = (self._fit(axis, each).innovations[rows] for each in (design, than))
        scale = torch.hypot(size_of(larger), _EXACT * size_of(self.moves[:, axis]))
        gain = surprise(smaller, scale) - surprise(larger, scale)
        return gain > price_of_terms(design.shape[1] - than.shape[1], len(design))

    def grow(self, axes: list[int], present: list[int]) -> dict[int, _Equation]:
        """From the places that are `present`, by a term at a time for each of these variables."""
        places = dict.fromkeys(axes, present)
        first = {axis: self._fit(axis, self._design(axis, present)) for axis in axes}
        fits = dict(first)
        for number in range(_MOST_TERMS):
            added = {
                axis: found for axis in axes if (found := self._next_term(axis, places[axis], fits[axis]))
            }
            axes = list(added)
            for axis, (place, fits[axis]) in added.items():
                places[axis] = [*places[axis], place]
            past = [place for place, _ in added.values() if self._steps_back[place]]
            if number == 0 and past:  # or further terms would stand in for the curves of these
                self._curves = self._fit_curves(memory_of(self._study, past))
                fits |= {axis: self._fit_on(axis, places[axis], places[axis]) for axis in axes}
        equations = {}
        for axis, fit in fits.items():
            left = float(size_of(fit.misses * fit.shares) / size_of(first[axis].misses * fit.shares)) ** 2
            equations[axis] = _Equation(
                places[axis], (1 - left) * any(map(self._steps_back.get, places[axis]))
            )
        return equations

    def _next_term(self, axis: int, places: list[int], fit: SeriesFit) -> tuple[int, SeriesFit] | None:
        floor = _NEGLIGIBLE * size_of((self.moves[:, axis] - self.moves[:, axis].median()) * fit.shares)
        best = None
        least_gain = price_of_terms(1, len(self.moves))
        for added in self._proposals(axis, places, fit, floor):
            more = [*places, added]
            trial = self._fit_on(axis, more, more)
            rows = self._have_a_past_for(more)
            # A term from far back is fitted on fewer rows, which may be easier ones.
            if _gain(fit, trial, rows, floor) > least_gain:
                gain = _gain(self._fit_on(axis, places, more), trial, rows, floor)
                best, least_gain = ((added, trial), gain) if gain > least_gain else (best, least_gain)
        return best

    def _have_a_past_for(self, places: list[int]) -> Tensor:
        return self._ages >= max(self._steps_back[place] for place in places)

    def _fit_on(self, axis: int, places: list[int], known: list[int]) -> SeriesFit:
        """On the rows whose past reaches back to the places `known`."""
        return self._fit(axis, self._design(axis, places), self._have_a_past_for(known))

    def _proposals(self, axis: int, places: list[int], fit: SeriesFit, floor: Tensor) -> list[int]:
        """Of each kind, the place that would remove most of the misses, and that which would of the innovations."""
        kinds = [
            unused for kind in self._kinds if (unused := [place for place in kind if place not in places])
        ]
        if not kinds or size_of(fit.misses * fit.shares) < floor / 4:
            return []
        columns = torch.cat([self._columns[place][:, :1] for kind in kinds for place in kind], 1)
        design = self._design(axis, places)
        proposed = set()
        for noise, left in [(fit.noise[:0], fit.misses), (fit.noise, fit.innovations)][
            : 1 + bool(len(fit.noise))
        ]:
            known, new = (
                self._series.filtered(each, noise) * fit.shares[:, None] for each in (design, columns)
            )
            new = new - known @ ridge(known, new)
            left = left * fit.shares
            correlations = (left @ new).abs() / len(left) / (size_of(new) + 1e-4) / size_of(left)
            for kind, part in zip(kinds, correlations.split([len(kind) for kind in kinds]), strict=True):
                if part.max() ** 2 > price_of_terms(1, len(left)) / 2:
                    proposed.add(kind[int(part.argmax())])
        return sorted(proposed)

    def _design(self, axis: int, places: list[int]) -> Tensor:
        columns = [self._columns[place] for place in places]
        return torch.cat([*columns, self._actions_and_one, self._curves[:, axis, None]], 1)

    def _fit(self, axis: int, design: Tensor, is_known: Tensor | None = None) -> SeriesFit:
        trust = torch.ones_like(design[:, 0]) if is_known is None else is_known.double()
        target = self.moves[:, axis, None]
        if self.has_a_load[axis]:
            design, target = (self._series.centred(each, trust) for each in (design, target))
        return fit_series(design, target[:, 0], self._series, self._study.axes.least_jumps[axis], trust)


def _gain(before: SeriesFit, after: SeriesFit, rows: Tensor, floor: Tensor) -> float:
    """In nats for each row. Misses that persist may be dynamics that the action drives, so removing them counts too."""
    scale = torch.hypot(size_of(before.innovations * before.shares), floor)

    def loss(fit: SeriesFit) -> float:
        misses, innovations = (
            torch.hypot(size_of((each * fit.shares)[rows]), floor) for each in (fit.misses, fit.innovations)
        )
        persistence = (misses / innovations / _SENSOR_COLOUR).log().clamp(min=0)
        return surprise(fit.innovations[rows], scale) + float(persistence)

    return loss(before) - loss(after)
