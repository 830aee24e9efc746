"""Finite horizons: backward induction."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.bellman.driver import Iteration
from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.pages import on_huge_pages

Layer = dict[str, Tensor]  # some fields over the nodes


class BackwardInduction(Iteration):
    """Fills in layers with 1, 2, ... `steps` steps to go.

    Args:
        final: the layer at the horizon.
        earlier: makes a layer from its number and the one after it in time.
        signature: None in a call that takes no checkpoint.
        several: may do the same for a run of layers, which it stacks. Where it gives None, `earlier` makes one.

    Attributes:
        fields: each `[steps + 1, ...]`. One is NaN in the layers that lack it.
        sweeps: the layers that this run has made.
    """

    description = "Backward induction"

    def __init__(
        self,
        steps: int,
        final: Layer,
        earlier: Callable[[int, Layer], Layer],
        signature: Callable[[], Tensor] | None,
        max_sweeps: int | None = None,
        several: Callable[[int, Layer], Layer | None] = lambda number, later: None,
    ) -> None:
        require_sweeps(steps, max_sweeps)
        if signature is not None:
            self.signature = signature  # type: ignore[method-assign]
        self.fields: Layer = {}
        self.sweeps = 0
        self._steps = steps
        self._earlier = earlier
        self._several = several
        self._device = next(iter(final.values())).device
        self._made = 0
        self._record(_stacked(final))

    def _record(self, layers: Layer) -> None:
        first = self._made
        self._made += len(next(iter(layers.values())))
        for name, field in layers.items():
            if name not in self.fields:
                self.fields[name] = on_huge_pages(field.new_empty(self._steps + 1, *field.shape[1:]))
                self.fields[name][:first] = math.nan
            self.fields[name][first : self._made] = field
        self._latest = {name: field[-1] for name, field in layers.items()}
        self.is_done = self._made > self._steps

    def advance(self) -> float:
        number = self._made
        self._record(self._several(number, self._latest) or _stacked(self._earlier(number, self._latest)))
        self.sweeps += self._made - number
        return (self._made - 1) / self._steps

    def state(self) -> Archive:
        return Archive("layers", {name: field[: self._made] for name, field in self.fields.items()}, {})

    def restore(self, saved: Archive) -> None:
        self._made = 0
        self._record(
            {name: field[: self._steps + 1].to(self._device) for name, field in saved.tensors.items()}
        )


def _stacked(layer: Layer) -> Layer:
    return {name: field[None] for name, field in layer.items()}


def solve_backwards(operator: Operator, layers: int, max_sweeps: int | None = None) -> Solution:
    """The values with 0, 1, ... `layers - 1` steps to go."""
    last = torch.zeros(operator.size, dtype=torch.float64, device=operator.device)

    def earlier(number: int, later: Layer) -> Layer:
        values = stacked[number]
        operator.apply(later["values"], values)
        return {"values": values}

    induction = BackwardInduction(layers - 1, {"values": last}, earlier, operator.signature, max_sweeps)
    stacked = induction.fields["values"]  # `earlier` must not hold the induction: a cycle is freed late
    induction.run()
    return Solution(stacked, induction.sweeps, 0.0)


def require_sweeps(steps: int, max_sweeps: int | None) -> None:
    """Raise if a horizon takes more sweeps than are allowed."""
    if max_sweeps is not None and max_sweeps < steps:
        raise NotConverged(f"the horizon takes {steps} sweeps, but max_sweeps is {max_sweeps}; raise it")
