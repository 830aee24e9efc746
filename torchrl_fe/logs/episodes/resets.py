"""Finds resets that nothing in the file marks, from the jumps that they leave in the state.

Honest logs jump too: an angle wraps, a ball bounces, a set point steps, an order arrives. But then some other
variable carries on, or an action accounts for it. So the jumps of each variable are judged together, and they
are resets only if they upset every variable that otherwise moves in small steps.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchrl_fe.logs.columns.rows import Rows
from torchrl_fe.logs.episodes.ordering import in_order

# Fewer steps do not show what is usual, and more than the most add nothing.
_LEAST_STEPS = 30
_MOST_STEPS = 20_000
_SPANNED_STEPS = 100_000
# Resets may be one step in twenty, and must stay above this quantile of the steps.
_USUAL_QUANTILE = 0.9
# A variable is smooth if its median step is under this share of that between unrelated rows.
_SMOOTH = 0.35
# Whole numbers with fewer values are ids or counts, for which nearness means little.
_LEAST_COUNTS = 100
# In usual steps. Gaussian noise upsets one step in a thousand, and jumps on one in 10^10.
_UPSET = 2
_JUMP = 4
# With no second variable to bear it out, a jump must also be beyond heavy-tailed noise.
_LONE_JUMP = 15
# In standard deviations of the variable.
_FAR = 0.25
# Such noise makes many more upsets than jumps.
_UPSETS_PER_JUMP = 4
# Over this many steps, a variable that really moves gets so many times further than in one.
_TRAVEL_STEPS = 16
_TRAVEL = 1.5
# A reset often lands near the old value of some variable, so only this share of them need upset it.
_UPSET_SHARE = 0.25
# Jumps from one end of the range to the other are wraps, unless nearly all of them upset the rest.
_UPSET_SHARE_OF_WRAPS = 0.75
# Of the best agreement that any variable's jumps have.
_TRUSTED_SHARE = 0.8
# An action accounts for the jumps if this share of its uses is followed by one, within the delay.
_CAUSED_SHARE = 0.3
_LONGEST_DELAY = 3
_ACTION_BINS = 32
# So many jumps, and this share of them, at multiples of one length show a time limit.
_LEAST_PERIODS = 3
_PERIODIC_SHARE = 0.9
# So many resets show that they recur, and make it worth looking for shorter ones.
_LEAST_RECURRING = 3
# In usual errors of the fitted step.
_SURPRISE = 6
# In usual steps: an error that a perfect fit is still allowed, and the least jump that is called a reset.
_LEAST_ERROR = 0.1
_LARGE = 1.5
# So many rows of a few variables fit in a processor's cache.
_BLOCK_ROWS = 8192
# The fitted step has a term for each pair of variables, so it uses no more than these.
_MOST_FITTED = 12


@dataclass(frozen=True)
class _Motion:
    """How one smooth variable moves. Steps are given by the row that they leave, in order of time."""

    values: np.ndarray
    # The change in each step, or 0 where the row does not lead to the next.
    moves: np.ndarray
    usual: float
    span: float
    # The steps that are far larger than usual and than those around them, and by what factor.
    upsets: np.ndarray
    factors: np.ndarray
    # Which of those go from one end of the range to the other.
    wraps: np.ndarray

    def share_upset(self, steps: np.ndarray, by_wraps: bool) -> float:
        return float(np.isin(steps, self.upsets if by_wraps else self.upsets[~self.wraps]).mean())

    def goes_far(self, steps: np.ndarray) -> bool:
        """A reset draws a new state, so it moves a variable by a fair part of its spread."""
        return len(steps) > 0 and np.median(abs(self.moves[steps])) >= _FAR * np.nanstd(self.values)

    @cached_property
    def travels(self) -> bool:
        """False for a set point that is logged with noise: it gets no further in many steps than in one."""
        moves = self.moves[:_MOST_STEPS]
        moves = np.where(abs(moves) > _JUMP * self.usual, 0, moves)
        path = np.cumsum(moves)
        return bool(abs(path[_TRAVEL_STEPS:] - path[:-_TRAVEL_STEPS]).mean() > _TRAVEL * abs(moves).mean())


@dataclass(frozen=True)
class _Verdict:
    """Jumps of one variable that upset all the others."""

    motion: _Motion
    jumps: np.ndarray
    # The share of the jumps that upset the variable which notices them least.
    agreement: float


def find_resets(rows: Rows, order: np.ndarray, linked: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Which of the `linked` rows, in the given order, are followed by a reset and not by their next state.

    `ages` count the steps from the last start that the file marks, each row's own included.
    """
    resets = np.zeros(len(order), bool)
    linked = linked & ~_is_slow(rows, order, linked)
    sample = np.flatnonzero(linked)
    if len(sample) < _LEAST_STEPS:
        return resets
    if len(sample) > _MOST_STEPS:  # at random, since a stride could fall in with a time limit
        sample = np.sort(np.random.default_rng(0).choice(sample, _MOST_STEPS))
    befores = rows.states[order[sample]].astype(float).T
    afters = rows.states[order[sample + 1]].astype(float).T
    usuals = [_usual_step(before, after) for before, after in zip(befores, afters, strict=True)]
    states = in_order(rows.states, order).T
    if not _may_jump(states, linked, usuals):
        return resets
    motions = [_motion(values, linked, usual) for values, usual in zip(states, usuals, strict=True) if usual]
    witnesses = [motion for motion in motions if (motion.factors > _JUMP).any() and motion.travels]
    if not witnesses:
        return resets
    is_held = (befores == afters).mean(axis=1) > _USUAL_QUANTILE
    held = [states[axis] for axis, usual in enumerate(usuals) if is_held[axis] and not usual]
    set_points = held + [motion.values for motion in motions if not motion.travels]
    actions = rows.actions.reshape(len(rows), -1)[order].astype(float)

    verdicts = []
    for motion in witnesses:
        others = [other for other in motions if other is not motion]
        unexplained = _unexplained(motion, actions, set_points)
        for wrapping in (False, True) if others else (False,):
            jumps = np.intersect1d(unexplained, motion.upsets[motion.wraps == wrapping])
            if len(jumps) == 0:
                continue
            least = _UPSET_SHARE_OF_WRAPS if wrapping else _UPSET_SHARE
            shares = [other.share_upset(jumps, wrapping) for other in others]
            # At regular intervals it is enough that most agree, since the room's temperature is never reset.
            votes = [
                True,
                *(share >= least for share, other in zip(shares, others, strict=True) if other.travels),
            ]
            if np.mean(votes) > 1 / 2 and (period := _period(ages[jumps])):
                return linked & (ages % period == 0)
            if len(jumps) * _UPSETS_PER_JUMP < (motion.wraps == wrapping).sum():
                jumps = np.intersect1d(jumps, motion.upsets[motion.factors > _LONE_JUMP])
            if others and motion.goes_far(jumps) and min(shares) >= least:
                verdicts.append(_Verdict(motion, jumps, min(shares)))
            elif len(held) + 1 == len(states):
                resets[np.intersect1d(jumps, _lone_resets(motion))] = True
    # A speed jumps at walls as well as at resets, which shows as less agreement than a position has.
    best = max((verdict.agreement for verdict in verdicts), default=0)
    trusted = [verdict for verdict in verdicts if verdict.agreement >= _TRUSTED_SHARE * best]
    for verdict in trusted:
        resets[verdict.jumps] = True
    if trusted and resets.sum() >= _LEAST_RECURRING:
        ordinary = sample[~resets[sample]]
        resets |= _surprises(motions, [verdict.motion for verdict in trusted], actions, ordinary)
    return resets


