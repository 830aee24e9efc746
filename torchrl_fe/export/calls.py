"""What an export offers, as torch functions of sound inputs. Every format is emitted from their graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.looping import Listing, listing_of
from torchrl_fe.graph.looping.lowering import Expansions
from torchrl_fe.graph.tracing import Untraceable
from torchrl_fe.laws.controller import Acting, Controller

_FARTHEST = 1e9  # times the size of the known region; the square of that still fits float32

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Calls:
    """Inputs have the names that the manual gives them."""

    controller: Controller
    policy: Acting
    precision: str

    def examples(self, names: Sequence[str]) -> dict[str, Tensor]:
        """A harmless row of each of those inputs that this controller takes."""
        controller = self.controller
        real = getattr(torch, self.precision)
        taken: dict[str, Any] = {
            "state": controller.bounds[1, : controller.observed].to(real),
            "t": None if controller.horizon is None else torch.zeros((), dtype=real),
            "allowed": torch.ones(len(controller.actions), dtype=torch.bool)
            if controller.takes_mask
            else None,
            "proposed": None if controller.filter is None else controller.actions[0].to(real),
            "memory": None if controller.memory is None else torch.zeros(controller.memory.size, dtype=real),
        }
        return {name: row.cpu()[None] for name, row in taken.items() if name in names and row is not None}

    def listing(
        self, function: Callable[..., Results], names: Sequence[str], expansions: Expansions
    ) -> Listing:
        """Of a function of those inputs."""
        try:
            return listing_of(function, self.examples(names), expansions)
        except Untraceable as refusal:
            raise ValueError(f"this policy cannot be exported, because it {refusal}") from refusal

    def act(self, state: Tensor, t: Any = 0.0, allowed: Any = None, memory: Any = None) -> Results:
        action = self._under(allowed).decide(self._full(state, memory), _as_time(t))
        if self.controller.memory is None:
            return {"action": action}
        return {"action": action, "next_memory": self.controller.memory.after(state, action, memory)}

    def filter(self, state: Tensor, proposed: Tensor, t: Any = 0.0) -> Results:
        assert self.controller.filter is not None
        found = self.controller.filter.apply(
            self._full(state, None), proposed.double().view(1, -1), _as_time(t)
        )
        return {"action": found.actions.view_as(proposed), "intervened": found.intervened}

    def values(self, state: Tensor, t: Any = 0.0, allowed: Any = None, memory: Any = None) -> Results:
        law = self._under(allowed).law
        arguments = self._full(state, memory), _as_time(t)
        return {"value": law.values(*arguments), "q_values": law.q_values(*arguments)}

    def covers(self, state: Tensor, memory: Any = None) -> Results:
        return {"covers": self.controller.coverage.covers(self._full(state, memory))}

    def _under(self, allowed: Tensor | None) -> Acting:
        return self.policy if allowed is None else self.policy.obeying(lambda states: allowed)

    def _full(self, state: Tensor, memory: Tensor | None) -> Tensor:
        """With any history, and not so far away that its arithmetic would overflow."""
        if memory is not None and self.controller.memory is not None:
            state = self.controller.memory.state(state, memory)
        farthest = _FARTHEST * (float(self.controller.bounds.abs().max()) or 1.0)
        return state.clamp(-farthest, farthest)


def _as_time(t: Tensor | float) -> Tensor | float:
    return t.double() if isinstance(t, Tensor) else t
