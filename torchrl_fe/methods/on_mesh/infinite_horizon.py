"""A scheme with no horizon, solved: first its constraints, and then its values by the choices that those leave."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.average import AverageIteration
from torchrl_fe.bellman.backups import clearances_of
from torchrl_fe.bellman.clearances import room_to
from torchrl_fe.bellman.commands import Commands
from torchrl_fe.bellman.ending import Ending, find_ending, keeping_within
from torchrl_fe.bellman.judging import Following, Options
from torchrl_fe.bellman.policy_iteration import Decisions, PolicyIteration, Stopping
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.search import SCANNED_POINTS, Effort
from torchrl_fe.bellman.stationary import LOST
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.totals import TotalIteration, soonest_among_ties
from torchrl_fe.laws.mesh import Gain
from torchrl_fe.methods.on_mesh.edges import backed_off, best_rewards, nearest_outside, with_poles_nudged
from torchrl_fe.methods.on_mesh.results import Solved, guard_fields, solved_from, under_any_mask
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.methods.on_mesh.smoothing import smoothed
from torchrl_fe.methods.on_mesh.viability import (
    Viability,
    settled_clearance,
    viability_before,
)
from torchrl_fe.methods.on_mesh.warm_start import Start
from torchrl_fe.simulation.limits import TOUCHING

_LONGEST_STAY = 1000  # steps, that a dead end is taken to last where nothing is discounted


class InfiniteHorizon:
    """The solution of a scheme, from its table.

    Attributes:
        table: the rows that V may take.
        values: those that they read.
    """

    def __init__(self, scheme: Scheme, table: Table, stopping: Stopping, start: Start | None = None) -> None:
        self._start = start
        self._scheme = scheme
        self._stated = table
        self._viability: Viability | None = None
        self._settled = scheme.caution.settled
        self._ending: Ending | None = None
        self._first_commands: Tensor | None = None
        if scheme.is_average:
            _require_no_end(scheme, table)
        if scheme.is_sampled:
            self._solve_the_constraints()
        iteration = self._iteration(stopping)
        iteration.run()
        self._average = iteration if isinstance(iteration, AverageIteration) else None
        self.table = iteration.table
        self.values = iteration.values
        self.error_bound = iteration.error_bound
        self._ties: Any = iteration.ties() if isinstance(iteration, TotalIteration) else None
        self._decisions = iteration.decisions if scheme.interval or self._ending else None
        self._report = self._masked.report | self._stated.footprint() | {"sweeps": iteration.sweeps}
        self._report |= {} if self._stated.is_stored else {"passes": iteration.passes}

    def _solve_the_constraints(self) -> None:
        is_dead = self._dead_ends()
        if is_dead.any():
            self._scheme = with_poles_nudged(self._scheme, is_dead)
        if self._scheme.nudged is not None:
            self._stated = self._scheme.table()
            is_dead = self._dead_ends()
        if not is_dead.any() and self._scheme.limits is None:
            return
        self._settled = self._settled or settled_clearance(self._scheme, self._stated)
        self._viability = viability_before(self._scheme, self._stated, self._settled.clearance)
        self._first_commands = self._viability.safest

    def _dead_ends(self) -> Tensor:
        """The vertices with no possible action. One of an interval may lie between its levels."""
        scheme = self._scheme
        is_dead = self._stated.dead_ends()
        if scheme.interval is None or not is_dead.any():
            return is_dead
        rewards, commands = best_rewards(scheme, scheme.states[is_dead])
        self._first_commands = scheme.levels[:1].repeat(len(is_dead), 1).index_put((is_dead,), commands)  # type: ignore[arg-type]
        return is_dead.index_put((is_dead,), rewards == -math.inf)

    def _iteration(self, stopping: Stopping) -> PolicyIteration | AverageIteration:
        scheme = self._scheme
        start = self._start and self._start.values
        start = start if start is None or scheme.chain is None else scheme.chain.mean(start)
        levels = scheme.levels
        self._masked = under_any_mask(scheme, self._stated)
        table = self._usable(self._masked.table, levels)
        options: dict[str, Any] = {"is_finite": scheme.is_finite, "signature": scheme.signature}
        if scheme.is_average:
            table = self._without_what_is_lost(table)
            commands = self._commands(table, levels)
            for_a_step = stopping._replace(tol=stopping.tol and stopping.tol * scheme.dt)
            return AverageIteration(table, scheme.states, for_a_step, start, commands=commands, **options)
        if scheme.discount.rate:
            return PolicyIteration(table, stopping, start, self._commands(table, levels), **options)
        self._ending = find_ending(table)
        if (
            scheme.interval is not None and not self._ending.can_end.all()
        ):  # the way may lie between the levels
            actions = scheme.interval.scanned(SCANNED_POINTS)
            levels = actions.to(levels).view(len(actions), -1)
            table = self._usable(scheme.table(actions=actions), levels)
            self._ending = find_ending(table)
        return TotalIteration(
            table, self._ending, stopping, start=start, commands=self._commands(table, levels), **options
        )

    def _usable(self, table: Table, levels: Tensor) -> Table:
        """The rows that keep clear, or of a list the least bad. A dead end, which C avoids, gets a low value."""
        viability = self._viability
        if viability is None:
            return self._scheme.with_rests(table, levels)

        def keeping_clear(rows: Rows, nodes: slice) -> Rows:
            clearances = clearances_of(rows, viability.following) - viability.doubts[nodes, None]
            keeps = clearances >= viability.least[nodes, None]
            if self._scheme.interval is None:
                least_bad = Options(rows.worst(rows.rewards)[:, 0], clearances).best(viability.least[nodes])
                keeps = keeps.scatter(1, least_bad, True)
            if not (
                self._scheme.discount.rate or self._scheme.is_average
            ):  # what is past saving must not earn for ever by going on
                is_lost = (viability.most[nodes] < TOUCHING)[:, None, None] & (rows.discounts() > 0)
                rows = dataclasses.replace(
                    rows, rewards=rows.rewards.clamp(max=0).where(is_lost, rows.rewards)
                )
            return rows.only(keeps[:, None])

        usable = self._scheme.with_rests(table.changed(keeping_clear), levels)
        if not viability.is_dead.any() or self._scheme.is_average:
            return usable
        best = table.best_rewards()
        worst = float(best.where(best > -math.inf, math.inf).min().nan_to_num(posinf=0))
        return usable.ending_at(viability.is_dead, worst / max(1 - table.contraction(), 1 / _LONGEST_STAY))

    def _without_what_is_lost(self, table: Table) -> Table:
        """A row may lean a little on a vertex that is past saving. In the long run all would end up there."""
        viability = self._viability
        if viability is None:
            if table.dead_ends().any():
                raise ValueError(
                    "average cannot honour an allowed that leaves a state no action; state a clearance"
                )
            return table
        is_lost = viability.is_dead | (viability.most < TOUCHING)
        if is_lost.all():
            raise ValueError("no state can keep to the constraints for ever, so there is no long run")
        proxies = nearest_outside(self._scheme.mesh, is_lost)
        return dataclasses.replace(table.ending_at(viability.is_dead, 0.0), proxies=proxies)

    def _commands(self, table: Table, levels: Tensor) -> Commands | None:
        scheme = self._scheme
        if scheme.interval is None:
            return None
        own = table.shard
        guess = self._start and self._start.commands
        guess = guess if guess is not None and guess.shape[1] == levels.shape[1] else None
        first = guess if self._first_commands is None else self._first_commands
        self._level_count = len(levels)
        following, needed = self._constraint()
        return Commands(
            scheme.searches,
            table,
            scheme.mesh,
            levels,
            scheme.states[own],
            following,
            needed,
            first if first is None else first[own],
            guess is not None,
        )

    def _constraint(self) -> tuple[Any, Tensor | None]:
        """C after a step, and how much of it each of this rank's vertices must keep."""
        viability = self._viability
        if viability is None:
            return None, None
        return viability.following, viability.needed[self._scheme.shard]

    def solved(self, smooths: bool = False, usual_widths: Tensor | None = None) -> Solved:
        """The law, whose commands may be smoothed over the widths of the actions in use."""
        scheme = self._scheme
        values = self._values_to_show()
        free = scheme.with_rests(self._masked.free, scheme.levels) if self._needs_own_q else self.table
        fields = {"q": free.q_values(values, scheme.q_type)}
        kept = None
        if scheme.interval is not None:
            kept = self._add_the_commands(fields, values, smooths, usual_widths)
        elif self._viability is not None:
            fields["values"] = self.table.q_values(values).amax(1)
        if self._viability is not None:
            fields |= guard_fields(scheme, self._viability, kept)
        report = self._report | {"error_bound": self.error_bound}
        if self._ending is not None:
            report |= self._account_for_ending(fields, free, self._ending.can_end)
        layers = {name: field[None] for name, field in fields.items()}
        solved = solved_from(scheme, layers, report, self._masked, self._settled)
        return solved if self._average is None else _with_the_gain(solved, self._average, scheme.dt)

    def for_ranking(self) -> tuple[Table, Tensor]:
        """A table in which no action is ruled out for the risk of never arriving, and its values."""
        if self._ending is None or self._ending.can_end.all():
            return self.table, self.values
        values = self._values_to_show()
        table = self._scheme.with_rests(self._stated, self._scheme.levels)
        return table.ending_at(~self._ending.can_end, float(values.min())), values

    @property
    def _needs_own_q(self) -> bool:
        """Whether the law shows rows that V did not take."""
        return not (self._viability is None and self._ending is None and self._masked.permitted is None)

    def _values_to_show(self) -> Tensor:
        """With those that never arrive below all others, so that actions there still compare."""
        if self._ending is None or self._ending.can_end.all():
            return self.values
        low, high = self.values[self._ending.can_end].aminmax()
        return self.values.where(
            self._ending.can_end, low - (high - low).maximum(low.abs()).clamp(min=1e-300)
        )

    def _add_the_commands(
        self, fields: dict[str, Tensor], values: Tensor, smooths: bool, widths: Any
    ) -> Tensor | None:
        """Gives the clearance that they keep."""
        scheme = self._scheme
        decisions = self._decisions
        assert decisions is not None
        assert decisions.commands is not None
        fields["values"] = self.table.with_rows(decisions.rows).q_values(self.values)[:, 0]
        clearance, needed = self._constraint()
        following = Following(values, clearance)
        commands = self._going_on(decisions, following, needed)
        if smooths:
            commands = smoothed(
                scheme, commands, decisions.choices // self._level_count, following, needed, widths
            )
        kept = None
        if clearance is not None:
            actions = commands.view(-1, *scheme.models[0].actions.shape[1:])
            kept = scheme.gathered(
                scheme.judges[0].of_pairs(scheme.states[scheme.shard], actions, following).clearance
            )
        commands = scheme.gathered(commands)
        if scheme.rests is not None and scheme.rests.stays:
            commands[scheme.rests.vertices[0]] = scheme.rests.actions[0].flatten().to(commands)
        has_edges = scheme.is_sampled and bool((fields["q"] == -math.inf).any())
        fields["commands"] = backed_off(scheme, commands, following) if has_edges else commands
        return kept

    def _going_on(self, decisions: Decisions, following: Following, needed: Tensor | None) -> Tensor:
        """The commands, with the mesh's own best in place of each row that leaves the rest to a linear law."""
        scheme = self._scheme
        rests = scheme.rests
        assert decisions.commands is not None
        if rests is None or rests.stays:
            return decisions.commands
        first = scheme.gathered(decisions.commands).index_put((rests.vertices,), rests.actions)[scheme.shard]
        nodes = (decisions.rows.discounts().flatten(1).amax(1) == 0).nonzero()[:, 0]
        if not len(nodes):
            return decisions.commands
        found = scheme.searches[0].best(
            scheme.states[scheme.shard][nodes],
            [first[nodes]] * 3,
            following,
            Effort(scans=False),
            None if needed is None else needed[nodes],
        )
        decisions.choices[nodes] = 0
        return decisions.commands.index_put((nodes,), found.commands)

    def _account_for_ending(self, fields: dict[str, Tensor], free: Table, can_end: Tensor) -> dict[str, Any]:
        """Puts the actions that were valued first, and those that may never arrive last."""
        scheme = self._scheme
        q = fields["q"]
        if not can_end.all():
            safe = free.changed(lambda rows, _: keeping_within(rows, can_end, free.backend)).q_values(
                self.values
            )
            lowest = -math.inf if scheme.is_sampled else float(self._values_to_show().min())
            q = torch.where(can_end[:, None], safe.where(safe > -math.inf, q.clamp(max=lowest)), q)
            q = q if scheme.is_sampled else q.nan_to_num(neginf=lowest)
            room = room_to(scheme.mesh, ~can_end)  # type: ignore[arg-type]
            fields["clearance"] = room.minimum(fields.get("clearance", room))
            if "values" in fields:
                fields["values"] = fields["values"].where(can_end, self._values_to_show())
            if "commands" in fields:
                fields["commands"] = fields["commands"].where(can_end[:, None], scheme.levels[q.argmax(1)])
        if scheme.interval is None:
            assert self._decisions is not None
            usable = self.table.q_values(self.values)
            ordered = soonest_among_ties(self.table, usable, self._ties, self._decisions)
            q = ordered.where((usable > -math.inf) & can_end[:, None], q)
        fields["q"] = q
        report: dict[str, Any] = {"never_arrive": float((~can_end).double().mean())}
        if self.error_bound is None:
            report["stopped_by"] = "the policy's own value is within tol, and no action improves on it"
        return report


def _require_no_end(scheme: Scheme, table: Table) -> None:
    ends = table.per_node(
        lambda rows: ((rows.discounts() < 1 - LOST) & (rows.rewards > -math.inf)).flatten(1).any(1)
    )
    if ends.any():
        raise ValueError(
            f"average needs a system that goes on for ever, but a step from {scheme.states[ends][0].tolist()} can end; "
            "let it start again there, or leave average out"
        )


def _with_the_gain(solved: Solved, found: AverageIteration, dt: float) -> Solved:
    gain = Gain(found.gain / dt, found.reward_spread / dt)
    report = solved.report | {"gain": gain.rate, "error_bound": found.error_bound / dt}
    return solved._replace(law=dataclasses.replace(solved.law, gain=gain), report=report)