def _is_slow(rows: Rows, order: np.ndarray, linked: np.ndarray) -> np.ndarray:
    """The state may go far in a step that is known to be long."""
    if rows.durations is not None:
        spans = rows.durations[order]
    elif rows.times is not None:
        spans = np.diff(rows.times[order], append=np.nan)
    else:
        return np.zeros(len(order), bool)
    known = spans[linked & ~np.isnan(spans)]
    return spans > _UPSET * (np.median(known) if len(known) else np.inf)


def _usual_step(before: np.ndarray, after: np.ndarray) -> float | None:
    """None unless the variable moves in steps that are small beside its spread."""
    steps = abs(after - before)
    steps = steps[steps > 0]  # a coarse sensor often stands still
    values = before[~np.isnan(before)]
    is_id = (values == values.round()).all() and len(np.unique(values)) < _LEAST_COUNTS
    if len(steps) < _LEAST_STEPS or is_id:
        return None
    unrelated = abs(values - np.random.default_rng(0).permutation(values))
    if np.median(steps) > _SMOOTH * unrelated.mean():
        return None
    return float(np.quantile(steps, _USUAL_QUANTILE))


def _may_jump(states: np.ndarray, linked: np.ndarray, usuals: list[float | None]) -> bool:
    """A quick look at the `[d, n]` states, which is all that most logs need."""
    limits = _JUMP * np.array([usual or np.inf for usual in usuals])
    for start in range(0, len(linked), _BLOCK_ROWS):
        block = states[:, start : start + _BLOCK_ROWS + 1].astype(float, order="C")
        is_far = (abs(np.diff(block)) > limits[:, None]).any(axis=0)
        if (is_far & linked[start : start + len(is_far)]).any():
            return True
    return False


def _motion(values: np.ndarray, linked: np.ndarray, usual: float) -> _Motion:
    values = values.astype(float, copy=False)
    moves = np.zeros(len(values))
    np.subtract(values[1:], values[:-1], out=moves[:-1], where=linked[:-1])
    moves[np.isnan(moves)] = 0
    steps = np.flatnonzero(abs(moves) > _UPSET * usual)
    sizes = abs(moves[steps])
    # Fast motion and glitches take several large steps, and a reset one.
    around = steps[:, None] + np.array([-2, -1, 1, 2])
    nearby = np.where((around >= 0) & (around < len(moves)), abs(moves.take(around, mode="clip")), 0)
    expected = nearby.max(axis=1, initial=usual)
    is_upset = sizes > _UPSET * expected
    span = _span(values, linked)
    wraps = span - sizes < _UPSET * expected
    return _Motion(values, moves, usual, span, steps[is_upset], (sizes / expected)[is_upset], wraps[is_upset])


