"""The best reward for each step in the long run, of rows that never end and that all last as long.

It is the discounted iteration, on values less that of one node, with discounts that come ever nearer to 1. That needs
no assumption on the chain of any policy, and of the policies with the best gain it finds one with the best bias. What
one undiscounted backup then adds to the values, at least and at most, bounds the gain (Odoni 1969).
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.ending import surely_reaching
from torchrl_fe.bellman.operators import Relative
from torchrl_fe.bellman.policy_iteration import PolicyIteration, Stopping
from torchrl_fe.bellman.stationary import MarkovChain
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.tolerance import Error, Tolerance, typical_size
from torchrl_fe.support.errors import NotConverged

_IMPATIENCES = (1e-3, 1e-5, 1e-8, 1e-12)  # 1 less each discount
# Of the ordinary rewards. The bias is less exact, by the steps that the chain takes to mix.
_RELATIVE_TOLERANCE = 1e-9
_UNSETTLED = 1e-3  # likewise, for bounds that are too far apart to name one gain


@dataclass(frozen=True)
class _GainTolerance(Tolerance):
    """Residuals need be no smaller than the error that the discount itself makes."""

    goal: float = 0.0
    impatience: float = 0.0

    def measure(self, values: Tensor, residuals: Tensor) -> Error:
        error = super().measure(values, residuals)
        goal = max(self.goal, self.impatience * typical_size(values))
        return error._replace(goal=goal / 4)


class _RelativeIteration(PolicyIteration):
    description = "Solving for the long run"

    def __init__(self, table: Table, goal: float, *arguments: Any, **options: Any) -> None:
        super().__init__(table, *arguments, **options)
        assert table.relative is not None
        self._steps = 1.0
        self._tolerance = _GainTolerance(None, 1.0, goal=goal, impatience=1 - table.relative.discount)
        of_every_stage = self.signature
        stage = math.log(self._tolerance.impatience)
        self.signature = lambda: torch.nn.functional.pad(of_every_stage(), (0, 1), value=stage)  # type: ignore[method-assign]


class AverageIteration:
    """It takes the arguments of `PolicyIteration`, and offers the same.

    Args:
        states: of the nodes, for a message.

    Attributes:
        values: such that the Q of each node's best choice is its bias, whose mean in the long run is 0.
        gain: for each step.
        error_bound: on that.
        reward_spread: how far the ordinary rewards lie from it.
    """

    def __init__(
        self,
        table: Table,
        states: Tensor,
        stopping: Stopping,
        start: Tensor | None,
        **options: Any,
    ) -> None:
        self.table = table
        self.sweeps = self.passes = 0
        own = torch.arange(table.node_count, device=states.device)
        self._counts = own == (own if table.proxies is None else table.proxies)
        self._states = states
        self._stopping = stopping
        self._start = start
        self._options = options

    def run(self) -> None:
        rewards = self.table.best_rewards()
        reference = int(rewards.where(self._counts, -math.inf).argmax())
        size = typical_size(rewards[self._counts])
        goal = self._stopping.tol or _RELATIVE_TOLERANCE * size
        values = torch.zeros_like(rewards) if self._start is None else self._start - self._start[reference]
        for impatience in _IMPATIENCES:
            values = self._solve(Relative(reference, 1 - impatience), goal, values)
            gains = torch.empty_like(values)
            self._followed.operator().apply(values, gains)
            gains -= values
            low, high = (float(end) for end in gains.aminmax())
            if high - low <= goal:
                break
            self._require_one_gain(gains, (low + high) / 2)
        if high - low > (self._stopping.tol or _UNSETTLED * size):
            raise NotConverged(
                f"the best average is about {low:.6g} for each step, but float64 cannot narrow it to less than "
                f"{high - low:.2g}, since some states take too long to reach; raise tol, or use a discount"
            )
        self._centre(values, reference, low, high)

    def _solve(self, relative: Relative, goal: float, start: Tensor) -> Tensor:
        table = self.table
        tol, most = self._stopping
        stopping = Stopping(tol, most and max(most - self.sweeps, 1))
        iteration = _RelativeIteration(
            dataclasses.replace(table, relative=relative), goal, stopping, start, **self._options
        )
        iteration.run()
        self.sweeps += iteration.sweeps
        self.passes += iteration.passes
        self.decisions = iteration.decisions
        if iteration.decisions is not None and iteration.decisions.commands is not None:
            self._followed = table.with_rows(iteration.decisions.rows)
        else:
            self._followed = table.following(table.scores(iteration.values).flatten(1).argmax(1))
        return iteration.values

    def _require_one_gain(self, gains: Tensor, middle: float) -> None:
        """Raises if no choice leads out of some nodes that gain less, and the policy keeps to others."""
        is_high = gains > middle
        reaching = surely_reaching(self.table, is_high)
        while not torch.equal(more := surely_reaching(self._followed, reaching), reaching):  # by a command
            reaching = surely_reaching(self.table, more)
        trapped = ~reaching
        if not trapped.any() or not (thriving := ~surely_reaching(self._followed, ~is_high)).any():
            return
        poor, rich = (self._states[nodes][0].tolist() for nodes in (trapped, thriving))
        raise ValueError(
            f"the best average depends on the start: no action leads from {poor} to the states round {rich}, which "
            "earn more for ever; keep the box to one of these parts, or use a discount"
        )

    def _centre(self, values: Tensor, reference: int, low: float, high: float) -> None:
        """The policy's own mean reward is a better figure for the gain than the middle of its bounds."""
        rows = self._followed.whole_rows()
        answers = rows.q_values(values).flatten(1).argmin(1)
        rows = dataclasses.replace(rows, disturbances=1).chosen(None, answers)
        chain = MarkovChain.of(self.table.with_rows(rows))
        shares = chain.shares_from((torch.arange(len(rows), device=values.device) == reference).double())
        rewards = rows.rewards.flatten()
        self.gain = min(max(float(shares @ rewards), low), high)
        self.error_bound = max(high - self.gain, self.gain - low)
        self.reward_spread = typical_size(rewards[self._counts] - self.gain)
        self.values = values - shares @ rows.q_values(values).flatten()
