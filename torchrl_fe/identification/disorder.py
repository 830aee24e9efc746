"""Whether the rows of a log follow each other, where the file has no clock or counter that says so."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.grouping import NEAREST
from torchrl_fe.identification.regression import ranks
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.logs.episodes.ordering import is_steady
from torchrl_fe.logs.recording import is_order_unconfirmed
from torchrl_fe.logs.table import option
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.least_squares import left_by

_ROWS = 1500
_SOME_SIGN = 3.5  # standard errors. Doubt lets a log pass.
_FEWEST_CHANGES = 30  # of a column that never turns back; with fewer it may be a phase
_KNOTS = 12  # at most, of the curve that takes a sorted column's trend out of the others
_MOST_SYSTEMS = 64
_FAR_BETTER = 0.3  # of a typical miss
_NO_BETTER = 0.9
_CLEAR = 4.0  # times the share of the variance that would be some sign
_PUT_IN_ORDER = (
    f"put them in order of time, or name the column that gives it with {option('step')} or {option('time')}"
)


class Disorder(NamedTuple):
    """The rows of the log do not follow each other."""

    sign: str
    remedy: str = _PUT_IN_ORDER

    def __str__(self) -> str:
        return f"{self.sign}; {self.remedy}. If they are in order after all, read the log with {option('episode', '')}"


def require_order(data: Transitions) -> None:
    """Raises if the rows do not follow each other."""
    disorder = find_disorder(data)
    if disorder is not None:
        raise ValueError(str(disorder))


def find_disorder(data: Transitions) -> Disorder | None:
    """None too for a log that is too small to tell, or in which nothing is ever chosen."""
    if not is_order_unconfirmed(data) or (data.actions == data.actions[0]).all():
        return None
    study = Study(data)
    is_linked = (study.sequences.previous >= 0) & (study.sequences.following >= 0)
    rows = some_of(is_linked & ~data.terminated[study.sequences.following], _ROWS)
    if len(rows) < FEWEST_ROWS or (data.states == data.states[0]).all():
        return None
    return _in_turns(study, rows) or _sorted(study, is_linked) or _shuffled(study, rows) or _late(study, rows)


def _shuffled(study: Study, rows: Tensor) -> Disorder | None:
    data = study.data
    paid = (
        [] if data.reward_function else [data.rewards[rows, None]]
    )  # a function would read the next row itself
    if _depend(data.next_states[rows], torch.cat([_causes(study, rows), *paid], 1)):
        return None
    return Disorder("no state depends on the row before it, so the rows seem shuffled")


def _sorted(study: Study, is_linked: Tensor) -> Disorder | None:
    """A meter never turns back either, but then something else still shows the passing of time."""
    data = study.data
    previous, following = study.sequences.previous, study.sequences.following
    names = [*(data.state_names or [f"state {axis}" for axis in range(data.dimension)]), "reward"]
    for name, key in zip(names, [*data.states.T, data.rewards], strict=True):
        gaps = (key[following].double() - key).where(is_linked, 0)
        # Sorting leaves ties in order of time, so only the rows at which the key changes tell.
        rows = some_of(gaps != 0, _ROWS)
        if (
            len(rows) < _FEWEST_CHANGES
            or gaps.min() < 0 < gaps.max()
            or is_steady(gaps.abs().cumsum(0).cpu().numpy())
        ):
            continue
        knots = torch.linspace(
            -1, 1, min(_KNOTS, len(rows) // _KNOTS), dtype=torch.float64, device=rows.device
        )
        trend = (ranks(key[rows, None]) - knots).abs()
        others = (data.states[rows] != key[rows, None]).any(0)
        causes = [data.states[rows][:, others], study.codes(rows), gaps[previous[rows], None]]
        effects = [data.next_states[rows][:, others], gaps[rows, None]]
        if not _depend(*(left_by(trend, ranks(torch.cat(each, 1))) for each in (effects, causes))):
            return Disorder(f"the rows are sorted by {name!r}, so one does not lead to the next")
    return None


def _in_turns(study: Study, rows: Tensor) -> Disorder | None:
    """Then a later row continues each one far better than the next does."""
    data = study.data
    ahead = [rows]
    for _ in range(_MOST_SYSTEMS):
        ahead.append(study.sequences.following[ahead[-1]].where(ahead[-1] >= 0, -1))
    later = torch.stack(ahead[1:], 1)
    states = data.states.double()
    moves = (states[later] - states[rows, None]) / states[rows].std(0).clamp(min=1e-300)
    systems = 1 + int(
        moves.norm(dim=2).where(later >= 0, torch.inf).quantile(0.5, 0, interpolation="lower").argmin()
    )
    if systems == 1:
        return None
    rows, last, own = (each[ahead[systems] >= 0] for each in (rows, ahead[systems - 1], ahead[systems]))
    of_its_turn, of_the_last = _causes(study, rows), _causes(study, last)
    by_turn, by_row, by_both, by_none = (
        _typical_miss(states[own], causes)
        for causes in (of_its_turn, of_the_last, torch.cat([of_its_turn, of_the_last], 1), 0 * of_the_last)
    )
    # One system that goes round a cycle repeats itself too, but there the last row still tells of the next.
    is_apart = (
        (by_turn < _FAR_BETTER * by_row)
        & (by_row > _FAR_BETTER * by_none)
        & (by_both >= _NO_BETTER * by_turn)
    )
    varies = by_row > 1e-6 * by_none
    if not (varies.any() and is_apart[varies].all()):
        return None
    return Disorder(
        f"the rows take turns between {systems} systems",
        f"name the column that tells them apart with {option('episode')}",
    )


def _late(study: Study, rows: Tensor) -> Disorder | None:
    """Unless a controller chose it, the next row's action cannot know how this row's step ends."""
    states, moves = study.data.states[rows].double(), study.moves(rows)
    own, next_one = study.codes(rows), study.codes(study.sequences.following[rows])
    by_own, by_next, by_both = (
        left_by(torch.cat([states, *codes], 1), moves).square().mean(0)
        for codes in ([own], [next_one], [own, next_one])
    )
    by_chance = own.shape[1] * _SOME_SIGN**2 / len(rows)
    is_late = (by_both < (1 - _CLEAR * by_chance) * by_own).any() & (
        by_both >= (1 - by_chance) * by_next
    ).all()
    if not is_late or study.feedback is not None:
        return None
    return Disorder(
        "each step follows the action of the row below it, so the newest row seems to come first",
        "reverse the rows; or if each row holds the action that led to it, move the actions up by one row",
    )


def _causes(study: Study, rows: Tensor) -> Tensor:
    return torch.cat([study.data.states[rows].double(), study.codes(rows)], 1)


def _typical_miss(effects: Tensor, causes: Tensor) -> Tensor:
    return left_by(causes, effects.double()).abs().quantile(0.5, dim=0)


def _depend(effects: Tensor, causes: Tensor) -> bool:
    """Whether any effect goes with a cause, or is like that of the rows with the nearest causes."""
    effects, causes = ranks(effects), ranks(causes)
    distances = torch.cdist(causes.float(), causes.float()).fill_diagonal_(torch.inf)
    of_the_nearest = effects[distances.topk(NEAREST, largest=False).indices].mean(1)
    own, linear, near = (
        torch.nn.functional.normalize(each - each.mean(0), dim=0)
        for each in (effects, causes, of_the_nearest)
    )
    # Rows that are each other's neighbours count twice, which widens that correlation's spread.
    correlation = (own.T @ linear).abs().max().maximum((own * near).sum(0).max() / 2**0.5)
    return bool(correlation * len(effects) ** 0.5 > _SOME_SIGN)
