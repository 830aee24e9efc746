"""Lists of points that stand for a box or a ball of actions or disturbances."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.statement.actions import as_action_set
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, as_number, as_switch

_ENCLOSURE = "enclosure_of_the_ball"  # an attribute of a tensor
_DIRECTIONS = 4096  # in which the reach of a list is measured


@ignoring_the_default_device
def points_in_box(low: Any, high: Any) -> Tensor:
    """The centre of a box and its corners: `[3]` for numbers, and `[1 + 2^c, c]` for lists."""
    box = Interval(low, high)
    corners = torch.tensor(list(itertools.product(*box.limits.T.tolist())), dtype=torch.float64)
    return torch.cat([box.limits.mean(0, keepdim=True), corners]).view(-1, *box.low.shape)


@ignoring_the_default_device
def points_in_ball(
    radius: float, centre: Any = (0, 0), count: int | None = None, enclosing: bool = False
) -> Tensor:
    """The centre of a disc or a ball, and `count` points spread over its surface: 16 in 2-D and 48 in 3-D.

    Args:
        enclosing: move them out until their hull holds the whole ball, as is done unasked for disturbances.
    """
    middle = as_floats("centre", centre, "cpu").double()
    if middle.shape not in ((2,), (3,)):
        raise ValueError(
            f"centre must have 2 or 3 numbers, got {middle.tolist()}; points_in_box gives a line"
        )
    count = (
        (16 if len(middle) == 2 else 48) if count is None else as_count("count", count, least=2 * len(middle))
    )
    directions = _spread(count, len(middle))
    reach = (_spread(_DIRECTIONS, len(middle)) @ directions.T).amax(1).min()
    on_it, round_it = (
        torch.cat([middle[None], middle + as_number("radius", radius) * each])
        for each in (directions, directions / reach)
    )
    points = round_it if as_switch("enclosing", enclosing) else on_it
    setattr(points, _ENCLOSURE, (points.clone(), round_it.clone()))
    return points


def enclosure_of(given: Any) -> Any:
    """Points whose hull holds the ball that `points_in_ball` made these for. Anything else stays as it is."""
    as_made, enclosure = getattr(given, _ENCLOSURE, (None, None))
    return enclosure if as_made is not None and torch.equal(as_made, given) else given


def _spread(count: int, dimension: int) -> Tensor:
    """Even turns of a circle, or a Fibonacci spiral on a sphere."""
    numbers = torch.arange(count, dtype=torch.float64)
    angles = numbers * math.pi * (2 / count if dimension == 2 else 3 - math.sqrt(5))
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    if dimension == 2:
        return circle
    heights = (1 - (2 * numbers + 1) / count)[:, None]
    return torch.cat([circle * (1 - heights**2).sqrt(), heights], 1)


def as_points(name: str, given: Any) -> Tensor:
    """A user's list, checked. An interval stands for its centre and its corners."""
    if isinstance(given, Interval):
        return points_in_box(given.low, given.high)
    try:
        return as_action_set(given, "cpu")
    except ValueError as error:
        raise ValueError(str(error).replace("actions", name, 1)) from None
