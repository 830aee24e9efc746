"""A set is attacked in the true model from its own edge, and drawn back wherever a start is lost."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.attack import Attack
from torchrl_fe.laws.safety import SafetyLaw, combined
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.simulation.distances import edge_of
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.monitoring import on_one_rank

_MOST_REPAIRS = 12
_TRIED_LAYERS = 8  # of a set that changes with the time
_INNER_STARTS = 256
_MOST_HELD_STEPS = 4  # so many are offered only if they cost nothing of the set
_TRIES_OF_A_HOLD = 3
_WORTH_A_HOLD = 0.01  # of the edge; if a longer period loses more, the set is not given up for it


class Repair:
    """Of one set, whose table it changes in place.

    Args:
        lower: takes some layers and some vertices out of the set.

    Attributes:
        trial: for the report.
    """

    def __init__(self, problem: Problem, safe: SafeSet, lower: Callable[[slice, Tensor], None]) -> None:
        self.trial = {"starts": 0, "lost": 0, "repairs": 0}
        self._attack = Attack(problem, safe)
        self._safe = safe
        self._law: Any = safe.free_law
        self._lower = lower
        self._stride = math.ceil(safe.steps / _TRIED_LAYERS) or 1
        self._layers = range(safe.steps, 0, -self._stride) if safe.is_timed else [safe.steps]
        self._starts: dict[int, Tensor] = {}  # in each of those

    def until_none_is_lost(self) -> None:
        """Under the safest action, at the solver's step."""
        for remaining in reversed(range(_MOST_REPAIRS + 1)):
            earlier = self._starts
            starts = self._starts = {layer: _hardest_starts(self._law, layer) for layer in self._layers}
            self.trial["starts"] = sum(map(len, starts.values()))
            # A repair moves little of the edge, and that is the likeliest to be lost. All of it is tried last.
            lost = self._lost({layer: _new(starts[layer], earlier[layer]) for layer in earlier})
            lost = lost or self._lost(starts)
            if not lost:
                return
            if remaining:
                self._draw_back(lost)
        states = torch.cat([*lost.values()])
        raise ValueError(
            f"after {_MOST_REPAIRS} repairs, a disturbance still defeats {len(states)} of {self.trial['starts']} "
            f"starts on the edge of the set, such as {states[0].tolist()}; use more cells or a shorter dt, "
            "or let the box hold their paths"
        )

    def longest_hold(self, q_of_holding: Callable[[int], Tensor]) -> tuple[int, Tensor]:
        """The most steps for which the safest action may be held with no start lost, and Q for so many."""
        layer = self._safe.steps
        holding = self._safe.acting_by(q_of_holding(1))
        for steps in range(_MOST_HELD_STEPS, 1, -1):
            for remaining in reversed(range(_TRIES_OF_A_HOLD)):
                q = holding.values[..., :-2] = q_of_holding(steps)
                starts = self._starts[layer]
                lost = self._lost_under(holding, starts, steps * holding.period)
                if not len(lost):
                    return steps, q
                if steps == _MOST_HELD_STEPS or not remaining or len(lost) > _WORTH_A_HOLD * len(starts):
                    break
                self._draw_back({layer: lost})
                self.until_none_is_lost()
        return 1, q_of_holding(1)

    def _lost(self, starts: dict[int, Tensor]) -> dict[int, Tensor]:
        """For each layer that has any."""
        safe = self._safe
        lost = {
            layer: self._lost_under(safe, states, safe.period, (safe.steps - layer) * safe.period)
            for layer, states in starts.items()
        }
        return {layer: states for layer, states in lost.items() if len(states)}

    def _lost_under(self, policy: SafeSet, starts: Tensor, period: float, t: float = 0.0) -> Tensor:
        if not len(starts):
            return starts
        return starts[on_one_rank(partial(self._attack.defeats, policy, starts, period, t))]

    def _draw_back(self, lost: dict[int, Tensor]) -> None:
        for layer, states in lost.items():
            untried_around = slice(max(layer - self._stride + 1, 0), layer + self._stride)
            self._lower(untried_around, self._law.mesh.corners(states)[0].flatten())
        self._attack.follow_a_repair()
        self.trial["repairs"] += 1


def _new(states: Tensor, earlier: Tensor) -> Tensor:
    """Those that are not among the earlier ones, as far as a weighted sum tells."""
    weights = torch.arange(2, 2 + states.shape[1], dtype=states.dtype, device=states.device).log()
    return states[~torch.isin((states * weights).sum(1), (earlier * weights).sum(1))]


def _hardest_starts(law: SafetyLaw, layer: int) -> Tensor:
    """Wherever an edge of the mesh crosses half the margin, and some vertices inside."""
    mesh = law.mesh
    values = combined(law.table[layer])
    level = law.margin / 2
    edge = edge_of(mesh, lambda points: mesh.interpolate(values, points) >= level)
    inside = (values >= level).nonzero()[:, 0]
    some = mesh.states(inside[:: math.ceil(len(inside) / _INNER_STARTS) or 1])
    return torch.cat([edge, some])
