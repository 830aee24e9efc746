"""A first look at a table whose columns have no usual names, and a guess at their roles."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.names import bare_words
from torchrl_fe.logs.columns.times import holds_moments, read_times
from torchrl_fe.logs.table import LogTable
from torchrl_fe.support.least_squares import left_by

_HINTS = {
    "target": "setpoint sp ref reference target desired goal soll set",
    "action": "action act u input torque force pwm duty voltage volt throttle valve heater power cmd command control "
    "drive steering thrust effort",
    "reward": "reward rew score",
    "episode": "episode trial run batch",
}
_FROM_OUTSIDE = {
    "outdoor",
    "outside",
    "ambient",
    "amb",
    "external",
    "weather",
    "solar",
    "wind",
    "price",
    "tariff",
}
_SPANS = (1, 4, 16)  # steps over which an effect is looked for
_MOVED = 0.05
_ROWS = 5000
_RISING = 0.9  # of a clock's steps
_FOLLOWED = 0.15  # of the range of a set point
_COPY = 0.02  # of its range; a column that is usually so near to another only repeats it


class Guess(NamedTuple):
    """Names of columns, for each role."""

    time: list[str]
    episode: list[str]
    state: list[str]
    action: list[str]
    reward: list[str]
    targets: list[str]


def signals_of(table: LogTable) -> dict[str, np.ndarray]:
    """Each column of numbers or times, `[n, k]`."""
    signals = {}
    for name in dict.fromkeys(table.names):
        with suppress(ValueError):  # words, or a column that could not be used either
            is_a_clock = holds_moments(table.cells(name))
            values = read_times(table, name)[:, None] if is_a_clock else cells.numbers(table, [name])
            if np.isfinite(values).any(0).all():
                signals[name] = values.astype(float)
    return signals


def guess_roles(signals: dict[str, np.ndarray], words: list[str], has_action: bool) -> Guess:
    """By the names where they hint at a role, and otherwise by which signal seems to drive the others.

    Args:
        words: the columns of words, which can only be an action.
    """
    count = max(map(len, signals.values()), default=0)
    free = {name: values for name, values in signals.items() if len(values) >= count - 1 > 1}
    hinted: dict[str, list[str]] = {role: [] for role in _HINTS}
    for name in list(free):
        roles = [role for role, hints in _HINTS.items() if set(bare_words(name)) & set(hints.split())]
        if roles:
            hinted[roles[0]].append(name)
            del free[name]
    clocks = [name for name, values in free.items() if _is_a_clock(values)]
    free = {name: values for name, values in free.items() if name not in clocks and np.nanstd(values) > 0}
    unnamed = [name for name in free if name.isdigit()]
    if len(unnamed) < len(signals) - len(clocks):  # beside named columns, these may only repeat them
        named = [
            values for name, values in signals.items() if not name.isdigit() and len(values) >= count - 1
        ]
        free = {
            name: own
            for name, own in free.items()
            if name not in unnamed or not any(_repeats(own, other) for other in named)
        }
    actions = [name for name in hinted["action"] if np.nanstd(signals[name]) > 0]
    targets = hinted["target"]
    if not targets and len(free) > 2 - (has_action or bool(actions)):
        targets = [
            name
            for name in free
            if any(_is_followed(free[name], free[other]) for other in free if other != name)
        ][:1]
        free = {name: values for name, values in free.items() if name not in targets}
    actions = actions or [name for name in words if set(bare_words(name)) & set(_HINTS["action"].split())][:1]
    if has_action:
        actions = []
    elif not actions and len(free) > 1:
        actions = [_driver(free)]
    elif not actions and words:
        actions = words[:1]
    elif not actions:  # the set point of an inner loop is what an outer one chooses
        actions, targets = targets[:1], targets[1:]
    states = [name for name in free if name not in actions]
    return Guess(clocks[:1], hinted["episode"][:1], states, actions, hinted["reward"][:1], targets)


def guess_goals(
    signals: dict[str, np.ndarray], states: list[str], actions: list[str], targets: list[str]
) -> dict[str, str | None]:
    """For some of the states that the actions clearly move, the target to hold each at, or None for a value."""
    pushes = [signals[name] for name in actions if name in signals]
    shares = {
        name: _share_moved(signals[name], [signals[each] for each in states if each in signals], pushes)
        for name in states
        if name in signals and pushes and _FROM_OUTSIDE.isdisjoint(bare_words(name))
    }
    least = max(_MOVED, max(shares.values(), default=0) / 4)
    moved = [name for name, share in shares.items() if share > least]
    goals: dict[str, str | None] = {}
    for target in targets:
        if unpaired := [name for name in moved if name not in goals]:
            goals[max(unpaired, key=lambda name: _likeness(name, target, signals))] = target
    return goals or dict.fromkeys(moved[:1])


def _share_moved(signal: np.ndarray, states: list[np.ndarray], actions: list[np.ndarray]) -> float:
    """Of its coming change, that the actions so far explain, beyond what the states and its own past do."""
    count = min(map(len, [signal, *states, *actions]))
    spans = [span for span in _SPANS if 20 * span <= count]
    if not spans:
        return 0.0
    rows = np.unique(np.linspace(2 * spans[-1], count - 1 - spans[-1], _ROWS).astype(int))
    own = _cleaned(signal)
    known = [_cleaned(each)[rows] for each in states]
    known += [own[rows - back] for span in spans for back in (span, 2 * span)]
    pushes = [_cleaned(each)[rows - back] for each in actions for back in (0, *spans)]
    changes = np.column_stack([own[rows + span] - own[rows] for span in spans])
    without, with_pushes = (
        (_left_by(np.column_stack(inputs), changes) ** 2).sum(0) for inputs in (known, known + pushes)
    )
    by_chance = 3 * len(pushes) * np.array(spans) / len(rows)
    return float(((without - with_pushes) / (without + 1e-6 * len(rows)) - by_chance).max())


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    count = min(len(first), len(second))
    return float(np.nanmedian(abs(first[:count, 0] - second[:count, 0])))


def _likeness(name: str, target: str, signals: dict[str, np.ndarray]) -> tuple[int, float]:
    return len(set(bare_words(name)) & set(bare_words(target))), -_gap(signals[name], signals[target])


def _is_followed(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the first steps now and then, and the second stays near it."""
    stands = [(np.diff(each[:, 0]) == 0).mean() > _RISING for each in (first, second)]
    return stands == [True, False] and _gap(first, second) < _FOLLOWED * np.ptp(
        np.nanquantile(first, [0.1, 0.9])
    )


