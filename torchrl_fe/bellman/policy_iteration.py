"""The one policy iteration: for many actions, for an interval, for a table that is not stored, and for no discount.

A pass gives each node its best choice, and rounds of sweeps then follow only those. A choice is changed only for a
gain. So where there is no discount, a policy that ends gives way only to another that does.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import q_values_of
from torchrl_fe.bellman.commands import Commands
from torchrl_fe.bellman.driver import Iteration
from torchrl_fe.bellman.fixed_point import MOST_SWEEPS, FixedPoint, reward_size, zeros_for
from torchrl_fe.bellman.leads import Leads
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.settling import Settling
from torchrl_fe.bellman.sparse import is_worth_factorising, solve_exactly
from torchrl_fe.bellman.table import Scored, Table
from torchrl_fe.bellman.tolerance import Error, Tolerance, discounted_steps
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.pages import on_huge_pages

MANY_CHOICES = 16  # with fewer, sweeps over the whole table are as fast
_SPARE_PASSES = 500  # beyond one for each node, which a change that travels along a chain may need
_ROUGHLY = 0.03  # of the error that a pass shows, to which its policy is evaluated
_ALWAYS_FACTORISED_NODES = 2048  # of a problem that is itself finite
_SLOW_ROUNDS = 30  # after which a small table is factorised


class Stopping(NamedTuple):
    """When the user wants a solve to stop."""

    tol: float | None = None
    max_sweeps: int | None = None


@dataclasses.dataclass
class Decisions:
    """What each of this rank's nodes does. A command has the number of its time step's first action."""

    rows: Rows
    choices: Tensor
    commands: Tensor | None  # [node, c]

    def copy(self) -> "Decisions":
        commands = None if self.commands is None else self.commands.clone()
        return Decisions(self.rows.map(Tensor.clone), self.choices.clone(), commands)


class PolicyIteration(Iteration):
    """Of a discounted table, beside whose levels there may be `commands`.

    Args:
        is_finite: whether the table is the user's own problem, and so worth solving to rounding.
        signature: by default the table's.

    Attributes:
        values: those that the rows read.
        decisions: None if sweeps over the whole table were enough.
    """

    description = "Solving for the values"

    def __init__(
        self,
        table: Table,
        stopping: Stopping,
        start: Tensor | None = None,
        commands: Commands | None = None,
        is_finite: bool = False,
        signature: Callable[[], Tensor] | None = None,
    ) -> None:
        self.table = table
        self.values = zeros_for(table.operator()) if start is None else start
        self.decisions: Decisions | None = None
        self.sweeps = self.passes = 0
        self.error = Error(math.inf, 0.0, math.inf, 0.0)
        self.signature = signature or table.operator().signature  # type: ignore[method-assign]
        self._stopping = stopping
        self._commands = commands
        self._is_finite = is_finite
        self._evaluation: FixedPoint | None = None
        self._tolerance: Tolerance | None = None
        self._is_thorough = False  # whether the present evaluation goes all the way
        self._settling = Settling(stopping.tol)
        self._steps = 0.0
        self._leads: Leads | None = None
        if commands is None and not table.is_stored:
            self._leads = Leads(table.own(table.shard).stop, self.values)

    @property
    def error_bound(self) -> float | None:
        return self.error.bound

    def ties(self, nodes: slice = slice(None)) -> Tensor | float:
        """For each of them, a gain that is too small to matter."""
        return 0.0 if self._tolerance is None else self._tolerance.ties(self.values[nodes], self.error.goal)

    def state(self) -> Archive:
        values = self.values if self._evaluation is None else self._evaluation.values
        return Archive("discounted values", {"values": values}, {})

    def restore(self, saved: Archive) -> None:
        self.values = saved.tensors["values"].to(self.values.device)

    def advance(self) -> float:
        if self._evaluation is None:
            self._evaluation = self._next_evaluation()
            if self._evaluation is None:
                self.is_done = True
                return 1.0
        share = self._evaluation.advance()
        if self._evaluation.is_done:
            self._adopt(self._evaluation)
        return share if self._is_thorough else 0.0

    def _sweeps_the_whole_table(self) -> bool:
        """For a list, that is all the work. For an interval it is a start, which carries values far in few sweeps."""
        table = self.table
        has_few = table.choice_count < MANY_CHOICES or self._commands is not None
        if self.sweeps or not table.is_stored or not has_few:
            return False
        if self._commands is None:
            return True
        return not (self._commands.are_warm or table.chain is not None or table.dead_ends().any())

    def _next_evaluation(self) -> FixedPoint | None:
        """None if the values are final."""
        if self._sweeps_the_whole_table():
            self._is_thorough = self._commands is None
            return self._evaluation_of(self.table, None if self._is_thorough else self._error_of(self.table))
        most_sweeps = self._stopping.max_sweeps
        is_stuck = most_sweeps is None and self.passes > self.table.node_count + _SPARE_PASSES
        if is_stuck or self.sweeps >= (most_sweeps or MOST_SWEEPS):
            raise NotConverged(
                f"after {self.sweeps} sweeps in {self.passes} passes the best actions still change; "
                "raise max_sweeps or tol"
            )
        has_changed, passed_over = self._improve()
        followed = self._followed()
        if self._commands is not None:
            self._is_thorough = self._settling.is_thorough
        elif self._is_thorough and not has_changed:
            self.error = self.error._replace(bound=self.error.bound + self._steps * passed_over)
            return None
        error = self._error_of(followed)
        if self._commands is None:
            self._is_thorough = not has_changed or _ROUGHLY * error.excess <= error.goal
        return self._evaluation_of(followed, None if self._is_thorough else error)

    def _followed(self) -> Table:
        assert self.decisions is not None
        return self.table.with_rows(self.decisions.rows)

    def _tolerance_of(self, table: Table) -> Tolerance:
        if self._tolerance is None:
            of_the_commands = 0.0 if self._commands is None else table.contraction()
            self._steps = discounted_steps(max(self.table.contraction(), of_the_commands))
            self._tolerance = Tolerance(self._stopping.tol, self._steps, reward_size(table.operator()))
        return self._tolerance

    def _error_of(self, table: Table) -> Error:
        backed_up = torch.empty_like(self.values)
        table.operator().apply(self.values, backed_up)
        return self._tolerance_of(table).measure(backed_up, (backed_up - self.values).abs_())

    def _evaluation_of(self, table: Table, roughly: Error | None) -> FixedPoint:
        tolerance = self._tolerance_of(table)
        if (
            table is not self.table and tolerance.asked is not None
        ):  # the other half is for the gains passed over
            tolerance = dataclasses.replace(tolerance, asked=tolerance.asked / 2)
        enough = 0.0 if roughly is None else _ROUGHLY * roughly.excess
        return self._fixed_point(table, self.values, tolerance, enough)

    def _fixed_point(
        self, table: Table, start: Tensor, tolerance: Tolerance, enough: float = 0.0
    ) -> FixedPoint:
        def exactly(guess: Tensor) -> Tensor | None:
            is_cheap = table.ranks.size == 1 and is_worth_factorising(table.rows, self._is_finite)
            return solve_exactly(table, guess) if is_cheap else None

        is_tiny = self._is_finite and table.node_count <= _ALWAYS_FACTORISED_NODES
        return FixedPoint(
            table.operator(),
            start,
            tolerance,
            self._stopping.max_sweeps,
            enough,
            exactly,
            0 if is_tiny else _SLOW_ROUNDS,
            self.sweeps,
        )

    def _adopt(self, evaluation: FixedPoint) -> None:
        self.values = evaluation.values
        self.sweeps = evaluation.sweeps
        self.error = evaluation.error
        self._evaluation = None
        if self.decisions is None:
            self.is_done = self._is_thorough
        elif self._commands is not None:
            assert self._tolerance is not None
            self._settling.note(self.values, self._tolerance.reward_size)
            self.is_done = self._settling.is_settled

    def _improve(self) -> tuple[bool, float]:
        """One pass. Gives whether any choice has changed, and the largest gain that was too small for that."""
        table = self.table
        if self._commands is not None:
            self._commands.begin_pass(self._settling.effort(self.values))
        self.decisions = self.decisions or self._no_decisions()
        figures = self.values.new_zeros(2)
        in_doubt = None if self._leads is None else self._leads.in_doubt(self.values)
        for part in table.scored(self.values, in_doubt):
            figures = figures.maximum(self._improve_part(part, self.decisions))
        self.passes += 1
        self.sweeps += 1
        has_changed, passed_over = table.ranks.reduce(figures, "MAX").tolist()
        return bool(has_changed), passed_over

    def _no_decisions(self) -> Decisions:
        table = self.table
        count = table.own(table.shard).stop
        like = table.rows.chosen(*torch.zeros(2, 1, dtype=torch.long, device=self.values.device))
        rows = like.map(lambda field: on_huge_pages(field.new_empty(count, *field.shape[1:])).zero_())
        rows.rewards.fill_(-math.inf)
        commands = None if self._commands is None else self._commands.levels[:1].repeat(count, 1)
        return Decisions(rows, rows.nodes.new_zeros(count, dtype=torch.int32), commands)

    def _improve_part(self, part: Scored, decisions: Decisions) -> Tensor:
        own = self.table.own(part.nodes)
        own_q = self._q_values(decisions.rows.part(own))
        ties = self.ties(part.nodes)
        action_count = part.q.shape[2]
        level_q, choices = part.q.flatten(1).max(1)
        passed_over = (level_q - own_q).where(level_q <= own_q + ties, 0).nan_to_num(0, 0, 0).max()
        changes = []

        def offer(nodes: Tensor, rows: Rows, choices: Tensor, commands: Tensor | None) -> None:
            """Only the rows themselves can show a gain."""
            q = self._q_values(rows)
            gains = (q > (own_q + ties)[nodes]).nonzero()[:, 0]
            places = nodes[gains]
            own_q[places] = q[gains]
            decisions.rows.put(own.start + places, rows if len(gains) == len(nodes) else rows.part(gains))
            decisions.choices[own.start + places] = choices[gains].int()
            if decisions.commands is not None and commands is not None:
                decisions.commands[own.start + places] = commands[gains]
            changes.append(len(gains))

        commands = self._commands
        if commands is not None:
            found_q, steps, found = commands.improved(part, self._values_for_a_search(), own_q)
            nodes = ((found_q > own_q + ties) & (found_q >= level_q)).nonzero()[:, 0]
            if len(nodes):
                rows = self._usable(commands.rows_of(own.start + nodes, steps[nodes], found[nodes]))
                offer(nodes, rows, steps[nodes] * action_count, found[nodes])
        nodes = (level_q > own_q + ties).nonzero()[:, 0]
        if len(nodes):
            levels = None if commands is None else commands.levels[choices[nodes] % action_count]
            offer(nodes, part.rows_of(nodes, choices[nodes]), choices[nodes], levels)
        if self._leads is not None:
            self._leads.note(own, part.q.flatten(1), decisions.choices[own], own_q)
        return torch.stack([passed_over.new_tensor(float(any(changes))), passed_over])

    def _q_values(self, rows: Rows) -> Tensor:
        return rows.worst(q_values_of(rows, self.values, self.table.backend)).flatten()

    def _values_for_a_search(self) -> Tensor:
        return self.values

    def _usable(self, rows: Rows) -> Rows:
        """The rows of some commands, ruled out where they may not be taken."""
        return rows
