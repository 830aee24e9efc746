"""Finds readings that cannot be true. They stand far apart from all others, and nothing accounts for them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.sequences import Sequences, some_of
from torchrl_fe.identification.tables import is_table
from torchrl_fe.problems.transitions import Transitions

_FEWEST_ROWS = 100  # in a smaller log, rare and wrong cannot be told apart
_RARE = 0.005  # of the rows, at most
_FEWEST_VALUES = 8  # an axis with fewer is a flag or a mode, which may well have a rare value
_SAMPLE = 20_000
_SPIKE = 3.0  # times the largest of the ordinary spikes
_WRAP = 0.9  # of the range; a longer move may be an angle going round
_CHANCE = 0.005  # a pattern that random rows show less often than this is real
_TRIALS = 400
_MOST_COMPARED = 32
_ONE_OR_TWO = 2
_ABSURD = 20.0  # times the largest ordinary reward; below that, several alike are taken for a real prize
_WITNESSES = 3  # ordinary rows that must lie around a reward to contradict it
_EDGE = 5e-4  # of the rows lie beyond the edge of the log, on each axis


class Outliers(NamedTuple):
    """The rows that hold a glitch, numbered from 0."""

    in_states: list[int]
    in_rewards: list[int]

    @property
    def rows(self) -> list[int]:
        return sorted(self.in_states + self.in_rewards)

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.rows[:10])) + (", ..." if len(self.rows) > 10 else "")
        where = " and ".join(name for name, rows in zip(("reading", "reward"), self, strict=True) if rows)
        return f"a {where} far from all others is set aside in {len(self.rows)} row(s): {listed}"


def find_outliers(data: Transitions) -> Outliers | None:
    """Rare true extremes, such as the reward at a goal, are not among them."""
    if len(data) < _FEWEST_ROWS:
        return None
    tabular = is_table(data)
    in_states = torch.zeros_like(data.terminated) if tabular else _in_states(data)
    in_rewards = _in_rewards(data, ~in_states, tabular)
    found = Outliers(*(mask.nonzero()[:, 0].tolist() for mask in (in_states, in_rewards)))
    return found if found.rows else None


def _tiers(values: Tensor, gap: float = 1.0) -> list[Tensor]:
    """Groups of rare rows, each parted from all that lies inside it by `gap` times the range of that."""
    count = max(2, int(_RARE * len(values)))
    sample = values[:: len(values) // _SAMPLE + 1]
    rank = min(2 * max(2, int(_RARE * len(sample))), len(sample) // 2)
    low, high = (float(sample.topk(rank, largest=end).values[-1]) for end in (False, True))
    tiers: list[Tensor] = []
    for signed, inner, outer in ((values, low, high), (-values, -high, -low)):
        if float(signed.max()) - outer <= gap * (outer - inner):
            continue
        tail, rows = (field.flip(0) for field in signed.double().topk(count + 1))
        rounding = 1e-6 * tail[:-1].abs()
        breaks = (tail.diff() > gap * (tail[:-1] - inner) + rounding).nonzero()[:, 0] + 1
        tiers += rows.tensor_split(breaks.tolist())[1:]
    return tiers


def _in_states(data: Transitions) -> Tensor:
    """A state cannot leave the range of all others, or its own path, for one step and then be back."""
    sequences = Sequences(data)
    # The next state of a terminated row may be anything.
    arrivals = data.next_states.where(~data.terminated[:, None], data.states)
    wrong = torch.zeros_like(data.terminated)
    for before, after in zip(data.states.T.contiguous(), arrivals.T.contiguous(), strict=True):
        if len(before[:: len(before) // _FEWEST_ROWS].unique()) < _FEWEST_VALUES:
            continue
        for tier in _tiers(torch.cat([before, after])):
            rows = (tier % len(data)).unique()
            is_far = torch.isin(torch.stack([rows, rows + len(data)]), tier)
            moves_out_there = is_far.all(0) & (before[rows] != after[rows])
            # Where the state carries on moving it is real. A sensor that is stuck does not move.
            wrong[rows] |= 2 * moves_out_there.sum() < len(rows)
        if sequences.are_runs:
            wrong |= _spikes(before, after, sequences.following, wrong)
    for column in data.actions.reshape(len(data), -1).T if data.action_names is None else ():
        if len(column[:: len(column) // _FEWEST_ROWS].unique()) >= _FEWEST_VALUES:
            for tier in _tiers(column.double(), _ABSURD):
                wrong[tier] = True
    return wrong


def _spikes(before: Tensor, after: Tensor, following: Tensor, known: Tensor) -> Tensor:
    """The rows that lead into a spike and out of it."""
    moves = (after - before).masked_fill_(known, 0)
    onward = moves[following].masked_fill_(following < 0, 0)
    sizes = moves.abs().minimum(onward.abs()) * (moves * onward < 0)
    usual = moves[:: len(moves) // _SAMPLE + 1].abs().quantile(1 - 4 * _RARE)
    spikes = torch.zeros_like(known)
    if sizes.max() > _SPIKE * usual > 0:
        low, high = before[~known].aminmax()
        sizes = sizes.where(sizes < _WRAP * (high - low), 0)
        for tier in _tiers(sizes, _SPIKE):
            rows = tier[sizes[tier] > _SPIKE * usual]
            spikes[rows] = spikes[following[rows]] = True
    return spikes


def _in_rewards(data: Transitions, sound: Tensor, tabular: bool) -> Tensor:
    rewards = data.total_rewards()
    rewards = rewards if sound.all() else rewards.where(sound, rewards.median())
    wrong = torch.zeros_like(sound)
    tiers = _tiers(rewards)
    ordinary = sound.index_fill(0, torch.cat(tiers), False) if tiers else sound
    for number, tier in enumerate(tiers):
        if number == 0 and _is_the_only_signal(rewards[ordinary], data):
            continue
        for ends in (False, True):
            rows = tier[data.terminated[tier] == ends]
            peers = ordinary & (data.terminated == ends)
            if not len(rows) or peers.sum() <= _WITNESSES or _follows_a_pattern(data, rows, peers):
                continue
            if len(rows) <= _ONE_OR_TWO or tabular:
                wrong[rows] = _are_contradicted(data, rows, peers, tabular).all()
            if len(rows) > _ONE_OR_TWO:  # what recurs may be a rare event, unless it is absurd
                is_absurd = rewards[rows].abs().min() > _ABSURD * rewards[ordinary].abs().max()
                is_strewn = bool(is_absurd) and len(rows) <= _RARE / 2 * peers.sum()
                wrong[rows] = wrong[rows] & is_strewn if tabular else is_strewn
    return wrong


def _is_the_only_signal(others: Tensor, data: Transitions) -> bool:
    """Whether every policy would earn the same without these rewards."""
    return bool(others.min() == others.max()) and (not others[0] or not data.terminated.any())


def _places(data: Transitions, rows: Tensor, among: Tensor) -> Tensor:
    """`[n, 2 d]`: where these steps start and end, in standard deviations of the rows `among`."""

    def ends(chosen: Tensor) -> Tensor:
        starts = data.states[chosen]
        return torch.cat([starts, data.next_states[chosen].where(~data.terminated[chosen, None], starts)], 1)

    spread, centre = torch.std_mean(ends(among).double(), 0)
    return (ends(rows) - centre) / spread.where(spread > 0, 1)


def _follows_a_pattern(data: Transitions, rows: Tensor, peers: Tensor) -> bool:
    """Whether these rows share an action, or lie closer together on some axis or overall, beyond chance."""
    if len(rows) < 2:
        return False
    among = some_of(peers, _SAMPLE)
    rows = rows[:_MOST_COMPARED]
    draws = torch.randint(len(among), (_TRIALS * 5, len(rows)), generator=torch.Generator().manual_seed(0))
    sets = torch.cat([rows[None], among[draws.to(among.device)]])
    places = _places(data, sets.flatten(), among).unflatten(0, sets.shape)
    actions = data.actions.reshape(len(data), -1)[sets].double()
    nearest = torch.cdist(places, places).topk(2, largest=False).values[..., 1]
    tightness = torch.cat(
        [nearest.sort(1).values[:, (len(rows) - 1) // 2, None], places.std(1), actions.std(1)], 1
    )
    as_tight = (tightness[1:] <= tightness[0]).double().mean(0)
    return bool(as_tight[0] < _CHANCE or as_tight.min() < _CHANCE / math.sqrt(len(as_tight)))


def _are_contradicted(data: Transitions, rows: Tensor, peers: Tensor, tabular: bool) -> Tensor:
    """Whether ordinary rows surround each of these. At the edge of the log nothing says that it is wrong."""
    among = some_of(peers, len(data) if tabular else _SAMPLE)
    known = _places(data, among, among)
    places = _places(data, rows[:_MOST_COMPARED], among)
    if tabular:
        actions = data.actions.reshape(len(data), -1)
        same = (places[:, None] == known).all(2) & (
            actions[rows[:_MOST_COMPARED], None] == actions[among]
        ).all(2)
        return same.sum(1) >= _WITNESSES
    probes = known[:: len(known) // _TRIALS + 1]
    own = torch.cdist(places, known).topk(_WITNESSES, largest=False).values[:, -1]
    usual = torch.cdist(probes, known).topk(_WITNESSES + 1, largest=False).values[:, -1].max()
    beyond = torch.stack([(known >= places[:, None]).sum(1), (known <= places[:, None]).sum(1)])
    is_inside = beyond.amin((0, 2)) > int(_EDGE * len(known)) - bool(data.terminated[rows[0]])
    return (own <= 2 * usual) & is_inside
