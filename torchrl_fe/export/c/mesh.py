"""Mesh laws and compact tables in C."""

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.export.c.source import Source
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.mesh import CLOCK_ROUNDING, NO_SAY, ROUNDING, TAINTED, MeshLaw
from torchrl_fe.simulation.limits import TOUCHING

_WORD_BITS = 16


def write_axes(source: Source, name: str, mesh: KuhnMesh) -> None:
    """The grid code, and an array of its `struct axis`."""
    source.piece("grid", 2 * source.constants["MOST_AXES"])
    domain = mesh.domain
    rows = []
    for axis, (low, width) in enumerate(zip(domain.low.tolist(), mesh.widths.tolist(), strict=True)):
        period = width * mesh.shape[axis] if domain.faces[axis][0] == "periodic" else 0.0
        anchor, vertex, below, above = [float(field[axis]) for field in mesh.bend or ()] or (
            low,
            low,
            1.0,
            1.0,
        )
        bend = anchor - low, (vertex - low) / width, below / width, above / width
        counts = mesh.cells[axis], mesh.shape[axis], mesh.strides[axis]
        rows.append([low, period, *bend, *counts, axis in domain.integer])
    source.structs("axis", f"{name}[]", rows)


def numbers_in_corners(source: Source) -> int:
    """Of one `struct corners`."""
    return int(4 * source.constants["MOST_AXES"] + 5)


def write_mesh(source: Source, controller: Controller) -> None:
    """`MeshLaw`, without what only its values need."""
    law = controller.law
    assert isinstance(law, MeshLaw)
    mesh = law.mesh.roots if isinstance(law.mesh, TreeMesh) else law.mesh
    assert isinstance(mesh, KuhnMesh)
    write_axes(source, "mesh_axes", mesh)
    if isinstance(law.mesh, TreeMesh):
        source.table("first_children", law.mesh.children, "int32")
        source.table("box_corners", law.mesh.box_corners, "int32")
    guard = law.guard
    steering = law.steering if controller.is_continuous else None
    retreat = guard.retreat if guard and steering else None
    has_scores = steering is None or retreat is not None
    ended = steering.ended if steering and retreat is None else None
    source.define(
        VERTICES=law.mesh.size,
        STEPS=law.steps,
        STEPS_PER_TIME=law.steps / (law.horizon or 1.0),
        CLOCK_SLACK=CLOCK_ROUNDING + 2 * law.steps * float(np.finfo(source.real).eps),
        LEAST_WEIGHT=ROUNDING,
        NO_SAY=NO_SAY,
        TOUCHING=TOUCHING,
        CLEARANCE_MARGIN=float(guard.margin) if guard else 0.0,
        IS_REFINED=mesh is not law.mesh,
        IS_STEPWISE=law.is_sampled,
        IS_GUARDED=guard is not None,
        HAS_SCORES=has_scores,
        HAS_RETREAT=retreat is not None,
        HAS_ENDS=ended is not None,
    )
    tables = {
        "listed": controller.actions if has_scores else None,
        "advantages": _advantages(law.q) if has_scores else None,
        "clearances": guard.clearances if guard and has_scores else None,
        "retreats": retreat,
    }
    if steering is not None:
        tables |= {"commands": steering.commands, "limits": steering.limits, "reaches": steering.reach}
        tables["command_periods"] = steering.periods if retreat is None else None
    for name, values in tables.items():
        if values is not None:
            source.table(name, values)
    if ended is not None:
        source.table("is_ended", ended, "uint8")
    sizes = mesh.dimension + len(controller.actions) + controller.actions[0].numel() + 1
    source.piece("mesh", numbers_in_corners(source) + 2 * sizes)


def _advantages(q: Tensor) -> Tensor:
    """Q less its best at each vertex, scaled to 1. That changes no choice, and leaves the digits to the differences."""
    is_possible = q > TAINTED
    gaps = (q - q.amax(2, keepdim=True)).where(is_possible, 0)
    return (gaps / (float(gaps.abs().max()) or 1.0)).where(is_possible, -torch.inf)


def write_compact(source: Source, controller: Controller, table: ActionTable) -> None:
    """Its entries are packed into words, the first in the lowest bits."""
    write_axes(source, "table_axes", table.mesh)
    per_word = _WORD_BITS // table.bits
    entries = table.entries.cpu().numpy().ravel().astype(np.int64)
    words = np.pad(entries, (0, -len(entries) % per_word)).reshape(-1, per_word)
    source.table("entries", (words << table.bits * np.arange(per_word)).sum(1), "uint16")
    if table.limits is None:
        source.table("listed", controller.actions)
    else:
        source.table("limits", table.limits)
    source.define(
        TABLE_AXES=table.mesh.dimension,
        FIELDS=table.entries.shape[1],
        BITS=table.bits,
        IS_INTERPOLATED=table.is_interpolated,
    )
    source.piece("compact", numbers_in_corners(source) + table.mesh.dimension + 1 + table.entries.shape[1])
