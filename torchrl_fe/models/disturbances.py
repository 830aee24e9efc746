"""What an adversary may do. The models see an action and a disturbance as one joint action."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.base import Actions, Barrier, Model, Outcomes, OwnActions
from torchrl_fe.models.interval import Interval, levels_and_interval
from torchrl_fe.models.point_sets import as_points
from torchrl_fe.models.user_functions import takes_time, with_time

_USUAL_NAMES = ("d", "disturbance")


class Disturbances:
    """A list `[k]` or `[k, q]`, beside actions of the shape `action_shape`. None stands for one that is 0."""

    def __init__(self, given: Any, action_shape: torch.Size) -> None:
        self._is_absent = given is None
        self.points = as_points("disturbances", [0.0] if given is None else given).double()
        self._action_shape = action_shape
        flat = self.points.view(len(self.points), -1)
        self.calmest = self.points[(flat - flat.mean(0)).norm(dim=1).argmin()]

    def __len__(self) -> int:
        return len(self.points)

    def joint(self, actions: Tensor) -> Tensor:
        """`[..., m k, c + q]`: each of `[..., m]` actions with each disturbance, which changes fastest."""
        batch = actions.shape[: actions.ndim - len(self._action_shape)]
        own = actions.double().reshape(*batch, 1, self._action_shape.numel()).expand(*batch, len(self), -1)
        others = self.points.to(actions.device).view(len(self), -1).expand(*batch, -1, -1)
        return torch.cat([own, others], -1).flatten(-3, -2)

    def on_joint_actions(self, function: Any, count: int = 2) -> Any:
        """For a function of `count` batches and of `d`, which follows `u` and may be left out."""
        numbers = self._action_shape.numel()

        def split(pairs: Tensor) -> list[Tensor]:
            parts = (pairs[:, :numbers], self._action_shape), (pairs[:, numbers:], self.points.shape[1:])
            return [part.reshape(len(pairs), *shape).contiguous() for part, shape in parts]

        return self._rewired(function, count, split)

    def when_calm(self, function: Any, count: int = 2) -> Any:
        """The same function, always under the disturbance in the middle of the list."""
        return self._rewired(
            function, count, lambda u: [u, self.calmest.to(u).expand(len(u), *self.calmest.shape).clone()]
        )

    def require_felt_by(self, name: str, function: Any, count: int = 2) -> None:
        """Or the disturbances would be ignored."""
        if not self._is_absent and not self._is_taken_by(function, count):
            raise ValueError(f"{name} must take the disturbance after the action, as in (x, u, d)")

    def _is_taken_by(self, function: Any, count: int) -> bool:
        """A parameter with a default is the function's own, unless its name says otherwise."""
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        given = [each for each in parameters if each.default is each.empty or each.name in _USUAL_NAMES]
        return sum(each.name != "t" and each.kind != each.VAR_KEYWORD for each in given) > count or any(
            each.kind == each.VAR_POSITIONAL for each in given
        )

    def _rewired(self, function: Any, count: int, inputs: Callable[[Tensor], list[Tensor]]) -> Any:
        if function is None:
            return None
        taken = 1 + self._is_taken_by(function, count)

        def rewired(x: Tensor, u: Tensor, w: Tensor | None = None, t: Any = 0.0) -> Any:
            batches = [x, *inputs(u)[:taken]] + ([] if w is None else [w])
            return with_time(function, len(batches), t)(*batches)

        rewired.takes_time = takes_time(function, count + taken - 1)  # type: ignore[attr-defined]
        return rewired


def adversary_of(disturbances: Any, actions: Tensor | Interval) -> Disturbances | None:
    """None if there are no disturbances."""
    return (
        None
        if disturbances is None
        else Disturbances(disturbances, levels_and_interval(actions)[0].shape[1:])
    )


@dataclass(frozen=True)
class Disturbed(Model):
    """Gives a row for each action and disturbance, from a model of joint actions."""

    model: Model
    actions: Tensor
    disturbances: Disturbances

    @property
    def disturbance_count(self) -> int:
        return len(self.disturbances)

    @property
    def work_per_state(self) -> int:
        return self.model.work_per_state

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        joint = self.disturbances.joint
        pairs = OwnActions(joint(actions.each)) if isinstance(actions, OwnActions) else joint(actions)
        return self.model.outcomes(states, pairs, t, barrier)
