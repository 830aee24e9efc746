"""What would mislead a planner, as the model of a log shows it. Each test gives its evidence, or None."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.coding import AT_A_STOP
from torchrl_fe.identification.dynamics import STEPS_AHEAD, FittedDynamics
from torchrl_fe.identification.feedback import means_of_the_others
from torchrl_fe.identification.history import states_at, whole_memory
from torchrl_fe.identification.regression import ordinary_size, share_explained
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.statement.actions import distinct_actions
from torchrl_fe.support.least_squares import left_by, size_of

TOO_NARROW = (
    "a signal that drifts may go further than it did in the log, and then the logged range of the action is too "
    "narrow to answer it; state the actuator's own with actions=fe.Interval(low, high)"
)

_SAME_RANGE = 0.1  # of it
_HIDDEN = 0.15  # of the misses, that the past explains
_FEWEST_REPEATS = 5
_SLOW = 0.04  # standard deviations that the fastest axis moves in a step
_VERY_SLOW = 0.01
_USEFUL_MOVE = 0.2
_LONGEST_WINDOW = 50
_ROUGH = 0.5  # ten-step errors
_UNEVEN = 0.2  # by which a share may differ from that of actions drawn at random
_ROWS = 20_000
_UNEXCITED = 1e-3  # of the action's variance, that the past leaves
_SUMMED_STEPS = 20
_DRIFTS = 1.5  # times the variance that sums of independent misses have
_DITHER = 0.2  # of the action's spread; the effect then shows clearly in a few thousand rows


class HiddenState(NamedTuple):
    """Earlier steps help to predict the next, so the observation is not all there is to know."""

    explained: float  # the share of a model's misses that they explain

    def __str__(self) -> str:
        return f"the past explains {self.explained:.0%} of what the state does not"


class Oversampled(NamedTuple):
    """One step moves the state too little to tell the actions apart."""

    move: float  # of the fastest axis in one step, in its standard deviations
    window: int  # how many steps make a useful one

    def __str__(self) -> str:
        return f"a step moves the state by only {self.move:.2g} standard deviations; plans take {self.window} at once"


class Confounded(NamedTuple):
    """The controller only ever answered a disturbance that is not logged, so the two effects cannot be parted."""

    experiment: str  # that would part them

    def __str__(self) -> str:
        return (
            "the action only ever answered a disturbance that is not logged, so its own effect cannot be known; "
            + self.experiment
        )


def experiment_for(study: Study) -> str:
    """What to log so that the action's effect shows."""
    coding = study.coding
    if not coding.is_continuous:
        return "take a random action in about one step in five, hold it for a few steps, and log again"
    sizes = " and ".join(f"{size:.2g}" for size in (_DITHER * coding.spread).tolist())
    return f"add random steps of about {sizes} either way to the action, each held for a few samples, and log again"


def find_hidden_state(model: FittedDynamics) -> HiddenState | None:
    """By the model's own lags, or by misses that persist and are not the fit's own, as an unlogged load's do."""
    misses = model.misses
    ordinary = misses.ordinary[:, :-1]
    persistence = (ordinary * ordinary.roll(1, 0)).mean(0) / size_of(ordinary).square()
    is_noise = misses.is_by_chance[:-1] & (model.moved_weights > 0) & misses.matter[:-1]
    explained = max(
        model.structure.explained_by_the_past, float((persistence.clamp(min=0) * is_noise).max()) ** 2
    )
    return HiddenState(explained) if explained > _HIDDEN or model.structure.has_a_delay else None


def find_confounding(model: FittedDynamics) -> Confounded | None:
    """An ensemble cannot see it: every member gives the load's effect to the action, and they agree."""
    study = model.study
    if not (study.feedback and study.sequences.are_runs):
        return None
    series = study.sequences.series(_ROWS)
    rows = series.rows
    observed = study.data.dimension
    amounts = study.coding.standardised(study.data.actions[rows])
    past = states_at(study.sequences, rows, whole_memory(study, 2))
    # The step of a set point is an experiment, so it must not count among the things that explain the action.
    changes = past[:, observed : 2 * observed]
    past[:, :observed] -= changes * model.structure.set_points
    changes *= ~model.structure.set_points
    begins = study.sequences.run_ages[rows] < 2
    free = left_by(past[~begins], amounts[~begins]).square().sum(0) + begins.sum() * (begins.sum() > 2)
    if (free > _UNEXCITED * len(rows)).all():
        return None
    misses = left_by(torch.cat([study.data.states[rows], amounts], 1), study.moves(rows))
    sums = misses.unfold(0, _SUMMED_STEPS, 1).sum(2)
    drifts = sums.var(0) > _DRIFTS * _SUMMED_STEPS * misses.var(0)
    is_noise = model.misses.is_by_chance[:-1] & model.misses.matter[:-1] & (model.moved_weights > 0)
    return Confounded(experiment_for(study)) if (drifts & is_noise).any() else None


