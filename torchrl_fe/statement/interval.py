"""Continuous actions."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.statement.actions import as_action_set
from torchrl_fe.statement.bounds import Bounds
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import ignoring_the_default_device

_LEVELS = {1: 5, 2: 3, 3: 3, 4: 3}  # for each number of an action, by how many it has
_FINER_LEVELS = {1: 9, 2: 5}
_MOST_NUMBERS = 8
_DRAWN_STATES = 1024


class Interval:
    """Every action from `low` to `high`. Numbers give `u` `[B]`, and lists give `u` `[B, c]`.

    For `solve_hjb` and `solve_dp`, either end may be a function of a batch of states, and of `t`.

    Attributes:
        levels: a few evenly spaced actions, from which a search for the best one starts.
    """

    @ignoring_the_default_device
    def __init__(self, low: Any, high: Any) -> None:
        self.bounds = Bounds(low, high) if callable(low) or callable(high) else None
        if self.bounds is None:
            self._fix(low, high)

    def __getattr__(self, name: str) -> Any:
        if name in ("low", "high", "levels", "count"):
            raise ValueError(
                "an Interval whose ends are functions is only for solve_hjb and solve_dp; here, give fixed ends"
            )
        raise AttributeError(name)

    def _fix(self, low: Any, high: Any) -> None:
        ends = [as_floats(name, end, "cpu").double() for name, end in (("low", low), ("high", high))]
        if max(end.ndim for end in ends) > 1 or len({len(end) for end in ends if end.ndim}) > 1:
            raise ValueError(f"low and high must be numbers, or lists of one length; got {low} and {high}")
        self.low, self.high = (end.clone() for end in torch.broadcast_tensors(*ends))
        if not (self.low < self.high).all() or not 0 < self.low.numel() <= _MOST_NUMBERS:
            raise ValueError(
                f"low must be below high, in each of at most {_MOST_NUMBERS} numbers; got {low} and {high}"
            )
        self._space_levels(_LEVELS.get(self.low.numel(), 2))

    @classmethod
    def through(cls, levels: Tensor) -> "Interval":
        """The one that has these `[m, c]` for its levels."""
        interval = cls(*levels.cpu().aminmax(dim=0))
        interval._space_levels(round(len(levels) ** (1 / levels.shape[1])))
        return interval

    def over(self, domain: Box, times: Sequence[float]) -> "Interval":
        """With `low` and `high` about the widest that its functions give. They space the levels, and bound nothing."""
        if self.bounds is None:
            return self
        drawn = domain.sample(_DRAWN_STATES, torch.Generator().manual_seed(0))
        states = torch.cat([drawn, torch.stack([domain.low, domain.high])])
        lows, highs = (
            torch.cat(ends) for ends in zip(*(self.bounds.at(states, t) for t in times), strict=True)
        )
        low, high = lows.amin(0), highs.amax(0)
        widest = copy.copy(self)
        widest._fix(low, high.where(high > low, low + 1))
        return widest

    def ends_at(self, states: Tensor, t: float) -> Tensor | None:
        """`[B, 2, c]`, or None if they are fixed."""
        if self.bounds is None:
            return None
        return torch.stack(self.bounds.at(states, t), 1).view(len(states), 2, self.low.numel())

    def scanned(self, points: int) -> Tensor:
        """Its levels, no action at all, and so many more along one number, or a few times as many in several."""
        finer = copy.copy(self)
        finer._space_levels(min(points, int((4 * points) ** (1 / self.low.numel()))))
        least = torch.zeros_like(self.low).clamp(self.low, self.high)[None]
        return torch.cat([self.levels, least, *[finer.levels] * (finer.count > self.count)])

    def finer(self) -> "Interval":
        """With more levels, for steps so long that the best action may lie on any of several peaks."""
        finer = copy.copy(self)
        finer._space_levels(_FINER_LEVELS.get(self.low.numel(), self.count))
        return finer

    def _space_levels(self, count: int) -> None:
        self.count = count
        ticks = [
            torch.linspace(low, high, self.count, dtype=torch.float64) for low, high in self.limits.T.tolist()
        ]
        self.levels = torch.cartesian_prod(*ticks).reshape(-1, *self.low.shape)

    @property
    def limits(self) -> Tensor:
        """`[2, c]`."""
        return torch.stack([self.low, self.high]).reshape(2, -1)

    @property
    def spacing(self) -> Tensor:
        """`[c]`: from one level to the next."""
        return (self.high - self.low).reshape(-1) / (self.count - 1)

    def places(self, actions: Tensor) -> Tensor:
        """`[B, c]`: where each number lies, counted in levels from the lowest."""
        if actions[0].numel() != self.low.numel():
            raise ValueError(
                f"each action has {actions[0].numel()} number(s), but {self} has {self.low.numel()}"
            )
        low, spacing = (field.to(actions.device) for field in (self.limits[0], self.spacing))
        return (actions.reshape(len(actions), -1) - low) / spacing

    def nearest_levels(self, actions: Tensor) -> Tensor:
        """The place in `levels` of the nearest to each action."""
        steps = self.places(actions).round().long()
        if ((steps < 0) | (steps >= self.count)).any():
            raise ValueError(f"some actions lie outside {self}; widen it")
        return (steps * self.count ** torch.arange(steps.shape[1], device=steps.device).flip(0)).sum(1)

    def between_levels(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, k]` levels and their weights, which interpolate by a parabola in each number."""
        places = self.places(actions)
        width = min(3, self.count)
        first = (places.round() - 1).clamp(0, self.count - width)
        s = places - first
        each = [1 - s, s] if width == 2 else [(s - 1) * (s - 2) / 2, s * (2 - s), s * (s - 1) / 2]
        shares = torch.stack(each, 2)
        steps = first.long()[..., None] + torch.arange(width, device=places.device)
        levels, weights = steps[:, 0], shares[:, 0]
        for number in range(1, places.shape[1]):
            levels = (levels[:, :, None] * self.count + steps[:, number, None]).flatten(1)
            weights = (weights[:, :, None] * shares[:, number, None]).flatten(1)
        return levels, weights

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Uniform actions, on the CPU."""
        shares = torch.rand(count, *self.low.shape, generator=generator, dtype=torch.float64)
        return torch.lerp(self.low, self.high, shares)

    def __repr__(self) -> str:
        if self.bounds is not None:
            return "Interval(ends that depend on the state)"
        return f"Interval({self.low.tolist()}, {self.high.tolist()})"


def as_actions(value: Any) -> Tensor | Interval:
    """A user's list of actions, checked, or an interval."""
    return value if isinstance(value, Interval) else as_action_set(value, "cpu")


def levels_and_interval(actions: Tensor | Interval) -> tuple[Tensor, Interval | None]:
    """The finite set to start from, and the interval if there is one."""
    return (actions.levels, actions) if isinstance(actions, Interval) else (actions, None)