def _span(values: np.ndarray, linked: np.ndarray) -> float:
    """The range of a variable, which the start of a long log shows well enough."""
    visited = values[:_SPANNED_STEPS][(linked | np.roll(linked, 1))[:_SPANNED_STEPS]]
    visited = visited[~np.isnan(visited)]
    return float(np.ptp(visited)) if len(visited) else np.inf


def _unexplained(motion: _Motion, actions: np.ndarray, set_points: list[np.ndarray]) -> np.ndarray:
    """The jumps that no action brings about, and that do not just follow a set point as an error does."""
    jumps = motion.upsets[motion.factors > _JUMP]
    for values in set_points:
        change = values[jumps + 1].astype(float) - values[jumps]
        follows = abs(abs(motion.moves[jumps]) - abs(change)) < _JUMP * motion.usual
        if 2 * follows.sum() > len(jumps):
            jumps = jumps[~follows]
    switches = abs(np.diff(actions, axis=0, prepend=actions[:1]))
    for cause in (*actions.T, *switches.T):
        bins = ((cause - cause.min()) / (np.ptp(cause) or 1) * _ACTION_BINS).astype(np.int64)
        uses = np.bincount(bins)
        for delay in range(_LONGEST_DELAY + 1):
            before = bins[np.maximum(jumps - delay, 0)]
            caused = np.bincount(before)[before] >= _CAUSED_SHARE * uses[before]
            if 2 * caused.sum() > len(jumps):
                jumps = jumps[~caused]
    return jumps


def _period(ages: np.ndarray) -> int | None:
    """The length at whose multiples the jumps come, if there is one. `ages` count from a marked start."""
    if len(ages) < _LEAST_PERIODS:
        return None
    intervals = np.diff(ages, prepend=0)
    lengths, counts = np.unique(np.where(intervals > 0, intervals, ages), return_counts=True)
    period = int(lengths[counts.argmax()])
    is_regular = (
        counts.max() >= max(2, _UPSET_SHARE * len(ages)) and (ages % period == 0).mean() >= _PERIODIC_SHARE
    )
    return period if is_regular and period > _JUMP else None


def _lone_resets(motion: _Motion) -> np.ndarray:
    """In a log of one variable. Heavy-tailed noise makes more small jumps than large ones."""
    jumps = motion.upsets[motion.factors > _LONE_JUMP]
    if len(motion.upsets) > _UPSETS_PER_JUMP * len(jumps):
        return jumps[:0]
    # A speed that turns round or drops to zero has met a wall.
    keeps_sign = motion.values[jumps] * motion.values[jumps + 1] > 0
    is_large = abs(motion.moves[jumps]) > np.nanstd(motion.values) / 2
    return jumps[keeps_sign & is_large]


def _surprises(
    motions: list[_Motion], trusted: list[_Motion], actions: np.ndarray, ordinary: np.ndarray
) -> np.ndarray:
    """Once a log is known to hide resets, the shorter jumps show against a model of its `ordinary` steps."""
    columns = [*(motion.values for motion in motions[:_MOST_FITTED]), *actions.T[:_MOST_FITTED]]
    scaled = [np.nan_to_num((each - np.nanmean(each)) / (np.nanstd(each) or 1)) for each in columns]
    inputs = np.column_stack([np.ones(len(actions)), *scaled])
    surprised = np.zeros(len(inputs), bool)
    for motion in trusted:
        sizes = abs(motion.moves)
        may_wrap = sizes > max(motion.span - _UPSET * motion.usual, motion.span / 2)
        surprised |= _is_mispredicted(motion, inputs, ordinary) & (sizes > _LARGE * motion.usual) & ~may_wrap
    return surprised


def _is_mispredicted(motion: _Motion, inputs: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """Where the variable's step is far from a quadratic form in the `inputs`, fitted by least squares."""
    first, second = np.triu_indices(inputs.shape[1])
    terms = inputs[ordinary][:, first] * inputs[ordinary][:, second]
    moves = motion.moves[ordinary]
    fitted = abs(moves) <= _UPSET * motion.usual
    for _ in range(2):  # the second time without the resets that the first lays bare
        weights = np.linalg.lstsq(terms[fitted], moves[fitted], rcond=None)[0]
        errors = abs(terms @ weights - moves)
        limit = _SURPRISE * np.quantile(errors, _USUAL_QUANTILE) + _LEAST_ERROR * motion.usual
        fitted = errors <= limit
    form = np.zeros((inputs.shape[1], inputs.shape[1]))
    form[first, second] = weights
    predicted = ((inputs @ form) * inputs).sum(axis=1)
    return abs(predicted - motion.moves) > limit
