"""Tests of a log for feedback, for hidden state and for oversampling. Each gives its evidence, or None."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.features import Features
from torchrl_fe.identification.regression import share_explained
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.models.actions import distinct_actions

_FEEDBACK = 0.03  # of what the last action leaves of the next one, that the state explains
_HIDDEN = 0.15  # of the misses, that the step before explains
_LARGE_MISS = 0.4  # of the spread of the moves
_WAVES = 36
_SLOW = 0.04  # standard deviations that the fastest axis moves in a step
_VERY_SLOW = 0.01
_USEFUL_MOVE = 0.2
_LONGEST_WINDOW = 50


class ClosedLoop(NamedTuple):
    """The actions depend on the state."""

    explained: float  # the share of the actions' variation that the state explains, beyond the last action

    def __str__(self) -> str:
        return (
            f"the state explains {self.explained:.0%} of the choice of action, so a controller made this log"
        )


class HiddenState(NamedTuple):
    """The step before helps to predict the next, so the state is not all there is to know."""

    explained: float  # the share of a model's misses that it explains
    by_last_action: float

    def __str__(self) -> str:
        return f"the step before explains {self.explained:.0%} of what the state does not; try history=1"


class Oversampled(NamedTuple):
    """One step moves the state too little to tell the actions apart."""

    move: float  # of the fastest axis in one step, in its standard deviations
    window: int  # how many steps make a useful one

    def __str__(self) -> str:
        return f"a step moves the state by only {self.move:.2g} standard deviations; plans take {self.window} at once"


def find_feedback(study: Study, by_state: bool = False) -> ClosedLoop | None:
    """Random actions that are held for a while also go with the state, so the last action is allowed for.

    Args:
        by_state: whether the states are ids, each with a choice of its own.
    """
    data = study.data
    rows = study.linked_sample if study.sequences.are_runs else study.sample
    held_out = study.held_out[rows]
    if len(study.coding.levels) == 1 or not 0 < held_out.sum() < len(rows):
        return None
    base = torch.ones(len(rows), 1, dtype=torch.float64, device=data.device)
    if study.sequences.are_runs:
        base = torch.cat([base, study.codes(study.sequences.previous[rows])], 1)
    nothing = base[:, :0]
    features = Features(data.states[rows], nothing, study.axes.metric, _WAVES)
    design = features(data.states[rows], nothing)
    choices = study.codes(rows)
    designs = [design[:, :size] for size in features.sizes[::2]]
    if by_state:
        design = _others_choices(data.states[rows], choices)
        designs = [design]
    explained = max(float(share_explained(base, each, choices, held_out).max()) for each in designs)
    if study.sequences.are_runs and explained <= _FEEDBACK:
        # A controller that changes its action slowly is hidden by the last action. Where that explains nearly all,
        # see whether the state does too.
        by_last, alone = (
            float(share_explained(base[:, :1], each, choices, held_out).max()) for each in (base, design)
        )
        explained = alone if alone > max(0.5, 0.6 * by_last) else explained
    return ClosedLoop(explained) if explained > _FEEDBACK + 5 / int(held_out.sum()) else None


def _others_choices(states: Tensor, choices: Tensor) -> Tensor:
    """For each row, the mean choice of the other rows at its state."""
    ids = distinct_actions(states)[1]
    sums = torch.zeros_like(choices).index_put_((ids,), choices, accumulate=True)
    return (sums[ids] - choices + choices.mean(0)) / ids.bincount()[ids, None]


def find_hidden_state(study: Study, model: FittedDynamics) -> HiddenState | None:
    """The miss of the step before is left out where a sensor is noisy, since that noise alone would show."""
    rows = study.linked_sample
    held_out = study.held_out[rows]
    if len(rows) < FEWEST_ROWS or model.is_exact or not 0 < held_out.sum() < len(rows):
        return None
    before = study.sequences.previous[rows]
    base = model.design(rows)
    outputs = study.outputs(rows)[:, :-1]
    last_action = study.codes(before)
    last_move = study.moves(before) * model.inverse_spreads
    by_action, by_both = (
        share_explained(base, extra, outputs, held_out)
        for extra in (last_action, torch.cat([last_action, last_move], 1))
    )
    # The reading before is a second one of the same state, which is worth up to a quarter of a noisy miss.
    by_both = by_both - 0.25 * (model.sensor_noise > 0)
    # The last move also mends a fit that is merely too stiff, but such a fit leaves little to mend.
    missed = (outputs - model.predicted(study.data.states[rows], rows)[:, :-1]).abs().mean(0)
    is_large = missed > _LARGE_MISS * (outputs - outputs.mean(0)).abs().mean(0)
    explained = float(((by_both * is_large).maximum(by_action) * (model.inverse_spreads > 0)).max())
    return HiddenState(explained, float(by_action.max())) if explained > _HIDDEN else None


def find_oversampling(study: Study, model: FittedDynamics) -> Oversampled | None:
    """Small steps do no harm to a clean log until they are very small."""
    rows = some_of(~study.data.terminated, 1000)
    moves: Tensor = model.predicted(study.data.states[rows], rows)[:, :-1]
    move = float((moves * model.inverse_spreads).square().mean(0).sqrt().max())
    if not 0 < move < (_VERY_SLOW if model.is_exact and not model.sensor_noise.any() else _SLOW):
        return None
    return Oversampled(move, min(math.ceil(_USEFUL_MOVE / move), _LONGEST_WINDOW))
