"""A scheme with a horizon, solved backwards in time. Only the rows of one step exist at once."""

import math
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import clearances_of
from torchrl_fe.bellman.clearances import extended, room_to
from torchrl_fe.bellman.induction import BackwardInduction, Layer
from torchrl_fe.bellman.judging import Following, Options
from torchrl_fe.bellman.search import Effort
from torchrl_fe.bellman.table import Table
from torchrl_fe.methods.on_mesh.blocks import Blocks, is_steady, suits_blocks
from torchrl_fe.methods.on_mesh.edges import backed_off, best_rewards, with_poles_nudged
from torchrl_fe.methods.on_mesh.results import Solved, guard_fields, solved_from, under_any_mask
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.methods.on_mesh.viability import Viability, curved, viability_of
from torchrl_fe.simulation.limits import FAR, TOUCHING


def solve_finite_horizon(scheme: Scheme, table: Table, final: Tensor, max_sweeps: int | None) -> Solved:
    """`table` is the scheme's for the last step, and `final` the values at the horizon."""
    horizon = scheme.steps * scheme.dt
    if scheme.is_sampled and (has_no_level := table.dead_ends()).any():
        last = horizon - scheme.dt
        has_no_level[has_no_level.clone()] = (
            best_rewards(scheme, scheme.states[has_no_level], last)[0] == -math.inf
        )
        scheme = with_poles_nudged(scheme, has_no_level)
        table = table if scheme.nudged is None else scheme.table(last)
    steps = _Steps(scheme, table)
    at_the_end = {"values": final}
    if scheme.limits is not None:
        at_the_end["lasting"] = scheme.limits.at_the_end(scheme.states, horizon)

    def signature() -> Tensor:
        penalty = torch.full_like(final, scheme.steps * (steps.masked.permitted is not None))
        return torch.column_stack([scheme.signature(), penalty, *at_the_end.values()])

    induction = BackwardInduction(
        scheme.steps, at_the_end, steps.earlier, signature, max_sweeps, steps.several
    )
    induction.run()
    report = {**steps.masked.report, **table.footprint(), "sweeps": scheme.steps, "error_bound": 0.0}
    return solved_from(scheme, _completed(induction.fields), report, steps.masked)


class _Steps:
    """Makes each layer from the one after it."""

    def __init__(self, scheme: Scheme, table: Table) -> None:
        self.masked = under_any_mask(scheme, table)
        self._scheme = scheme
        self._blocks = Blocks(scheme) if suits_blocks(scheme) and self.masked.permitted is None else None
        self._is_steady = False  # whether the last step left C as it was, with every vertex feasible
        self._viability: Viability | None = None

    def several(self, number: int, later: Layer) -> Layer | None:
        if self._blocks is None or not self._is_steady:
            return None
        layers = self._blocks.steady_layers(number, later, self._viability)
        self._is_steady = layers is not None
        return layers

    def earlier(self, number: int, later: Layer) -> Layer:
        scheme = self._scheme
        t = (scheme.steps - number) * scheme.dt
        values = later["values"] if scheme.chain is None else scheme.chain.mean(later["values"])
        lasting = later.get("lasting")
        following = Following(values, None if lasting is None else curved(scheme, lasting), t)
        levels, shown = self._levels(following, is_last=number == 1)
        viability = (
            None
            if following.clearance is None
            else viability_of(scheme, levels.clearance, following.clearance, t)
        )
        best, commands = self._best(levels, viability, following, later.get("commands"))
        layer = {"q": shown, "values": best.q}
        if commands is not None:
            has_edges = scheme.is_sampled and bool((levels.q == -math.inf).any())
            layer["commands"] = backed_off(scheme, commands, following) if has_edges else commands
        if scheme.is_sampled and (is_dead := best.q == -math.inf).any():
            # A finite value, so that it does not spread through every average that touches it.
            layer["values"] = best.q.where(
                ~is_dead, best.q.where(~is_dead, math.inf).min().nan_to_num(posinf=0)
            )
            layer["clearance"] = layer["lasting"] = room_to(scheme.mesh, is_dead)  # type: ignore[arg-type]
        self._viability = viability
        self._is_steady = self._blocks is not None and is_steady(layer, later, viability)
        if viability is None:
            return layer
        layer["values"] = extended(scheme.mesh, layer["values"], viability.most >= TOUCHING)  # type: ignore[arg-type]
        return layer | guard_fields(scheme, viability, best.clearance, t) | {"lasting": viability.lasting}

    def _levels(self, following: Following, is_last: bool) -> tuple[Options, Tensor]:
        """Those that V may take, and the Q that the law shows."""
        scheme = self._scheme
        judge = scheme.judges[0]
        if scheme.is_timed and not is_last and judge.is_compiled:
            found = judge.of_levels(scheme.states[scheme.shard], following)
            levels = Options(*(None if field is None else scheme.gathered(field) for field in found))
            return levels, levels.q
        if scheme.is_timed and not is_last:
            self.masked = under_any_mask(scheme, scheme.table(following.t))
        table, free, *_ = self.masked
        q = table.q_values(following.values)
        shown = q if free is table else free.q_values(following.values)
        if following.clearance is None:
            return Options(q, None), shown
        return Options(q, table.per_node(partial(clearances_of, following=following.clearance))), shown

    def _best(
        self, levels: Options, viability: Viability | None, following: Following, later: Tensor | None
    ) -> tuple[Options, Tensor | None]:
        """`[node]`, with the commands of an interval."""
        scheme = self._scheme
        if viability is None and scheme.interval is None:
            return Options(levels.q.amax(1), None), None
        needed = None if viability is None else viability.needed
        columns = (
            levels.best(needed)
            if viability is None
            else Options(levels.q, viability.levels).best(viability.least)
        )
        if scheme.interval is None:
            return Options(levels.q.gather(1, columns)[:, 0], None), None
        own = scheme.shard
        guesses = [scheme.levels[columns[:, 0]], later, None if viability is None else viability.safest]
        found = scheme.searches[0].best(
            scheme.states[own],
            [guesses[0][own] if guess is None else guess[own] for guess in guesses],  # type: ignore[index]
            following,
            Effort(),
            None if needed is None else needed[own],
        )
        clearance = None if needed is None else scheme.gathered(found.clearance)
        return Options(scheme.gathered(found.q), clearance), scheme.gathered(found.commands)


def _completed(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the layer at the horizon filled in. A constraint that first appears further from it is clear until then."""
    fields["q"][0] = fields["values"][0, :, None]
    if "commands" in fields:
        fields["commands"][0] = fields["commands"][1]
    if "retreat" in fields:
        safest = fields["retreat"][..., :-2]
        safest.copy_(fields["commands"].where(safest.isnan(), safest))
    if "clearance" in fields:
        fields["clearance"][0] = fields["lasting"][0]
    for name in fields.keys() & {"clearance", "action clearances", "retreat"}:
        fields[name].nan_to_num_(nan=FAR)
    return fields
