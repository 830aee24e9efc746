"""Earlier observations and actions, as part of the state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.devices import constant

Matrix = tuple[tuple[float, ...], ...]  # of an affine function, with the constants in the last row


class IntegralAction(NamedTuple):
    """A linear controller that remembers its own command, before that is rounded or clipped.

    Attributes:
        command: from the policy's state.
        frozen: the same without the integral action, which is what it remembers at a stop.
        opening: from the observation, the command that is assumed before an episode.
        stops: the lowest and the highest action.
    """

    command: Matrix
    frozen: Matrix
    opening: Matrix
    stops: Matrix

    def remembered(self, states: Tensor) -> Tensor:
        commands = _affine(self.command, states)
        low, high = constant(self.stops, states.device)
        return commands.where((low <= commands) & (commands <= high), _affine(self.frozen, states))


def _affine(matrix: Matrix, inputs: Tensor) -> Tensor:
    weights = constant(matrix, inputs.device)
    return torch.addmm(weights[-1], inputs.double(), weights[:-1])


@dataclass(frozen=True)
class Memory:
    """What is remembered is `[B, size]`: a 1, then the last observation and action, then those before them.

    It is all zeros at the start of an episode, which is taken to follow a rest.

    The full state is the observation, and for each step back its change over that step and the action. A policy's
    state is the observation and the `kept` columns of the rest.
    """

    steps: int
    periods: tuple[float, ...]  # of the observed variables
    rest: tuple[float, ...]  # the action that is assumed before an episode
    kept: tuple[int, ...]  # places in the full state
    integrator: IntegralAction | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """From those of a policy."""
        saved = settings["memory"]
        integrator = None
        if "integrator" in settings:
            integrator = IntegralAction(*(tuple(map(tuple, each)) for each in settings["integrator"]))
        return cls(
            saved["steps"], tuple(saved["periods"]), tuple(saved["rest"]), tuple(saved["kept"]), integrator
        )

    def settings(self) -> dict[str, Any]:
        """Under their names in a file."""
        own = {"memory": {name: getattr(self, name) for name in ("steps", "periods", "rest", "kept")}}
        return own if self.integrator is None else own | {"integrator": tuple(self.integrator)}

    @property
    def observed(self) -> int:
        return len(self.periods)

    @property
    def width(self) -> int:
        """Of one remembered step."""
        return self.observed + len(self.rest)

    @property
    def size(self) -> int:
        return 1 + self.steps * self.width

    @cached_property
    def _metric(self) -> Metric:
        return Metric((1.0,) * self.observed, self.periods)

    def state(self, observations: Tensor, remembered: Tensor) -> Tensor:
        """What the policy acts on."""
        past = self._past(observations, remembered)
        path = torch.cat([observations[:, None].double(), past[..., : self.observed]], 1)
        full = torch.cat([self._metric.wrap(-path.diff(dim=1)), past[..., self.observed :]], 2)
        places = tuple(place - self.observed for place in self.kept)
        earlier = full.flatten(1).index_select(1, constant(places, full.device, torch.long))
        return torch.cat([observations, earlier.to(observations.dtype)], 1)

    def after(self, observations: Tensor, actions: Tensor, remembered: Tensor) -> Tensor:
        """What is remembered once these actions are taken."""
        older = self._past(observations, remembered)[:, :-1].flatten(1)
        taken = actions.reshape(len(actions), -1).double()
        if self.integrator is not None:
            taken = self.integrator.remembered(self.state(observations, remembered))
        return torch.cat([torch.ones_like(taken[:, :1]), observations.double(), taken, older], 1)

    def resting_at(self, observations: Tensor, actions: Tensor) -> Tensor:
        """What is remembered if these actions have held these observations for long."""
        step = torch.cat([observations.double(), actions.reshape(len(actions), -1).double()], 1)
        return torch.cat([torch.ones_like(step[:, :1]), step.repeat(1, self.steps)], 1)

    def next_states(self, states: Tensor, actions: Tensor, arrivals: Tensor) -> Tensor:
        """The states after a step that ends at the observations `arrivals`."""
        changes = self._metric.wrap(arrivals - states[:, : self.observed])
        taken = (
            actions.reshape(len(actions), -1)
            if self.integrator is None
            else self.integrator.remembered(states)
        )
        known = torch.cat([changes, taken, states[:, self.observed :]], 1)
        return torch.cat(
            [arrivals, known.index_select(1, constant(self._sources, states.device, torch.long))], 1
        )

    @cached_property
    def _sources(self) -> tuple[int, ...]:
        """Of each kept column: its place in the newest step, or else after that, among the kept ones."""
        return tuple(
            place - self.observed
            if place < self.observed + self.width
            else self.width + self.kept.index(place - self.width)
            for place in self.kept
        )

    def assumed_actions(self, observations: Tensor) -> Tensor:
        """`[B, c]`, before an episode that starts at these."""
        if self.integrator is not None:
            return _affine(self.integrator.opening, observations)
        return torch.zeros_like(observations[:, :1]).double() + constant(self.rest, observations.device)

    def names(self, observed: list[str] | None) -> list[str]:
        """Of the variables of a policy's state."""
        observed = observed or [f"x{axis}" for axis in range(self.observed)]
        actions = ["action"] if len(self.rest) == 1 else [f"action {c}" for c in range(len(self.rest))]
        full = list(observed)
        for back in range(1, self.steps + 1):
            full += [
                f"{name} ({back} back)" for name in (*(f"change of {each}" for each in observed), *actions)
            ]
        return [*observed, *(full[place] for place in self.kept)]

    def _past(self, observations: Tensor, remembered: Tensor) -> Tensor:
        resting = torch.cat([observations.double(), self.assumed_actions(observations)], 1)
        past = remembered[:, 1:].unflatten(1, (self.steps, self.width))
        return past.where(remembered[:, :1, None] > 0, resting[:, None])
