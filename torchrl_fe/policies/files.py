"""What the file of any policy holds."""

from typing import Any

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
# A reader of version 2 would overlook bounds, or what a trial has found.
_SINCE_VERSION_3 = {"action_bounds", "longest_period"}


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


def version_for(archive: Archive) -> int:
    """The oldest that can hold it, so that as many releases as possible read the file."""
    if _needs_version_3(archive.contents):
        return 3
    return 1 if _SINCE_VERSION_2.isdisjoint([*archive.tensors, *archive.contents["settings"]]) else 2


def _needs_version_3(contents: dict[str, Any]) -> bool:
    """In a policy or in any part of it."""
    parts = [contents[name] for name in ("inner", "safe") if name in contents]
    return not _SINCE_VERSION_3.isdisjoint(contents["settings"]) or any(map(_needs_version_3, parts))
