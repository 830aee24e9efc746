"""What every model is, and what it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.simulation.integrator import Barrier


@dataclass(frozen=True)
class OwnActions:
    """Other actions for each state, for a model that takes any action of an interval."""

    each: Tensor  # [B, k] or [B, k, c]

    def __len__(self) -> int:
        return self.each.shape[1]


Actions = Any  # a set that all states share, as a tensor, or `OwnActions`


class Outcomes(NamedTuple):
    """What follows each of B states under each of m actions, as K outcomes.

    An outcome's chance, its duration and whether it ends come together in its weight, which is the chance
    times the discount over that duration, and 0 at an end.
    """

    rewards: Tensor  # [B, m]: the mean, discounted to the start; -inf rules the action out
    weights: Tensor  # [B, m, K]
    arrivals: Tensor  # [B, m, K, d]; or [B, m, K], from a model that arrives on numbered nodes
    ended: Tensor | None = None  # [B, m, K]
    # [B, m, K, d + 1], from a model that knows that some corners of a mesh's simplex must not count.
    corner_weights: Tensor | None = None
    notes: Mapping[str, Tensor] = MappingProxyType({})  # each [B, ...]; the table keeps them beside its rows

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outcomes":
        """With each tensor changed in the same way."""
        fields: list[Any] = [None if field is None else change(field) for field in self[:5]]
        return Outcomes(*fields, {name: change(note) for name, note in self.notes.items()})  # type: ignore[call-arg]


class Branch(NamedTuple):
    """One outcome of one row, as nodes. Its reward is its share of the mean."""

    reward: Any
    weight: Any
    arrival: Any
    notes: Mapping[str, Any]


Branches = Callable[[Any, Any], Branch]  # from the `Inputs` of a row, and the number of an outcome


class Model:
    """One step of a system.

    Attributes:
        actions: the action set, `[m]` or `[m, c]`. A model of a log takes places in the log's set.
    """

    actions: Tensor

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        """What follows each of `states` `[B, d]` under each of `actions`, from the time `t`.

        A path that the `barrier` stops is ruled out. A model whose steps have no path ignores it.
        """
        raise NotImplementedError

    def on_nodes(self, states: Tensor) -> Branches | None:
        """Its outcomes in a graph, for rows like these states. None if it has only `outcomes`."""
        return None

    @property
    def largest_discount(self) -> float | None:
        """Of any row that goes on, if that is known without making them."""
        return None

    @property
    def outcome_count(self) -> int:
        return 1

    @property
    def work_per_state(self) -> int:
        """About how many numbers `outcomes` holds for each state, which decides how many it gets at once."""
        return 4 * len(self.actions)

    @property
    def disturbance_count(self) -> int:
        """With several, `outcomes` gives that many for each action in turn."""
        return 1

    @property
    def relaxed(self) -> "Model | None":
        """If this model rules out actions that it knows little about, the same model without that rule."""
        return None


class ModelWrapper(Model):
    """Changes the outcomes of another model, and keeps their shape."""

    model: Model

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.model.actions

    @property
    def work_per_state(self) -> int:
        return self.model.work_per_state

    @property
    def disturbance_count(self) -> int:
        return self.model.disturbance_count

    @property
    def outcome_count(self) -> int:
        return self.model.outcome_count


def every_pair(states: Tensor, actions: Actions) -> tuple[Tensor, Tensor]:
    """Each state under each action, `[B * m, ...]`, with the action changing fastest."""
    repeated = states[:, None].expand(-1, len(actions), -1).flatten(0, 1)
    if isinstance(actions, OwnActions):
        return repeated, actions.each.flatten(0, 1)
    return repeated, actions.to(states.device).repeat(len(states), *[1] * (actions.ndim - 1))
