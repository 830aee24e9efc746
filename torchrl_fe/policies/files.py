"""What the file of any policy holds."""

from typing import Any

from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.discounting import Discount

# A reader of version 1 would overlook these, and act wrongly.
_SINCE_VERSION_2 = {
    "anchor",
    "clearance",
    "clone",
    "commands",
    "guard_period",
    "integer",
    "memory",
    "stepwise",
}
# So would a reader of version 2 these.
_SINCE_VERSION_3 = {
    "action_bounds",
    "between_levels",
    "integrator",
    "linear",
    "longest_period",
    "ticks",
    "values_by_observation",
}


def common_settings(
    discount: Discount,
    horizon: float | None,
    state_names: list[str] | None,
    action_names: list[str] | None = None,
    constrained: bool = False,
) -> dict[str, Any]:
    """The settings of every policy, under their names in a file."""
    return {
        "gamma": discount.gamma,
        "discount_rate": discount.rate,
        "horizon": horizon,
        "state_names": state_names,
        "action_names": action_names,
        "constrained": constrained,
    }


def mesh_settings(mesh: KuhnMesh) -> dict[str, Any]:
    """Those that `stored_mesh` reads."""
    domain = mesh.domain
    settings: dict[str, Any] = {"cells": mesh.cells, "boundary": [list(faces) for faces in domain.faces]}
    if domain.integer:
        settings["integer"] = domain.integer
    if not mesh.is_even:
        settings["ticks"] = [each if isinstance(each, int) else list(each) for each in mesh.layout]
    return settings


def stored_mesh(bounds: Tensor, settings: dict[str, Any], backend: str) -> KuhnMesh:
    """Version 2 gave its only uneven axes by an anchor."""
    domain = Box(bounds[0], bounds[2], settings["boundary"], settings.get("integer", ()))
    cells = settings.get("ticks", settings["cells"])
    return KuhnMesh(domain, cells, bounds.device, backend, settings.get("anchor"))


def version_for(archive: Archive) -> int:
    """The oldest that can hold it, so that as many releases as possible read the file."""
    if archive.kind == "riccati" or _needs_version_3(archive.contents):
        return 3
    return 1 if _SINCE_VERSION_2.isdisjoint([*archive.tensors, *archive.contents["settings"]]) else 2


def _needs_version_3(contents: dict[str, Any]) -> bool:
    """In a policy or in any part of it."""
    parts = [contents[name] for name in ("inner", "safe") if name in contents]
    return not _SINCE_VERSION_3.isdisjoint(contents["settings"]) or any(map(_needs_version_3, parts))