def find_roughness(model: FittedDynamics) -> str | None:
    """Large errors do no harm if they are noise. Rare events at certain places, such as contacts, are not."""
    misses = model.misses.values[:, 0, :-1]
    is_event = misses.abs() > ordinary_size(misses, model.study.axes.least_jumps)
    by_events = (misses * is_event).square().sum(0) > misses.square().sum(0) / 2
    if model.error > _ROUGH and (by_events & model.motion.dependence.in_size).any():
        return f"the model of the log misses {model.error:.0%} of the change over {STEPS_AHEAD} steps"
    return None


def find_hidden_state_in_a_table(study: Study) -> HiddenState | None:
    """Whole numbers may be a coarse sensor's, which hides a speed as well as a fine one does."""
    rows = study.linked_sample
    held_out = study.held_out[rows]
    if len(rows) < FEWEST_ROWS or not 0 < held_out.sum() < len(rows):
        return None
    before = study.sequences.previous[rows]
    moves = study.moves(rows)
    pairs = distinct_actions(torch.cat([study.data.states[rows], study.columns[rows, None]], 1))[1]
    # Where the counts are thin, the step before would only stand in for the state.
    counted = pairs.bincount()[pairs] >= _FEWEST_REPEATS
    if counted.sum() < FEWEST_ROWS or not 0 < held_out[counted].sum() < counted.sum():
        return None
    usual = means_of_the_others(pairs, moves)
    base = torch.nn.functional.pad(usual, (0, 1), value=1.0)[counted]
    past = torch.cat([study.codes(before), study.moves(before)], 1)
    past = (past - means_of_the_others(pairs, past))[counted]
    explained = float(share_explained(base, past, moves[counted], held_out[counted], 0.01).max())
    return HiddenState(explained) if explained > _HIDDEN else None


def find_oversampling(model: FittedDynamics) -> Oversampled | None:
    """Small steps do no harm to a clean log until they are very small."""
    study = model.study
    rows = some_of(~study.data.terminated, 1000)
    moves = model.motion.mean(states_at(study.sequences, rows, model.memory), study.data.actions[rows])
    move = float((moves * model.moved_weights).square().mean(0).sqrt().max())
    if not 0 < move < (_VERY_SLOW if model.is_exact and not model.sensor_noise.any() else _SLOW):
        return None
    return Oversampled(move, min(math.ceil(_USEFUL_MOVE / move), _LONGEST_WINDOW))


def has_uneven_draws(study: Study) -> bool:
    """Whether listed actions, each chosen afresh, have shares that chance alone would not give."""
    coding = study.coding
    previous = study.sequences.previous
    shares = study.columns.bincount().double() / len(previous)
    repeats = ((study.columns == study.columns[previous]) & (previous >= 0)).double().mean()
    even = 1 / len(shares)
    is_uneven = ((shares - even).abs() > _UNEVEN * even + 4 * (even / len(previous)) ** 0.5).any()
    return coding.is_categorical and bool(is_uneven & (repeats < shares.square().sum() + _UNEVEN))


def is_range_too_narrow(model: FittedDynamics, limits: Tensor | None) -> bool:
    """Whether these limits are only what the controller happened to need, against a signal that drifts by chance."""
    study = model.study
    amounts = study.data.actions.reshape(len(study.data), -1).double()
    if limits is None or not model.wanders.any() or not study.coding.is_continuous:
        return False
    ends = torch.stack(amounts.aminmax(dim=0))
    slack = _SAME_RANGE * (ends[1] - ends[0])
    is_met = (amounts == ends[:, None]).sum(1) >= AT_A_STOP
    is_only_logged = (~is_met & ((limits.to(ends) - ends).abs() <= slack)).any(0)
    answers = left_by(study.data.states[:, model.wanders].double(), amounts).var(0) < amounts.var(0) / 2
    return bool((is_only_logged & answers).any())
