"""What an adversary may do."""

import inspect
from typing import Any

from torchrl_fe.statement.point_sets import as_points, enclosure_of

_USUAL_NAMES = ("d", "disturbance")


class Disturbances:
    """A list `[k]` or `[k, q]`. With none given it is a list of one, which is 0."""

    def __init__(self, given: Any) -> None:
        self.are_given = given is not None
        self.points = as_points("disturbances", enclosure_of(given) if self.are_given else [0.0]).double()
        flat = self.points.view(len(self.points), -1)
        self.calmest = self.points[(flat - flat.mean(0)).norm(dim=1).argmin()]

    def __len__(self) -> int:
        return len(self.points)

    def require_felt_by(self, name: str, function: Any, count: int = 2) -> None:
        """Or the disturbances would be ignored."""
        if self.are_given and not takes_a_disturbance(function, count):
            raise ValueError(f"{name} must take the disturbance after the action, as in (x, u, d)")

    def require_listed_for(self, name: str, function: Any) -> None:
        """Or a set would be called safe against none."""
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        is_variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        if not self.are_given and not is_variadic and takes_a_disturbance(function, 2):
            raise ValueError(
                f"{name} takes a disturbance, but none is listed; give disturbances=, or [0] for none"
            )


def takes_a_disturbance(function: Any, count: int) -> bool:
    """Whether it has a parameter beside its `count` batches and `t`. One with a default counts only by its name."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    given = [each for each in parameters if each.default is each.empty or each.name in _USUAL_NAMES]
    return sum(each.name != "t" and each.kind != each.VAR_KEYWORD for each in given) > count or any(
        each.kind == each.VAR_POSITIONAL for each in given
    )
