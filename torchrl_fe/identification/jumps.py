"""Jumps of the state that nothing explains: disturbances, or resets that the log does not mark."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.regression import fit_nested, ordinary_size, ranks
from torchrl_fe.identification.structure import WAVES
from torchrl_fe.identification.study import Study
from torchrl_fe.logs.table import option
from torchrl_fe.problems.transitions import Transitions

_FAR = 2.0  # times the ordinary size of a miss, which is over 6 standard deviations of normal noise
_SURE = 3.0  # standard errors
_ROWS_AT_ONCE = 16_384
_TO_ONE_SIDE = 0.5  # the mean rank of the upper half of the rows
_ON_TIME = 0.8  # of the jumps


class Jumps(NamedTuple):
    """Steps that land far from where the rest of the log says, at no particular place."""

    rows: list[int]
    are_like_resets: bool  # they land without regard to where they began

    def __str__(self) -> str:
        found = f"the state jumps in {len(self.rows)} row(s), the first being row {self.rows[0]}"
        remedy = f"mark them with {option('episode')}, {option('time_limit')} or {option('terminated')}"
        if self.are_like_resets:
            return f"{found}, as if it were reset, so the dynamics are fitted without those; {remedy}"
        return f"{found}; they count as disturbances, so if they are resets, {remedy}"


def find_jumps(data: Transitions, periods: Any) -> Jumps | None:
    """Those that the state or the action brings about, such as a bounce or a repair, are dynamics like any other."""
    moves = (data.next_states - data.states)[~data.terminated]
    if not (moves.abs() > _FAR * ordinary_size(moves, 0.0)).any():
        return None
    study = Study(data, periods)
    if study.is_table or not (study.is_large_enough and study.sequences.are_runs):
        return None
    misses = _misses(study)
    least = torch.nn.functional.pad(study.axes.least_jumps, (0, 1))
    is_far = misses.abs() > _FAR * ordinary_size(misses[~data.terminated], _FAR * least)
    rows = (is_far[:, :-1].any(1) & ~data.terminated).nonzero()[:, 0]
    if not len(rows) or (_have_a_place(study, rows) and not _keep_time(study, rows)):
        return None
    # An event that is paid for belongs to the task. A function of the next state pays for a reset too.
    is_paid = data.reward_function is None and is_far[rows, -1].double().mean() > 0.5
    jumping = is_far[rows, :-1].any(0)
    left, whole = (
        each.abs().quantile(0.5, dim=0) for each in (misses[study.sample, :-1], study.moves(study.sample))
    )
    if not (jumping & (left < whole / 2)).any():  # a signal with no dynamics of its own may be a set point
        jumping = torch.ones_like(jumping)
    return Jumps(rows.tolist(), not is_paid and _forget(study, rows, misses[rows, :-1], jumping))


def _misses(study: Study) -> Tensor:
    """`[n, d + 1]`, of a robust fit of the moves and the reward."""
    data, sample = study.data, study.sample
    features = Features(data.states[sample], study.shapes, study.axes.metric, WAVES)
    design = features(data.states[sample], data.actions[sample])
    least = torch.nn.functional.pad(study.axes.least_jumps, (0, 1), value=torch.inf)
    fit = fit_nested(
        design, study.outputs(sample), features.sizes, study.held_out[sample], least.nan_to_num()
    )
    size = max(fit.sizes)
    return torch.cat(
        [
            study.outputs(rows) - features(data.states[rows], data.actions[rows], size) @ fit.weights[:size]
            for rows in torch.arange(len(data), device=data.device).split(_ROWS_AT_ONCE)
        ]
    )


def _have_a_place(study: Study, rows: Tensor) -> bool:
    """Whether they come at one end of some variable or action, or at both."""
    both = torch.cat([rows, study.sample])
    places = torch.cat([study.data.states[both].double(), study.codes(both)], 1)
    places = torch.cat([places, (places - places.quantile(0.5, 0)).abs()], 1)
    sides = ranks(places)[: len(rows)].mean(0).abs()
    return bool(sides.max() > max(_TO_ONE_SIDE, _SURE / (3 * len(rows)) ** 0.5))


def _keep_time(study: Study, rows: Tensor) -> bool:
    """Whether they come at multiples of one length, as the ends of episodes with a time limit do."""
    waits = study.sequences.positions[rows].sort().values.diff()
    period = int(waits.mode().values) if len(waits) > 1 else 0
    return period > 2 and bool((waits % period == 0).double().mean() >= _ON_TIME)


def _forget(study: Study, rows: Tensor, misses: Tensor, jumping: Tensor) -> bool:
    """A disturbance adds to where the state was going. A reset replaces that, in every variable that jumps."""
    landings = study.data.next_states[rows].double()
    expected = study.axes.confine(landings - misses)
    expected, landings = (each - each.mean(0) for each in (expected, landings))
    scatter = expected.square().sum(0) + 1e-300
    kept = (expected * landings).sum(0) / scatter
    margins = (
        _SURE * ((landings - kept * expected).square().sum(0) / max(len(rows) - 2, 1e-9) / scatter).sqrt()
    )
    is_replaced = (kept < 0.5) & (kept < 1 - margins)
    own, before = (torch.nn.functional.normalize(ranks(each), dim=0) for each in (landings, expected))
    carries_on = (own.T @ before)[jumping].abs().max() > max(_TO_ONE_SIDE, _SURE / len(rows) ** 0.5)
    return len(rows) > _SURE and bool(is_replaced[jumping].any() & ~carries_on)
