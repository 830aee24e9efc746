"""From the fields that a solve has found, to a law."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.laws.mesh import IMPOSSIBLE, Guard, MeshLaw, Steering
from torchrl_fe.methods.on_mesh.edges import NUDGE
from torchrl_fe.methods.on_mesh.scheme import Scheme, Settled
from torchrl_fe.methods.on_mesh.viability import Viability, shipped_clearance, widest_margin
from torchrl_fe.methods.on_mesh.work import work_of
from torchrl_fe.models.constraints import PERMITTED, UNCONSTRAINED_REWARDS
from torchrl_fe.simulation.limits import FAR, TOUCHING


class Solved(NamedTuple):
    """A law, and what the report says of how it was found."""

    law: MeshLaw
    report: dict[str, Any]
    widest_margin: float = 0.0  # that its constraints give away, in cells
    settled: Settled | None = None


class Masked(NamedTuple):
    """A table under a user's `allowed`, for a law that applies that function itself as it acts."""

    table: Table  # in which a dead end pays a penalty
    free: (
        Table  # in which forbidden pairs have their Q back, since the states between vertices may allow them
    )
    permitted: Tensor | None  # [node, m]: the pairs that count towards V
    report: dict[str, Any]
    has_dead_ends: bool = False  # that pay that penalty


def guard_fields(
    scheme: Scheme, viability: Viability, kept: Tensor | None, t: float = 0.0
) -> dict[str, Tensor]:
    """Those of one layer. `kept` is the clearance of the commands before its doubt."""
    fields = {
        "clearance": shipped_clearance(scheme, viability, t),
        "action clearances": viability.levels,
        "margin": widest_margin(viability),
    }
    if viability.safest is not None and kept is not None:
        fields["retreat"] = retreat_of(viability, kept)
    return fields


def retreat_of(viability: Viability, kept: Tensor) -> Tensor:
    """The safest commands, their clearance and that of the best ones, which keep `[..., node]` before their doubt."""
    assert viability.safest is not None
    kept = kept - viability.doubts
    safest = viability.safest.expand(*kept.shape, -1)
    return torch.cat([safest, torch.stack([viability.most.maximum(kept), kept], -1)], -1)


def solved_from(
    scheme: Scheme,
    fields: dict[str, Tensor],
    report: dict[str, Any],
    masked: Masked,
    settled: Settled | None = None,
) -> Solved:
    """Each field has an axis of layers."""
    q = fields["q"].clamp_(min=max(IMPOSSIBLE, torch.finfo(fields["q"].dtype).min))
    clearance = fields.get("clearance")
    if scheme.nudged is not None:
        poles = torch.where((scheme.nudged != scheme.mesh.states()).any(1), -NUDGE * FAR, FAR).double()
        clearance = poles.repeat(len(q), 1) if clearance is None else clearance.minimum(poles)
    steering = guard = bounds = None
    if scheme.interval is not None:
        commands = fields["commands"]
        if scheme.bounds is not None:
            assert scheme.bounds.trace is not None
            bounds = StoredFunction.of(scheme.bounds.trace, q.device)
        limits = scheme.interval.limits.to(q.device)
        reached = torch.cat([limits, commands.flatten(0, 1)]) if scheme.interval.bounds else limits
        limits = torch.stack(reached.aminmax(dim=0))
        steering = Steering(commands, fields["values"], limits, torch.zeros_like(limits[0]))
    margin = 0.0
    if "action clearances" in fields:
        values = fields["values"] if steering is None else None
        guard = Guard(
            fields["action clearances"], values, fields.get("retreat"), max(scheme.margin, TOUCHING)
        )
        margin = float(fields["margin"].nan_to_num().max())
        report = report | {"margin": margin}
    law = MeshLaw(
        scheme.mesh,
        q,
        scheme.horizon,
        masked.permitted,
        steering,
        clearance,
        is_sampled=scheme.is_sampled,
        guard=guard,
        levels=None if steering is None else scheme.levels,
        bounds=bounds,
        has_dead_ends=masked.has_dead_ends,
        work=work_of(scheme, settled),
    )
    return Solved(law, report, margin, settled)


def under_any_mask(scheme: Scheme, table: Table) -> Masked:
    """On even cells, a sampled law has a guard for dead ends instead. With no discount they never arrive."""
    if PERMITTED not in table.rows.notes or (scheme.is_sampled and isinstance(scheme.mesh, KuhnMesh)):
        return Masked(table, table, None, {})
    permitted = table.per_node(lambda rows: rows.notes[PERMITTED][:, 0, :: rows.disturbances])
    is_dead = ~permitted.any(1)
    dead_ends = int(is_dead.sum())
    is_penalised = bool(dead_ends and (scheme.steps or scheme.discount.rate))
    if is_penalised:
        table = table.ending_at(is_dead, table.penalty_for_a_dead_end(scheme.steps))

    def unmasked(rows: Rows, nodes: slice) -> Rows:
        is_forbidden = (rows.rewards == -math.inf) & ~rows.notes[PERMITTED]
        return dataclasses.replace(
            rows, rewards=rows.notes[UNCONSTRAINED_REWARDS].where(is_forbidden, rows.rewards)
        )

    return Masked(
        table, table.changed(unmasked), permitted | is_dead[:, None], {"dead_ends": dead_ends}, is_penalised
    )
