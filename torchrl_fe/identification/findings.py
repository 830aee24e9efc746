"""Tests of a log for hidden state and for oversampling. Each gives its evidence, or None."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.feedback import means_of_the_others
from torchrl_fe.identification.regression import ridge, share_explained
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.statement.actions import distinct_actions

_HIDDEN = 0.15  # of the misses, that the step before explains
_HIDDEN_AMONG_CONTACTS = 0.4  # one bounce tells of the next, though the state would too
_LARGE_MISS = 0.4  # of the spread of the moves
_FEWEST_REPEATS = 5
_SLOW = 0.04  # standard deviations that the fastest axis moves in a step
_VERY_SLOW = 0.01
_USEFUL_MOVE = 0.2
_LONGEST_WINDOW = 50


class HiddenState(NamedTuple):
    """The step before helps to predict the next, so the state is not all there is to know."""

    explained: float  # the share of a model's misses that it explains
    by_last_action: float

    def __str__(self) -> str:
        return f"the past explains {self.explained:.0%} of what the state does not; try history=1 or more"


class Oversampled(NamedTuple):
    """One step moves the state too little to tell the actions apart."""

    move: float  # of the fastest axis in one step, in its standard deviations
    window: int  # how many steps make a useful one

    def __str__(self) -> str:
        return f"a step moves the state by only {self.move:.2g} standard deviations; plans take {self.window} at once"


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
    by_run = _by_an_offset_for_each_run(study, rows, base, outputs)
    explained = float(
        ((by_both * is_large).maximum(by_action).maximum(by_run) * (model.inverse_spreads > 0)).max()
    )
    least = _HIDDEN_AMONG_CONTACTS if model.doubt else _HIDDEN
    return HiddenState(explained, float(by_action.max())) if explained > least else None


def _by_an_offset_for_each_run(study: Study, rows: Tensor, design: Tensor, moves: Tensor) -> Tensor:
    """The share of the misses that goes if each episode gets a constant of its own, as an unlogged load is.

    The misses themselves do not show it, since under a controller some logged variable stands in for the load.
    """
    blocks = study.sequences.blocks[rows].unique(return_inverse=True)[1]
    counts = blocks.bincount()
    both = torch.cat([design, moves], 1)
    means = (
        both.new_zeros(len(counts), both.shape[1]).index_put_((blocks,), both, accumulate=True)
        / counts[:, None]
    )
    left = []
    for columns, lost in ((both, 0), (both - means[blocks], len(counts))):
        x, y = columns.split([design.shape[1], moves.shape[1]], 1)
        misses = y - x @ ridge(x, y, 1e-6)
        cap = 5 * misses.abs().mean(0)
        left.append(misses.clamp(-cap, cap).square().sum(0) / max(1, len(rows) - lost - design.shape[1]))
    return (left[0] - left[1]) / (left[0] + 1e-2 * moves.var(0) + 1e-300) * (2 * len(counts) < len(rows))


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
    by_action, by_both = (
        float(share_explained(base, extra, moves[counted], held_out[counted], 0.01).max())
        for extra in (past[:, : -moves.shape[1]], past)
    )
    return HiddenState(by_both, by_action) if by_both > _HIDDEN else None


def find_oversampling(study: Study, model: FittedDynamics) -> Oversampled | None:
    """Small steps do no harm to a clean log until they are very small."""
    rows = some_of(~study.data.terminated, 1000)
    moves: Tensor = model.predicted(study.data.states[rows], rows)[:, :-1]
    move = float((moves * model.inverse_spreads).square().mean(0).sqrt().max())
    if not 0 < move < (_VERY_SLOW if model.is_exact and not model.sensor_noise.any() else _SLOW):
        return None
    return Oversampled(move, min(math.ceil(_USEFUL_MOVE / move), _LONGEST_WINDOW))
