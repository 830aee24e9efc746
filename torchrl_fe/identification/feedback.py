"""Tests whether a controller made a log."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.grouping import are_like_their_neighbours, around_the_held_out
from torchrl_fe.identification.regression import share_explained
from torchrl_fe.identification.sequences import Sequences
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions
from torchrl_fe.support.least_squares import size_of

SELDOM = 0.25  # of the rows, in which the action changes

_FEEDBACK = 0.03  # of what the last action leaves of the next one, that the state explains
_STRONG = 0.1
_TIMED = 0.6  # the correlation of switching with that at near states; a staircase repeats itself less
_OWN_PAST = 3  # steps, which predict a smooth test signal
_PREDICTED = 0.05  # of the variance of its changes
_CLEAR = 0.5
_WAVES = 36
_SURE = 5.0  # rows' worth, that chance alone may seem to explain


class LoggedFeedback(NamedTuple):
    """The actions depend on the state."""

    explained: float  # the share of the actions' variation that the state explains, beyond the last action

    @property
    def is_strong(self) -> bool:
        """With less, a log is mostly exploration."""
        return self.explained > _STRONG

    def __str__(self) -> str:
        return (
            f"the state explains {self.explained:.0%} of the choice of action, so a controller made this log"
        )


def find_feedback(
    states: Tensor, choices: Tensor, last_choices: Tensor | None, held_out: Tensor, metric: Metric | None
) -> LoggedFeedback | None:
    """Random actions that are held for a while also go with the state, so the last action is allowed for.

    Args:
        choices, last_choices: the features of the actions.
        metric: None if the states are ids, each with a choice of its own.
    """
    if not 0 < held_out.sum() < len(states):
        return None
    ones = torch.ones_like(choices[:, :1])
    base = ones if last_choices is None else torch.cat([ones, last_choices], 1)
    if metric is None:
        designs = [means_of_the_others(distinct_actions(states)[1], choices)]
    else:
        features = Features(states, None, metric, _WAVES)
        design = features(states)
        designs = [design[:, :size] for size in features.sizes[::2]]
    explained = max(float(share_explained(base, each, choices, held_out).max()) for each in designs)
    if (
        last_choices is not None
        and explained <= _STRONG
        and _is_timed(states, choices, last_choices, held_out)
    ):
        # A controller that changes its action slowly is hidden by the last action. Where that explains nearly all,
        # see whether the state does too.
        by_last, alone = (
            float(share_explained(ones, each, choices, held_out).max()) for each in (base, designs[-1])
        )
        explained = alone if alone > max(0.5, 0.6 * by_last) else explained
    return LoggedFeedback(explained) if explained > _FEEDBACK + _SURE / int(held_out.sum()) else None


def find_integral_action(
    data: Transitions, sequences: Sequences, rows: Tensor, held_out: Tensor
) -> LoggedFeedback | None:
    """Whether the last two readings explain the action's change, beyond its own past. That also sees through a ramp."""
    rows = rows[sequences.run_ages[rows] >= _OWN_PAST]
    if not 0 < held_out[rows].sum() < len(rows):
        return None
    earlier = [rows]
    for _ in range(_OWN_PAST):
        earlier.append(sequences.previous[earlier[-1]])
    now, *past = (data.actions[each].reshape(len(rows), -1).double() for each in earlier)
    readings = torch.cat([data.states[each].double() for each in earlier[:2]], 1)
    own, readings = (
        (each - each.mean(0)) / size_of(each - each.mean(0)) for each in (torch.cat(past, 1), readings)
    )
    base = torch.nn.functional.pad(own, (0, 1), value=1.0)
    explained = float(share_explained(base, readings, now - past[0], held_out[rows], _PREDICTED, 1e-10).max())
    return LoggedFeedback(explained) if explained > _CLEAR else None


def _is_timed(states: Tensor, choices: Tensor, last_choices: Tensor, held_out: Tensor) -> bool:
    """Whether the action changes often, or at certain states. In a step test the state only follows the action."""
    changes = (choices != last_choices).any(1, keepdim=True).double()
    if changes.mean() > SELDOM:
        return True
    points = torch.cat([states.double(), last_choices], 1)
    around = around_the_held_out((points / points.std(0)).nan_to_num(0, 0, 0), held_out)
    return bool(are_like_their_neighbours(changes, held_out, around, _TIMED))


def means_of_the_others(ids: Tensor, columns: Tensor) -> Tensor:
    """For each row, the mean of `columns` over the other rows with its id, drawn a little towards that of all."""
    sums = torch.zeros_like(columns).index_put_((ids,), columns, accumulate=True)
    return (sums[ids] - columns + columns.mean(0)) / ids.bincount()[ids, None]
