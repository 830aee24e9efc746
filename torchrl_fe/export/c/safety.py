"""A safe set and its filter in C."""

import torch

from torchrl_fe.export.c.mesh import numbers_in_corners, write_axes
from torchrl_fe.export.c.source import Source
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.safety import DOUBT, JUMP, ROUND_ENOUGH, SAME_ACTION, SafetyLaw


def write_safest(source: Source, controller: Controller) -> None:
    """The set as a policy."""
    law = controller.law
    assert isinstance(law, SafetyLaw)
    _write_set(source, "own_set", law, law.table)
    source.table("listed", controller.actions)
    source.piece("safest", 2 * len(law.actions))


def write_filter(source: Source, controller: Controller, is_beside_its_set: bool) -> None:
    """It shares the table of `write_safest` where it can."""
    assert controller.filter is not None
    law, is_held = controller.filter
    name = "own_set"
    if not is_beside_its_set or is_held or controller.law is not law:
        name = "filter_set"
        table = law.held if is_held and law.held is not None else law.table
        _write_set(source, name, law, table)
    source.define(
        FILTER_SET=name,
        FILTER_CHOICES=len(law.actions),
        SPACING=law.spacing,
        SAME_ACTION=SAME_ACTION,
        ROUND_ENOUGH=ROUND_ENOUGH,
    )
    source.table("filter_listed", law.actions)
    source.table("filter_limits", torch.stack([*law.actions.aminmax(dim=0), law.actions.mean(0)]))
    source.table("filter_widths", law.widths)
    source.piece("filter", 3 * len(law.actions))


def _write_set(source: Source, name: str, law: SafetyLaw, table: torch.Tensor) -> None:
    mesh = law.mesh
    count = len(law.actions)
    write_axes(source, f"{name}_axes", mesh)
    source.define(DOUBT=DOUBT, JUMP=JUMP)
    source.piece("safe_set", numbers_in_corners(source))
    source.table(
        f"{name}_is_open", [axis in mesh.domain.open_axes for axis in range(mesh.dimension)], "uint8"
    )
    source.table(f"{name}_table", table[..., :count])
    tables = [f"{name}_{part}" for part in ("axes", "is_open", "table")]
    source.structs(
        "safe_set", name, [[*tables, count, mesh.size, len(table) - 1, law.horizon or 1.0, float(law.margin)]]
    )
