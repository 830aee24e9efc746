"""Problems that are solved for one step length, and must be acted on at it: those in steps, in time or with limits."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.best_rows import MANY_CHOICES, BestRows
from torchrl_fe.bellman.choosing import Choice, Chooser, Outlook
from torchrl_fe.bellman.clearances import room_to
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS, approach_fixed_point, solve_fixed_point
from torchrl_fe.bellman.induction import require_sweeps
from torchrl_fe.bellman.operators import Expectation
from torchrl_fe.bellman.rows import Axis, Rows
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table, bytes_held_here
from torchrl_fe.bellman.totals import favouring_progress, first_price, solve_totals, totals_report
from torchrl_fe.laws.mesh import MeshLaw, Steering
from torchrl_fe.laws.stepwise import IMPOSSIBLE, Guard, StepwiseLaw
from torchrl_fe.methods.layers import LASTING, Layers, extended
from torchrl_fe.models.discrete import Chain
from torchrl_fe.simulation.limits import FAR, TOUCHING, Limits
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.monitoring import monitored

_MARGIN = "margin"
_MOST_IMPROVEMENTS = 40
_FIRST_PRECISION = 1 / 16  # of the spacing of the levels
_LAST_PRECISION = 2e-4
_SETTLED = (
    1e-5  # the mean gain of a search over all the steps to come, as a share of the spread of the values
)
_SETTLED_CLEARANCE = 2e-3  # cells, in a round
_MOST_CLEARANCE_ROUNDS = 2000


@dataclass(frozen=True)
class Stepwise:
    """`outcome_count` is the model's, and `is_timed` says whether it depends on the time."""

    chooser: Chooser
    limits: Limits | None
    outcome_count: int
    is_timed: bool = False
    chain: Chain | None = None

    def require_room(self, steps: int) -> None:
        mesh = self.chooser.mesh
        m = len(self.chooser.model.actions)
        rows = bytes_held_here(
            m
            * self.chooser.model.disturbance_count
            * (16 + self.outcome_count * (mesh.bytes_per_point + 24 * bool(self.limits)))
        )
        kept = 8 * (steps + 2) * (m + 4) * (1 + bool(self.limits))
        work = f"a mesh of {mesh.size:,} vertices" + (f" over {steps:,} steps" if steps else "")
        require_memory(
            mesh.size * (rows + kept + 8 * WORKING_VECTORS), mesh.device, work, "use fewer cells or actions"
        )

    def over_time(
        self, final: Tensor, steps: int, horizon: float, max_sweeps: int | None
    ) -> tuple[MeshLaw, dict[str, Any]]:
        """Backward induction. Only the rows of one step exist at a time."""
        require_sweeps(steps, max_sweeps)
        mesh = self.chooser.mesh
        states = mesh.states()
        dt = horizon / steps
        lasting = None if self.limits is None else self.limits.at_the_end(states, horizon)
        table = self._table(horizon - dt)
        layers = Layers(steps + 1, final, lasting)

        def signature() -> Tensor:
            of_rows = table.operator().signature()
            for step in range(steps * self.is_timed):
                of_rows += (1 + step) * self._table(dt * step).operator().signature()
            return torch.column_stack([of_rows, final + steps, final if lasting is None else lasting])

        with monitored("Backward induction", signature) as (resumed, callback):
            for layer in range(layers.resume(resumed), steps + 1):
                t = (steps - layer) * dt
                table = self._table(t) if self.is_timed and layer > 1 else table
                outlook = self._outlook(table, layers.at(LASTING, layer - 1), t)
                values = layers.fields["values"][layer - 1]
                values = values if self.chain is None else self.chain.mean(values)
                choice = self.chooser.choose(table, values, outlook, t, layers.at("commands", layer - 1))
                fields = self._fields(table, choice, outlook, t)
                if outlook is not None:
                    fields["values"] = extended(mesh, fields["values"], outlook.most >= TOUCHING)
                layers.record(layer, fields)
                callback(layer / steps, partial(layers.state, layer))
        report = {**table.footprint(), "sweeps": steps, "error_bound": 0.0, **_margin(layers.fields)}
        return self._law(layers.fields, horizon), report

    def for_ever(
        self, is_discounted: bool, tol: float | None, max_sweeps: int | None
    ) -> tuple[MeshLaw, dict[str, Any]]:
        """C is found first, since it does not depend on V."""
        mesh = self.chooser.mesh
        states = mesh.states()
        table = self._table(0.0)
        zeros = torch.zeros_like(states[:, 0])
        outlook = self._lasting_outlook(table, zeros)
        choice = self.chooser.choose(table, zeros, outlook, precision=_FIRST_PRECISION)
        report: dict[str, Any] = {}
        start = None
        sweeps = 0
        if self.chooser.interval is not None:
            choice, start, sweeps = self._improved(table, choice, outlook, is_discounted)
        usable = self._usable(table, choice)
        giving_up = None
        if is_discounted:
            kind = BestRows if usable.rows.rewards[0].numel() >= MANY_CHOICES else Expectation
            solution = solve_fixed_point(usable.operator(kind), tol, max_sweeps, start)
        else:
            solution, _, giving_up = solve_totals(
                usable, first_price(usable, sum(mesh.cells)), tol, max_sweeps
            )
            report = totals_report(solution, giving_up)
        choice = self._valued(table, usable, choice, solution, is_discounted)
        fields = {name: field[None] for name, field in self._fields(table, choice, outlook, 0.0).items()}
        if giving_up is not None:
            fields["clearance"] = (0.5 - giving_up[None]).minimum(fields.get("clearance", zeros + FAR))
        report |= {
            **table.footprint(),
            "sweeps": sweeps + solution.sweeps,
            "error_bound": solution.error_bound,
            **_margin(fields),
        }
        return self._law(fields, None), report

    def _table(self, t: float) -> Table:
        mesh = self.chooser.mesh
        table = Table.build([self.chooser.model], mesh, mesh, mesh.backend, t=t)
        return table if self.chain is None else dataclasses.replace(table, afterwards=self.chain.mean)

    def _outlook(self, table: Table, following: Tensor | None, t: float) -> Outlook | None:
        if following is None:
            return None
        return self.chooser.outlook(
            table, following if self.chain is None else self.chain.least(following), t
        )

    def _lasting_outlook(self, table: Table, zeros: Tensor) -> Outlook | None:
        """None if every vertex has an action, and there are no limits."""
        if self.limits is None:
            has_a_level = table.per_node(lambda rows: rows.worst(rows.rewards).flatten(1).amax(1) > -math.inf)
            if (
                has_a_level.all()
                or self.chooser.choose(table, zeros, None, precision=0.5).best.q.isfinite().all()
            ):
                return None
        lasting = zeros + FAR
        window = max(self.chooser.mesh.cells) // 4 + 1
        least_total = math.inf
        for _ in range(_MOST_CLEARANCE_ROUNDS):
            before = lasting
            for _ in range(window):
                outlook = self._outlook(table, lasting, 0.0)
                assert outlook is not None
                if torch.equal(outlook.lasting, lasting):
                    return outlook
                lasting = outlook.lasting
            # The edge has stopped, or only wavers.
            total = float(lasting.clamp(-1, 1).sum())
            moved = (before.clamp(-1, 1) - lasting.clamp(-1, 1)).max()
            if self.chooser.mesh.domain.continuous and (moved <= _SETTLED_CLEARANCE or total >= least_total):
                return outlook
            least_total = total
        raise NotConverged(
            "the feasible set is still shrinking, so perhaps no state can last for ever; give a horizon"
        )

    def _own_rows(self, table: Table, choice: Choice) -> Table:
        """The rows of the commands."""
        assert choice.commands is not None
        rows = self.chooser.rows_of(table, choice.commands[table.shard, None], 0.0)
        return dataclasses.replace(table, rows=dataclasses.replace(rows, notes={}))

    def _improved(
        self, table: Table, choice: Choice, outlook: Outlook | None, is_discounted: bool
    ) -> tuple[Choice, Tensor, int]:
        """Policy iteration over an interval. The values are those that rows read, and so include a chain's mean."""
        values = torch.zeros_like(choice.best.q[:, 0])
        precision = _FIRST_PRECISION
        sweeps = 0
        for _ in range(_MOST_IMPROVEMENTS):
            own = _with_dead_ends_closed(self._own_rows(table, choice))
            operator = own.operator()
            if is_discounted:
                values, more = approach_fixed_point(operator, values)
            else:  # a poor policy may never end, so it is followed only for a while
                more = sum(self.chooser.mesh.cells) // 8 + 4
                operator.sweep(values, torch.empty_like(values), more)
            sweeps += more
            before = own.q_values(values)
            choice = self.chooser.choose(table, values, outlook, 0.0, choice.commands, precision)
            gain = float((choice.best.q - before).nan_to_num(nan=0, neginf=0).abs().mean())
            steps = 1 / (1 - operator.contraction()) if is_discounted else sum(self.chooser.mesh.cells)
            spread = float((values - values.median()).abs().mean())
            if precision == _LAST_PRECISION and gain * steps <= _SETTLED * spread:
                break
            precision = max(precision / 4, _LAST_PRECISION)
        return choice, values, sweeps

    def _usable(self, table: Table, choice: Choice) -> Table:
        """The rows that V may take: those of the levels that keep clear, or else the least bad, and of the commands."""

        def change(rows: Rows, nodes: slice) -> Rows:
            rows = dataclasses.replace(rows, notes={})
            if choice.levels.clearance is not None and choice.least is not None:
                clearances = choice.levels.clearance[nodes]
                keeps = clearances >= choice.least[nodes, None]
                if choice.commands is None:
                    keeps = keeps.scatter(1, choice.levels.best(choice.least)[nodes], True)
                rows = dataclasses.replace(
                    rows, rewards=rows.rewards.where(rows.for_each_row(keeps), -math.inf)
                )
            if choice.commands is None:
                return rows
            own = self._own_rows(table, choice).rows
            names = ("rewards", "nodes", "weights", "codes")
            joined: dict[str, Any] = {
                name: torch.cat([getattr(rows, name), getattr(own, name)], Axis.ACTION) for name in names
            }
            return dataclasses.replace(rows, **joined)

        return _with_dead_ends_closed(table.changed(change))

    def _valued(
        self, table: Table, usable: Table, choice: Choice, solution: Solution, is_discounted: bool
    ) -> Choice:
        """The same choice, with the Q of the solution."""
        values = solution.values[0]
        q = usable.q_values(values)
        q = q if is_discounted else favouring_progress(usable, values, q)
        best, column = q.max(1, keepdim=True)
        if choice.commands is None and choice.least is None:
            return choice._replace(levels=choice.levels._replace(q=q), best=choice.best._replace(q=best))
        commands = choice.commands
        chosen = choice.best
        if commands is not None:
            assert self.chooser.interval is not None
            levels = self.chooser.interval.levels.to(q.device).view(-1, commands.shape[1])
            column = column.masked_fill(q[:, -1:] >= best, len(levels))
            commands = commands.where(column == len(levels), levels[column[:, 0] % len(levels)])
            chosen = choice.levels.beside(chosen).at(column)
        of_levels = table.q_values(values)
        of_levels = of_levels.where(q[:, : of_levels.shape[1]].isinf(), q[:, : of_levels.shape[1]])
        return Choice(choice.levels._replace(q=of_levels), chosen._replace(q=best), choice.least, commands)

    def _fields(self, table: Table, choice: Choice, outlook: Outlook | None, t: float) -> dict[str, Tensor]:
        """One layer of a law."""
        values = choice.best.q[:, 0]
        is_dead = values == -math.inf
        fields = {"q": choice.levels.q.clamp(min=IMPOSSIBLE), "values": values}
        if is_dead.any():  # a finite value, so that it does not spread through every average that touches it
            fields["values"] = values.where(
                ~is_dead, values.where(~is_dead, math.inf).min().nan_to_num(posinf=0)
            )
            fields["clearance"] = fields[LASTING] = room_to(self.chooser.mesh, is_dead)
        if choice.commands is not None:
            fields["commands"] = self.chooser.backed_off(table, choice.commands, t)
        if outlook is None:
            return fields
        fields |= {LASTING: outlook.lasting, "clearance": outlook.most, "action_clearance": outlook.levels}
        fields[_MARGIN] = (
            outlook.doubts.where((outlook.levels.abs() < 1).any(1, keepdim=True), 0).amax().view(1)
        )
        if self.limits is not None:
            own = self.limits.at(self.chooser.states, t)
            fields["clearance"] = outlook.most.minimum(own - self.chooser.doubt(own[:, None])[:, 0])
        if outlook.safest is not None and choice.best.clearance is not None:
            kept = choice.best.clearance
            fields["retreat"] = torch.cat([outlook.safest, outlook.most[:, None].maximum(kept), kept], 1)
        return fields

    def _law(self, fields: dict[str, Tensor], horizon: float | None) -> MeshLaw:
        interval = self.chooser.interval
        q = fields["q"]
        steering = levels = None
        if interval is not None:
            limits = interval.limits.to(q.device)
            steering = Steering(fields["commands"], fields["values"], limits, torch.zeros_like(limits[0]))
            levels = interval.levels.to(q.device).view(-1, limits.shape[1])
        guard = None
        if "action_clearance" in fields:
            guard = Guard(
                fields["action_clearance"],
                fields["values"] if interval is None else None,
                fields.get("retreat"),
                max(self.chooser.margin, TOUCHING),
            )
        return StepwiseLaw(
            self.chooser.mesh, q, horizon, None, steering, fields.get("clearance"), guard, levels
        )


def _margin(fields: dict[str, Tensor]) -> dict[str, float]:
    """For a report: the most that was given away near an edge, in cells."""
    return (
        {"margin": float(fields[_MARGIN].where(fields[_MARGIN] != FAR, 0).max())} if _MARGIN in fields else {}
    )


def _with_dead_ends_closed(table: Table) -> Table:
    """A vertex with no action ends, as low as any other can go on. C keeps plans away from it."""
    best = table.per_node(lambda rows: rows.worst(rows.rewards).flatten(1).amax(1))
    is_dead = best == -math.inf
    if not is_dead.any():
        return table
    worst = best.where(~is_dead, math.inf).min().nan_to_num(posinf=0)
    floor = worst / max(1 - table.operator().contraction(), 1e-3)

    def close(rows: Rows, nodes: slice) -> Rows:
        dead = is_dead[nodes, None, None]
        return dataclasses.replace(
            rows, rewards=rows.rewards.where(~dead, floor), weights=rows.weights * ~dead[..., None]
        )

    return table.changed(close)