def _is_a_clock(values: np.ndarray) -> bool:
    steps = np.diff(values[:, 0])
    usual = np.nanmedian(steps) if np.isfinite(steps).any() else 0
    return (
        values.shape[1] == 1
        and usual > 0
        and bool(((steps > usual / 3) & (steps < 3 * usual)).mean() > _RISING)
    )


def _cleaned(values: np.ndarray) -> np.ndarray:
    """Standardised, and without gaps or glitches."""
    low, middle, high = np.nanquantile(values, [0.005, 0.5, 0.995])
    column = np.nan_to_num(values[:, 0] - middle).clip(low - middle, high - middle)
    return (column - column.mean()) / (column.std() or 1)


def _repeats(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(_gap(first, second) < _COPY * np.ptp(np.nanquantile(first, [0.1, 0.9])))


def _driver(signals: dict[str, np.ndarray]) -> str:
    """A state moves on smoothly, as the columns before it say. An action jumps, or stays just as it was."""
    count = min(map(len, signals.values()))
    columns = np.stack([_cleaned(values[:count]) for values in signals.values()], 1)
    rows = np.linspace(1, count - 2, min(_ROWS, count - 2)).astype(int)
    moves = columns[rows + 1] - columns[rows]
    left_over = _left_by(columns[rows], moves)
    return list(signals)[int((left_over.std(0) + (moves == 0).mean(0)).argmax())]


def _left_by(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return left_by(torch.from_numpy(inputs).double(), torch.from_numpy(targets).double()).numpy()
