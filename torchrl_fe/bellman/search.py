"""The one search of an interval: a scan for the highest peak, and then probes and parabolas that close in on it.

Probes are not misled by kinks or by limits, and parabolas are quick where Q is smooth.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.judging import Following, Judge, Options
from torchrl_fe.graph.control import highest, repeat
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.trees import Vector, graph_of, leaves, vector, where
from torchrl_fe.statement.interval import Interval

# Strides and precisions are shares of the interval.
SCANNED_POINTS = 51  # of each number, so that no peak wider than 2% is missed
LONGEST_STRIDE = 1 / 8
_FINEST_STRIDE = 3e-4  # where Q is smooth, a parabola is far nearer than that
_FINEST_AT_AN_EDGE = 1e-5
NEAR_AN_END = 0.01  # within which the precision is a share of the distance to it, as for a small stock
_HALVINGS = range(6, 40)  # towards each end, where a narrow range of possible actions is looked for
_SHRINKING = 4.0  # of a stride that has found nothing better
_FURTHEST_PEAK = 16.0  # strides
_ALL_ROUNDS = 60
_GUESSES = 3
_SHORT = (
    -1e200
)  # times one more than the shortfall of its clearance, the score of an action that is not clear


class Effort(NamedTuple):
    """How far a search goes."""

    scans: bool = True
    precision: float = 0.0  # or the finest that is of use
    rounds: int = _ALL_ROUNDS


class Found(NamedTuple):
    """For each state, or for one as nodes."""

    commands: Any  # [B, c]
    q: Any
    clearance: Any  # None without constraints
    strides: Any  # with which another search should go on


class _Candidate(NamedTuple):
    u: Vector
    score: Any


class _Probing(NamedTuple):
    """Along one direction."""

    best: _Candidate
    centre: _Candidate
    behind: Any = 0.0  # the scores a stride to either side
    ahead: Any = 0.0


class _Closing(NamedTuple):
    best: _Candidate
    stride: Any
    goes_on: Any = True


class IntervalSearch:
    """For one model.

    Args:
        has_edges: whether the best action may lie on a limit. That needs more digits, and probes along diagonals.
        bounds: its ends at a state and a time, if they are functions.
    """

    def __init__(self, judge: Judge, interval: Interval, has_edges: bool, bounds: RowFunction | None) -> None:
        self.judge = judge
        self._interval = interval
        self._bounds = bounds
        self._finest = _FINEST_AT_AN_EDGE if has_edges else _FINEST_STRIDE
        self._count = count = interval.low.numel()
        axes = torch.eye(count, dtype=torch.float64, device="cpu")
        pairs = itertools.combinations(axes, 2) if has_edges else ()
        self._directions = torch.stack(
            [*axes, *(one + sign * other for one, other in pairs for sign in (1, -1))]
        )
        # Candidates, as shares of the interval. NaN keeps a number of the first guess.
        evenly = torch.linspace(0, 1, SCANNED_POINTS, dtype=torch.float64, device="cpu")
        self._scan = (evenly[:, None, None] * axes.where(axes > 0, math.nan)).flatten(0, 1)
        halved = 0.5 ** evenly.new_tensor(_HALVINGS)
        self._beside_the_ends = torch.cat([evenly, halved, 1 - halved])[:, None].repeat(1, count)
        self._kernel = Kernel(self._search_row, judge.backend)
        self._on_device: dict[int, Whole] = {}

    def best(
        self,
        states: Tensor,
        guesses: list[Tensor],
        following: Following,
        effort: Effort,
        needed: Tensor | None = None,
        strides: Tensor | float = LONGEST_STRIDE,
    ) -> Found:
        """The action with the highest Q of those that keep the `needed` clearance, or else the one that keeps most.

        Args:
            guesses: up to three, each `[B, c]`. Ties go to the first.
        """
        arguments = self.judge.arguments(following)

        def searched(rows: Any, first: Tensor, candidates: Tensor, count: int) -> Found:
            own = [each[rows] if isinstance(each, Tensor) else each for each in (states, needed, strides)]
            others = [guess[rows] for guess in guesses[1:]] + [None] * (_GUESSES - len(guesses))
            table = self._on_device.setdefault(id(candidates), Whole(candidates.to(states.device)))
            numbers = count, max(effort.precision, self._finest), effort.rounds
            return self._kernel(*own, table, *numbers, first, *others, *arguments)

        found = searched(slice(None), guesses[0], self._scan, len(self._scan) * effort.scans)
        is_stuck = found.q == -math.inf
        if is_stuck.any():
            rows = is_stuck.nonzero()[:, 0]
            again = searched(rows, found.commands[rows], self._beside_the_ends, len(self._beside_the_ends))
            for whole, part in zip(found, again, strict=True):
                if whole is not None:
                    whole[rows] = part
        return found

    def thoroughly(self, x: Vector, guesses: list[Any], needed: Node | None, *after: Any) -> Found:
        """`best` for one row, with no search beside the ends. `after` are the last arguments of `Judge.on_nodes`."""
        graph = graph_of(x)
        effort = graph.setting(len(self._scan)), graph.constant(self._finest), graph.setting(_ALL_ROUNDS)
        return self._search_row(
            x, needed, graph.constant(LONGEST_STRIDE), graph.table(self._scan), *effort, *guesses, *after
        )

    def _ends(self, x: Vector, t: Node) -> tuple[Vector, Vector]:
        if self._bounds is None:
            low, high = self._interval.limits.tolist()
        else:
            low, high = map(leaves, self._bounds(x, t))
        return vector(map(t.graph.operand, low)), vector(map(t.graph.operand, high))

    def _search_row(
        self,
        x: Vector,
        needed: Node | None,
        stride: Node,
        shares: Buffer,
        scanned: Node,
        precision: Node,
        rounds: Node,
        *others: Any,
    ) -> Found:
        guesses = [guess for guess in others[:_GUESSES] if guess is not None]
        graph = scanned.graph
        low, high = self._ends(x, others[_GUESSES])
        widths = vector(width.maximum(1e-300) for width in high - low)

        def clamped(u: Vector) -> Vector:
            return vector(map(Node.clamp, u, low, high))

        def judged(u: Vector) -> Options:
            return self.judge.on_nodes(x, vector(u, tuple(self._interval.low.shape)), *others[_GUESSES:])

        def score(u: Vector) -> Node:
            return score_of(judged(u), needed)

        def candidate(number: Node) -> Vector:
            first = (number - len(guesses)).maximum(0.0).long() * self._count
            entries = [shares[first + place] for place in range(self._count)]
            u = vector(
                where(share.isnan(), own, where(share == 1, high[place], low[place] + share * widths[place]))
                for place, (share, own) in enumerate(zip(entries, guesses[0], strict=True))
            )
            for place, guess in enumerate(guesses):
                u = where(number == place, guess, u)
            return clamped(u)

        def distance(one: Vector, other: Vector) -> Node:
            return _largest(move.abs() for move in (one - other) / widths)

        def from_the_ends(u: Vector) -> Node:
            """The least distance to an end that a number is not on."""
            gaps = [*(u - low) / widths, *(high - u) / widths]
            return -_largest(-gap.where(gap > 0, 1.0) for gap in gaps)

        def closed_in(_: Node, state: _Closing) -> _Closing:
            best = self._probed(lambda u: _Candidate(clamped(u), score(clamped(u))), state, widths)
            moved = distance(best.u, state.best.u)
            following = moved.minimum(LONGEST_STRIDE).where(
                moved > 0.99 * state.stride, state.stride / _SHRINKING
            )
            finest = precision * (from_the_ends(best.u) / NEAR_AN_END).minimum(1.0)
            return _Closing(best, following.maximum(finest), (following > finest) & (best.score > -math.inf))

        best_score, winner = highest(graph, scanned + len(guesses), lambda number: score(candidate(number)))
        start = candidate(winner)
        stride = stride.maximum(distance(start, guesses[0]) / _SHRINKING).minimum(LONGEST_STRIDE)
        stride = stride.minimum(from_the_ends(start).where(winner >= len(guesses), 1.0))
        stride = stride.minimum(1 / (SCANNED_POINTS - 1)).where(scanned > 0, stride)
        last = repeat(
            rounds, closed_in, _Closing(_Candidate(start, best_score), stride), lambda state: state.goes_on
        )
        options = Options(last.best.score, None) if needed is None else judged(last.best.u)
        return Found(last.best.u, *options, last.stride)

    def _probed(self, tried: Any, state: _Closing, widths: Vector) -> _Candidate:
        """After three probes along each direction in turn."""
        directions = state.stride.graph.table(self._directions)

        def probed(number: Node, probing: _Probing) -> _Probing:
            direction = number.quotient(3)
            phase = number - 3 * direction
            centre = where(phase == 0, probing.best, probing.centre)
            strides = where(phase == 0, -1.0, where(phase == 1, 1.0, _third_probe(probing)))
            way = vector(directions[direction * self._count + place] for place in range(self._count))
            found = tried(centre.u + way * widths * (strides * state.stride))
            best = where(found.score > probing.best.score, found, probing.best)
            return _Probing(best, centre, where(phase == 0, found.score, probing.behind), found.score)

        return repeat(3 * len(self._directions), probed, _Probing(state.best, state.best)).best


def score_of(options: Options, needed: Node | None) -> Node:
    """Q, or far less where the clearance falls short, and the less the further it does."""
    q, clearance = options
    if needed is None:
        return q
    return q.where((clearance >= needed) | (q == -math.inf), _SHORT * (1 + needed - clearance))


def _third_probe(probing: _Probing) -> Node:
    """In strides: the peak of the parabola; else halfway to an edge, or further along a slope."""
    behind = probing.behind - probing.centre.score
    ahead = probing.ahead - probing.centre.score
    bend = behind + ahead
    uphill = where(ahead > behind, 1.0, -1.0)
    peak = ((behind - ahead) / (2 * bend)).clamp(-_FURTHEST_PEAK, _FURTHEST_PEAK)
    is_beside_an_edge = (bend < _SHORT / 2) & (behind.maximum(ahead) <= 0)
    strides = peak.where((bend < 0) & (bend > _SHORT / 2), _SHRINKING * uphill)
    return (-0.5 * uphill).where(is_beside_an_edge, strides)


def _largest(nodes: Any) -> Node:
    first, *others = nodes
    for other in others:
        first = first.maximum(other)
    return first
