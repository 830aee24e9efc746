"""The fields of a law, filled from the horizon backwards."""

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.simulation.limits import FAR
from torchrl_fe.support.archives import Archive

LASTING = "lasting"  # C, which only the next layer needs


class Layers:
    """Each field is `[layers, vertices, ...]`. A clearance that first appears late is clear until then."""

    def __init__(self, count: int, final: Tensor, clearance: Tensor | None) -> None:
        self._count = count
        self.fields: dict[str, Tensor] = {}
        self.record(0, {"values": final})
        if clearance is not None:
            self.record(0, {"clearance": clearance, LASTING: clearance})

    def record(self, layer: int, fields: dict[str, Tensor]) -> None:
        for name, field in fields.items():
            if name not in self.fields:
                self.fields[name] = field.new_full((self._count, *field.shape), FAR)
                if name == "q":
                    self.fields[name][0] = self.fields["values"][0, :, None]
                elif name == "commands":
                    self.fields[name][0] = field
                elif name == "retreat":
                    self.fields[name][:layer, :, :-2] = self.fields["commands"][:layer]
            self.fields[name][layer] = field

    def at(self, name: str, layer: int) -> Tensor | None:
        return self.fields[name][layer] if name in self.fields else None

    def state(self, done: int) -> Archive:
        return Archive("layers", {name: field[: done + 1] for name, field in self.fields.items()}, {})

    def resume(self, saved: Archive | None) -> int:
        """The first layer that is still to be found."""
        if saved is None:
            return 1
        for name, field in saved.tensors.items():
            self.fields[name] = self.fields["values"].new_full((self._count, *field.shape[1:]), FAR)
            self.fields[name][: len(field)] = field
        return len(saved.tensors["values"])


def extended(mesh: KuhnMesh, values: Tensor, is_feasible: Tensor) -> Tensor:
    """V, continued in a straight line to the first infeasible vertices, where that lowers it.

    Their own values pay nothing for falling short, and would flatter the feasible states beside them.
    """
    known = values.where(is_feasible, torch.nan).view(mesh.shape)
    guesses = known.new_full((2 * mesh.dimension, *mesh.shape), torch.nan)
    for axis in mesh.domain.continuous:
        line = known.movedim(axis, 0)
        guesses[2 * axis].movedim(axis, 0)[2:] = 2 * line[1:-1] - line[:-2]
        guesses[2 * axis + 1].movedim(axis, 0)[:-2] = 2 * line[1:-1] - line[2:]
    return values.where(is_feasible, values.fmin(guesses.nanmean(0).flatten()))
